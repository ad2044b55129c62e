"""Polls a Run's files from any process and reports progress events. It never writes to the Run."""

import os
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from buildbeat.queries import in_flight
from buildbeat.queries.phase import read_phase
from buildbeat.queries.run_view import RunView, build_progress_view
from buildbeat.queries.steps import AttemptView, collect_samples
from buildbeat.store.layout import Repo
from buildbeat.store.locks import has_active_runner
from buildbeat.store.output.live import LIVE_JSON, PARTS, LiveStep, OutputReader
from buildbeat.store.runs.history import list_runs

#: The maximum delay in detecting that a runner has exited, and the update interval of a displayed clock.
_POLL_INTERVAL_MS = 1000


class ProgressEvent(Struct, frozen=True, omit_defaults=True):
    type: Literal["started", "output", "stalled", "resumed", "finished", "retry"]
    step: str
    attempt: int
    lines: Sequence[str] = ()
    #: The idle time, or the delay before the retry.
    ms: int | None = None
    detail: AttemptView | None = None


class RunMonitor:
    """`view` is the Run as of the last `poll_events`. With `output`, the events include every line of output."""

    def __init__(self, repo: Repo, run: str, *, output: bool = False, stall_after_ms: int | None = None) -> None:
        self._repo = repo
        self._run = run
        self._stall_after_ms = stall_after_ms
        self._samples = collect_samples(list_runs(repo), excluded_run=run)
        self._ledger, phase = read_phase(repo, run)
        self.view: RunView = build_progress_view(self._ledger, phase, self._samples)
        self._finished_count = self._started_count = sum(attempt.result != "running" for attempt in self.view.attempts)
        self._output = _OutputStream(repo, run) if output else None
        self._is_stalled = False
        self._last_retry_attempt_count = 0
        directory = repo.get_run_directory(run)
        self._watched_paths = [f"{directory}/events.jsonl", f"{directory}/{LIVE_JSON}"]
        self._stamps: list[tuple[int, int] | None] = []
        self._next_poll_time = 0.0

    def has_changed(self, now: float) -> bool:
        """Cheap enough to call many times a second. `now` is in seconds since the epoch."""
        previous_stamps = self._stamps
        self._stamps = list(map(_stat_file, self._watched_paths))
        return self._stamps != previous_stamps or now >= self._next_poll_time

    def poll_events(self, now: float, tail_lines: int = 0) -> Iterator[ProgressEvent]:
        self._read_ledger()
        state = self._ledger.state
        is_running = self.view.phase == "running"
        if state is None:
            return
        live = in_flight.read_current_live_step(self._repo, state)
        self._watched_paths[2:] = (
            map(str, live.get_files(self._repo.get_run_directory(self._run)).paths) if live else ()
        )
        step = in_flight.read_in_flight(self._repo, state, stall_after_ms=self._stall_after_ms, tail_lines=tail_lines)
        self.view = replace(
            self.view, in_flight=step if is_running else None, retry=in_flight.get_retry(state) if is_running else None
        )
        self._next_poll_time = now + self._compute_poll_delay_ms(live) / 1000
        yield from self._iter_attempt_events(live)
        if (retry := self.view.retry) and self._last_retry_attempt_count < len(state.attempts):
            self._last_retry_attempt_count = len(state.attempts)
            yield ProgressEvent("retry", retry.step, state.attempts[-1].number + 1, [retry.cause], retry.left_ms)

    def _read_ledger(self) -> None:
        size = (_stat_file(self._watched_paths[0]) or (-1,))[0]
        if size != self._ledger.size or not has_active_runner(self._repo, self._run):
            self._ledger, phase = read_phase(self._repo, self._run, self._ledger)
            self.view = build_progress_view(self._ledger, phase, self._samples)

    def _compute_poll_delay_ms(self, live: LiveStep | None) -> int:
        """Return how long the view remains valid if no file changes."""
        step = self.view.in_flight
        if step is None:
            return _POLL_INTERVAL_MS
        next_tick_ms = _POLL_INTERVAL_MS - step.elapsed_ms % _POLL_INTERVAL_MS
        if live is None or step.stalled:
            return next_tick_ms
        return min(next_tick_ms, in_flight.get_stall_threshold(live, self._stall_after_ms) - step.idle_ms)

    def _iter_attempt_events(self, live: LiveStep | None) -> Iterator[ProgressEvent]:
        for attempt in self.view.attempts[self._finished_count :]:
            if self._started_count == self._finished_count:
                self._started_count += 1
                yield ProgressEvent("started", attempt.step, attempt.attempt, detail=attempt)
            if attempt.result == "running":
                yield from self._iter_stall_events()
                for event in self._output.read_live_output(attempt, live) if self._output and live else ():
                    self._next_poll_time = 0.0  # a batch is bounded, so there may be more
                    yield event
                return
            yield from self._output.read_remaining_output(attempt) if self._output else ()
            self._finished_count += 1
            self._is_stalled = False
            yield ProgressEvent("finished", attempt.step, attempt.attempt, detail=attempt)

    def _iter_stall_events(self) -> Iterator[ProgressEvent]:
        if (step := self.view.in_flight) and step.stalled != self._is_stalled:
            self._is_stalled = step.stalled
            yield ProgressEvent("stalled" if step.stalled else "resumed", step.step, step.attempt, ms=step.idle_ms)


class _OutputStream:
    """Streams one attempt's output: from the live files of a part that is still running, otherwise from its log."""

    def __init__(self, repo: Repo, run: str) -> None:
        self._repo = repo
        self._run = run
        self._open_part: tuple[LiveStep, OutputReader] | None = None
        self._reported_parts: set[tuple[str, int]] = set()

    def read_live_output(self, attempt: AttemptView, live: LiveStep) -> Iterator[ProgressEvent]:
        directory = self._repo.get_run_directory(self._run)
        if not self._open_part or self._open_part[0] != live:
            if not live.get_files(directory).stderr.exists():
                return
            yield from self.read_remaining_output(attempt, stop_at_part=live.step)
            self._open_part = live, OutputReader(directory, live)
        yield from self._report_live_lines(live, self._open_part[1].read())

    def read_remaining_output(self, attempt: AttemptView, stop_at_part: str | None = None) -> Iterator[ProgressEvent]:
        """Yield the unread output of `attempt`, up to but excluding `stop_at_part`."""
        from buildbeat.queries.step_output import iter_log_lines

        if self._open_part:
            live, reader = self._open_part
            self._open_part = None
            yield from self._report_live_lines(live, reader.close())
        for part in (attempt.step + suffix for suffix in PARTS):
            if part == stop_at_part:
                return
            if (part, attempt.attempt) not in self._reported_parts:
                self._reported_parts.add((part, attempt.attempt))
                for lines in iter_log_lines(self._repo.get_log_path(self._run, part, attempt.attempt)):
                    yield from _create_output_events(
                        part, attempt.attempt, attempt.agent if part == attempt.step else None, lines
                    )

    def _report_live_lines(self, live: LiveStep, lines: list[str]) -> Iterator[ProgressEvent]:
        if lines:
            self._reported_parts.add((live.step, live.attempt))
        return _create_output_events(live.step, live.attempt, live.agent, lines)


def _create_output_events(part: str, attempt: int, agent: str | None, lines: list[str]) -> Iterator[ProgressEvent]:
    if descriptions := in_flight.describe_output(agent, lines):
        yield ProgressEvent("output", part, attempt, descriptions)


def _stat_file(path: str) -> tuple[int, int] | None:
    try:
        stat = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns

"""Monitors every Run that has an active runner."""

from collections.abc import Iterator

from msgspec import Struct

from buildbeat.queries.in_flight import InFlight, Retry
from buildbeat.queries.monitor import ProgressEvent, RunMonitor
from buildbeat.queries.phase import list_pending_flags
from buildbeat.queries.run_view import RunView
from buildbeat.queries.steps import Typical
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.run_ledger import read_ledger
from buildbeat.store.locks import has_active_runner
from buildbeat.store.runs.history import list_directory, list_runs


class ActiveRun(Struct, frozen=True, rename="camel"):
    run: str
    work: str
    step: str | None
    agent: str | None
    typical: Typical | None
    in_flight: InFlight | None
    retry: Retry | None


class ActiveRunMonitor:
    """Reads the history once. Later polls read only new and open Runs."""

    def __init__(self, repo: Repo, stall_after_ms: int | None = None) -> None:
        self._repo = repo
        self._stall_after_ms = stall_after_ms
        self._ended_runs = {run.id for run in list_runs(repo) if not run.is_open}
        self._monitors: dict[str, RunMonitor] = {}
        self.discover_runs()

    @property
    def rows(self) -> list[ActiveRun]:
        return [_build_row(monitor.view) for monitor in self._monitors.values()]

    def poll_runs(self, now: float) -> Iterator[tuple[RunView, ProgressEvent | None]]:
        """Yield each new event with the view of its Run. An event of None means that the Run has stopped."""
        for run, monitor in list(self._monitors.items()):
            if monitor.has_changed(now):
                yield from ((monitor.view, event) for event in monitor.poll_events(now, tail_lines=1))
            if monitor.view.phase != "running":
                del self._monitors[run]
                if monitor.view.phase in ("ended", "damaged"):
                    self._ended_runs.add(run)
                yield monitor.view, None

    def discover_runs(self) -> None:
        for run in sorted(set(list_directory(self._repo.runs)) - self._ended_runs - self._monitors.keys()):
            if not (has_active_runner(self._repo, run) and self._repo.get_ledger_path(run).exists()):
                continue
            state = read_ledger(self._repo, run).state
            if state is None or state.terminal or state.request:
                continue
            self._monitors[run] = RunMonitor(self._repo, run, stall_after_ms=self._stall_after_ms)

    def list_flags(self, run: str) -> tuple[str, ...]:
        state = read_ledger(self._repo, run).state
        return list_pending_flags(state) if state else ()


def _build_row(view: RunView) -> ActiveRun:
    attempt = view.attempts[-1] if (view.in_flight or view.retry) and view.attempts else None
    agent = attempt.agent if attempt else None
    typical = attempt.typical if attempt else None
    return ActiveRun(view.run, view.work, view.position, agent, typical, view.in_flight, view.retry)

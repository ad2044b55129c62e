"""The main loop of `loop go`. Each iteration reads the backlog, the Runs and Git, so a restart loses no state."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager

import anyio
from anyio.to_thread import run_sync
from msgspec.structs import replace

from buildbeat.backlog.circuit_breakers import LoopEvent, PauseCause, get_pause_cause
from buildbeat.backlog.operations import sync_status_cells
from buildbeat.backlog.snapshot import BacklogSnapshot, read_backlog_snapshot
from buildbeat.common.errors import BuildbeatError, Busy, create_hint
from buildbeat.common.tasks import open_task_group
from buildbeat.kernel.run.state import RunState
from buildbeat.pool import dispatch
from buildbeat.runner.hooks import RunHooks
from buildbeat.scheduler.deliveries import DeliveryPoller
from buildbeat.scheduler.options import LoopOptions, LoopSummary, LoopTermination, RunOutcome
from buildbeat.scheduler.pause import apply_circuit_breakers
from buildbeat.scheduler.queue import RequirementsNotMet, RunQueue
from buildbeat.scheduler.scheduled_run import (
    ExecutionOutcome,
    ScheduledRun,
    execute_scheduled_run,
    remove_stale_markers,
)
from buildbeat.scheduler.status import suggest_resume_commands
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.chain import get_current_timestamp
from buildbeat.store.locks import acquire_observable_lock
from buildbeat.store.runs.scheduled_runs import LOOP_LOCK

#: The interval between checks for merges, pauses and expired suspensions while no Run completes.
_POLL_INTERVAL_SECONDS = 1.0
#: Without this limit, a broken machine would create a stopped Run in the inbox for every card.
_MAX_CONSECUTIVE_INFRA_ERRORS = 10


def lock_loop(repo: Repo) -> AbstractContextManager[None]:
    error = Busy(
        "a loop is already running in this repository",
        create_hint("loop", "status", why="show its active Runs"),
        create_hint("loop", "pause", why="end it after its active Runs"),
    )
    return acquire_observable_lock(repo, LOOP_LOCK, error)


class Loop:
    """The caller must hold `lock_loop`. `log` receives one message for each change of state."""

    def __init__(self, repo: Repo, options: LoopOptions, run_hooks: RunHooks, log: Callable[[str], None]) -> None:
        self._repo = repo
        self._options = options
        self._run_hooks = run_hooks
        self._log = log
        self._queue = RunQueue(repo, options, log)
        self._delivery_poller = DeliveryPoller(repo, run_hooks, log)
        self._started_at = get_current_timestamp()
        self._start_time = time.monotonic()
        self._outcomes: dict[str, RunOutcome] = {}
        #: Runs whose task has returned. They stay active until the next iteration, to keep its state consistent.
        self._completed_runs: deque[tuple[ScheduledRun, ExecutionOutcome]] = deque()
        self._infra_error_count = 0
        self._requirements_failure: LoopTermination | None = None

    async def run(self) -> LoopSummary:
        await remove_stale_markers(self._repo)
        async with open_task_group() as task_group:
            while True:
                self._completion_event = anyio.Event()
                self._handle_completions()
                action = await self._select_action()
                if isinstance(action, ScheduledRun):
                    task_group.start_soon(self._execute_run, action)
                elif action and not self._queue.active_runs:
                    return LoopSummary(action, list(self._outcomes.values()), self._queue.list_remaining_cards())
                else:
                    with anyio.move_on_after(_POLL_INTERVAL_SECONDS):
                        await self._completion_event.wait()

    async def _select_action(self) -> ScheduledRun | LoopTermination | None:
        """Return a Run to execute, a termination that applies once no Run is active, or None to wait.

        An error becomes a termination, so that it does not cancel the active Runs.
        """
        try:
            snapshot, termination = await self._refresh_state()
            if await self._delivery_poller.poll_deliveries(is_terminating=termination is not None):
                snapshot, termination = await self._refresh_state()
            if termination:
                await run_sync(self._queue.select_cards, snapshot, 0)  # updates the skip reasons for the summary
                return termination
            scheduled_run = await self._queue.schedule_next_run(snapshot)
        except RequirementsNotMet as error:
            self._requirements_failure = LoopTermination("requirements", str(error), error.hints)
            return self._requirements_failure
        except (BuildbeatError, OSError) as error:  # possibly a partly saved file, so the next iteration retries
            return LoopTermination("error", str(error), getattr(error, "hints", ()))
        is_waiting_for_merge = self._delivery_poller.has_pending_merge and self._options.time_limit_seconds is not None
        if scheduled_run or self._queue.has_deferred_runs or is_waiting_for_merge:
            return scheduled_run
        return LoopTermination("idle", "nothing is ready")

    async def _refresh_state(self) -> tuple[BacklogSnapshot, LoopTermination | None]:
        snapshot = await run_sync(self._sync_backlog)
        pause = await apply_circuit_breakers(self._repo, snapshot)
        return snapshot, self._get_termination(pause)

    async def _execute_run(self, scheduled_run: ScheduledRun) -> None:
        async def log_start(*_: object) -> None:
            verb = "started" if scheduled_run.config else "resumed"
            self._log(f"{scheduled_run.id} {verb}: {scheduled_run.selected_card.card.title}")

        run_hooks = replace(self._run_hooks, display=log_start)
        result: ExecutionOutcome
        try:
            result = await execute_scheduled_run(
                self._repo, scheduled_run, run_hooks, is_parallel=self._options.jobs > 1, by=self._options.by
            )
        except (BuildbeatError, OSError) as error:
            result = error
        self._completed_runs.append((scheduled_run, result))
        self._completion_event.set()

    def _handle_completions(self) -> None:
        while self._completed_runs:
            scheduled_run, result = self._completed_runs.popleft()
            self._queue.handle_completion(scheduled_run, result)
            self._delivery_poller.request_poll()
            if isinstance(result, RunState):
                outcome = RunOutcome.from_state(result)
                self._outcomes[scheduled_run.id] = outcome
                self._log(f"{scheduled_run.id} {outcome.description}")
                is_infra_error = outcome.waiting == "infra" and not dispatch.is_waiting_for_agent(result)
                self._infra_error_count = self._infra_error_count + 1 if is_infra_error else 0
            elif not isinstance(result, Busy):
                self._infra_error_count += 1

    def _sync_backlog(self) -> BacklogSnapshot:
        """Read a snapshot, and update the status cells from it."""
        active_runs = [scheduled_run.to_card_run() for scheduled_run in self._queue.active_runs.values()]
        snapshot = read_backlog_snapshot(self._repo, self._options.config, active_runs)
        for card, cell in sync_status_cells(self._repo, snapshot):
            if card.declared_status == "done":
                self._log(f"{card.id} is now {cell}: it was marked Done, but is not merged")
            elif card.id not in self._queue.active_runs:
                self._log(f"{card.id} is now {cell}")
        return snapshot

    def _get_termination(self, pause: LoopEvent | None) -> LoopTermination | None:
        options = self._options
        if pause and self._is_paused_by(pause):
            heading = f"PAUSED by {pause.by}: {pause.reason}" if pause.reason else f"PAUSED by {pause.by}"
            reason = "\n  ".join((heading, *pause.details))
            return LoopTermination("paused", reason, tuple(suggest_resume_commands(pause)))
        if options.time_limit_seconds is not None and time.monotonic() - self._start_time >= options.time_limit_seconds:
            return LoopTermination("time", "the --for time limit was reached")
        if self._queue.has_reached_max_cycles:
            return LoopTermination("cycles", f"the --max-cycles limit of {options.max_cycles} was reached")
        if self._infra_error_count >= _MAX_CONSECUTIVE_INFRA_ERRORS:
            reason = (
                f"{self._infra_error_count} consecutive Runs had an infrastructure error or could not start; "
                "these do not count as card failures"
            )
            return LoopTermination("infra", reason, (create_hint("doctor", why="diagnose the cause"),))
        return self._requirements_failure

    def _is_paused_by(self, pause: LoopEvent) -> bool:
        """With `--cards`, only a manual pause that was recorded after the loop started applies."""
        if not self._options.scope.cards:
            return True
        return get_pause_cause(pause) is PauseCause.MANUAL and pause.ts > self._started_at

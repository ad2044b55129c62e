"""Use cases that read the state and output of Runs. None of them modifies a Run."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec import Struct

from buildbeat.common.errors import Hint
from buildbeat.queries.run_view import RunView, build_run_view
from buildbeat.queries.selection import NoRunYet, select_run
from buildbeat.services.context import RequestContext
from buildbeat.store.ledger.run_ledger import read_ledger
from buildbeat.store.runs.history import list_runs

if TYPE_CHECKING:
    from buildbeat.queries.active_runs import ActiveRunMonitor
    from buildbeat.queries.monitor import RunMonitor
    from buildbeat.queries.step_output import StepLog


class RunStatus(Struct, frozen=True):
    view: RunView
    other_open_run_count: int


class EmptyStatus(Struct, frozen=True):
    """The status of a repository that has no Run."""

    message: str
    hints: tuple[Hint, ...]


class WatchedRun(Struct, frozen=True):
    view: RunView
    #: None if the Run is not running.
    monitor: RunMonitor | None


def get_run_view(context: RequestContext, run: str, *, stall_after_ms: int | None = None) -> RunView:
    return build_run_view(context.repository, run, stall_after_ms=stall_after_ms)


def get_status(
    context: RequestContext, run: str | None = None, *, work: str | None = None, stall_after_ms: int | None = None
) -> RunStatus | EmptyStatus:
    """Return the status of `run`, which defaults to the latest open Run, or else the latest Run, of `work`."""
    repository = context.repository
    runs = list_runs(repository)
    if not runs and run is None and work is None:
        error = NoRunYet(repository, None)
        return EmptyStatus(str(error), tuple(error.hints))
    run = select_run(repository, run, is_decision=False, work=work, runs=runs)
    view = build_run_view(repository, run, stall_after_ms=stall_after_ms, runs=runs)
    return RunStatus(view, sum(summary.is_open and summary.id != run for summary in runs))


def get_step_log(
    context: RequestContext,
    run: str | None = None,
    *,
    work: str | None = None,
    step: str | None = None,
    attempt: int | None = None,
) -> StepLog:
    """Locate the log of the last attempt that matches `step` and `attempt`. `read_step_log` streams its text."""
    from buildbeat.queries.step_output import find_log

    repository = context.repository
    ledger = read_ledger(repository, select_run(repository, run, is_decision=False, work=work))
    return find_log(repository, ledger.state or ledger.require_valid_state(), step, attempt)


def read_step_log(context: RequestContext, log: StepLog) -> Iterator[str]:
    from buildbeat.queries.step_output import iter_log_text

    return iter_log_text(context.repository, log)


def create_active_run_monitor(context: RequestContext, *, stall_after_ms: int | None = None) -> ActiveRunMonitor:
    from buildbeat.queries.active_runs import ActiveRunMonitor

    return ActiveRunMonitor(context.repository, stall_after_ms)


def watch_runs(
    context: RequestContext,
    run: str | None = None,
    *,
    work: str | None = None,
    stall_after_ms: int | None = None,
    include_output: bool = False,
) -> WatchedRun | ActiveRunMonitor:
    """Start monitoring one Run, or all active Runs if there are several and neither `run` nor `work` is given.

    With `include_output`, a single Run's events include every line that its steps print.
    """
    from buildbeat.queries.monitor import RunMonitor

    if not (run or work):
        active_run_monitor = create_active_run_monitor(context, stall_after_ms=stall_after_ms)
        if len(active_run_monitor.rows) > 1:
            return active_run_monitor
    run = select_run(context.repository, run, is_decision=False, work=work)
    view = get_run_view(context, run, stall_after_ms=stall_after_ms)
    if view.phase != "running":
        return WatchedRun(view, None)
    return WatchedRun(view, RunMonitor(context.repository, run, output=include_output, stall_after_ms=stall_after_ms))

"""Concurrency limits: one active Run per Work, and one per repository unless each sets `parallel: true`."""

from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager

import anyio

from buildbeat.common.errors import Busy, create_hint
from buildbeat.store.layout import Repo, validate_id
from buildbeat.store.locks import acquire_lock, has_active_runner, require_no_npm_lock
from buildbeat.store.runs.history import list_runs

_POLL_SECONDS = 0.2


class RunConflict(Busy):
    """Another Run holds a required lock. The caller may queue until it is released."""


@asynccontextmanager
async def acquire_run_locks(
    repo: Repo, work: str, *, parallel: bool, on_queued: Callable[[Busy], None] | None
) -> AsyncIterator[None]:
    """Hold the locks of `work` and of the repository.

    If a lock is held, raise Busy. With `queued`, retry instead, and call it whenever the error message changes.
    """
    reported_message = None
    while True:
        try:
            locks = _acquire_locks(repo, work, parallel)
            break
        except Busy as error:
            if not on_queued:
                raise
            if reported_message != str(error):
                reported_message = str(error)
                on_queued(error)
        await anyio.sleep(_POLL_SECONDS)
    with locks:
        yield


def _acquire_locks(repo: Repo, work: str, parallel: bool) -> ExitStack:
    require_no_npm_lock(repo, "active-run")
    with ExitStack() as locks:
        is_work_conflict = True
        try:
            locks.enter_context(acquire_lock(repo, f"work-{validate_id(work, 'Work')}"))
            is_work_conflict = False
            locks.enter_context(acquire_lock(repo, "repository", shared=parallel))
        except Busy:
            raise _create_conflict_error(repo, work if is_work_conflict else None) from None
        return locks.pop_all()


def _create_conflict_error(repo: Repo, work: str | None) -> Busy:
    """Return an error that names the active Runs of `work`, or of every Work if `work` is None."""
    active_runs = [
        run for run in list_runs(repo) if run.is_open and work in (None, run.work) and has_active_runner(repo, run.id)
    ]
    run_names = ", ".join(f"{run.id} of {run.work}" for run in active_runs) or "another Run"
    reason = "a Work allows only one active Run" if work else "concurrent Runs must each set `parallel: true`"
    watch_hints = (create_hint("watch", "--run", run.id, why="follow its progress") for run in active_runs)
    return RunConflict(f"{run_names} is running, and {reason}", *watch_hints)

"""The run loop. Start, resume and recovery all run it on the state that the ledger holds."""

from contextlib import suppress

import anyio
from anyio.to_thread import run_sync

from buildbeat.common.debug import log_debug
from buildbeat.common.tasks import open_task_group
from buildbeat.git.command import GitFailed
from buildbeat.kernel.run.actions import Append, Compact, Halt, Perform, Recover
from buildbeat.kernel.run.decide import decide_next_action
from buildbeat.runner import termination
from buildbeat.runner.attempt.perform import perform_attempt
from buildbeat.runner.recovery import RUNNER_KILLED, record_interruption
from buildbeat.runner.resources import RunResources
from buildbeat.runner.session import Session

_STOP_POLL_SECONDS = 0.25


async def _advance_run(session: Session, resources: RunResources) -> None:
    """Perform the actions that the kernel selects until it returns Halt."""
    workers = frozenset(resources.config.workers) - set(session.state.rules.idle_workers)
    facts = await run_sync(session.read_facts, workers)
    while True:
        match decide_next_action(session.state, facts):
            case Append(events):
                await session.append_events(*events)
                continue
            case Perform() as action:
                await perform_attempt(session, resources, action)
            case Recover():
                await record_interruption(session, RUNNER_KILLED)
            case Compact():
                await termination.compact_run(session)
            case Halt():
                return
        facts = await run_sync(session.read_facts, workers)


async def execute_run(session: Session, resources: RunResources) -> None:
    """Advance the Run until it halts, `stop` is requested or the task is cancelled. The display runs concurrently."""
    stop_event = anyio.Event()
    async with open_task_group() as group:
        group.start_soon(_run_display, session, stop_event)
        try:
            await _advance_until_stopped(session, resources)
        except BaseException as error:
            await _record_runner_error(session, error)
            raise
        finally:
            stop_event.set()
            with anyio.CancelScope(shield=True), suppress(GitFailed, OSError):  # retried when the Run next stops
                await run_sync(session.worktree.remove_overlay)


async def _advance_until_stopped(session: Session, resources: RunResources) -> None:
    async def wait_for_stop_request() -> None:
        while not termination.read_stop_request(session.repo, session.run):
            await anyio.sleep(_STOP_POLL_SECONDS)
        group.cancel_scope.cancel()

    async with open_task_group() as group:
        group.start_soon(wait_for_stop_request)
        await _advance_run(session, resources)
        group.cancel_scope.cancel()
    if reason := termination.read_stop_request(session.repo, session.run):
        await termination.terminate_run(session, "CANCELLED", reason)


async def _record_runner_error(session: Session, error: BaseException) -> None:
    interruption = session.run_hooks.interruption
    if session.state.status not in ("CREATED", "RUNNING"):
        return
    interruption.runs.append(session.run)
    cause = f"the runner failed: {error}" if isinstance(error, Exception) else interruption.cause
    with anyio.CancelScope(shield=True), suppress(OSError):  # if the disk is full, the next runner records it
        await record_interruption(session, cause)


async def _run_display(session: Session, stop_event: anyio.Event) -> None:
    if display := session.run_hooks.display:
        with anyio.CancelScope(shield=True):
            try:
                await display(session.repo, session.run, stop_event)
            except Exception as error:
                log_debug("the display of %s failed with %s", session.run, type(error).__name__)

"""Performs one attempt: passes it to an executor, and records its start and result in the ledger."""

import anyio
from anyio.to_thread import run_sync

from buildbeat.execution.executor import AttemptRequest
from buildbeat.kernel.events import PolicyEvaluated, StepStarted
from buildbeat.kernel.run.actions import Perform
from buildbeat.kernel.run.completion import create_completion_events
from buildbeat.kernel.run.state import compute_elapsed_ms
from buildbeat.runner.attempt.local_executor import LocalExecutor
from buildbeat.runner.attempt.sink import SessionSink, discard_live_output
from buildbeat.runner.resources import RunResources
from buildbeat.runner.session import Session, Submission
from buildbeat.runner.workspace.trust import has_credentials_approval
from buildbeat.runner.workspace.worktree import ensure_worktree
from buildbeat.store.ledger.chain import get_current_timestamp


async def perform_attempt(session: Session, resources: RunResources, action: Perform) -> None:
    if action.wait_ms:
        await _wait_for_retry(session, action.wait_ms)
    submission = _pop_submission(session, action.step.id)
    request = _create_request(session, resources, action, submission)

    async def record_start(command: str, sandbox: str) -> None:
        await session.append_events(*action.events, _create_start_event(request, submission, command, sandbox))

    executor = session.run_hooks.executor or LocalExecutor(session, resources)
    report = await executor.run_attempt(request, SessionSink(session, record_start))
    if report.needs_worktree_repair:
        await ensure_worktree(session)
    await session.append_events(*create_completion_events(session.state, report.result))
    discard_live_output(session, action.step.id, action.attempt)
    await run_sync(session.copy_to_work)


async def _wait_for_retry(session: Session, wait_ms: int) -> None:
    """Sleep until `wait_ms` has elapsed since the last event."""
    elapsed_ms = compute_elapsed_ms(session.state.updated_at, get_current_timestamp())
    await anyio.sleep(max(wait_ms - elapsed_ms, 0) / 1000)
    session.worktree.invalidate_status_cache()


def _pop_submission(session: Session, step_id: str) -> Submission | None:
    submission = session.submission
    session.submission = None
    return submission if submission and submission.step == step_id else None


def _create_request(
    session: Session, resources: RunResources, action: Perform, submission: Submission | None
) -> AttemptRequest:
    state = session.state
    advice = tuple(
        f"{event.policy}: {event.reason}"
        for event in action.events
        if isinstance(event, PolicyEvaluated) and event.enforcement == "ADVISORY" and event.result != "PASS"
    )
    return AttemptRequest(
        run=state.id,
        step=action.step,
        number=action.attempt,
        base=state.base,
        head=state.head,
        worker=None if submission else resources.config.workers[action.step.worker or ""],
        submission=submission.result if submission else None,
        denied_actions=action.denied,
        advice=advice,
        has_setup_credentials=has_credentials_approval(state),
    )


def _create_start_event(
    request: AttemptRequest, submission: Submission | None, command: str, sandbox: str
) -> StepStarted:
    step = request.step
    role = step.worker or ""
    worker = request.worker
    if worker is None:
        assert submission is not None
        return StepStarted(step.id, request.number, role, "attended", request.run, attendant=submission.attendant)
    return StepStarted(
        step.id,
        request.number,
        role,
        worker.agent or "shell",
        request.run,
        command=command,
        command_digest=worker.digest,
        agent=worker.agent,
        model=worker.model,
        sandbox=sandbox,
    )

"""Executes Runs and records decisions on them.

Where `run_id` is optional, None selects the only open Run, of `work_id` if that is given.
"""

from collections.abc import Awaitable, Callable
from pathlib import Path

from anyio.to_thread import run_sync
from msgspec import Struct

from buildbeat.common.errors import BadInput
from buildbeat.config.run import load_config
from buildbeat.execution.results.verdict import READ_LIMIT
from buildbeat.kernel.events import Attendant
from buildbeat.kernel.run.state import RunState
from buildbeat.queries.monitor import RunMonitor
from buildbeat.queries.run_view import RunView, build_run_view
from buildbeat.queries.selection import select_run
from buildbeat.runner import start, termination
from buildbeat.runner.admission import RunConflict
from buildbeat.runner.candidate import tcr
from buildbeat.runner.decisions import approval
from buildbeat.runner.decisions.adoption import create_adoption_handler
from buildbeat.runner.decisions.attended import Assignment as Assignment
from buildbeat.runner.decisions.attended import create_submission_handler, get_assignment
from buildbeat.runner.decisions.merge_target import create_merge_target_handler
from buildbeat.runner.user import User, identify_user
from buildbeat.services.context import RequestContext
from buildbeat.services.hooks import create_run_hooks
from buildbeat.store.ledger.run_ledger import read_ledger

#: How many bytes of a verdict a caller of `submit_step` needs to read.
VERDICT_READ_LIMIT = READ_LIMIT


class RunResult(Struct, frozen=True, kw_only=True):
    #: The state that this request left. `view` is read afterwards, so another request may have changed it.
    state: RunState
    view: RunView
    #: Whether the request only recorded a decision, without starting or resuming the Run.
    is_decision_only: bool = False


async def execute_run(context: RequestContext, execute: Callable[[], Awaitable[RunState]]) -> RunResult:
    """Call `execute`, which starts or resumes a Run, and read the view of that Run."""
    try:
        state = await execute()
    except RunConflict as conflict:
        raise RunConflict(f"{conflict}; add --wait to queue behind it", *conflict.hints) from None
    return RunResult(state=state, view=await run_sync(build_run_view, context.repository, state.id))


def create_run_monitor(context: RequestContext, run_id: str) -> RunMonitor:
    """Return a monitor for the Run that `RequestListener.on_run_started` reported."""
    return RunMonitor(context.repository, run_id)


async def resume_run(
    context: RequestContext,
    run_id: str | None,
    *,
    work_id: str | None = None,
    config_path: Path | None = None,
    adopted_revision: str | None = None,
    merge_target: bool = False,
    wait: bool = False,
) -> RunResult:
    """Continue an approved or interrupted Run, optionally from `adopted_revision` or a merge of its target."""
    if merge_target and adopted_revision is not None:
        raise BadInput("use --adopt or --merge-target, not both")
    run_id = await _select_open_run(context, run_id, work_id, config_path)
    handler = None
    if merge_target:
        handler = create_merge_target_handler(await _identify_user(context), config_path)
    elif adopted_revision is not None:
        handler = create_adoption_handler(await _identify_user(context), adopted_revision)
    return await _resume_with_handler(context, run_id, handler, config_path, wait)


async def approve_run(
    context: RequestContext,
    run_id: str | None,
    *,
    work_id: str | None = None,
    config_path: Path | None = None,
    transition: str | None = None,
    candidate: str | None = None,
    with_credentials: bool = False,
    resume: bool = False,
    wait: bool = False,
) -> RunResult:
    """Approve the pending request. With `resume`, continue the Run unless that approval is the final one."""
    run_id = await _select_open_run(context, run_id, work_id, config_path)
    if resume and not await run_sync(_is_final_request, context, run_id, transition):
        user = await _identify_user(context)
        handler = approval.create_approval_handler(
            user, transition=transition, candidate=candidate, with_credentials=with_credentials
        )
        return await _resume_with_handler(context, run_id, handler, config_path, wait)
    state = await approval.approve_run(
        context.repository,
        run_id,
        transition=transition,
        candidate=candidate,
        with_credentials=with_credentials,
        by=context.user,
        config=config_path,
        run_hooks=create_run_hooks(context, is_decision=True),
    )
    return await _build_decision_result(context, state)


async def revise_run(
    context: RequestContext,
    run_id: str | None,
    instructions: str,
    *,
    work_id: str | None = None,
    config_path: Path | None = None,
    wait: bool = False,
) -> RunResult:
    """Send `instructions` to the fixer, and continue the Run."""
    handler = approval.create_revision_handler(await _identify_user(context), instructions)
    run_id = await _select_open_run(context, run_id, work_id, config_path)
    return await _resume_with_handler(context, run_id, handler, config_path, wait)


async def reject_run(
    context: RequestContext,
    run_id: str | None,
    *,
    work_id: str | None = None,
    transition: str | None = None,
    reason: str | None = None,
) -> RunResult:
    """Reject the pending request, which ends the Run."""
    run_id = await _select_open_run(context, run_id, work_id)
    run_hooks = create_run_hooks(context, is_decision=True)
    state = await approval.reject_run(
        context.repository, run_id, transition=transition, reason=reason, by=context.user, run_hooks=run_hooks
    )
    return await _build_decision_result(context, state)


async def stop_run(
    context: RequestContext, run_id: str | None, *, work_id: str | None = None, reason: str | None = None
) -> RunResult:
    """End the Run, even while another task or process executes it."""
    run_id = await _select_open_run(context, run_id, work_id)
    run_hooks = create_run_hooks(context, is_decision=True)
    state = await termination.stop_run(context.repository, run_id, reason=reason, by=context.user, run_hooks=run_hooks)
    return await _build_decision_result(context, state)


async def get_step_assignment(
    context: RequestContext, run_id: str | None, *, work_id: str | None = None, config_path: Path | None = None
) -> Assignment:
    """Return the prompt and the input of the step that the Run is waiting for."""
    run_id = await _select_open_run(context, run_id, work_id)
    return await get_assignment(context.repository, run_id, config_path)


async def submit_step(
    context: RequestContext,
    run_id: str | None,
    *,
    work_id: str | None = None,
    config_path: Path | None = None,
    verdict: bytes | None = None,
    verdict_path: Path | None = None,
    host: str | None = None,
    model: str | None = None,
    session: str | None = None,
    wait: bool = False,
) -> RunResult:
    """Submit a manually performed step, and continue the Run.

    `verdict_path` is the file that `verdict` was read from. `host`, `model` and `session` are recorded unverified.
    """
    run_id = await _select_open_run(context, run_id, work_id)
    user = await _identify_user(context)
    attendant = Attendant(user.name, _normalize_claim(host), _normalize_claim(model), _normalize_claim(session))
    handler = create_submission_handler(user, attendant, verdict, verdict_path)
    return await _resume_with_handler(context, run_id, handler, config_path, wait)


async def run_tcr_cycle(worktree_directory: Path, commit_message: str) -> tcr.TcrResult:
    """Verify, then commit or revert. Takes no context: a sandboxed worker cannot read the main checkout."""
    return await tcr.run_tcr_cycle(worktree_directory, commit_message)


async def _select_open_run(
    context: RequestContext, run_id: str | None, work_id: str | None, config_path: Path | None = None
) -> str:
    """Without `run_id` and `work_id`, the Work named in `config_path` narrows the selection."""
    repository = context.repository
    if config_path and not run_id and not work_id:
        work_id = (await run_sync(load_config, repository.root, config_path)).work
    return await run_sync(lambda: select_run(repository, run_id, is_decision=True, work=work_id))


async def _identify_user(context: RequestContext) -> User:
    return await run_sync(identify_user, context.repository, context.user)


def _is_final_request(context: RequestContext, run_id: str, transition: str | None) -> bool:
    state = read_ledger(context.repository, run_id).require_valid_state()
    return approval.get_pending_request(state, transition).is_final


async def _resume_with_handler(
    context: RequestContext,
    run_id: str,
    handler: approval.DecisionHandler | None,
    config_path: Path | None,
    wait: bool,
) -> RunResult:
    run_hooks = create_run_hooks(context, wait=wait, is_decision=True)
    return await execute_run(
        context,
        lambda: start.resume_run(
            context.repository, run_id, config=config_path, decision_handler=handler, run_hooks=run_hooks
        ),
    )


async def _build_decision_result(context: RequestContext, state: RunState) -> RunResult:
    view = await run_sync(build_run_view, context.repository, state.id)
    return RunResult(state=state, view=view, is_decision_only=True)


def _normalize_claim(text: str | None) -> str | None:
    return (text or "").strip().encode(errors="replace").decode() or None

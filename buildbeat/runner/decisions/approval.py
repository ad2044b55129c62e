"""User decisions on a waiting Run: approve, reject and revise."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from anyio.to_thread import run_sync
from msgspec.structs import replace

from buildbeat.common.errors import BadInput, Refused, create_hint
from buildbeat.common.record import Record
from buildbeat.kernel.events import DecisionRecorded, HumanRequested
from buildbeat.kernel.run import approval, evidence, gates, hints
from buildbeat.kernel.run.decide import list_repeated_refusals
from buildbeat.kernel.run.facts import Facts
from buildbeat.kernel.run.state import Decision, RunState
from buildbeat.kernel.scope import format_list
from buildbeat.runner import termination
from buildbeat.runner.decisions import revalidation
from buildbeat.runner.decisions.merge_verification import require_passing_merge
from buildbeat.runner.hooks import RunHooks
from buildbeat.runner.run_config import freeze_rules
from buildbeat.runner.session import Session, open_run
from buildbeat.runner.user import User, identify_user
from buildbeat.runner.workspace.worktree import ensure_worktree
from buildbeat.store.layout import Repo

#: Records a decision in a session, or raises Refused and records none.
DecisionHandler = Callable[[Session], Awaitable[None]]

_MIN_COMMIT_PREFIX_LENGTH = 7


def create_approval_handler(
    user: User,
    *,
    transition: str | None = None,
    candidate: str | None = None,
    with_credentials: bool = False,
    config: Path | None = None,
) -> DecisionHandler:
    """Return a handler that approves the pending request, if it matches `transition` and `candidate`."""

    async def handle_decision(session: Session) -> None:
        request = get_pending_request(session.state, transition)
        if candidate is not None and not (
            len(candidate) >= _MIN_COMMIT_PREFIX_LENGTH and request.subject.candidate.startswith(candidate.lower())
        ):
            status_hint = create_hint("status", "--run", session.run, why="show the pending request")
            raise Refused(f"the candidate is {request.subject.candidate[:12]}, not {candidate}", status_hint)
        decision = await _prepare_approval(session, request, user)
        if request.is_final and await require_passing_merge(session, config, with_credentials=with_credentials):
            # The candidate, plan or evidence may have changed during the check.
            session.worktree.invalidate_status_cache()
            decision = await _prepare_approval(session, request, user)
        await record_decision(session, user, replace(decision, with_credentials=with_credentials))

    return handle_decision


def create_revision_handler(user: User, instructions: str) -> DecisionHandler:
    """Return a handler that sends the candidate to the fix step with `instructions`."""

    async def handle_decision(session: Session) -> None:
        state = session.state
        request = get_pending_request(state)
        if not instructions.strip():
            raise BadInput("the revision text is empty; describe what to change")
        fix_step = _require_fix_step(state)
        facts = await run_sync(session.read_facts)
        revalidation.require_same_artifacts(session, facts)
        decision = replace(
            create_decision(state, request, user),
            subject=state.create_subject(facts.head),
            void=tuple(await run_sync(revalidation.list_changed_evidence, session)),
            resume_at=fix_step,
            revision=instructions,
        )
        await record_decision(session, user, decision)

    return handle_decision


def _require_fix_step(state: RunState) -> str:
    """Return the id of the fix step. Raise Refused if the Run cannot be revised."""
    fix_step = state.rules.get_fix_step()
    if fix_step and state.rules.get_step(fix_step).worker in state.rules.idle_workers:
        review_hint = hints.suggest_new_review(state, "review it with the fixer, then revise that Run")
        raise Refused(f"cannot revise {state.id}: a review uses the fixer only with `review --fix`", review_hint)
    if fix_step and state.candidate:
        return fix_step
    reason = "the build step has not produced a commit" if fix_step else "its workflow has no fixer"
    if state.candidate:
        hint = hints.suggest_adopt(state.id)
    else:
        hint = create_hint("status", "--run", state.id, why="show the next commands")
    raise Refused(f"cannot revise {state.id}: {reason}", hint)


async def approve_run(
    repo: Repo,
    run: str,
    *,
    transition: str | None = None,
    candidate: str | None = None,
    with_credentials: bool = False,
    by: str | None = None,
    config: Path | None = None,
    run_hooks: RunHooks | None = None,
) -> RunState:
    """Approve the pending request. A final approval ends the Run; after any other, `resume_run` continues it."""
    handler = create_approval_handler(
        identify_user(repo, by),
        transition=transition,
        candidate=candidate,
        with_credentials=with_credentials,
        config=config,
    )
    async with open_run(repo, run, run_hooks) as session:
        get_pending_request(session.state, transition)
        await freeze_rules(session, config)
        await ensure_worktree(session)
        await handler(session)
    return session.state


async def reject_run(
    repo: Repo,
    run: str,
    *,
    transition: str | None = None,
    reason: str | None = None,
    by: str | None = None,
    run_hooks: RunHooks | None = None,
) -> RunState:
    user = identify_user(repo, by)
    async with open_run(repo, run, run_hooks) as session:
        decision = create_decision(session.state, get_pending_request(session.state, transition), user)
        await record_decision(session, user, replace(decision, decision="rejected", reason=reason))
    return session.state


async def require_approvable(session: Session, user: User) -> None:
    """Raise Refused unless a final approval would succeed now. No decision is recorded."""
    request = get_pending_request(session.state)
    if not request.is_final:
        raise Refused(f"{session.run} has not reached its final decision", create_hint("status", "--run", session.run))
    await ensure_worktree(session)
    await _prepare_approval(session, request, user)


def get_pending_request(state: RunState, transition: str | None = None) -> HumanRequested:
    termination.require_open(state)
    if state.request is None:
        raise Refused(
            f"{state.id} is not waiting for a decision",
            *hints.list_next_commands(state, Facts(""), is_runner_active=False),
        )
    if transition not in (None, state.request.transition):
        status_hint = create_hint("status", "--run", state.id, why="show the pending request")
        raise Refused(f"{state.id} is waiting at {state.request.transition}, not at {transition}", status_hint)
    return state.request


def create_decision(state: RunState, request: HumanRequested, user: User) -> DecisionRecorded:
    ref = f"D-{state.id}-{len(state.decisions) + 1}"
    return DecisionRecorded("approved", request.transition, request.subject, ref, user.via)


async def record_decision(session: Session, user: User, *events: Record) -> None:
    """Append `events`, the last of which is the decision. If that decision ends the Run, terminate it."""
    await run_sync(session.copy_to_work)
    await session.append_events(*events, actor=user.actor)
    if outcome := approval.get_termination(session.state.decisions[-1]):
        await termination.terminate_run(session, outcome.status, outcome.reason)
    await run_sync(session.copy_to_work)


async def _prepare_approval(session: Session, request: HumanRequested, user: User) -> DecisionRecorded:
    """Revalidate `request` and return the event that approves it.

    Changed evidence refuses the approval, except before the first candidate is built: then it is only marked void.
    """
    state = session.state
    facts = await run_sync(session.read_facts)
    revalidation.require_same_artifacts(session, facts)
    revalidation.require_same_candidate(session, request, await run_sync(session.worktree.read_status))
    changed_evidence = await run_sync(revalidation.list_changed_evidence, session)
    if changed_evidence and (state.candidate or not revalidation.is_next_step_writing(state, request)):
        adopt_hint = hints.suggest_adopt(session.run, "regenerate the evidence")
        raise Refused(f"evidence is missing, modified or not passing: {format_list(changed_evidence)}", adopt_hint)
    subject = replace(request.subject, candidate=facts.head)
    decision = replace(create_decision(state, request, user), subject=subject, void=tuple(changed_evidence))
    await require_passing_policies(session, request, facts, decision)
    return decision


async def require_passing_policies(
    session: Session, request: HumanRequested, facts: Facts, decision: DecisionRecorded
) -> None:
    """Raise Refused if a policy or a missing check blocks `decision`.

    Policies are evaluated as if `decision` were already recorded, because a policy may require this approval.
    """
    state = session.state
    simulated_decision = Decision(request, state.updated_at, decision, state.updated_at, "", len(state.attempts))
    simulated_state = replace(state, decisions=(*state.decisions, simulated_decision))
    policy_results = (
        [] if request.resume_at else gates.evaluate_policies(simulated_state, facts, "transition", request.transition)
    )
    unverified_steps = evidence.list_unverified_steps(state, facts.dismissed) if request.is_final else []
    if policy_results:
        await session.append_events(*policy_results)
    reasons = [f"the candidate has not passed {step.id}" for step in unverified_steps]
    reasons += gates.format_refusals(
        [*gates.filter_refusals(policy_results), *list_repeated_refusals(simulated_state, facts, request)]
    )
    if reasons:
        suggestions = list(hints.list_prerequisites(state, facts, request))
        if state.candidate or request.is_final:
            suggestions.append(hints.suggest_adopt(state.id))
        suggestions.append(hints.suggest_reject(state.id))
        raise Refused("the approval is refused: " + "\n".join(reasons), *suggestions)

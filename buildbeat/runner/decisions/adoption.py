"""`resume --adopt`: a user's commit becomes the candidate and goes through scope validation, checks and review."""

from anyio.to_thread import run_sync
from msgspec.structs import replace

from buildbeat.common.errors import BadInput, Refused
from buildbeat.git.repository import get_tree_id, is_ancestor, list_changed_paths, resolve_commit
from buildbeat.kernel.events import CandidatePinned
from buildbeat.kernel.run import gates, hints
from buildbeat.kernel.run.actions import request_decision
from buildbeat.kernel.run.facts import Facts
from buildbeat.kernel.run.state import RunState
from buildbeat.kernel.scope import format_list
from buildbeat.runner.candidate.validation import list_submodule_flags, validate_tree
from buildbeat.runner.decisions import revalidation
from buildbeat.runner.decisions.approval import DecisionHandler, create_decision, get_pending_request, record_decision
from buildbeat.runner.session import Session
from buildbeat.runner.user import User


def create_adoption_handler(user: User, revision: str) -> DecisionHandler:
    """Return a handler that adopts `revision`. It is resolved in the Run's worktree, so HEAD is that worktree's."""

    async def handle_decision(session: Session) -> None:
        facts = await run_sync(session.read_facts)
        revalidation.require_same_artifacts(session, facts)
        _enforce_skipped_step_policies(session.state, facts)
        pinned_event, flags = await run_sync(_validate_commit, session, revision)
        state = session.state
        changed_evidence = await run_sync(revalidation.list_changed_evidence, session)
        if state.request is None:  # a decision needs a request, and an interrupted Run has none
            await session.append_events(
                *request_decision(state, facts, f"resume-{state.position}", "boundary", ["adopting a commit"]).events
            )
        await run_sync(move_worktree, session, pinned_event.candidate)
        decision = replace(
            create_decision(state, get_pending_request(session.state), user),
            subject=state.create_subject(pinned_event.candidate),
            adopted=pinned_event.candidate,
            resume_at=get_first_evaluation_step(state),
            void=tuple(changed_evidence),
            flags=tuple(flags),
        )
        if pinned_event.candidate == state.head:
            await record_decision(session, user, decision)
        else:
            await record_decision(session, user, pinned_event, decision)

    return handle_decision


def get_first_evaluation_step(state: RunState) -> str:
    steps = state.rules.list_evaluation_steps()
    return steps[0].id if steps else state.rules.workflow.terminal[0]


def _enforce_skipped_step_policies(state: RunState, facts: Facts) -> None:
    """Apply the `pre` policies, such as plan acceptance, of the write steps that the adopted commit replaces."""
    steps = state.rules.list_steps_from(state.rules.entry)
    skipped_steps = [step for step in steps if step.kind == "write" and not state.list_attempts(step.id)]
    results = [result for step in skipped_steps for result in gates.evaluate_policies(state, facts, "pre", step.id)]
    if refusals := gates.filter_refusals(results):
        unaccepted_names = [name for name in facts.artifacts if not facts.is_accepted(name)]
        suggestions = [hints.suggest_accept(state.work, unaccepted_names)] if unaccepted_names else []
        raise Refused("\n".join(gates.format_refusals(refusals)), *suggestions)


def _validate_commit(session: Session, revision: str) -> tuple[CandidatePinned, list[str]]:
    """Return the event that pins `revision` as the candidate, and its flags. Raise if it cannot be adopted."""
    state = session.state
    worktree = session.worktree
    worktree.clear_unexpected_skip_flags()
    revalidation.require_clean(session, worktree.read_status())
    commit = resolve_commit(worktree.path, revision)
    if not commit:
        raise BadInput(f"cannot adopt {revision}: there is no such commit")
    if not is_ancestor(worktree.root, state.base, commit):
        raise Refused(f"{commit[:12]} is not a descendant of the Run's base, {state.base[:12]}")
    tree = get_tree_id(worktree.root, commit)
    validation = validate_tree(worktree, state, tree, commit)
    if validation.out_of_scope:
        raise Refused(f"{commit[:12]} changes paths that are out of scope: {format_list(validation.out_of_scope)}")
    if validation.conflicts:
        raise Refused(f"{commit[:12]} contains conflict markers in {format_list(validation.conflicts)}")
    requires_changes = state.candidate or any(
        step.kind == "write" for step in state.rules.list_steps_from(state.rules.entry)
    )
    if requires_changes and not validation.changed:
        raise Refused(f"{commit[:12]} has no changes from the base; commit in {worktree.path} first")
    flags = list_submodule_flags(worktree, validation)
    return CandidatePinned(state.id, validation.base, commit, tree, adopted=True), flags


def move_worktree(session: Session, commit: str) -> None:
    """Reset the worktree to `commit`, after creating a backup ref for each commit that would become unreachable."""
    worktree = session.worktree
    worktree_status = worktree.read_status()
    tip = worktree.get_branch_tip()
    for previous_commit in {session.state.head, worktree_status.head, tip or commit}:
        if not is_ancestor(worktree.root, previous_commit, commit):
            worktree.create_backup_ref("before-adopting", previous_commit)
    if (worktree_status.head, worktree_status.branch) != (commit, worktree.branch):
        worktree.reset_to_commit(commit)
    worktree.remove_bytecode(list_changed_paths(worktree.root, session.state.head, commit))

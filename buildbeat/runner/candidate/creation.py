"""Creates the next candidate from a step's changes in the worktree, or returns why they cannot be one."""

from anyio.to_thread import run_sync
from msgspec import Struct

from buildbeat.git.repository import is_ancestor
from buildbeat.git.status import WorktreeStatus
from buildbeat.kernel.events import CandidatePinned
from buildbeat.kernel.scope import filter_outside_step, format_list
from buildbeat.runner.attempt.context import AttemptContext
from buildbeat.runner.attempt.results import CandidateResult, Failure
from buildbeat.runner.candidate.card_status import list_backlog_flags, restore_status_cell
from buildbeat.runner.candidate.commit import commit_staged_changes
from buildbeat.runner.candidate.validation import TreeValidation, list_submodule_flags, validate_tree


class _Proposal(Struct, frozen=True):
    """A tree that becomes the candidate unless it has a `failure`."""

    tree: str
    validation: TreeValidation
    failure: Failure | None


def restore_run_branch(context: AttemptContext) -> tuple[WorktreeStatus, CandidateResult]:
    """Attach HEAD to the Run's branch. A moved HEAD is kept only if it adds the worker's own commits to the Run's."""
    worktree = context.worktree
    state = context.state
    worktree.clear_unexpected_skip_flags()
    status = worktree.read_status()
    if status.branch != worktree.branch:
        tip = worktree.get_branch_tip() or state.head
        if not (is_ancestor(worktree.root, tip, status.head) and worktree.has_local_commits_only(tip, status.head)):
            return _reset_branch(context, tip, f"it left the branch {worktree.branch} for {status.branch}")
        worktree.attach_head(status.head)
    if worktree.is_ancestor(state.head, status.head):
        return status, CandidateResult()
    if not is_ancestor(worktree.root, state.base, status.head):
        return _reset_branch(context, state.head, "it moved the branch off the Run's base")
    backup_ref = worktree.create_backup_ref(context.name, state.head)
    flag = f"{context.step.id} rewrote the history; the earlier candidate is kept at {backup_ref}"
    return status, CandidateResult(flags=(flag,))


async def create_candidate(context: AttemptContext, status: WorktreeStatus) -> CandidateResult:
    """Check the scope, commit through the user's hooks, and pin the resulting commit."""
    worktree = context.worktree
    if problem := await run_sync(_find_uncommittable_change, status):
        return CandidateResult(failure=Failure.from_violation("strayed", problem))
    head = status.head
    merge_heads = worktree.list_merge_heads()
    tree = await run_sync(lambda: worktree.stage_all() if status.is_dirty else worktree.get_tree_id(head))
    proposal = await run_sync(_create_proposal, context, tree, head, *merge_heads)
    if not proposal.failure and await run_sync(restore_status_cell, context, proposal.validation):
        status = await run_sync(worktree.read_status)
        tree = await run_sync(worktree.stage_all)
        proposal = await run_sync(_create_proposal, context, tree, head, *merge_heads)
    if not proposal.failure and (status.is_dirty or merge_heads):
        commit = await commit_staged_changes(context)
        if commit.failure:
            return CandidateResult(failure=commit.failure, tree=commit.restaged_tree or tree)
        head = commit.head
        tree = await run_sync(worktree.get_tree_id, head)
        if tree != proposal.tree:  # a hook changed files
            proposal = await run_sync(_create_proposal, context, tree, head)
    if proposal.failure or head == context.state.head:
        return CandidateResult(failure=proposal.failure, tree=tree)
    validation = proposal.validation
    flags = await run_sync(list_submodule_flags, worktree, validation)
    flags += list_backlog_flags(context.state.backlog, validation)
    pin = CandidatePinned(context.state.id, validation.base, head, tree)
    return CandidateResult(tree=tree, pin=pin, flags=tuple(flags))


def _reset_branch(context: AttemptContext, commit: str, problem: str) -> tuple[WorktreeStatus, CandidateResult]:
    if backup := context.session.backup_and_reset(context.name, commit):
        problem += f"; its changes are kept at {backup}"
    return context.worktree.read_status(), CandidateResult(failure=Failure.from_violation("strayed", problem))


def _find_uncommittable_change(status: WorktreeStatus) -> str | None:
    if status.repositories:
        return f"it left a Git repository of its own, which cannot be committed: {status.repositories[0]}"
    if status.edited_modules:
        return f"it left edits inside a submodule, which cannot be committed here: {format_list(status.edited_modules)}"
    return None


def _create_proposal(context: AttemptContext, tree: str, *heads: str) -> _Proposal:
    validation = validate_tree(context.worktree, context.state, tree, *heads)
    context.worktree.remove_bytecode(validation.new)
    return _Proposal(tree, validation, _find_violation(context, validation))


def _find_violation(context: AttemptContext, validation: TreeValidation) -> Failure | None:
    if paths := validation.out_of_scope or filter_outside_step(context.step, validation.new):
        return Failure.from_violation("scope", f"it changed paths that are out of scope: {format_list(paths)}")
    if validation.conflicts:
        problem = f"it left the conflicts of a merge unresolved in {format_list(validation.conflicts)}"
        return Failure.from_violation("strayed", problem)
    next_steps = context.state.rules.list_steps_from(context.step.id)[1:2]
    may_be_empty = context.step.writes_artifact or any(step.kind == "write" for step in next_steps)
    if not validation.changed and not may_be_empty:
        return Failure.from_violation("empty", "it left nothing changed from the base, so there is nothing to deliver")
    return None

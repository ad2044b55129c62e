"""Reads the worktree back after a worker, and enforces what each kind of step may change."""

from anyio.to_thread import run_sync
from msgspec.structs import replace

from buildbeat.common.files import replace_file
from buildbeat.common.newlines import matches_text_digest
from buildbeat.git.status import WorktreeStatus
from buildbeat.kernel.scope import format_list
from buildbeat.runner.attempt.context import WORKSPACE_ERRORS, AttemptContext
from buildbeat.runner.attempt.results import CandidateResult, Failure, WorkerOutput
from buildbeat.runner.candidate import tcr
from buildbeat.runner.candidate.creation import create_candidate, restore_run_branch
from buildbeat.runner.candidate.links import remove_unsafe_links
from buildbeat.store.works.work import ARTIFACTS, get_accepted_digests, read_artifacts, read_decisions


async def check_write_postconditions(context: AttemptContext, output: WorkerOutput) -> CandidateResult:
    """Create the next candidate, unless `output` is a failure or the worker broke a rule."""
    status, branch_result = await run_sync(restore_run_branch, context)
    failure = branch_result.failure
    flags = list(branch_result.flags)
    cycles = tcr.CycleCounts(commit_count=0, revert_count=0)
    try:
        cycles = await run_sync(tcr.collect_cycles, context, status.head)
        if not (output.failure or failure):
            failure = tcr.check_required_commits(context, cycles)
        if context.step.writes_artifact:
            flags += await run_sync(_copy_drafts, context)
            if not (output.failure or failure) and context.uses_built_in_prompt and context.step.id in ARTIFACTS:
                flags += await run_sync(_revert_planner_changes, context)
                failure = _check_draft_exists(context)
                status = await run_sync(context.worktree.read_status)
        result = CandidateResult(failure=failure)
        if not (output.failure or failure):
            status, link_flags = await run_sync(remove_unsafe_links, context, status)
            flags += link_flags
            result = await create_candidate(context, status)
    except WORKSPACE_ERRORS as error:  # `flags` may name the refs that hold undone changes
        result = CandidateResult(failure=failure, error=context.convert_error(error))
    return replace(
        result,
        flags=(*flags, *result.flags),
        tcr_commit_count=cycles.commit_count,
        tcr_revert_count=cycles.revert_count,
    )


async def check_read_postconditions(context: AttemptContext, output: WorkerOutput) -> CandidateResult:
    """Reset the worktree to the candidate. A passing check may rewrite the candidate once."""
    head = context.state.head
    status = await run_sync(context.worktree.read_status)
    is_head_moved = (status.head, status.branch) != (head, context.worktree.branch)
    result = CandidateResult()
    if not is_head_moved and not status.is_dirty:
        return result
    if is_head_moved or not context.step.may_write:
        result = CandidateResult(failure=create_readonly_failure(format_list(status.paths) or "HEAD"))
    elif not output.failure:
        result = await _commit_rewrite(context, status)
    failure = result.failure
    if result.is_rewrite or (failure and failure.violation == "hook"):  # the fixer gets what a hook refused
        return result
    try:
        backup = await run_sync(context.session.backup_and_reset, context.name, head)
    except WORKSPACE_ERRORS as error:
        return replace(result, error=context.convert_error(error))
    if not (failure and failure.violation):
        return result
    note = f"that is undone, and kept at {backup}" if backup else "that is undone"
    return replace(result, failure=replace(failure, problem=f"{failure.problem}; {note}"))


def create_readonly_failure(changed_paths: str) -> Failure:
    return Failure.from_violation("readonly", f"it may only read, but it changed {changed_paths}")


async def _commit_rewrite(context: AttemptContext, status: WorktreeStatus) -> CandidateResult:
    paths = format_list(status.changed)
    attempts = context.state.list_attempts(context.step.id)
    earlier_results = [attempt.result for attempt in attempts if attempt.is_completed and attempt.result]
    if earlier_results and earlier_results[-1].rewrote:
        problem = f"it rewrites tracked files each time that it runs: {paths}"
        return CandidateResult(failure=Failure.from_violation("rewrite", problem))
    result = replace(await create_candidate(context, status), tree=None)  # the check ran on the previous tree
    if result.pin is None:
        return result
    flag = f"{context.step.id} rewrote tracked files, which made a new candidate: {paths}"
    return replace(result, is_rewrite=True, flags=(*result.flags, flag))


def _copy_drafts(context: AttemptContext) -> list[str]:
    """Copy drafts to the main checkout for the user, and return flags. A draft replaces only an unaccepted draft."""
    state = context.state
    repo = context.session.repo
    artifacts = read_artifacts(repo, state.work)
    accepted_digests = get_accepted_digests(read_decisions(repo, state.work))
    flags = []
    for name in ARTIFACTS:
        path = repo.get_artifact_path(state.work, name)
        draft_path = context.worktree.path / repo.get_relative_path(path)
        if not draft_path.is_file():
            continue
        draft = draft_path.read_bytes()
        bound_digest = state.artifacts.get(name)
        if matches_text_digest(draft, bound_digest) or artifacts.get(name) == draft:
            continue
        if name in artifacts and (
            name != context.step.id
            or not matches_text_digest(artifacts[name], bound_digest)
            or matches_text_digest(artifacts[name], accepted_digests.get(name))
        ):
            path = path.with_suffix(".draft.md")
            flags.append(f"{name}.md is unchanged; the planner's version is in {repo.get_relative_path(path)}")
        replace_file(path, draft)
    return flags


def _revert_planner_changes(context: AttemptContext) -> list[str]:
    """Undo every change but the draft, the one file that the built-in prompt asks for. Return flags."""
    backup = context.session.backup_and_reset(context.name, context.state.head)
    return [f"{context.step.id} also changed other files; that is undone, and kept at {backup}"] if backup else []


def _check_draft_exists(context: AttemptContext) -> Failure | None:
    repo = context.session.repo
    path = repo.get_artifact_path(context.state.work, context.step.id)
    if path.is_file():
        return None
    return Failure.from_violation("empty", f"it did not write {repo.get_relative_path(path)}")

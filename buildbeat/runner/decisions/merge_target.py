"""`resume --merge-target`: the merge of the candidate and its target becomes the candidate, on the target's tip."""

from pathlib import Path
from typing import NoReturn

from anyio.to_thread import run_sync
from msgspec.structs import replace

from buildbeat.common.errors import Hint, Refused, create_hint
from buildbeat.git.merge.target_tips import TrialMerge, commit_trial_merge
from buildbeat.kernel.events import CandidatePinned, MergeChecked
from buildbeat.kernel.run import hints, merge_results
from buildbeat.kernel.scope import format_list
from buildbeat.runner.decisions import revalidation
from buildbeat.runner.decisions.adoption import get_first_evaluation_step, move_worktree
from buildbeat.runner.decisions.approval import DecisionHandler, create_decision, get_pending_request, record_decision
from buildbeat.runner.decisions.merge_cause import create_merge_cause
from buildbeat.runner.decisions.merge_verification import find_local_tips, find_merges
from buildbeat.runner.run_config import load_run_config
from buildbeat.runner.session import Session
from buildbeat.runner.user import User
from buildbeat.store.runs.merge_checks import select_current_checks


def create_merge_target_handler(user: User, config_path: Path | None) -> DecisionHandler:
    """Return a handler that merges the target into the candidate.

    A conflict or a failed check goes to the fixer, if one is configured. Any other merge goes to the checks.
    """

    async def handle_decision(session: Session) -> None:
        state = session.state
        root = session.repo.root
        request = get_pending_request(state)
        revalidation.require_same_artifacts(session, await run_sync(session.read_facts))
        merge, failed_check = await run_sync(_select_merge, session)
        await run_sync(_require_unmodified_worktree, session, merge)
        fix_step = state.rules.get_fix_step()
        config = await run_sync(load_run_config, session.repo, state, config_path)
        available_workers = config.workers.keys() - set(state.rules.idle_workers)
        has_fixer = fix_step is not None and state.rules.get_step(fix_step).worker in available_workers
        if merge.conflicts is not None and not has_fixer:
            await run_sync(_start_manual_merge, session, merge)
        needs_fixer = has_fixer and (merge.conflicts is not None or failed_check is not None)
        commit = await run_sync(commit_trial_merge, root, merge)
        decision = replace(
            create_decision(state, request, user),
            subject=state.create_subject(commit),
            adopted=commit,
            resume_at=fix_step if needs_fixer else get_first_evaluation_step(state),
            void=tuple(await run_sync(revalidation.list_changed_evidence, session)),
            cause=await run_sync(create_merge_cause, root, merge, failed_check) if needs_fixer else None,
        )
        await run_sync(move_worktree, session, commit)
        pinned_event = CandidatePinned(state.id, merge.tip.commit, commit, merge.tree, adopted=True)
        await record_decision(session, user, pinned_event, decision)

    return handle_decision


def _select_merge(session: Session) -> tuple[TrialMerge, MergeChecked | None]:
    """Return the merge to make and its failed check. Of two diverged tips, one that blocks the approval comes first."""
    state = session.state
    options = []
    for merge in find_merges(session, find_local_tips(session)):
        checks = select_current_checks(session.repo, state.merge_checks, state.head, merge.tip.commit, state.backlog)
        check = merge_results.find_failed_check(checks)
        options.append((merge, check if check and check.status == "failed" else None))
    if not options:
        reason = f"{state.target or 'its target'} has not moved" if state.candidate else "it has no candidate yet"
        raise Refused(f"there is nothing to merge into {state.id}: {reason}", create_hint("status", "--run", state.id))
    return max(options, key=lambda option: (option[0].conflicts is not None, option[1] is not None))


def _require_unmodified_worktree(session: Session, merge: TrialMerge) -> None:
    """The worktree may already be at the merge, if an earlier command was killed before it recorded that."""
    worktree = session.worktree
    worktree.clear_unexpected_skip_flags()
    worktree_status = worktree.read_status()
    revalidation.require_clean(session, worktree_status)
    if worktree_status.head != session.state.head and worktree.get_tree_id(worktree_status.head) != merge.tree:
        raise Refused(
            f"the worktree is at {worktree_status.head[:12]}, not at the candidate {session.state.head[:12]}",
            hints.suggest_adopt(session.run, "send it through scope, checks and review first"),
        )


def _start_manual_merge(session: Session, merge: TrialMerge) -> NoReturn:
    """Leave an unfinished `git merge` in the worktree for the user to resolve."""
    worktree = session.worktree
    worktree.remove_overlay()
    worktree.try_git("merge", "--no-commit", "--no-ff", merge.tip.commit)  # exits with 1 on conflicts
    git_argv = ("git", "-C", str(worktree.path))
    start_hints = (
        [] if worktree.list_merge_heads() else [Hint((*git_argv, "merge", merge.tip.commit[:12]), "start the merge")]
    )
    raise Refused(
        f"{session.run} has no fixer, so resolve the conflicts with {merge.tip.ref} in {worktree.path}: "
        f"{format_list(merge.conflicts or ())}",
        *start_hints,
        Hint((*git_argv, "commit", "--all", "--no-edit"), "once the conflicts are resolved"),
        hints.suggest_adopt(session.run, "send the result through scope, checks and review"),
        Hint((*git_argv, "merge", "--abort"), "or undo the merge"),
    )

"""Verifies, when a decision is made, that its artifacts, candidate and evidence have not changed."""

from buildbeat.common.errors import Hint, Refused
from buildbeat.git.status import WorktreeStatus
from buildbeat.kernel.events import HumanRequested
from buildbeat.kernel.run import approval, hints
from buildbeat.kernel.run.facts import Facts
from buildbeat.kernel.run.state import RunState
from buildbeat.kernel.scope import format_list
from buildbeat.runner.session import Session
from buildbeat.store.output.evidence import is_intact


def require_same_artifacts(session: Session, facts: Facts) -> None:
    """Raise Refused if an artifact differs from the version that the Run is bound to."""
    state = session.state
    repo = session.repo
    changed_names = approval.list_changed_artifacts(state, facts)
    if not changed_names:
        return
    unaccepted_names = [name for name in changed_names if name in facts.artifacts and not facts.is_accepted(name)]
    suggestions = [hints.suggest_accept(state.work, unaccepted_names)] if unaccepted_names else []
    work_directory = repo.get_work_directory(state.work)
    if not work_directory.is_dir():
        suggestions.append(Hint(("mkdir", "-p", str(work_directory))))
    elif approval.has_implementation_started(state) or not suggestions:
        suggestions.append(hints.suggest_new_run(state))
    for name in changed_names:
        bound_path = repo.get_bound_artifact_path(state.id, name)
        if bound_path.exists():
            restore_argv = ("cp", str(bound_path), str(repo.get_artifact_path(state.work, name)))
            suggestions.append(Hint(restore_argv, f"or overwrite {name}.md with the version that the Run used"))
    file_names = ", ".join(f"{name}.md" for name in changed_names)
    raise Refused(f"{file_names} changed since {state.id} was bound to it", *suggestions)


def is_next_step_writing(state: RunState, request: HumanRequested) -> bool:
    return not request.is_final and state.rules.get_step(request.step).kind == "write"


def require_same_candidate(session: Session, request: HumanRequested, worktree_status: WorktreeStatus) -> None:
    """Raise Refused if the worktree differs from the candidate. Only a write step may start with uncommitted edits."""
    state = session.state
    is_writing = is_next_step_writing(state, request)
    expected_commit = request.subject.candidate if is_writing else state.head
    # The user may have reset commits that never became the candidate.
    is_reset = is_writing and worktree_status.head == state.head
    if not is_reset and (worktree_status.head != expected_commit or request.subject.candidate != expected_commit):
        raise Refused(
            f"the candidate changed: the worktree is at {worktree_status.head[:12]}, not {expected_commit[:12]}",
            hints.suggest_adopt(state.id, "send it through scope, checks and review"),
        )
    if not is_writing:
        require_clean(session, worktree_status)


def require_clean(session: Session, worktree_status: WorktreeStatus) -> None:
    git_argv = ("git", "-C", str(session.worktree.path))
    if session.worktree.is_rebasing():
        raise Refused(
            "a rebase is in progress in the worktree",
            Hint((*git_argv, "add", "--all"), "once its conflicts are resolved"),
            Hint((*git_argv, "-c", "core.editor=true", "rebase", "--continue"), "once its conflicts are resolved"),
            hints.suggest_adopt(session.run, "send the result through scope, checks and review"),
            Hint((*git_argv, "rebase", "--abort"), "or abort the rebase"),
        )
    if worktree_status.edited_modules:
        stash_commands = (
            ("git", "-C", str(session.worktree.path / module), "stash", "-u")
            for module in worktree_status.edited_modules
        )
        raise Refused(
            f"submodules have uncommitted changes: {format_list(worktree_status.edited_modules)}",
            *(Hint(argv, "stash them, or commit and push them in the submodule") for argv in stash_commands),
        )
    if worktree_status.is_dirty:
        raise Refused(
            f"the worktree has uncommitted changes: {format_list(worktree_status.paths)}",
            Hint((*git_argv, "add", "--all")),
            Hint((*git_argv, "commit", "--message", "fix: edit by hand")),
            hints.suggest_adopt(session.run, "send them through scope, checks and review"),
            Hint((*git_argv, "stash", "--include-untracked"), "or stash them"),
        )


def list_changed_evidence(session: Session) -> list[str]:
    """Return the paths of the evidence files that are missing or no longer match their digests."""
    evidence = (item for attempt in session.state.attempts if not attempt.is_void for item in attempt.evidence)
    return [item.evidence_ref for item in evidence if not is_intact(session.repo.root, item)]

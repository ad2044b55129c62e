"""Creates or repairs a Run's worktree, resets it to the right commit and copies the Work's artifacts into it."""

from anyio.to_thread import run_sync

from buildbeat.common.files import replace_file
from buildbeat.common.newlines import matches_text_digest
from buildbeat.git.repository import get_tree_id
from buildbeat.git.worktree import provision
from buildbeat.git.worktree.worktree import format_ignore_rules
from buildbeat.kernel.events import CandidatePinned, WorkspaceBound
from buildbeat.kernel.run.state import RunState
from buildbeat.kernel.workflow import Step
from buildbeat.runner.session import Session
from buildbeat.store.locks import wait_for_lock
from buildbeat.store.runs.facts import list_artifact_names
from buildbeat.store.works.work import read_artifacts


async def ensure_worktree(session: Session, *, is_new_run: bool = False) -> None:
    """Create or repair the worktree. Unless `is_new_run`, a killed runner may have left a partial one."""
    await run_sync(_provision_worktree, session, is_new_run)
    state, worktree = session.state, session.worktree
    if not state.workspace:
        await session.append_events(
            WorkspaceBound(state.id, ".", worktree.branch, session.repo.get_relative_path(worktree.path), state.base)
        )
    if (head := state.created.head) and not state.candidate:
        await session.append_events(CandidatePinned(state.id, state.base, head, get_tree_id(worktree.root, head)))


def prepare_worktree(session: Session, step: Step) -> list[str]:
    """Apply the overlay and return flags. A writing `step` keeps existing changes; any other gets the candidate."""
    flags = [] if step.kind == "write" else _reset_to_candidate(session, step)
    session.worktree.apply_overlay(read_overlay_files(session))
    return flags


def read_overlay_files(session: Session) -> dict[str, bytes]:
    """Return the Work's artifacts as the Run is bound to them, by path. Every step sees them, committed or not."""
    state, repo = session.state, session.repo
    artifacts = read_artifacts(repo, state.work, [*state.artifacts, "env-facts"])
    for name, bound_digest in state.artifacts.items():
        current_content = artifacts.pop(name, b"")
        bound_path = repo.get_bound_artifact_path(state.id, name)
        bound_content = bound_path.read_bytes() if bound_path.exists() else None
        if matches_text_digest(current_content, bound_digest) and bound_content != current_content:
            replace_file(bound_path, current_content)
            bound_content = current_content
        if bound_content is not None:
            artifacts[name] = bound_content
    directory = repo.get_relative_path(repo.get_work_directory(state.work))
    files = {f"{directory}/.gitignore": format_ignore_rules(_list_overlay_names(state))}
    return files | {f"{directory}/{name}.md": content for name, content in artifacts.items()}


def _provision_worktree(session: Session, is_new_run: bool) -> None:
    state, worktree, repo = session.state, session.worktree, session.repo
    is_bound = bool(state.workspace) or state.is_repaired
    is_fresh = not (is_bound and worktree.path.exists())
    worktree.invalidate_status_cache()
    with wait_for_lock(repo, "worktrees"):
        if is_bound:
            provision.restore_worktree(worktree, state.candidate or state.created.head or state.base)
        else:
            if not is_new_run:
                provision.discard_worktree(worktree)
            provision.create_worktree(worktree, state.created.head or state.base)
        directory = repo.get_relative_path(repo.get_work_directory(state.work))
        overlay_paths = [f"{directory}/{name}" for name in _list_overlay_names(state)]
        provision.configure_worktree(worktree, overlay_paths, fresh=is_fresh)


def _list_overlay_names(state: RunState) -> list[str]:
    """The Work's directory gets its own .gitignore, since the project's could negate a rule in a parent directory."""
    return [*(f"{name}.md" for name in (*list_artifact_names(state.frozen), "env-facts")), ".gitignore"]


def _reset_to_candidate(session: Session, step: Step) -> list[str]:
    head = session.state.head
    status = session.worktree.read_status()
    if status.head == head and status.branch == session.worktree.branch and not status.is_dirty:
        return []
    backup = session.backup_and_reset(f"before-{step.id}", head)
    return [f"the worktree differed from the candidate before {step.id}; that is kept at {backup}"] if backup else []

"""Resets a worktree to a commit, after backing up everything that the reset would discard."""

import shutil
from pathlib import Path

from buildbeat.git.command import run_git
from buildbeat.git.repository import is_ancestor
from buildbeat.git.status import UNBORN, WorktreeStatus
from buildbeat.git.worktree.worktree import Worktree, get_fallback_identity


def backup_and_reset(worktree: Worktree, label: str, commit: str, backup_directory: Path) -> str:
    """Reset `worktree` to `commit`, and return a description of the backup locations.

    A ref cannot store a nested repository, so each one is moved into `backup_directory`.
    """
    locations: list[str] = []
    worktree.invalidate_status_cache()
    status = worktree.read_status()
    tip = worktree.get_branch_tip()
    if tip and not any(is_ancestor(worktree.root, tip, descendant) for descendant in (commit, status.head)):
        locations.append(worktree.create_backup_ref(label, tip))
    for _ in range(2):  # resetting .gitignore can reveal more untracked files
        locations += _backup_contents(worktree, label, status, commit, backup_directory)
        worktree.remove_untracked_files()
        worktree.reset_to_commit(commit)
        status = worktree.read_status()
        if not status.is_dirty:
            break
    return " and ".join(locations)


def _backup_contents(
    worktree: Worktree, label: str, status: WorktreeStatus, commit: str, backup_directory: Path
) -> list[str]:
    locations = []
    for repository in status.repositories:
        destination = backup_directory / repository
        destination.parent.mkdir(parents=True, exist_ok=True)
        locations.append(str(shutil.move(worktree.path / repository, _find_unused_path(destination))))
    for module in status.edited_modules:
        arguments = ("stash", "push", "--include-untracked", "--message", label)
        run_git(worktree.path / module, *arguments, env=get_fallback_identity())
        locations.append(f"the stash of {module}")
    if status.is_dirty:
        snapshot_commit = worktree.create_snapshot_commit(f"Back up uncommitted edits from {label}", status)
        locations.append(worktree.create_backup_ref(label, snapshot_commit))
    elif status.head not in (commit, UNBORN):
        locations.append(worktree.create_backup_ref(label, status.head))
    return locations


def _find_unused_path(path: Path) -> Path:
    while path.exists():
        path = path.with_name(f"{path.name}+")
    return path

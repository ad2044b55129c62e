"""Sets up a Run's worktree for its workers. Nothing that setup creates is ever committed."""

import os
from collections import Counter
from contextlib import suppress

import anyio
import msgspec
from anyio.to_thread import run_sync
from msgspec import Struct

from buildbeat.common.files import replace_file
from buildbeat.git.command import split_fields
from buildbeat.git.main_checkout import list_included_files
from buildbeat.git.repository import list_changed_paths
from buildbeat.git.status import WorktreeStatus
from buildbeat.git.worktree.worktree import Worktree
from buildbeat.runner.attempt.context import AttemptContext, ExecutionResult
from buildbeat.runner.attempt.results import SetupResult
from buildbeat.runner.workspace.git_isolation import isolate_git_state
from buildbeat.runner.workspace.setup_command import (
    SUBMODULE_COMMAND,
    copy_included_files,
    create_setup_failure,
    run_setup_commands,
)
from buildbeat.runner.workspace.setup_inputs import can_affect_setup
from buildbeat.runner.workspace.trust import get_trusted_commit

#: A new directory with more files than this is ignored as a whole, so that later additions to it are too.
_MAX_LISTED_FILES = 100


class _CompletedSetup(Struct, frozen=True):
    lines: tuple[str, ...]
    commit: str


async def set_up_worktree(context: AttemptContext) -> SetupResult:
    """Run setup before the first worker, and before a writing step if its commands or input files have changed.

    A failure without credentials does not stop the step: its worker may be the one that fixes the manifest, and the
    next check reports the failure if it remains.
    """
    worktree = context.worktree
    lines = context.resources.config.setup
    if (worktree.path / ".gitmodules").is_file():
        lines = (SUBMODULE_COMMAND, *lines)
    current = _CompletedSetup(lines, context.state.head)
    record_path = worktree.metadata_directory / "setup.json"
    previous = None
    with suppress(FileNotFoundError, msgspec.DecodeError):
        previous = msgspec.json.decode(record_path.read_bytes(), type=_CompletedSetup)
    if previous and (context.step.kind == "review" or not await run_sync(_is_outdated, worktree, previous, current)):
        return SetupResult()
    if previous is None:
        await run_sync(_copy_included_files, worktree)
    flags: tuple[str, ...] = ()
    if lines:
        is_unmodified = not record_path.exists() and await run_sync(_is_at_trusted_commit, context)
        has_credentials = is_unmodified or context.has_setup_credentials
        flags = await run_sync(_record_existing_paths, worktree)
        execution = await _run_and_ignore_output(context, lines, has_credentials)
        if execution.exit_status.code != 0:
            if has_credentials:
                return SetupResult(failure=create_setup_failure(context, execution, has_credentials=True), flags=flags)
            current = _CompletedSetup((), current.commit)
    replace_file(record_path, msgspec.json.encode(current), durable=False)
    return SetupResult(flags=flags)


def _is_at_trusted_commit(context: AttemptContext) -> bool:
    status = context.worktree.read_status()
    if context.is_attended or status.is_dirty:
        return False
    return status.head == get_trusted_commit(context.worktree.root, context.state)


def _is_outdated(worktree: Worktree, previous: _CompletedSetup, current: _CompletedSetup) -> bool:
    if previous == current or not (previous.lines or current.lines):
        return False
    if previous.lines != current.lines:
        return True
    changes = list_changed_paths(worktree.root, previous.commit, current.commit)
    submodules = {path for path in changes if (worktree.path / path / ".git").exists()}
    return can_affect_setup(changes, current.lines, submodules)


def _copy_included_files(worktree: Worktree) -> None:
    if paths := [path for path in list_included_files(worktree.root) if not os.path.lexists(worktree.path / path)]:
        worktree.exclude_paths(paths)
        copy_included_files(worktree.root, worktree.path, paths)


async def _run_and_ignore_output(
    context: AttemptContext, lines: tuple[str, ...], has_credentials: bool
) -> ExecutionResult:
    try:
        async with isolate_git_state(context, is_setup=True):
            return await run_setup_commands(context, lines, has_credentials=has_credentials)
    finally:
        with anyio.CancelScope(shield=True):
            await run_sync(_ignore_output, context.worktree)


def _record_existing_paths(worktree: Worktree) -> tuple[str, ...]:
    """Return flags. If a record exists, the runner was killed during setup, so later changes have no known author."""
    status = worktree.read_status()
    record_path = worktree.metadata_directory / "before-setup"
    if not record_path.exists():
        replace_file(record_path, os.fsencode("\0".join((*status.paths, *status.ignored_paths))), durable=False)
    elif status.is_dirty:
        backup_commit = worktree.create_snapshot_commit("Edits kept from a setup", status)
        backup_ref = worktree.create_backup_ref("before-setup", backup_commit)
        return (f"changes since an interrupted setup count as its output; a copy is at {backup_ref}",)
    return ()


def _ignore_output(worktree: Worktree) -> None:
    """Restore the tracked files that setup rewrote, and exclude the files that it created from commits."""
    record_path = worktree.metadata_directory / "before-setup"
    status = worktree.read_status()
    existing_paths = set(split_fields(os.fsdecode(record_path.read_bytes())))
    if rewritten_paths := [path for path in status.changed if path not in existing_paths]:
        worktree.run_git("restore", "--source=HEAD", "--staged", "--worktree", "--", *rewritten_paths)
    # What the project ignores today stays out even if a worker rewrites .gitignore.
    ignored_paths = [path for path in status.ignored_paths if path not in existing_paths]
    worktree.exclude_paths([*ignored_paths, *_list_created_paths(worktree, existing_paths, status)])
    record_path.unlink()


def _list_created_paths(worktree: Worktree, existing_paths: set[str], status: WorktreeStatus) -> set[str]:
    created_paths = [path for path in status.untracked if path not in existing_paths]
    if not created_paths:
        return set()
    listing = worktree.run_git(
        "ls-files", "-z", "--others", "--exclude-standard", "--directory", "--no-empty-directory"
    )
    directories = [
        name
        for name in split_fields(listing)
        if name.endswith("/") and not any(path.startswith(name) for path in existing_paths)
    ]
    parents = {path: next((name for name in directories if path.startswith(name)), path) for path in created_paths}
    file_counts = Counter(parents.values())
    return {
        parent if file_counts[parent] > _MAX_LISTED_FILES or "node_modules" in parent else path
        for path, parent in parents.items()
    }

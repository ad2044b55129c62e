"""Brings a verification checkout to the state of a fresh clone of one commit after setup.

Setup's output is reused only if all of these hold:
- the setup commands and the included files are the same;
- no file on which setup depends differs between the two commits;
- no command has changed or deleted any part of the output;
- no worker wrote the tree that it was installed from, or the same Run installed it.
"""

import os
from collections.abc import Sequence

import msgspec
from anyio.to_thread import run_sync
from msgspec import Struct
from msgspec.structs import replace

from buildbeat.common.files import replace_file
from buildbeat.common.record import compute_digest
from buildbeat.git.command import GitFailed
from buildbeat.git.main_checkout import list_included_files
from buildbeat.git.repository import list_changed_paths
from buildbeat.runner.attempt.context import AttemptContext, ExecutionResult
from buildbeat.runner.attempt.launch import get_git_directories
from buildbeat.runner.attempt.results import Failure
from buildbeat.runner.verification.pool import SetupRecord, Slot
from buildbeat.runner.verification.untracked import Inventory, create_inventory, remove_path, restore_inventory
from buildbeat.runner.workspace.setup_command import (
    SUBMODULE_COMMAND,
    copy_included_files,
    create_setup_failure,
    run_setup_commands,
)
from buildbeat.runner.workspace.setup_inputs import AccessTracker, can_affect_setup
from buildbeat.runner.workspace.worktree import read_overlay_files


class _SetupFailure(Struct, frozen=True):
    execution: ExecutionResult
    has_credentials: bool
    #: As in `SetupRecord`, up to the failure.
    read_paths: frozenset[str] | None = frozenset()


async def prepare_checkout(
    context: AttemptContext, slot: Slot, commit: str, trusted_commit: str, overlay_tree: str | None = None
) -> SetupRecord | Failure:
    """Check out `commit` in `slot`, and return the record of its setup or the failure of that setup.

    The tracked files end up as those of `overlay_tree` if it is given, but setup sees those of `commit`.
    """
    preparer = await run_sync(_CheckoutPreparer, context, slot, trusted_commit)
    outcome = await preparer.ensure_setup(commit)
    if isinstance(outcome, _SetupFailure):
        return create_setup_failure(context, outcome.execution, has_credentials=outcome.has_credentials)
    await run_sync(preparer.finish_checkout, commit, overlay_tree)
    return outcome


class _CheckoutPreparer:
    def __init__(self, context: AttemptContext, slot: Slot, trusted_commit: str) -> None:
        self._context = context
        self._slot = slot
        self._checkout = slot.checkout
        self._trusted_commit = trusted_commit
        self._lines = context.resources.config.setup
        self._included_paths = list_included_files(slot.checkout.root)
        statuses = [(path, os.lstat(slot.checkout.root / path)) for path in self._included_paths]
        stamps = [(path, status.st_size, status.st_mtime_ns) for path, status in statuses]
        self._key = compute_digest(ascii((self._lines, stamps)).encode())

    async def ensure_setup(self, commit: str) -> SetupRecord | _SetupFailure:
        record = self._slot.read_setup_record()
        if record is not None and await run_sync(self._try_reuse, record, commit):
            return record
        # Installing from the trusted commit gives output that later Runs can reuse.
        previous_read_paths = record.read_paths if record and record.key == self._key else frozenset()
        if not await run_sync(self._has_changed_inputs, self._trusted_commit, commit, previous_read_paths):
            outcome = await self._run_setup(self._trusted_commit)
            if isinstance(outcome, _SetupFailure):
                # `commit` may fix the file on which setup failed.
                if not await run_sync(self._has_changed_inputs, self._trusted_commit, commit, outcome.read_paths):
                    return outcome
            elif await run_sync(self._try_reuse, outcome, commit):
                return outcome
        return await self._run_setup(commit)

    def finish_checkout(self, commit: str, overlay_tree: str | None) -> None:
        if overlay_tree:
            self._checkout.switch_files(overlay_tree)
            if self._context.step.kind == "check":  # it may require that the files equal HEAD
                commit = self._checkout.copy_commit(commit, overlay_tree)
        work_files = read_overlay_files(self._context.session)
        self._write_git_directory(commit, [*work_files, *self._included_paths])
        self._checkout.hide_modifications([name for name in work_files if os.path.lexists(self._checkout.path / name)])
        for name, content in work_files.items():
            path = self._checkout.path / name
            if path.parent.resolve() == path.parent:  # a link in the commit must not redirect the write
                replace_file(path, content, durable=False)

    def _try_reuse(self, record: SetupRecord, commit: str) -> bool:
        """Switch to `commit` and remove what earlier commands left. Return False if setup has to run again."""
        owner = self._context.session.owner_id
        if record.key != self._key or record.owner not in (None, owner):
            return False
        last_owner_path = self._slot.directory / "last-owner"
        try:
            if self._has_changed_inputs(record.commit, commit, record.read_paths):
                return False
            inventory = msgspec.msgpack.decode((self._slot.directory / "inventory").read_bytes(), type=Inventory)
            is_same_owner = last_owner_path.exists() and last_owner_path.read_bytes() == owner.encode()
            self._checkout.switch_files(commit)
            is_intact = restore_inventory(self._checkout, inventory, should_keep_bytecode=is_same_owner)
        except (GitFailed, OSError, msgspec.DecodeError):
            return False  # the slot is only a cache: rebuilding it repairs the damage, or raises the error again
        last_owner_path.write_bytes(owner.encode())
        return is_intact

    def _has_changed_inputs(self, old_commit: str, new_commit: str, read_paths: frozenset[str] | None) -> bool:
        changes = list_changed_paths(self._checkout.root, old_commit, new_commit) if old_commit != new_commit else {}
        if self._lines:
            return can_affect_setup(changes, self._lines, read_paths)
        return any(path.endswith((".gitattributes", ".gitmodules")) or path in (read_paths or ()) for path in changes)

    async def _run_setup(self, commit: str) -> SetupRecord | _SetupFailure:
        is_trusted = commit == self._trusted_commit
        has_credentials = is_trusted or self._context.has_setup_credentials
        submodules = await run_sync(self._create_checkout, commit)
        if submodules:
            # Cloning runs no code of the commit, so only a changed URL withholds the credentials.
            changes = await run_sync(list_changed_paths, self._checkout.root, self._trusted_commit, commit)
            if failure := await self._run_lines([SUBMODULE_COMMAND], has_credentials or ".gitmodules" not in changes):
                return failure
        read_paths: frozenset[str] | None = frozenset()
        rewritten_paths: tuple[str, ...] = ()
        if self._lines:
            tracker = await run_sync(self._track_reads)
            failure = await self._run_lines(self._lines, has_credentials)
            read_paths = await run_sync(tracker.list_read_paths)
            if failure:
                return replace(failure, read_paths=read_paths)
            rewritten_paths = tuple(await run_sync(self._checkout.list_modified_paths))
        owner = None if is_trusted else self._context.session.owner_id
        input_paths = None if read_paths is None else read_paths.union(submodules)
        record = SetupRecord(self._key, commit, owner, input_paths, rewritten_paths)
        await run_sync(self._store_setup, record)
        return record

    async def _run_lines(self, lines: Sequence[str], has_credentials: bool) -> _SetupFailure | None:
        execution = await run_setup_commands(self._context, lines, has_credentials=has_credentials)
        return None if execution.exit_status.code == 0 else _SetupFailure(execution, has_credentials)

    def _create_checkout(self, commit: str) -> list[str]:
        """Return the paths of the submodules of `commit`."""
        self._slot.clear()
        self._checkout.switch_files(commit)
        copy_included_files(self._checkout.root, self._checkout.path, self._included_paths)
        submodules = self._checkout.list_submodules()
        if submodules or self._lines:
            self._write_git_directory(commit, self._included_paths)
        return submodules

    def _track_reads(self) -> AccessTracker:
        self._checkout.postdate_index()
        return AccessTracker(self._checkout.path, self._checkout.list_tracked_paths(), self._slot.directory / "probe")

    def _store_setup(self, record: SetupRecord) -> None:
        if record.rewritten_paths:
            self._checkout.switch_files(record.commit)
        inventory = create_inventory(self._checkout)
        replace_file(self._slot.directory / "inventory", msgspec.msgpack.encode(inventory), durable=False)
        self._slot.write_setup_record(record)

    def _write_git_directory(self, commit: str, ignored_paths: Sequence[str]) -> None:
        git_directory = self._checkout.path / ".git"
        if git_directory.is_symlink() or not git_directory.is_dir():
            remove_path(git_directory)
        for path in git_directory.glob("*"):
            if path.name != "modules":
                remove_path(path)
        state = self._context.state
        branches = [self._context.worktree.branch, *([state.target] if state.target else [])]
        self._checkout.write_git_directory(get_git_directories(self._context).common, commit, branches, ignored_paths)

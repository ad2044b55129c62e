"""Runs a review in a verification checkout that has the candidate's code and the base's reviewer configuration.

The checkout is outside the main checkout and has nothing that a builder left in the worktree. The worktree is not
modified, so a crash leaves nothing to undo.
"""

import filecmp
import os
import shlex
import stat
import subprocess
from pathlib import Path

import anyio
from anyio.to_thread import run_sync
from msgspec import Struct
from msgspec.structs import replace

from buildbeat.agents import load_profile
from buildbeat.common.files import replace_file
from buildbeat.execution.local import sandbox
from buildbeat.git.command import run_git
from buildbeat.git.repository import list_changed_paths
from buildbeat.git.snapshot import BlobStore, read_snapshot, write_tree
from buildbeat.kernel.scope import format_list
from buildbeat.runner.attempt.context import AttemptContext
from buildbeat.runner.attempt.launch import WorkerCommand, build_sandbox_policy, is_sandboxed
from buildbeat.runner.attempt.postconditions import check_read_postconditions, create_readonly_failure
from buildbeat.runner.attempt.results import CandidateResult, Failure, PhaseResults, SetupResult, WorkerOutput
from buildbeat.runner.attempt.worker import run_worker
from buildbeat.runner.verification.pool import Slot
from buildbeat.runner.verification.preparation import prepare_checkout
from buildbeat.runner.verification.reviewer_configuration import ReviewerConfiguration, find_reviewer_configuration
from buildbeat.runner.verification.untracked import remove_path
from buildbeat.runner.workspace.trust import get_trusted_commit

#: Claude Code reads this file from the main checkout in every worktree. It can select the provider.
_LOCAL_SETTINGS_PATH = ".claude/settings.local.json"
#: Claude Code loads these from every directory above the checkout.
_INHERITED_INSTRUCTIONS = ("CLAUDE.md", "CLAUDE.local.md", ".claude/CLAUDE.md", ".claude/rules")
_PROBE_TIMEOUT_SECONDS = 60
_USAGE_ERROR_STATUS = 2


class _ConfigurationOverlay(Struct, frozen=True):
    configuration: ReviewerConfiguration
    #: The configuration files that the candidate changes.
    paths: tuple[str, ...]
    #: The candidate's tree with the base's versions of `paths`, or None if `paths` is empty.
    tree: str | None


async def run_review(context: AttemptContext, slot: Slot, command: WorkerCommand) -> PhaseResults:
    if problem := _check_shared_directories(slot.checkout.path):
        return PhaseResults(setup=SetupResult(failure=Failure.from_infrastructure(problem)))
    overlay = await run_sync(_create_overlay, context, command)
    context = replace(context, base_version_paths=overlay.paths)
    if failure := await _prepare_review_checkout(context, slot, command, overlay):
        return PhaseResults(setup=SetupResult(failure=failure))
    # A sandboxed reviewer cannot write to the checkout.
    initial_changes = None if is_sandboxed(context) else await run_sync(_list_changes, context, slot)

    async def reject_writes(output: WorkerOutput) -> CandidateResult:
        if initial_changes is None:
            return CandidateResult()
        changes = await run_sync(_list_changes, context, slot) - initial_changes
        # OpenCode rewrites its own settings when it starts.
        paths = sorted(path for path in changes if not overlay.configuration.contains_path(path))
        worktree_result = await check_read_postconditions(replace(context, slot=None), output)
        if worktree_result.failure or not paths:
            return worktree_result
        return CandidateResult(failure=create_readonly_failure(format_list(paths)))

    return await run_worker(context, command, SetupResult(), reject_writes)


async def _prepare_review_checkout(
    context: AttemptContext, slot: Slot, command: WorkerCommand, overlay: _ConfigurationOverlay
) -> Failure | None:
    trusted_commit = await run_sync(get_trusted_commit, context.worktree.root, context.state)
    record = await prepare_checkout(context, slot, context.state.head, trusted_commit, overlay.tree)
    if isinstance(record, Failure):
        return record
    if record.commit != context.state.base:
        await run_sync(_remove_generated_configuration, slot, overlay.configuration)
    await run_sync(_add_user_configuration, slot)
    problem = await _probe_agent_sandbox(context, command)
    return Failure.from_infrastructure(context.sanitize_text(problem), "failed") if problem else None


def _create_overlay(context: AttemptContext, command: WorkerCommand) -> _ConfigurationOverlay:
    root, state, worker = context.worktree.root, context.state, context.worker
    base_files = read_snapshot(root, state.base)
    command_line = "" if worker.agent else command.format_command(worker).replace(f"{context.directory}/", "")
    arguments = [argument.rpartition("=")[2].strip("\"'") for argument in worker.argv] if worker.agent else []
    configuration = find_reviewer_configuration(base_files, BlobStore(root), command_line, arguments)
    paths = tuple(filter(configuration.contains_path, list_changed_paths(root, state.base, state.head)))
    tree = write_tree(root, state.head, {path: base_files.get(path) for path in paths}) if paths else None
    return _ConfigurationOverlay(configuration, paths, tree)


def _check_shared_directories(checkout_path: Path) -> str | None:
    """Any worker can write to a temporary directory above the checkout."""
    shared_directories = (parent for parent in checkout_path.parents if parent.stat().st_mode & stat.S_IWOTH)
    paths = [str(directory / name) for directory in shared_directories for name in _INHERITED_INSTRUCTIONS]
    if existing_paths := list(filter(os.path.lexists, paths)):
        return f"the reviewer would load {format_list(existing_paths)}, which any worker can write; move that elsewhere"
    return None


def _remove_generated_configuration(slot: Slot, configuration: ReviewerConfiguration) -> None:
    """Setup ran the candidate's install scripts, so only an unchanged copy of the user's own file may stay."""
    checkout = slot.checkout
    for name in filter(configuration.contains_path, checkout.list_untracked_files(with_ignored=True)):
        path, original = checkout.path / name, checkout.root / name
        if path.is_symlink() or not (
            path.is_file() and original.is_file() and filecmp.cmp(path, original, shallow=False)
        ):
            remove_path(path)


def _add_user_configuration(slot: Slot) -> None:
    checkout = slot.checkout
    replace_file(checkout.path.parent / ".env", b"", durable=False)  # ends the upward search for `.env`
    source, target = checkout.root / _LOCAL_SETTINGS_PATH, checkout.path / _LOCAL_SETTINGS_PATH
    if not source.is_file() or os.path.lexists(target) or target.parent.resolve() != target.parent:
        return
    # A tracked file is not the user's own: the main checkout may have the candidate checked out.
    if not run_git(checkout.root, "ls-files", "--", _LOCAL_SETTINGS_PATH):
        replace_file(target, source.read_bytes(), durable=False)


async def _probe_agent_sandbox(context: AttemptContext, command: WorkerCommand) -> str | None:
    """Return the problem if the agent's own sandbox cannot start. The agent would still answer, and exit with 0."""
    probe = load_profile(context.worker.agent).build_sandbox_probe(context.worker) if context.worker.agent else ()
    if not probe:
        return None
    argv = await run_sync(
        lambda: sandbox.wrap_command(probe, build_sandbox_policy(context)) if is_sandboxed(context) else probe
    )
    cause = f"it did not exit within {_PROBE_TIMEOUT_SECONDS} s"
    with anyio.move_on_after(_PROBE_TIMEOUT_SECONDS):
        result = await anyio.run_process(
            argv, stdin=subprocess.DEVNULL, cwd=context.directory, env=command.env, check=False
        )
        # A version without the probe's options rejects them. Its failed reads still stop the review.
        if result.returncode in (0, _USAGE_ERROR_STATUS):
            return None
        cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2][:500]
    return (
        f"the sandbox of {context.worker.agent} cannot start, so the reviewer could read no file ({cause}); "
        f"allow user namespaces until `{shlex.join(probe)}` succeeds, or choose another reviewer"
    )


def _list_changes(context: AttemptContext, slot: Slot) -> set[str]:
    checkout, head_path = slot.checkout, slot.checkout.path / ".git/HEAD"
    changes = {*checkout.list_modified_paths(), *checkout.list_untracked_files(with_ignored=False)}
    is_head_moved = not head_path.is_file() or head_path.read_bytes().strip() != context.state.head.encode()
    return changes | {"HEAD"} if is_head_moved else changes

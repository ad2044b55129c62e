"""Runs one attempt of a check step on the candidate, in a verification checkout."""

import os
import re
import shutil

from anyio.to_thread import run_sync
from msgspec.structs import replace

from buildbeat.git.repository import list_changed_paths
from buildbeat.kernel.scope import format_list, is_manifest
from buildbeat.runner.attempt.context import WORKSPACE_ERRORS, AttemptContext
from buildbeat.runner.attempt.launch import WorkerCommand
from buildbeat.runner.attempt.postconditions import check_read_postconditions
from buildbeat.runner.attempt.results import (
    CandidateResult,
    Diagnosis,
    Failure,
    PhaseResults,
    SetupResult,
    WorkerOutput,
)
from buildbeat.runner.attempt.worker import run_worker
from buildbeat.runner.verification import cache
from buildbeat.runner.verification.base_tests.flags import run_base_tests
from buildbeat.runner.verification.missing_setup import find_missing_setup
from buildbeat.runner.verification.pool import SetupRecord, Slot
from buildbeat.runner.verification.preparation import prepare_checkout
from buildbeat.runner.verification.untracked import remove_path
from buildbeat.runner.workspace.trust import get_trusted_commit
from buildbeat.runner.workspace.worktree import read_overlay_files

_CACHE_PATH = re.compile(r"(^|/)(__pycache__|\.\w*cache|\.coverage|\.DS_Store)(/|$)")


async def run_check(context: AttemptContext, slot: Slot, command: WorkerCommand) -> PhaseResults:
    phases = await _check_candidate(context, slot, command)
    if phases.error or phases.setup.failure or context.step.expect != "success":
        return phases
    try:
        return replace(phases, diagnosis=await _diagnose_result(context, phases))
    except WORKSPACE_ERRORS as error:
        return replace(phases, error=context.convert_error(error))


async def _check_candidate(context: AttemptContext, slot: Slot, command: WorkerCommand) -> PhaseResults:
    cache_key = None
    if context.step.id in context.resources.config.cached_steps:
        cache_key = await run_sync(cache.compute_cache_key, context, command)
        if cached_phases := await run_sync(cache.reuse_cached_pass, context, cache_key):
            return cached_phases
    trusted_commit = await run_sync(get_trusted_commit, context.worktree.root, context.state)
    record = await prepare_checkout(context, slot, context.state.head, trusted_commit)
    if isinstance(record, Failure):
        return PhaseResults(setup=SetupResult(failure=record))
    setup = SetupResult(tree_flags=tuple(await run_sync(_list_stale_lock_flags, context, record)))

    async def apply_rewrites(output: WorkerOutput) -> CandidateResult:
        if output.failure and context.step.may_write:
            return CandidateResult()
        if not await run_sync(_copy_rewrites, context, slot):
            return CandidateResult()
        return await check_read_postconditions(replace(context, slot=None), output)

    return await run_worker(context, command, setup, apply_rewrites, cache_key)


async def _diagnose_result(context: AttemptContext, phases: PhaseResults) -> Diagnosis:
    failure = phases.failure
    if failure is None and not phases.candidate.is_rewrite:
        return Diagnosis(tree_flags=tuple(await run_base_tests(context)))
    if failure and failure.status == "failed" and failure.violation is None:
        return Diagnosis(failure=await _explain_failure(context, failure))
    return Diagnosis()


def _list_stale_lock_flags(context: AttemptContext, record: SetupRecord) -> list[str]:
    lock_files = [path for path in record.rewritten_paths if is_manifest(path)]
    state = context.state
    if lock_files and any(map(is_manifest, list_changed_paths(context.worktree.root, state.base, state.head))):
        return [f"setup rewrote {format_list(lock_files)}, so the version in {state.head[:7]} may be out of date"]
    return []


def _copy_rewrites(context: AttemptContext, slot: Slot) -> bool:
    """Apply the check's changes of tracked files to the Run's worktree. Return whether there were any."""
    changes = slot.checkout.list_modified_paths()
    for path in read_overlay_files(context.session) if changes else ():
        changes.pop(path, None)
    for path, status in changes.items():
        remove_path(context.worktree.path / path)
        if status != "D":
            shutil.copy(slot.checkout.path / path, context.worktree.path / path, follow_symlinks=False)
    context.worktree.invalidate_status_cache()
    return bool(changes)


async def _explain_failure(context: AttemptContext, failure: Failure) -> Failure:
    """Add to `failure` the files that only the Run's worktree has, since the same command may pass there."""
    if explanation := await find_missing_setup(context, failure):
        return replace(failure, problem=f"{failure.problem}; {explanation}", is_infrastructure=True)
    if paths := await run_sync(_list_worktree_only_paths, context):
        explanation = f"it ran on the commit, which lacks the ignored or empty {format_list(paths)}"
        return replace(failure, problem=f"{failure.problem}; {explanation}")
    return failure


def _list_worktree_only_paths(context: AttemptContext) -> list[str]:
    ignored_paths = context.worktree.read_status().ignored_paths
    directories = context.worktree.list_untracked_directories()
    empty_directories = [name for name in directories if not any(path.startswith(name) for path in ignored_paths)]
    paths = (path for path in (*ignored_paths, *empty_directories) if not _CACHE_PATH.search(path))
    return [path for path in paths if not os.path.lexists(context.directory / path)]

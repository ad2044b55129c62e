"""Runs a step's worker and stores its log, verdict and screenshots as evidence."""

from collections.abc import Awaitable, Callable

from anyio.to_thread import run_sync
from msgspec.structs import replace

from buildbeat.common.tasks import open_task_group, run_concurrently
from buildbeat.git.main_checkout import CheckoutSnapshot, list_changed_since
from buildbeat.kernel.scope import format_list
from buildbeat.runner.attempt.context import WORKSPACE_ERRORS, AttemptContext, ExecutionResult
from buildbeat.runner.attempt.evidence import collect_evidence
from buildbeat.runner.attempt.launch import WorkerCommand, is_sandboxed, prepare_process_command
from buildbeat.runner.attempt.results import CandidateResult, PhaseResults, SetupResult, WorkerOutput
from buildbeat.runner.attempt.worker_output import read_worker_output
from buildbeat.runner.workspace.git_isolation import isolate_git_state


async def run_worker(
    context: AttemptContext,
    command: WorkerCommand,
    setup: SetupResult,
    read_back_files: Callable[[WorkerOutput], Awaitable[CandidateResult]],
    cache_key: str | None = None,
) -> PhaseResults:
    """Run the phases that follow `setup`. After an error, the completed ones still count, such as an agent's usage.

    `read_back_files` handles the files that the worker changed. A pass is stored for reuse under `cache_key`.
    """
    phases = PhaseResults(setup=setup)
    try:
        execution, snapshot = await _execute_worker(context, command)
        async with open_task_group() as group:
            if snapshot:
                group.start_soon(run_sync, context.resources.capture_checkout_snapshot)
            phases = replace(phases, output=await run_sync(read_worker_output, context, execution))
            phases = replace(phases, candidate=await read_back_files(phases.output))
        if phases.candidate.error:
            return replace(phases, error=phases.candidate.error)
        flags = await run_sync(_list_main_checkout_flags, context, snapshot) if snapshot else ()
        evidence = await run_sync(collect_evidence, context, execution, phases, cache_key)
    except WORKSPACE_ERRORS as error:
        return replace(phases, error=context.convert_error(error))
    return replace(phases, evidence=replace(evidence, flags=flags))


async def _execute_worker(
    context: AttemptContext, command: WorkerCommand
) -> tuple[ExecutionResult, CheckoutSnapshot | None]:
    """Return the worker's result, and the snapshot of the main checkout from before it started."""
    async with isolate_git_state(context):
        process_command, snapshot = await run_concurrently(
            lambda: prepare_process_command(context, command),
            lambda: _get_main_checkout_snapshot(context),
        )
        return await context.run_command(process_command, command.argv), snapshot


def _get_main_checkout_snapshot(context: AttemptContext) -> CheckoutSnapshot | None:
    """Return None for a sandboxed worker: it cannot write to the main checkout, so changes there are the user's."""
    if is_sandboxed(context):
        context.resources.checkout_snapshot = None
        return None
    return context.resources.checkout_snapshot or context.resources.capture_checkout_snapshot()


def _list_main_checkout_flags(context: AttemptContext, snapshot: CheckoutSnapshot) -> tuple[str, ...]:
    current_snapshot = context.resources.checkout_snapshot or snapshot
    paths = list_changed_since(context.worktree.root, snapshot, current_snapshot, context.resources.config.backlog)
    if not paths:
        return ()
    return (f"files in the main checkout changed while {context.step.id} ran: {format_list(paths)}",)

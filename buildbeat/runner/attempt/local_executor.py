"""Runs an attempt on this machine, in the Run's worktree or in a verification checkout."""

from contextlib import AsyncExitStack
from functools import partial

from anyio.to_thread import run_sync
from msgspec import Struct
from msgspec.structs import replace

from buildbeat.common.files import replace_file
from buildbeat.config.model import Worker
from buildbeat.execution.executor import AttemptReport, AttemptRequest, OutputSink
from buildbeat.runner.attempt.context import WORKSPACE_ERRORS, AttemptContext, create_attempt_context
from buildbeat.runner.attempt.launch import WorkerCommand, build_attempt_command, is_sandboxed
from buildbeat.runner.attempt.postconditions import check_read_postconditions, check_write_postconditions
from buildbeat.runner.attempt.results import PhaseResults, build_attempt_result
from buildbeat.runner.attempt.worker import run_worker
from buildbeat.runner.resources import RunResources
from buildbeat.runner.session import Session
from buildbeat.runner.verification.check import run_check
from buildbeat.runner.verification.pool import acquire_slot
from buildbeat.runner.verification.review import run_review
from buildbeat.runner.workspace.setup import set_up_worktree
from buildbeat.runner.workspace.worktree import prepare_worktree


class LocalExecutor(Struct, frozen=True):
    """The `Executor` for the Run of `session`. It reads the Run's state from there."""

    session: Session
    resources: RunResources

    async def run_attempt(self, request: AttemptRequest, sink: OutputSink) -> AttemptReport:
        step = request.step
        async with AsyncExitStack() as stack:
            worker = request.worker or self._create_echo_worker(request, stack)
            context = self._create_context(request, sink, worker)
            if step.kind == "check" or (step.kind == "review" and not context.is_attended):
                slot = await stack.enter_async_context(acquire_slot(self.session.repo.root, self.session.owner_id))
                context = replace(context, slot=slot)
            command = build_attempt_command(context)
            context = replace(context, secrets=tuple(dict.fromkeys((*command.secrets, *context.secrets))))
            worktree_flags = await run_sync(prepare_worktree, self.session, step)
            command_line = context.sanitize_text(command.format_command(context.worker))
            await sink.report_start(command_line, self.resources.sandbox if is_sandboxed(context) else "off")
            try:
                phases = await _run_phases(context, command)
            except WORKSPACE_ERRORS as error:
                phases = PhaseResults(error=context.convert_error(error))
        setup = replace(phases.setup, flags=(*worktree_flags, *phases.setup.flags))
        result = build_attempt_result(replace(phases, setup=setup))
        return AttemptReport(result, needs_worktree_repair=phases.error is not None)

    def _create_context(self, request: AttemptRequest, sink: OutputSink, worker: Worker) -> AttemptContext:
        return replace(
            create_attempt_context(self.session, self.resources, request.step, request.number, worker),
            sink=sink,
            denied_actions=request.denied_actions,
            advice=request.advice,
            is_attended=request.submission is not None,
            has_setup_credentials=request.has_setup_credentials,
        )

    def _create_echo_worker(self, request: AttemptRequest, stack: AsyncExitStack) -> Worker:
        """Return a worker that prints `request.submission`, so that it is processed like any worker's output."""
        path = self.session.directory / "submitted"
        replace_file(path, request.submission or b"", durable=False)
        stack.callback(path.unlink, missing_ok=True)
        return Worker(argv=("cat", str(path)))


async def _run_phases(context: AttemptContext, command: WorkerCommand) -> PhaseResults:
    if context.slot:
        run_step = run_review if context.step.kind == "review" else run_check
        return await run_step(context, context.slot, command)
    setup = await set_up_worktree(context)
    if setup.failure:
        return PhaseResults(setup=setup)
    is_writing = context.step.kind == "write" and context.step.may_write
    check_postconditions = check_write_postconditions if is_writing else check_read_postconditions
    return await run_worker(context, command, setup, partial(check_postconditions, context))

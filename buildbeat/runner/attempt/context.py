"""The immutable inputs of one attempt, and the execution of its commands."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from anyio.to_thread import run_sync
from msgspec import Struct

from buildbeat.agents._retry_watchdog import run_agent
from buildbeat.common.tasks import open_task_group
from buildbeat.common.text import Redactor, strip_control_sequences
from buildbeat.config.model import Worker
from buildbeat.execution.environment import build_worker_environment, extract_secrets
from buildbeat.execution.executor import OutputSink
from buildbeat.execution.local.process import Command, ExitStatus, run_command
from buildbeat.execution.local.stall import detect_stalls
from buildbeat.git.command import GitFailed
from buildbeat.git.worktree.worktree import Worktree
from buildbeat.kernel.events import EvidenceRecorded, EvidenceStatus
from buildbeat.kernel.run.gates import PROTECTED_ACTIONS
from buildbeat.kernel.run.state import RunState
from buildbeat.kernel.workflow import Step
from buildbeat.runner.attempt.results import Failure, FailureLog
from buildbeat.runner.attempt.sink import SessionSink
from buildbeat.runner.resources import RunResources
from buildbeat.runner.session import Session
from buildbeat.runner.verification.pool import Slot
from buildbeat.store.ledger.chain import get_current_timestamp
from buildbeat.store.output import logs
from buildbeat.store.output.live import LiveFiles, LiveStep

#: These end an attempt as an infrastructure failure. Any other exception interrupts the Run.
WORKSPACE_ERRORS = (GitFailed, OSError)
_EXCERPT_LINE_COUNT = 20


class ExecutionResult(Struct, frozen=True):
    exit_status: ExitStatus
    live_files: LiveFiles
    log_path: Path
    log_digest: str

    def read_excerpt(self) -> str:
        return logs.read_excerpt(self.log_path, _EXCERPT_LINE_COUNT)


class AttemptContext(Struct, frozen=True, kw_only=True):
    session: Session
    resources: RunResources
    sink: OutputSink
    step: Step
    number: int
    worker: Worker
    denied_actions: tuple[str, ...] = PROTECTED_ACTIONS
    #: One line for each advisory policy that did not pass.
    advice: tuple[str, ...] = ()
    is_attended: bool = False
    secrets: tuple[str, ...] = ()
    #: The verification checkout in which a check or review runs.
    slot: Slot | None = None
    #: Distinguishes the files of an extra check, such as `.merge`, from those of the attempt itself.
    part: str = ""
    #: The user approved running setup on the candidate with their credentials.
    has_setup_credentials: bool = False
    #: The changed files of which the reviewer's checkout has the base's version.
    base_version_paths: tuple[str, ...] = ()

    @property
    def state(self) -> RunState:
        return self.session.state

    @property
    def worktree(self) -> Worktree:
        return self.session.worktree

    @property
    def directory(self) -> Path:
        """The working directory of the step's worker."""
        return self.slot.checkout.path if self.slot else self.worktree.path

    @property
    def name(self) -> str:
        return f"{self.step.id}{self.part}-{self.number}"

    @property
    def role(self) -> str:
        return self.step.worker or ""

    @property
    def redaction_patterns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.state.redact, *self.resources.config.redact)))

    @property
    def redactor(self) -> Redactor:
        return Redactor(self.redaction_patterns, self.secrets)

    @property
    def uses_built_in_prompt(self) -> bool:
        """False for a plain command in a `--config` Run, since a wrapper script would pass it on as an argument."""
        if self.role in self.resources.prompts:
            return False
        is_default = not self.resources.config.path and self.step.kind in ("write", "review")
        return is_default or self.is_attended or bool(self.worker.agent)

    def get_path(self, directory_name: str, suffix: str = "") -> Path:
        """Return the path of this attempt's file in a subdirectory of the Run's directory."""
        return self.session.directory / directory_name / f"{self.name}{suffix}"

    def sanitize_text(self, text: str) -> str:
        """Return `text` without secrets and control sequences, so that it can be stored and printed."""
        return strip_control_sequences(self.redactor.redact_text(text))

    def create_evidence(
        self, path: Path, digest: str, status: EvidenceStatus, kind: str = "command", *, subject: str | None = None
    ) -> EvidenceRecorded:
        """Return evidence about the commit `subject`, by default the head at the start of the attempt."""
        relative_path = self.session.repo.get_relative_path(path)
        return EvidenceRecorded(relative_path, kind, subject or self.state.head, digest, status, self.step.grade)

    def create_failure_log(self, execution: ExecutionResult) -> FailureLog:
        status: EvidenceStatus = "unverified" if execution.exit_status.problem else "failed"
        evidence = self.create_evidence(execution.log_path, execution.log_digest, status)
        return FailureLog(execution.exit_status.code, execution.read_excerpt(), evidence)

    def convert_error(self, error: Exception) -> Failure:
        """Return the infrastructure failure for one of `WORKSPACE_ERRORS`."""
        return Failure.from_infrastructure(self.sanitize_text(str(error)))

    async def run_command(self, command: Command, display_argv: Sequence[str], part: str = "") -> ExecutionResult:
        """Run `command` and seal its log. `part` is empty for the worker. The caller discards the live files."""
        run_directory = self.session.directory
        stall_after_ms = self.resources.config.stall_after_ms
        command_line = self.sanitize_text(shlex.join(display_argv))
        live = LiveStep(
            step=self.step.id + self.part + part,
            attempt=self.number,
            worker=self.role,
            command=command_line,
            started_at=get_current_timestamp(),
            stall_after_ms=stall_after_ms,
            agent=None if part else self.worker.agent,
            redact=self.redaction_patterns,
        )
        files = self.sink.open_output(live, self.secrets)
        if self.slot:
            self.slot.record_command(files)
        self.worktree.invalidate_status_cache()
        async with open_task_group() as group:

            def report_stall(is_stalled: bool) -> None:
                if is_stalled:
                    group.start_soon(self.sink.report_stall)

            group.start_soon(detect_stalls, run_directory, files, command.cwd, stall_after_ms, report_stall)
            exit_status = await (run_agent(command, run_directory, live) if live.agent else run_command(command, files))
            group.cancel_scope.cancel()
        log_path = self.session.repo.get_log_path(self.state.id, live.step, self.number)
        header = exit_status.build_log_header(command_line)
        log_digest = await run_sync(logs.seal_log, files, log_path, header, self.redactor)
        return ExecutionResult(exit_status, files, log_path, log_digest)


def create_attempt_context(
    session: Session, resources: RunResources, step: Step, number: int, worker: Worker
) -> AttemptContext:
    """Return a context that redacts the secrets of `worker` and of `resources`."""
    worker_secrets = extract_secrets(build_worker_environment(worker.env, worker.inherit_env))
    return AttemptContext(
        session=session,
        resources=resources,
        sink=SessionSink(session),
        step=step,
        number=number,
        worker=worker,
        secrets=(*worker_secrets, *resources.secrets),
    )

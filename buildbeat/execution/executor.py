"""The interface between the runner, which writes the ledger, and whatever runs an attempt in a workspace."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from buildbeat.config.model import Worker
from buildbeat.kernel.run.completion import AttemptResult
from buildbeat.kernel.workflow import Step
from buildbeat.store.output.live import LiveFiles, LiveStep


class AttemptRequest(Struct, frozen=True, kw_only=True):
    """Describes one attempt. It is serializable, and names commits instead of directories."""

    run: str
    step: Step
    number: int
    base: str
    #: The current candidate, or `base` if there is none.
    head: str
    #: With its placeholders unexpanded. None if `submission` replaces the worker.
    worker: Worker | None
    #: The output that a user submitted for an attended step.
    submission: bytes | None = None
    denied_actions: tuple[str, ...] = ()
    #: One line for each advisory policy that did not pass.
    advice: tuple[str, ...] = ()
    #: The user approved running setup on the candidate with their credentials, outside the sandbox.
    has_setup_credentials: bool = False


class AttemptReport(Struct, frozen=True):
    result: AttemptResult
    #: A Git or I/O error ended the attempt, so the Run's worktree may be damaged.
    needs_worktree_repair: bool = False


class OutputSink(Protocol):
    """Receives the progress of an attempt while it runs."""

    async def report_start(self, command: str, sandbox: str) -> None:
        """Record the redacted `command` and the `sandbox` level. Call this once, before the first process starts."""

    def open_output(self, live: LiveStep, secrets: Sequence[str]) -> LiveFiles:
        """Return the files for the output of the command in `live`. A local process writes to them directly."""

    async def report_stall(self) -> None:
        """Report that the current command has stopped printing and changing files."""


class Executor(Protocol):
    async def run_attempt(self, request: AttemptRequest, sink: OutputSink) -> AttemptReport:
        """Run setup and the worker, read the workspace back and commit the candidate. Append no ledger event."""

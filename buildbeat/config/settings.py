"""The keys of `project.yaml` and of a run config, as written. None means that the file does not set the key."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

from msgspec import Meta, field

from buildbeat.common.record import Name, Positive, Record
from buildbeat.common.text import translate_regex
from buildbeat.config.commit import CommitSettings
from buildbeat.config.model import Requirement, Sandbox, Text, Worker, list_agent_names
from buildbeat.config.yaml.conversion import Key, format_suggestion
from buildbeat.config.yaml.document import ConfigErrors, read_document

Revision = Annotated[str, Meta(pattern=r"^[^-\s]", description="a branch, tag or commit")]
EnvName = Annotated[
    str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z", description="letters, digits and _, not starting with a digit")
]
VarName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]+\Z", description="letters, digits, '.', - and _")]
Commit = Annotated[str, Meta(pattern=r"^[0-9a-f]{7,64}\Z", description="a commit hash")]
Repository = Annotated[str, Meta(pattern=r"^(\w[\w.-]*/){1,2}[\w.-]+\Z", description="OWNER/NAME or HOST/OWNER/NAME")]
Dollars = Annotated[float, Meta(ge=0.000001, le=1_000_000_000)]


class WorkerSettings(Record, frozen=True):
    command: Text | None = None
    run: Text | None = None
    agent: Name | None = None
    model: Text | None = None
    args: tuple[str, ...] = ()
    env: dict[EnvName, str] = field(default_factory=dict)
    inherit_env: bool = False
    timeout_ms: Positive | None = None
    report: Text | None = None

    def __post_init__(self) -> None:
        if [self.command, self.run, self.agent].count(None) != 2:
            raise ValueError("a worker must have exactly one of agent, run (a shell line) and command (a program)")

    def create_worker(self, timeout_ms: int | None) -> Worker:
        program: tuple[str, ...] = ()
        if self.run:
            program = ("sh", "-c", self.run)
        elif self.command:
            program = (self.command,)
        return Worker(
            argv=(*program, *self.args),
            agent=self.agent,
            model=self.model,
            line=self.run,
            env=self.env,
            inherit_env=self.inherit_env,
            timeout_ms=timeout_ms or self.timeout_ms,
            report=self.report,
        )

    def iter_errors(self) -> Iterator[tuple[Key, str]]:
        if self.run and self.args:
            yield ("args",), "a shell line takes no args; write them in the line, or use command"
        if self.model and not self.agent:
            yield ("model",), "only an agent has a model"
        if self.agent and self.agent not in list_agent_names():
            yield ("agent",), f"there is no agent {self.agent}; {format_suggestion(self.agent, list_agent_names())}"
        if self.report:
            yield from _validate_relative_path(("report",), self.report)


class EnvelopeSettings(Record, frozen=True):
    prompts: Text
    pin: Commit | None = None
    vars: dict[VarName, str] = field(default_factory=dict)


class Budgets(Record, frozen=True):
    max_attempts: dict[Name, Positive] = field(default_factory=dict)
    review_rounds_per_work: Positive | None = None
    time_ms: Positive | None = None
    tokens: Positive | None = None
    dollars: Dollars | None = None
    tokens_per_work: Positive | None = None
    dollars_per_work: Dollars | None = None


class LoopSettings(Record, frozen=True):
    jobs: Positive = 1
    #: The maximum number of Runs that are running or waiting for a decision.
    max_waiting: Positive | None = None
    #: The number of worktrees of ended Runs above which the loop pauses.
    max_worktrees: Positive = 25
    step_timeout_ms: Positive = 45 * 60 * 1000


class DeliverySettings(Record, frozen=True):
    mode: Literal["manual", "pr"] = "manual"
    auto_merge: bool = False
    #: A change to one of these paths is never merged automatically.
    manual_paths: tuple[Text, ...] = ()
    #: The number of fix-forward Runs that start automatically for one pull request.
    fix_forward: Annotated[int, Meta(ge=0, le=100)] = 0
    remote: Text | None = None
    repository: Repository | None = None


class Settings(Record, frozen=True):
    repo: Text | None = None
    work: Text | None = None
    run: Text | None = None
    base: Revision | None = None
    workflow: Text | None = None
    entry: Name | None = None
    risk_preset: Name | None = None
    stop_at: tuple[Name, ...] | None = None
    policies: tuple[Text, ...] | None = None
    conditions: tuple[Name, ...] | None = None
    allowed_paths: tuple[Text, ...] | None = None
    protected_paths: tuple[Text, ...] | None = None
    review_triage: Literal["required", "off"] | None = None
    supersede: Literal["waiting", "off"] | None = None
    parallel: bool | None = None
    tcr: Literal["required", "off"] | None = None
    stall_after_ms: Positive | None = None
    step_timeout_ms: Positive | None = None
    max_attempts_per_step: Positive | None = None
    budgets: Budgets = field(default_factory=Budgets)
    cache: dict[Name, Literal["tree"]] | None = None
    redact: tuple[Text, ...] | None = None
    envelope: EnvelopeSettings | None = None
    requires: tuple[Requirement, ...] | None = None
    setup: Text | tuple[Text, ...] | None = None
    sandbox: Sandbox | None = None
    writable_paths: tuple[Text, ...] | None = None
    commit: CommitSettings | None = None
    backlog: Text | None = None
    loop: LoopSettings | None = None
    delivery: DeliverySettings | None = None
    #: `null` removes a worker that the project's defaults define.
    workers: dict[Name, Text | WorkerSettings | None] = field(default_factory=dict)

    def iter_errors(self) -> Iterator[tuple[Key, str]]:
        """Yield the errors that do not depend on other config files."""
        if self.allowed_paths == ():
            yield ("allowedPaths",), "is empty, so no file could change; remove the key to allow every path"
        for name, paths in (("allowedPaths", self.allowed_paths), ("protectedPaths", self.protected_paths)):
            for index, path in enumerate(paths or ()):
                yield from _validate_relative_path((name, index), path)
        for index, path in enumerate(self.delivery.manual_paths if self.delivery else ()):
            yield from _validate_relative_path(("delivery", "manualPaths", index), path)
        for index, pattern in enumerate(self.redact or ()):
            yield from _validate_regex(("redact", index), pattern)
        for index, requirement in enumerate(self.requires or ()):
            yield from _validate_regex(("requires", index, "expect"), requirement.expect or "")
        if self.commit:
            yield from self.commit.iter_errors()
        for role, worker in self.workers.items():
            if isinstance(worker, WorkerSettings):
                yield from ((("workers", role, *key), message) for key, message in worker.iter_errors())


def read_redact_patterns(path: Path) -> tuple[str, ...]:
    """Return the file's `redact` patterns. Errors in other keys are ignored; unreadable patterns raise BadInput."""
    errors = ConfigErrors()
    document = read_document(path, Settings, errors)
    if document.value is None or any(key[:1] == ("redact",) for key in document.invalid_keys):
        raise errors.to_exception()
    return document.value.redact or ()


def _validate_regex(key: Key, pattern: str) -> Iterator[tuple[Key, str]]:
    try:
        with warnings.catch_warnings(action="error"):  # such as `[[`, whose meaning Python plans to change
            re.compile(translate_regex(pattern))
    except (re.error, Warning, OverflowError, RecursionError) as error:
        yield key, f"not a regular expression that Python accepts: {error}"


def _validate_relative_path(key: Key, path: str) -> Iterator[tuple[Key, str]]:
    if path.startswith(("/", "~/")) or ".." in PurePosixPath(path).parts:
        yield key, f"{path} must be relative to the repository root and stay inside it"

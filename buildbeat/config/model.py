"""The resolved run config: merged with the project's defaults and the presets, and validated."""

from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from buildbeat.common.record import Positive, Record, compute_json_digest
from buildbeat.config.commit import CommitSettings
from buildbeat.kernel.events import BACKLOG_FILE, Dispatch
from buildbeat.kernel.rules import Rules

Text = Annotated[str, Meta(pattern=r"\S", description="text that is not blank")]
Version = Annotated[str, Meta(pattern=r"^\d+(\.\d+){0,2}\Z", description="a version such as 20 or 3.11.2")]
Sandbox = Literal["auto", "required", "off"]
NotificationKind = Literal["HUMAN_REQUESTED", "RUN_TERMINAL", "STALLED"]


@cache
def list_agent_names() -> tuple[str, ...]:
    """Return the names of the adapter modules in `agents`. That package is in a higher layer, so it is not imported."""
    return tuple(sorted(path.stem for path in (Path(__file__).parents[1] / "agents").glob("[!_]*.py")))


class Worker(Struct, frozen=True, kw_only=True):
    """Either a command (`argv`; a shell line is `sh -c LINE`) or an agent, for which `argv` has extra arguments."""

    argv: tuple[str, ...] = ()
    agent: str | None = None
    model: str | None = None
    #: The shell line as written, if the worker is one. Its placeholders expand to quoted values.
    line: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    inherit_env: bool = False
    timeout_ms: int | None = None
    #: A JUnit file that the worker writes, relative to the worktree.
    report: str | None = None

    @property
    def digest(self) -> str:
        """The digest of the settings that determine the worker's behaviour."""
        return compute_json_digest([self.argv, self.agent, self.model, self.env, self.inherit_env, self.report])


class Requirement(Record, frozen=True, kw_only=True):
    """A program with a minimum version, or a shell line that must succeed."""

    command: Text | None = None
    min: Version | None = None
    version_flag: str = "--version"
    probe: Text | None = None
    expect: str | None = None
    name: str | None = None
    timeout_ms: Positive = 30_000
    #: A shell line that the loop runs once when the requirement is not met.
    recover: Text | None = None

    def __post_init__(self) -> None:
        if (self.command is None) == (self.probe is None):
            raise ValueError("a requirement must have either command (a program) or probe (a shell line)")
        if (self.probe and self.min) or (self.command and self.expect):
            raise ValueError("min requires command, and expect requires probe")


class Prompt(Struct, frozen=True):
    file: str
    text: str


class Envelope(Struct, frozen=True):
    """The directory of a project's prompts. The runner reads them from the commit `pin`, if it is set."""

    prompts: Path
    pin: str | None = None
    vars: dict[str, str] = field(default_factory=dict)


class RunConfig(Struct, frozen=True, kw_only=True):
    repo: Path
    #: The run config that was read on top of `.buildbeat/project.yaml`, if any.
    path: Path | None
    work: str | None
    run: str | None
    base: str
    rules: Rules
    workflow_digest: str
    risk_preset: str
    #: For each step, a description of the source of its attempt limit.
    budget_sources: dict[str, str]
    workers: dict[str, Worker]
    supersede: bool
    parallel: bool
    stall_after_ms: int
    cached_steps: frozenset[str]
    redact: tuple[str, ...]
    envelope: Envelope | None
    requires: tuple[Requirement, ...]
    #: Shell lines that install dependencies in a fresh checkout.
    setup: tuple[str, ...]
    sandbox: Sandbox
    commit: CommitSettings = field(default_factory=CommitSettings)
    #: Absolute paths outside the repository that sandboxed commands may write.
    writable_paths: tuple[Path, ...] = ()
    #: Relative to the repository.
    backlog: str = BACKLOG_FILE
    dispatch: Dispatch | None = None
    #: The timeout for pool agents, which are assigned after the config is loaded.
    step_timeout_ms: int | None = None

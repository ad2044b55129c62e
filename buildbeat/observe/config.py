"""The keys of `.buildbeat/observe.yaml`. Its providers are called probes everywhere else."""

import re
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Annotated, Literal, cast, get_args

from msgspec import Meta, Struct, field

from buildbeat.common.errors import BadInput, Hint
from buildbeat.common.record import Positive, Record, compute_digest
from buildbeat.common.resources import get_resource_path
from buildbeat.config.model import Text, Worker
from buildbeat.config.settings import EnvName, Settings, WorkerSettings, read_redact_patterns
from buildbeat.config.yaml.document import ValidationErrors, load_document
from buildbeat.observe.events import Action, Band, ProbeState, Severity, rank_severity
from buildbeat.observe.schedule import parse_schedule

OBSERVE_FILE = ".buildbeat/observe.yaml"
DEFAULT_TIMEOUT_MS = 10 * 60 * 1000

_CONDITION_PATTERN = rf"^\s*severity\s*>=\s*({'|'.join(get_args(Severity))})\s*\Z"
ProbeId = Annotated[
    str, Meta(pattern=r"^(?!\.\.?\Z)[^/\x00-\x1f\x7f]+\Z", max_length=60, description="a valid directory name")
]


class ProbeCommand(Record, frozen=True, kw_only=True):
    command: Text | None = None
    run: Text | None = None
    args: tuple[str, ...] = ()
    env: dict[EnvName, str] = field(default_factory=dict)
    inherit_env: bool = False
    timeout_ms: Positive = DEFAULT_TIMEOUT_MS

    def __post_init__(self) -> None:
        if (self.command is None) == (self.run is None) or (self.run and self.args):
            raise ValueError("set either run (a shell command) or command (a program) with its args")

    def create_worker(self, probe: "ProbeCommand") -> Worker:
        """Return the worker for this command. A diagnosis inspects the same system as `probe` and inherits its env."""
        env = probe.env | self.env
        inherit_env = probe.inherit_env or self.inherit_env
        settings = WorkerSettings(self.command, self.run, args=self.args, env=env, inherit_env=inherit_env)
        return settings.create_worker(self.timeout_ms)


class ProbeMetadata(Record, frozen=True):
    kind: Text
    subject: Text


class Severities(Record, frozen=True):
    failed: Severity = "error"
    unverified: Severity = "warn"


class Probe(ProbeCommand, frozen=True, kw_only=True):
    id: ProbeId
    schedule: str = "manual"
    evidence: ProbeMetadata | None = None
    severity: Severities = field(default_factory=Severities)
    consecutive_failures: Positive = 1
    diagnose: ProbeCommand | None = None

    @property
    def metadata(self) -> ProbeMetadata:
        return self.evidence or ProbeMetadata("health", self.id)

    def get_due_time(self, state: ProbeState | None, now: float) -> float | None:
        last_run_time = datetime.fromisoformat(state.called_at).timestamp() if state else None
        return parse_schedule(self.schedule).get_due_time(last_run_time, now, _get_local_zone)


class BandRule(Record, frozen=True):
    level: Band
    when: Annotated[
        str, Meta(pattern=_CONDITION_PATTERN, description="`severity >= ` and info, warn, error or critical")
    ]

    @property
    def minimum_severity(self) -> Severity:
        return cast(Severity, re.findall(_CONDITION_PATTERN, self.when)[0])


class TriageRule(Record, frozen=True):
    actions: tuple[Action, ...] = get_args(Action)
    dismiss_feedback: Literal["bands"] = "bands"


class ObserveSettings(Record, frozen=True):
    providers: Annotated[tuple[Probe, ...], Meta(min_length=1)]
    kind: Literal["workflow"] = "workflow"
    version: Literal[1] = 1
    name: Literal["observe"] = "observe"
    repo: Text | None = None
    concurrency: Annotated[int, Meta(ge=1, le=64)] = 8
    keep_logs: Annotated[int, Meta(ge=1, le=10_000)] = 100
    redact: tuple[Text, ...] = ()
    bands: tuple[BandRule, ...] = (
        BandRule("log", "severity >= info"),
        BandRule("diagnose", "severity >= error"),
        BandRule("intent", "severity >= error"),
    )
    triage: TriageRule = field(default_factory=TriageRule)

    def get_bands(self, severity: Severity) -> tuple[Band, ...]:
        return tuple(
            band.level for band in self.bands if rank_severity(severity) >= rank_severity(band.minimum_severity)
        )


class ObserveConfig(Struct, frozen=True):
    path: Path
    digest: str
    root: Path
    settings: ObserveSettings
    redact: tuple[str, ...]


def load_observe_config(path: Path, root: Path | None = None) -> ObserveConfig:
    """Load the config at `path`. Its `repo` key overrides `root`.

    With neither, the root is the directory that contains the file, or the parent of its `.buildbeat` directory.
    """
    directory = path.absolute().parent.resolve()
    if root and not path.exists() and path == root / OBSERVE_FILE:
        example_path = str(get_resource_path("presets", "observe.yaml"))
        description = "copy the example, then add your probes"
        hints = [] if directory.exists() else [Hint(("mkdir", str(directory)), description)]
        hints.append(Hint(("cp", example_path, str(path)), description))
        raise BadInput(f"{root} has no {OBSERVE_FILE}, so there is nothing to probe", *hints)
    settings = load_document(path, ObserveSettings, lambda document: _iter_errors(document, directory))
    if settings.repo:
        root = (directory / settings.repo).resolve()
    root = root or (directory.parent if directory.name == ".buildbeat" else directory)
    project_file = root / ".buildbeat/project.yaml"
    project_patterns = read_redact_patterns(project_file) if project_file.exists() else ()
    return ObserveConfig(
        directory / path.name, compute_digest(path.read_bytes()), root, settings, settings.redact + project_patterns
    )


def _iter_errors(settings: ObserveSettings, directory: Path) -> ValidationErrors:
    yield from Settings(redact=settings.redact).iter_errors()
    if settings.repo and not (directory / settings.repo).is_dir():
        yield ("repo",), f"the directory {directory / settings.repo} does not exist"
    if tuple(band.level for band in settings.bands) != get_args(Band):
        yield ("bands",), "must list log, diagnose and intent, in that order; omit it to use the defaults"
    if sorted(settings.triage.actions) != sorted(get_args(Action)):
        yield ("triage", "actions"), "must be fix_now, schedule and dismiss"
    # Ids are directory names, and some file systems ignore case.
    ids = [probe.id.lower() for probe in settings.providers]
    for index, probe in enumerate(settings.providers):
        if ids.index(probe.id.lower()) < index:
            yield ("providers", index, "id"), f"duplicate probe id {probe.id}"
        try:
            parse_schedule(probe.schedule)
        except ValueError as error:
            yield ("providers", index, "schedule"), str(error)


def _get_local_zone() -> tzinfo:
    from tzlocal import get_localzone

    try:
        return get_localzone()
    except (LookupError, ValueError):
        raise BadInput("a cron expression needs the time zone; set TZ to a name such as Europe/Paris") from None

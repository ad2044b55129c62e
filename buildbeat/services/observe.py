"""Runs production probes, and reads and triages their results. The directory need not be a Git repository."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from buildbeat.common.errors import BadInput, Busy, Refused, create_hint, require_choice
from buildbeat.git.repository import find_root
from buildbeat.observe.config import OBSERVE_FILE, ObserveConfig, load_observe_config
from buildbeat.observe.events import Action
from buildbeat.observe.ledger import get_observe_directory, replay_observe
from buildbeat.observe.status import ObserveView, build_observe_view
from buildbeat.services.context import RequestContext, switch_repository
from buildbeat.store.layout import Repo

if TYPE_CHECKING:
    from buildbeat.observe.cycle import CycleReport, ProbeResult
    from buildbeat.observe.drafts.triage import TriageResult
    from buildbeat.observe.journal import ObserveRepair


class CycleResult(Struct, frozen=True):
    report: CycleReport
    #: Why the due probes did not run, if another process was running them.
    skip_reason: str | None = None


class CrontabEntry(Struct, frozen=True, kw_only=True):
    line: str
    has_scheduled_probe: bool
    #: The environment variables that notifications need, which cron does not inherit.
    variable_names: list[str]


class ReplaySummary(Struct, frozen=True, kw_only=True, rename="camel"):
    cycles: int
    events: int
    last_digest: str | None


def create_observe_context(directory: Path | None, config_path: Path | None = None) -> RequestContext:
    """Without `directory`, use the one that `config_path` applies to, or else the current directory."""
    if config_path and not directory:
        root = load_observe_config(config_path).root
    else:
        root = _find_observe_root((directory or Path()).resolve())
    return RequestContext(repository=Repo(root), working_directory=root)


async def run_probes(
    context: RequestContext,
    *,
    config_path: Path | None = None,
    due_only: bool = False,
    on_result: Callable[[ProbeResult], None] | None = None,
) -> CycleResult:
    """Run one cycle. With `due_only`, a concurrent cycle is not an error, because the next call runs what is due."""
    from anyio.to_thread import run_sync

    from buildbeat.observe.cycle import CycleReport, run_cycle

    _, config = await run_sync(_load_config, context, config_path)
    try:
        return CycleResult(await run_cycle(config, due=due_only, on_result=on_result))
    except Busy as error:
        if not due_only:
            raise
        return CycleResult(CycleReport(), skip_reason=str(error))


def get_observe_status(context: RequestContext, *, config_path: Path | None = None) -> ObserveView:
    if config_path is None:
        return build_observe_view(context.repository, None)
    context, config = _load_config(context, config_path)
    return build_observe_view(context.repository, context.repository.get_relative_path(config.path))


async def triage_draft(context: RequestContext, draft: str, action: Action, *, note: str | None = None) -> TriageResult:
    """`draft` is the path of the draft or a prefix of its fingerprint."""
    from buildbeat.observe.drafts import triage

    require_choice("action", action, Action)
    return await triage.triage_draft(context.repository, draft, action, by=context.user, note=note)


def build_crontab_entry(context: RequestContext, *, config_path: Path | None = None) -> CrontabEntry:
    from buildbeat.notify import list_environment_variables
    from buildbeat.observe.crontab import format_crontab_line

    context, config = _load_config(context, config_path)
    return CrontabEntry(
        line=format_crontab_line(config),
        has_scheduled_probe=any(probe.get_due_time(None, 0) is not None for probe in config.settings.providers),
        variable_names=list_environment_variables(context.repository),
    )


def replay_observe_ledger(context: RequestContext) -> ReplaySummary:
    """Verify the observe ledger from its first event. Raise Damaged if it is invalid."""
    ledger = replay_observe(context.repository).require_valid()
    if not ledger.position.seq:
        hint = create_hint("observe", "run", why="run the probes")
        raise Refused("there is no observe ledger in this repository", hint)
    return ReplaySummary(cycles=ledger.state.cycles, events=ledger.position.seq, last_digest=ledger.position.digest)


async def repair_observe_ledger(context: RequestContext) -> ObserveRepair:
    """Back up a damaged observe ledger and truncate it to its valid events."""
    from buildbeat.observe import journal

    return await journal.repair_observe_ledger(context.repository, by=context.user)


def _find_observe_root(directory: Path) -> Path:
    if get_observe_directory(Repo(directory)).is_dir():
        return directory
    try:
        return find_root(directory)
    except BadInput:
        if not (directory / OBSERVE_FILE).exists():
            raise
        return directory


def _load_config(context: RequestContext, config_path: Path | None) -> tuple[RequestContext, ObserveConfig]:
    """Return the config, and `context` for the directory that its `repo` key names."""
    root = context.repository.root
    config = load_observe_config(config_path or root / OBSERVE_FILE, root)
    return switch_repository(context, config.root), config

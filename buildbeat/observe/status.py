"""The view for `observe status`: each probe's last result and next due time, and the drafts."""

import time
from datetime import datetime

from msgspec import Struct

from buildbeat.common.errors import Hint, create_hint
from buildbeat.kernel.events import EvidenceStatus
from buildbeat.observe.config import OBSERVE_FILE, Probe, load_observe_config
from buildbeat.observe.drafts.storage import read_drafts
from buildbeat.observe.drafts.view import DraftView, build_draft_view
from buildbeat.observe.events import ObserveState, ProbeEvidence
from buildbeat.observe.ledger import REPAIR_HINT, get_live_directory, is_probe_running, read_observe
from buildbeat.observe.schedule import OVERDUE_SECONDS
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.chain import format_timestamp
from buildbeat.store.output.live import read_live, read_tail


class RunningProbe(Struct, frozen=True, rename="camel"):
    diagnosing: bool
    started_at: str
    tail: list[str]


class ProbeView(Struct, frozen=True, rename="camel"):
    id: str
    #: None if there is no config.
    schedule: str | None
    last: ProbeEvidence | None
    last_at: str | None
    recent: tuple[EvidenceStatus, ...]
    due_at: str | None
    overdue: bool
    running: RunningProbe | None


class ObserveView(Struct, frozen=True, rename="camel"):
    cycles: int
    last_cycle_at: str | None
    running: bool
    probes: list[ProbeView]
    drafts: list[DraftView]
    #: A damaged ledger or damaged drafts.
    problems: list[str]
    next: list[Hint]


def build_observe_view(repo: Repo, config: str | None = None) -> ObserveView:
    """`config` is relative to `repo`. It defaults to OBSERVE_FILE if that exists, or else to the last cycle's."""
    # Locks are read before the ledger, so that the result of a probe that ends in between is included.
    running_ids = {path.name for path in get_live_directory(repo).glob("*") if is_probe_running(repo, path.name)}
    ledger = read_observe(repo)
    drafts = read_drafts(repo)
    state = ledger.state
    config = config or next(
        (ref for ref in (OBSERVE_FILE, state.config_ref) if ref and (repo.root / ref).exists()), None
    )
    probes: dict[str, Probe | None] = dict.fromkeys(state.probes)
    if config or not (state.cycles or drafts.valid or drafts.problems or ledger.damage):
        configured_probes = load_observe_config(repo.root / (config or OBSERVE_FILE), repo.root).settings.providers
        probes = {probe.id: probe for probe in configured_probes}
    probe_views = [
        _build_probe_view(repo, state, probe_id, probe, probe_id in running_ids) for probe_id, probe in probes.items()
    ]
    if ledger.damage:
        hints = [REPAIR_HINT]
    elif running_ids:
        hints = []
    else:
        hints = _list_hints(repo, probe_views, config)
    return ObserveView(
        cycles=state.cycles,
        last_cycle_at=state.started_at,
        running=bool(running_ids),
        probes=probe_views,
        drafts=[build_draft_view(repo, draft) for draft in drafts.valid],
        problems=[*filter(None, [ledger.damage]), *drafts.problems],
        next=hints,
    )


def _build_probe_view(
    repo: Repo, state: ObserveState, probe_id: str, probe: Probe | None, is_running: bool
) -> ProbeView:
    probe_state = state.probes.get(probe_id)
    now = time.time()
    due_time = probe.get_due_time(probe_state, now) if probe else None
    # A running probe is skipped, so the delay counts from its last result at the earliest.
    idle_since = datetime.fromisoformat(probe_state.at).timestamp() if probe_state else 0
    return ProbeView(
        id=probe_id,
        schedule=probe.schedule if probe else None,
        last=probe_state.last if probe_state else None,
        last_at=probe_state.at if probe_state else None,
        recent=probe_state.recent if probe_state else (),
        due_at=None if due_time is None else format_timestamp(due_time),
        overdue=due_time is not None and not is_running and now - max(due_time, idle_since) > OVERDUE_SECONDS,
        running=_read_running_probe(repo, probe_id) if is_running else None,
    )


def _read_running_probe(repo: Repo, probe: str) -> RunningProbe | None:
    directory = get_live_directory(repo, probe)
    live = read_live(directory)
    return RunningProbe(live.step == "diagnose", live.started_at, read_tail(directory, live, 3)) if live else None


def _list_hints(repo: Repo, probe_views: list[ProbeView], config: str | None) -> list[Hint]:
    options = ("--config", config, "--repo", str(repo.root)) if config and config != OBSERVE_FILE else ()
    hints = []
    if any(not view.last for view in probe_views):
        hints.append(create_hint("observe", "run", *options, why="run every probe now"))
    if any(view.overdue or (view.due_at and not view.last) for view in probe_views):
        hints.append(create_hint("observe", "cron", *options, why="print the line to add to your crontab"))
    return hints

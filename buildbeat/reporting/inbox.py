"""Lists every Run that is blocked on a user."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from buildbeat.common.errors import Damaged, Hint
from buildbeat.kernel.run.state import RunState
from buildbeat.observe.drafts.view import DraftView, list_open_drafts
from buildbeat.queries.deliveries import DeliveryView, add_pull_request_hints, list_pull_requests
from buildbeat.queries.in_flight import compute_age_ms
from buildbeat.queries.merge import MergeView, apply_merge_view, get_waiting_merge_views
from buildbeat.queries.phase import (
    Phase,
    RequestView,
    build_request_view,
    list_open_run_commands,
    list_pending_flags,
    read_phase,
)
from buildbeat.store.layout import Repo
from buildbeat.store.runs.facts import read_stored_facts
from buildbeat.store.runs.history import list_runs
from buildbeat.store.runs.states import read_open_states
from buildbeat.store.runs.summary import RunSummary


class InboxItem(Struct, frozen=True, rename="camel"):
    run: str
    work: str
    phase: Phase
    waited_ms: int | None
    request: RequestView | None
    reason: str | None
    next: Sequence[Hint]
    pull_request: DeliveryView | None = None
    #: Only for a Run that waits for its final decision.
    merge: MergeView | None = None
    #: The flags of the candidate that waits for a decision.
    flags: tuple[str, ...] = ()


class Inbox(Struct, frozen=True):
    #: Grouped by Work, with the Work that has waited longest first.
    items: list[InboxItem]
    running: list[str]
    drafts: list[DraftView]
    #: An error for each draft that cannot be read.
    problems: list[str]


def build_inbox(repo: Repo) -> Inbox:
    runs = list_runs(repo)
    states = read_open_states(repo, runs)
    unfinished_runs = (run for run in runs if run.is_open or run.status == "DAMAGED" or not run.compacted)
    items = [_build_item(repo, run, states.get(run.id)) for run in unfinished_runs]
    merges = get_waiting_merge_views(repo, states.values())
    items = [_add_merge(item, states[item.run], merges[item.run]) if item.run in merges else item for item in items]
    pull_requests = list_pull_requests(repo, runs, (item.work for item in items))
    items = [_add_pull_request(item, pull_requests.get(item.run)) for item in items]
    blocked_items = (item for item in items if item.phase != "running" and (item.phase != "ended" or item.next))
    items_by_wait = sorted(blocked_items, key=lambda item: -(item.waited_ms or 0))
    work_indexes = {work: index for index, work in enumerate(dict.fromkeys(item.work for item in items_by_wait))}
    running = [item.run for item in items if item.phase == "running"]
    return Inbox(sorted(items_by_wait, key=lambda item: work_indexes[item.work]), running, *list_open_drafts(repo))


def _add_merge(item: InboxItem, state: RunState, merge: MergeView) -> InboxItem:
    return replace(item, merge=merge, next=apply_merge_view(item.next, state, merge))


def _add_pull_request(item: InboxItem, pull_request: DeliveryView | None) -> InboxItem:
    return replace(item, pull_request=pull_request, next=add_pull_request_hints(item.next, pull_request))


def _build_item(repo: Repo, run: RunSummary, state: RunState | None) -> InboxItem:
    if not run.has_ledger:
        return InboxItem(run.id, run.work, "damaged", None, None, run.reason, ())
    phase: Phase = "waiting"
    try:
        if state is None or state.request is None:
            ledger, phase = read_phase(repo, run.id)
            if phase == "running":
                return InboxItem(run.id, run.work, phase, None, None, None, ())
            state = ledger.require_valid_state()
        facts = read_stored_facts(repo, state)
    except Damaged as damage:
        return InboxItem(run.id, run.work, "damaged", None, None, str(damage), damage.hints)
    request = build_request_view(state, facts)
    commands = list_open_run_commands(state, facts, phase)
    waited_ms = request.waited_ms if request else compute_age_ms(state.updated_at)
    reason = state.interruption if phase == "runner-gone" else None
    return InboxItem(run.id, run.work, phase, waited_ms, request, reason, commands, flags=list_pending_flags(state))

"""Combines the backlog with the Runs and Git. `backlog list`, `next` and the loop all read this snapshot."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from buildbeat.backlog.card_status import CardFilter, CardStatus, Revert, derive_card_status
from buildbeat.backlog.circuit_breakers import CardRun, LoopEvent, count_failures, is_rejection
from buildbeat.backlog.markdown import Backlog
from buildbeat.backlog.model import Problem, Status
from buildbeat.backlog.storage import read_backlog, read_loop_events
from buildbeat.common.errors import Refused, create_hint
from buildbeat.config.loop import LoopConfig
from buildbeat.config.yaml.conversion import find_closest_match
from buildbeat.store.layout import Repo
from buildbeat.store.runs.history import list_directory, list_runs
from buildbeat.store.runs.merges import Delivery, exclude_reverted, find_deliveries
from buildbeat.store.runs.summary import RunSummary

#: Bounds the time spent on suggesting an id.
_MAX_COMPARED_IDS = 10_000
_MAX_EPIC_HINTS = 20


class BacklogSnapshot(Struct, frozen=True):
    config: LoopConfig
    card_statuses: list[CardStatus]
    problems: list[Problem]
    #: Every Run of the repository, oldest first.
    all_runs: list[RunSummary]
    #: The Runs that belong to a card, oldest first.
    card_runs: list[CardRun]
    deliveries: dict[str, Delivery]
    notes: list[LoopEvent]
    work_ids: frozenset[str]

    def find_card(self, card_id: str) -> CardStatus:
        """Return the status of the card `card_id`, which is case-insensitive."""
        for card_status in self.card_statuses:
            if card_status.card.id.upper() == card_id.upper():
                return card_status
        card_ids = [card_status.card.id for card_status in self.card_statuses[:_MAX_COMPARED_IDS]]
        similar_id = find_closest_match(card_id.upper(), card_ids)
        suggestion = f"; did you mean {similar_id}?" if similar_id else ""
        raise Refused(f"there is no card {card_id}{suggestion}", create_hint("backlog", "list"))

    def create_filter(self, cards: Iterable[str] = (), epic: str | None = None) -> CardFilter:
        """Each item of `cards` is a comma-separated list of ids. `epic` is a name, or a unique substring of one."""
        card_ids = (card_id for argument in cards for card_id in argument.replace(",", " ").split())
        canonical_ids = tuple(self.find_card(card_id).card.id for card_id in card_ids)
        return CardFilter(canonical_ids, None if epic is None else self._resolve_epic(epic))

    def _resolve_epic(self, query: str) -> str:
        epics = list(dict.fromkeys(status.card.epic for status in self.card_statuses if status.card.epic))
        normalized_query = query.casefold().removeprefix("epic:").strip()
        matches = [epic for epic in epics if epic.casefold() == normalized_query]
        if not matches:
            matches = [epic for epic in epics if normalized_query in epic.casefold()]
        if len(matches) == 1:
            return matches[0]
        message = f"{len(matches)} epics match {query!r}" if matches else f"there is no epic {query!r}"
        hints = (create_hint("backlog", "list", "--epic", epic) for epic in (matches or epics)[:_MAX_EPIC_HINTS])
        raise Refused(message, *hints)


class CardView(Struct, frozen=True, rename="camel", gc=False):
    id: str
    title: str
    epic: str | None
    status: Status
    depends_on: tuple[str, ...]


def read_backlog_snapshot(
    repo: Repo, config: LoopConfig, active_runs: Collection[CardRun] = (), *, missing_ok: bool = False
) -> BacklogSnapshot:
    """`active_runs` are the Runs that the caller is executing, which may not have a ledger yet."""
    backlog = Backlog() if missing_ok and not config.backlog.exists() else read_backlog(repo, config.backlog)
    all_runs = list_runs(repo)
    notes = read_loop_events(repo)
    work_ids = frozenset(list_directory(repo.works))
    card_ids = {card.id for card in backlog.cards}
    summaries = [run for run in all_runs if _get_card_id(run) in card_ids]
    runs_by_id = {run.id: _create_card_run(run) for run in summaries} | {run.id: run for run in active_runs}
    card_runs = list(runs_by_id.values())
    runs_by_card = defaultdict(list)
    for run in card_runs:
        runs_by_card[run.card].append(run)
    merges = find_deliveries(repo, summaries)
    deliveries = exclude_reverted(merges)
    reverts = _collect_reverts(merges, notes)
    failure_counts = count_failures(card_runs, notes, deliveries)
    card_statuses = [
        derive_card_status(
            card,
            runs_by_card.get(card.id, ()),
            failure_counts.get(card.id, 0),
            is_delivered=card.id in deliveries,
            has_work=card.id in work_ids,
            revert=reverts.get(card.id),
        )
        for card in backlog.cards
    ]
    return BacklogSnapshot(config, card_statuses, backlog.problems, all_runs, card_runs, deliveries, notes, work_ids)


def build_card_views(card_statuses: Sequence[CardStatus]) -> list[CardView]:
    return [
        CardView(row.card.id, row.card.title, row.card.epic, row.status, row.card.depends_on) for row in card_statuses
    ]


def format_problems(repo: Repo, backlog_path: Path, problems: Iterable[Problem]) -> list[str]:
    relative_path = repo.get_relative_path(backlog_path)
    return [f"{relative_path}:{problem.line}: {problem.message}" for problem in problems]


def _collect_reverts(merges: Mapping[str, Delivery], notes: Iterable[LoopEvent]) -> dict[str, Revert]:
    """Return the reverts by card id. A release applies only to the revert commit that its record names."""
    released = {(note.card, commit) for note in notes if note.action == "release" for commit in note.details}
    return {
        card_id: Revert(delivery.run, delivery.reverts[0], (card_id, delivery.reverts[0]) in released)
        for card_id, delivery in merges.items()
        if delivery.reverts
    }


def _get_card_id(run: RunSummary) -> str:
    """Fall back to the Run's id, since a ledger whose first line is damaged names no Work."""
    return run.work or run.id.removeprefix("RUN-").rpartition("-")[0]


def _create_card_run(run: RunSummary) -> CardRun:
    return CardRun(
        id=run.id,
        card=_get_card_id(run),
        status=run.status,
        created_at=run.created_at,
        updated_at=run.updated_at,
        request_kind=run.waiting[1] if run.waiting else None,
        request_history=run.request_kinds,
        reason=run.reason,
        requested_at=run.requested_at,
        is_rejected=is_rejection(run.status, run.reason),
    )

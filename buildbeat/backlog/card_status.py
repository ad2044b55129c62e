"""Derives each card's status from its Runs, and the reason why the loop skips a card."""

import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Literal

from msgspec import Struct

from buildbeat.backlog.circuit_breakers import FAILURE_HOLD_REASON, FAILURES_TO_HOLD, CardRun
from buildbeat.backlog.model import BUILDABLE_KINDS, Card, Status
from buildbeat.common.errors import Hint, create_hint
from buildbeat.common.tags import get_tag_values
from buildbeat.kernel.scope import format_list

SkipKind = Literal[
    # Derived from the backlog and the Runs.
    "done", "cut", "problem", "hold", "taken", "kind", "manual", "dependency", "approved", "damaged", "waiting", "open",
    # Determined by the scheduler.
    "queued", "limit", "overlap", "refused", "closed", "accept", "draft", "ended", "agent", "busy",
]  # fmt: skip


class HoldCause(Enum):
    MANUAL = auto()
    FAILURE_LIMIT = auto()
    REVERT = auto()


class CardStatus(Struct, frozen=True, gc=False):
    card: Card
    status: Status
    #: Whether other cards can depend on it: it is merged, or was completed without buildbeat.
    is_settled: bool = False
    #: Its latest Run that is open, damaged, or approved and not merged.
    run: CardRun | None = None
    failure_count: int = 0
    #: The commit that reverted it, while that keeps it on hold.
    reverted_by: str | None = None

    @property
    def hold_reason(self) -> str:
        """The status cell's text for an automatic hold, which `parse_hold_cause` reads back."""
        return f"reverted by {self.reverted_by[:12]}" if self.reverted_by else FAILURE_HOLD_REASON


class SkipReason(Struct, frozen=True, gc=False):
    kind: SkipKind
    message: str
    hints: tuple[Hint, ...] = ()


class CardFilter(Struct, frozen=True):
    """The cards that a command applies to. Without `cards` and `epic`, every card matches."""

    cards: tuple[str, ...] = ()
    epic: str | None = None

    def matches_card(self, card: Card) -> bool:
        matches_id = not self.cards or card.id in self.cards
        return matches_id and self.epic in (None, card.epic)


class Revert(Struct, frozen=True, gc=False):
    """The merged candidate of `run` is reverted by `commit`."""

    run: str
    commit: str
    #: Whether `backlog release` has since allowed a new Run.
    is_released: bool


def parse_hold_cause(cell: str) -> HoldCause:
    """Return the cause of the hold in a status cell. The cell is its only record, so these patterns must not change."""
    if re.search(r"\(failed in 3 Runs\)", cell):
        return HoldCause.FAILURE_LIMIT
    if re.search(r"\(reverted by [0-9a-f]{12}\)", cell):
        return HoldCause.REVERT
    return HoldCause.MANUAL


def derive_card_status(
    card: Card,
    runs: Sequence[CardRun],
    failure_count: int,
    *,
    is_delivered: bool,
    has_work: bool,
    revert: Revert | None = None,
) -> CardStatus:
    """Return the status of `card`. A user's Hold or Cut always applies, and any other only if `runs` is empty."""
    declared_status = card.declared_status
    if is_delivered:
        is_manual_hold = declared_status == "hold" and parse_hold_cause(card.status_cell) is HoldCause.MANUAL
        is_set_by_user = is_manual_hold or declared_status == "cut"
        return CardStatus(card, declared_status if is_set_by_user else "done", is_settled=True)
    current_runs = _exclude_reverted_runs(runs, revert.run) if revert else runs
    run = next((run for run in reversed(current_runs) if _is_blocking_new_run(run)), None)
    has_newer_run = revert is not None and run is not None and run.id != revert.run
    if revert and not revert.is_released and not has_newer_run and declared_status not in ("cut", "unknown"):
        return CardStatus(card, "hold", run=run, failure_count=failure_count, reverted_by=revert.commit)
    status: Status = "in-progress" if run else "todo"
    if declared_status in ("hold", "cut", "unknown") or (not runs and (declared_status == "done" or not has_work)):
        status = declared_status
    elif failure_count >= FAILURES_TO_HOLD:
        status = "hold"
    return CardStatus(card, status, is_settled=status == "done", run=run, failure_count=failure_count)


def get_skip_reason(
    card_status: CardStatus, settled_ids: Collection[str], problems_by_card: Mapping[str, str]
) -> SkipReason | None:
    """Return why the card is not eligible, or None if the backlog and the Runs show no reason."""
    card = card_status.card
    if card_status.status == "done":
        return SkipReason("done", "marked Done")
    if card_status.status == "cut":
        return SkipReason("cut", "marked Cut")
    if card.id in problems_by_card:
        return SkipReason("problem", problems_by_card[card.id])
    if card_status.status == "hold":
        has_reason_in_cell = card.declared_status == "hold" and not card_status.reverted_by
        reason = card.status_cell if has_reason_in_cell else card_status.hold_reason
        release_hint = create_hint("backlog", "release", card.id, why="make the card eligible again")
        return SkipReason("hold", f"on hold: {reason}", (release_hint,))
    if card_status.run:
        return _describe_blocking_run(card_status.run)
    if card_status.status == "in-progress":
        return SkipReason("taken", "marked In Progress without a Run, so it is treated as manual work")
    if card.kind not in BUILDABLE_KINDS:
        return SkipReason("kind", f"the loop builds only {', '.join(BUILDABLE_KINDS)} cards, not {card.kind}")
    if card.tags and ("manual-only" in card.tags or set(get_tag_values(card.tags, "manual-only")) - {"false"}):
        return SkipReason("manual", "tagged manual-only")
    if unmerged_ids := [card_id for card_id in card.depends_on if card_id not in settled_ids]:
        return SkipReason("dependency", f"waiting for {format_list(unmerged_ids)} to be merged")
    return None


def sort_by_priority(cards: Iterable[Card]) -> list[Card]:
    return sorted(cards, key=lambda card: BUILDABLE_KINDS.index(card.kind))


def can_overlap(left_patterns: Iterable[str], right_patterns: Iterable[str]) -> bool:
    """Return whether two lists of path patterns could match the same file. False positives are allowed."""
    right_prefixes = [_get_literal_prefix(pattern) for pattern in right_patterns]
    left_prefixes = map(_get_literal_prefix, left_patterns)
    return any(left.startswith(right) or right.startswith(left) for left in left_prefixes for right in right_prefixes)


def _get_literal_prefix(pattern: str) -> str:
    """Return the prefix of every path that `pattern` matches, where each path has a trailing slash."""
    normalized = posixpath.normpath(pattern).lstrip("/")
    return "" if normalized == "." else re.split(r"[*?\[<]", f"{normalized}/")[0]


def _exclude_reverted_runs(runs: Sequence[CardRun], reverted_run: str) -> list[CardRun]:
    """Drop the approved Runs up to `reverted_run`, which no longer wait for a merge."""
    last_index = next((index for index, run in enumerate(runs) if run.id == reverted_run), -1)
    return [run for index, run in enumerate(runs) if index > last_index or run.status != "SUCCEEDED"]


def _is_blocking_new_run(run: CardRun) -> bool:
    return run.is_open or run.status in ("SUCCEEDED", "DAMAGED")


def _describe_blocking_run(run: CardRun) -> SkipReason:
    hints = (create_hint("status", "--run", run.id, why="show the next step"),)
    if run.status == "SUCCEEDED":
        return SkipReason("approved", f"{run.id} is approved but not merged", hints)
    if run.status == "DAMAGED":
        return SkipReason("damaged", f"{run.id} is damaged: {run.reason}", hints)
    if run.request_kind:
        return SkipReason("waiting", f"{run.id} is waiting for a decision ({run.request_kind})", hints)
    return SkipReason("open", f"{run.id} is open", hints)

"""Limits the cost of repeated failures. All circuit breaker state is derived from the Runs and the loop's log."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from enum import StrEnum
from typing import Literal

from msgspec import Struct

from buildbeat.common.record import Record
from buildbeat.kernel.run.state import OPEN_STATUSES

FAILURES_TO_HOLD = 3
FAILURES_TO_PAUSE = 3
#: The reason in the status cell of a card that reached `FAILURES_TO_HOLD`.
FAILURE_HOLD_REASON = f"failed in {FAILURES_TO_HOLD} Runs"
#: The value of `Note.by` when a circuit breaker wrote the record.
LOOP_AUTHOR = "the loop"

#: The request kinds that count as a failure of the card.
FAILURE_REQUEST_KINDS = frozenset(
    (
        "repeated-failure",
        "budget",
        "work-review-cap",
        "scope-violation",
        "empty-build",
        "review-not-converging",
        "commit-refused",
    )
)


class PauseCause(StrEnum):
    MANUAL = "manual"
    CONSECUTIVE_FAILURES = "consecutive-failures"
    WORKTREE_LIMIT = "worktree-limit"


class CardRun(Struct, frozen=True, gc=False):
    """The fields of a Run that determine its card's status and the circuit breakers."""

    id: str
    card: str
    status: str
    created_at: str
    updated_at: str
    #: The kind of its pending request.
    request_kind: str | None = None
    #: The kind of each request that it has made, oldest first.
    request_history: tuple[str, ...] = ()
    #: Why it ended or is damaged, for display only.
    reason: str | None = None
    #: When it last requested a decision.
    requested_at: str = ""
    is_rejected: bool = False

    @property
    def is_open(self) -> bool:
        return self.status in OPEN_STATUSES

    @property
    def has_passed(self) -> bool:
        return self.status == "SUCCEEDED" or self.request_kind == "final-decision"

    @property
    def has_failed(self) -> bool:
        # Rejecting a Run after an infrastructure error only discards it; that is not a failure of the card.
        is_work_rejected = self.is_rejected and self.request_history[-1:] != ("infra",)
        return not self.has_passed and (is_work_rejected or self.status == "FAILED" or self._has_failure_request)

    @property
    def result_at(self) -> str:
        """When it passed or failed. Ending a Run that already had a result does not change this time."""
        had_result = self.status == "SUCCEEDED" or self._has_failure_request
        return (self.requested_at or self.created_at) if had_result and not self.request_kind else self.updated_at

    @property
    def _has_failure_request(self) -> bool:
        return not FAILURE_REQUEST_KINDS.isdisjoint(self.request_history)


class LoopEvent(Record, frozen=True):
    """A record in the loop's log: a pause or resume of the loop, or a hold or release of a card."""

    ts: str
    action: Literal["pause", "resume", "hold", "release"]
    by: str
    card: str | None = None
    reason: str | None = None
    details: tuple[str, ...] = ()
    #: Only for a pause, and absent from records of release 0.1.0. Read it with `get_pause_cause`.
    cause: PauseCause | None = None


def is_rejection(status: str, reason: str | None) -> bool:
    """Return whether a Run was rejected. A ledger distinguishes that from `stop` only by the prefix of `reason`."""
    return status == "CANCELLED" and (reason or "").startswith("rejected")


def get_pause_cause(pause: LoopEvent) -> PauseCause:
    """Return the cause of `pause`. For a record of release 0.1.0, infer it from the author and the reason."""
    if pause.cause:
        return pause.cause
    if pause.by != LOOP_AUTHOR:
        return PauseCause.MANUAL
    return PauseCause.WORKTREE_LIMIT if "worktrees" in (pause.reason or "") else PauseCause.CONSECUTIVE_FAILURES


def find_recorded_pause(notes: Sequence[LoopEvent]) -> LoopEvent | None:
    """Return the latest pause in `notes`, unless a resume follows it."""
    latest_note = next((note for note in reversed(notes) if note.card is None), None)
    return latest_note if latest_note and latest_note.action == "pause" else None


def count_failures(
    runs: Iterable[CardRun], notes: Iterable[LoopEvent], delivered_ids: Collection[str]
) -> dict[str, int]:
    """Return, by card id, the number of failed Runs since the card was last held or released."""
    reset_times = {note.card: note.ts for note in notes}
    return Counter(
        run.card
        for run in runs
        if run.has_failed and run.card not in delivered_ids and run.result_at > reset_times.get(run.card, "")
    )


def list_consecutive_failures(
    runs: Iterable[CardRun], notes: Iterable[LoopEvent], delivered_ids: Collection[str]
) -> list[CardRun]:
    """Return the latest failed Run of each card that has failed since the last passed Run or `loop resume`."""
    resumed_at = max((note.ts for note in notes if note.action == "resume"), default="")
    failed_runs: dict[str, CardRun] = {}
    for run in sorted((run for run in runs if run.result_at > resumed_at), key=lambda run: run.result_at):
        if run.has_passed:
            failed_runs.clear()
        elif run.has_failed and run.card not in delivered_ids:
            failed_runs[run.card] = run
    return list(failed_runs.values())

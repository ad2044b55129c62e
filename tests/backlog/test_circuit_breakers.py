import pytest
from msgspec.structs import replace

from buildbeat.backlog.card_status import CardStatus, HoldCause, can_overlap, parse_hold_cause
from buildbeat.backlog.circuit_breakers import (
    FAILURE_REQUEST_KINDS,
    LOOP_AUTHOR,
    CardRun,
    LoopEvent,
    PauseCause,
    count_failures,
    get_pause_cause,
    list_consecutive_failures,
)
from buildbeat.backlog.model import Card, replace_status_label


def create_stopped_run(card, timestamp, kind):
    return CardRun(f"RUN-{card}-{timestamp}", card, "WAITING_HUMAN", f"{timestamp}", f"{timestamp}.5", kind, (kind,))


def reject_run(run, timestamp):
    return replace(run, status="CANCELLED", updated_at=f"{timestamp}", request_kind=None, is_rejected=True)


def format_failed_card_ids(runs, notes=(), delivered_ids=()):
    return "".join(run.card for run in list_consecutive_failures(runs, notes, delivered_ids))


@pytest.mark.parametrize(
    "kind", [*sorted(FAILURE_REQUEST_KINDS), "infra", "boundary", "final-decision", "finding-triage"]
)
def test_failure_requests_and_rejections_count_except_after_an_infrastructure_error(kind):
    run = create_stopped_run("A", 1, kind)
    assert run.has_failed == (kind in FAILURE_REQUEST_KINDS)
    assert count_failures([reject_run(run, 2)], [], ()) == ({} if kind == "infra" else {"A": 1})


def test_pass_resets_consecutive_failures_and_infrastructure_errors_are_ignored():
    kinds = ["budget", "final-decision", "budget", "infra", "empty-build"]
    assert (
        format_failed_card_ids(
            [
                create_stopped_run(card, timestamp, kind)
                for timestamp, (card, kind) in enumerate(zip("ABCDE", kinds, strict=True))
            ]
        )
        == "CE"
    )


def test_repeated_failures_of_one_card_count_once_as_consecutive():
    assert format_failed_card_ids([create_stopped_run("A", timestamp, "budget") for timestamp in range(3)]) == "A"


def test_failures_of_a_delivered_card_do_not_count():
    runs = [create_stopped_run(card, timestamp, "budget") for timestamp, card in enumerate("ABC")]
    assert (format_failed_card_ids(runs, delivered_ids="B"), count_failures(runs, [], "B")) == ("AC", {"A": 1, "C": 1})


def test_ending_a_run_that_failed_before_a_resume_or_release_does_not_count_it_again():
    runs = [
        reject_run(create_stopped_run("A", 1, "budget"), 5),
        reject_run(create_stopped_run("B", 2, "final-decision"), 6),
    ]
    assert format_failed_card_ids(runs, [LoopEvent("4", "resume", "tester")]) == "B"
    assert count_failures(runs, [LoopEvent("4", "release", "tester", card) for card in "AB"], ()) == {"B": 1}


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ("src", "./src/a.py", True),
        ("src/**", "src/", True),
        ("src/a*", "src/ab/c", True),
        (".", "docs", True),
        ("src/a", "src/ab", False),
        ("src/*.py", "docs", False),
    ],
)
def test_patterns_overlap_if_they_can_match_the_same_file(left, right, expected):
    assert can_overlap([left], [right]) == can_overlap([right], [left]) == expected


@pytest.mark.parametrize(("reverted_by", "expected"), [(None, HoldCause.FAILURE_LIMIT), ("a" * 40, HoldCause.REVERT)])
def test_automatic_hold_cause_is_parsed_from_the_written_cell(reverted_by, expected):
    card_status = CardStatus(Card("US-1", 1, "Title", "Todo"), "hold", reverted_by=reverted_by)
    assert parse_hold_cause(replace_status_label("Todo", "hold", card_status.hold_reason)) is expected


@pytest.mark.parametrize(
    ("author", "reason", "stored_cause", "expected"),
    [
        (LOOP_AUTHOR, "ended Runs have left 2 worktrees", None, PauseCause.WORKTREE_LIMIT),
        (LOOP_AUTHOR, "3 cards failed in a row", None, PauseCause.CONSECUTIVE_FAILURES),
        ("tester", "too many worktrees", None, PauseCause.MANUAL),
        (LOOP_AUTHOR, "too many worktrees", PauseCause.MANUAL, PauseCause.MANUAL),
    ],
)
def test_pause_cause_is_inferred_from_text_only_if_it_is_not_stored(author, reason, stored_cause, expected):
    assert get_pause_cause(LoopEvent("1", "pause", author, reason=reason, cause=stored_cause)) is expected

from itertools import product

import pytest
from msgspec.structs import replace

from buildbeat.kernel import delivery_events as ev
from buildbeat.kernel.delivery_events import Checks, PullRequestState
from buildbeat.kernel.delivery_status import (
    DeliveryFacts,
    DeliveryRun,
    MergedCandidate,
    derive_delivery_status,
    needs_refresh,
    select_next_action,
)
from buildbeat.kernel.events import KERNEL, Event

PUBLISH_REQUEST = ev.PublishRequest("R1", "c1", "b", "main", "main", "origin", "buildbeat/W", "github.com/acme/app")
GREEN = PullRequestState("OPEN", "c1", "main", mergeable="MERGEABLE", merge_state="CLEAN", checks=Checks("green"))
MERGED = PullRequestState("MERGED", "c1", "main", merge_commit="m", exact=True)
WAITING_RUN = DeliveryRun("R1", "WAITING_HUMAN", "c1", True, "2026-01-01T00:00:00Z")
MERGED_CANDIDATE = MergedCandidate("R1", "c1", "main", "m")


def format_timestamp(hour):
    return f"2026-01-02T{hour:02}:00:00Z"


def build_facts(*events, runs=(WAITING_RUN,), merged=None):
    """Return the facts of a published Work at noon. `events` are recorded at 02:00, 03:00 and so on."""
    delivery_state = ev.DeliveryState()
    for hour, data in enumerate((PUBLISH_REQUEST, ev.Published(PUBLISH_REQUEST, 1, "url"), *events)):
        delivery_state = ev.apply_delivery_event(
            delivery_state, Event(hour, format_timestamp(hour), "R1", "W", "", KERNEL, data, "")
        )
    return DeliveryFacts(format_timestamp(12), {run.id: run for run in runs}, delivery_state, merged)


def build_failing_pull(since):
    return replace(GREEN, checks=Checks("red", ("unit",), since))


@pytest.mark.parametrize(
    ("pull", "state", "cause", "expected_action"),
    [
        (GREEN, "awaiting-merge", None, "merge"),
        (replace(GREEN, checks=Checks()), "awaiting-merge", None, None),
        (replace(GREEN, mergeable="UNKNOWN"), "awaiting-merge", None, None),
        (build_failing_pull("2026-01-01T12:00:01Z"), "ci-failed", None, "fix"),
        (build_failing_pull("2026-01-01T12:00:00Z"), "degraded", "ci-stuck", "fix"),
        (replace(GREEN, draft=True), "degraded", "draft", None),
        (replace(GREEN, mergeable="CONFLICTING"), "degraded", "conflict", "fix"),
        (replace(build_failing_pull(format_timestamp(1)), head="theirs"), "degraded", "other-commits", None),
        (replace(GREEN, base="release"), "degraded", "other-target", None),
        (replace(GREEN, state="CLOSED"), "closed-unmerged", None, None),
        (replace(MERGED, head="theirs", exact=False), "merged-differently", None, None),
        (replace(MERGED, base="release", exact=False), "merged-differently", None, None),
        (MERGED, "degraded", "not-on-target", "conclude"),
    ],
)
def test_pull_request_state_determines_status_and_action(pull, state, cause, expected_action):
    facts = build_facts(pull)
    status = derive_delivery_status(facts)
    assert (status.state, status.cause) == (state, cause)
    assert status.since
    assert select_next_action(facts) == expected_action


def test_only_one_state_combination_merges_and_none_is_delivered():
    choices = {
        "state": ["OPEN", "CLOSED", "MERGED"],
        "head": ["c1", "theirs"],
        "base": ["main", "release"],
        "draft": [False, True],
        "mergeable": ["MERGEABLE", "CONFLICTING", "UNKNOWN"],
        "merge_state": ["CLEAN", "BLOCKED", "BEHIND", "UNSTABLE"],
        "changes_requested": [False, True],
        "checks": [Checks(result) for result in ("green", "none", "pending", "red")],
    }
    runs = [
        WAITING_RUN,
        replace(WAITING_RUN, status="CANCELLED", is_waiting=False),
        replace(WAITING_RUN, candidate="c2"),
    ]
    pulls = [PullRequestState(**dict(zip(choices, values, strict=True))) for values in product(*choices.values())]
    all_facts = [build_facts(pull, runs=[run]) for pull in pulls for run in runs]
    assert [
        (facts.delivery_state.pull_request, facts.published_run)
        for facts in all_facts
        if select_next_action(facts) == "merge"
    ] == [(GREEN, WAITING_RUN)]
    assert not [facts for facts in all_facts if derive_delivery_status(facts).state.startswith("delivered")]


def test_conflict_keeps_its_timestamp_while_mergeability_is_unknown():
    conflict = replace(GREEN, mergeable="CONFLICTING")
    facts = build_facts(conflict, replace(GREEN, mergeable="UNKNOWN"))
    assert (derive_delivery_status(facts).since, select_next_action(facts)) == (format_timestamp(2), None)
    assert derive_delivery_status(build_facts(conflict, GREEN, conflict)).since == format_timestamp(4)


def test_merge_is_external_unless_buildbeat_requested_it():
    assert (
        derive_delivery_status(build_facts(ev.MergeRequested(), MERGED, merged=MERGED_CANDIDATE)).state == "delivered"
    )
    assert (
        derive_delivery_status(build_facts(ev.MergeRequested("no"), MERGED, merged=MERGED_CANDIDATE)).state
        == "delivered-externally"
    )
    assert derive_delivery_status(build_facts(GREEN, merged=MERGED_CANDIDATE)).state == "delivered-externally"


def test_merge_of_another_run_supersedes_the_pull_request():
    facts = build_facts(GREEN, merged=MergedCandidate("R2", "c2", "main", "m"))
    assert (derive_delivery_status(facts).state, select_next_action(facts)) == ("superseded", None)


def test_fix_is_published_only_when_ready_and_the_pull_request_is_open():
    fix_started = ev.FixStarted("R2", "c1")
    running_fix = DeliveryRun("R2", "RUNNING", "c2", False, format_timestamp(4))
    ready_fix = replace(running_fix, status="WAITING_HUMAN", is_waiting=True)
    assert (
        select_next_action(
            build_facts(build_failing_pull(format_timestamp(1)), fix_started, runs=[WAITING_RUN, running_fix])
        )
        is None
    )
    assert (
        select_next_action(
            build_facts(build_failing_pull(format_timestamp(1)), fix_started, runs=[WAITING_RUN, ready_fix])
        )
        == "publish"
    )
    assert (
        select_next_action(build_facts(fix_started, replace(GREEN, state="CLOSED"), runs=[WAITING_RUN, ready_fix]))
        is None
    )


def test_refresh_stops_once_the_pull_request_cannot_change():
    closed = replace(GREEN, state="CLOSED")
    assert needs_refresh(build_facts(GREEN)) and needs_refresh(build_facts(closed))
    assert not needs_refresh(build_facts(closed, runs=[replace(WAITING_RUN, status="CANCELLED", is_waiting=False)]))
    concluded_facts = build_facts(MERGED, ev.DeliveryConcluded(), merged=MERGED_CANDIDATE)
    assert not needs_refresh(concluded_facts) and select_next_action(concluded_facts) is None

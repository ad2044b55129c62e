"""Check runs that share a name on one commit."""

from types import SimpleNamespace

import msgspec
import pytest

from buildbeat.delivery.github import ci

WORKFLOW_RUNS = [
    {"check_suite_id": 1, "workflow_id": 7, "event": "pull_request"},
    {"check_suite_id": 2, "workflow_id": 7, "event": "pull_request"},
    {"check_suite_id": 3, "workflow_id": 8, "event": "pull_request"},
    {"check_suite_id": 4, "workflow_id": 7, "event": "push"},
]


def create_check_run(run_id, conclusion, suite=1, app="github-actions", start_minute=None):
    minute = run_id * 10 if start_minute is None else start_minute
    return {
        "id": run_id,
        "name": "test",
        "conclusion": conclusion,
        "started_at": f"2026-01-01T00:{minute:02}:00Z",
        "completed_at": conclusion and f"2026-01-01T00:{minute + 5:02}:00Z",
        "app": {"slug": app},
        "check_suite": {"id": suite},
    }


@pytest.mark.parametrize(
    ("older", "newer", "expected"),
    [
        (["failure"], ["success"], "green"),
        (["failure"], ["success", 2], "green"),
        (["cancelled"], ["success", 2], "green"),
        (["success"], ["failure", 2], "red"),
        (["success"], [None, 2], "pending"),
        (["failure"], [None, 2], "pending"),
        (["failure"], ["skipped", 2], "red"),
        (["failure"], ["success", 3], "red"),
        (["failure"], ["success", 4], "red"),
        (["cancelled"], ["success", 4], "green"),
        (["failure"], ["success", 99], "red"),
        (["failure"], ["success", 1, "github-actions", 11], "red"),
        (["failure"], ["success", 5, "circleci"], "red"),
        (["failure", 5, "circleci"], ["success", 6, "circleci"], "green"),
    ],
    ids=str,
)
def test_only_a_newer_run_of_the_same_check_supersedes(older, newer, expected):
    responses = {
        "check_runs": [create_check_run(2, *newer), create_check_run(1, *older)],
        "workflow_runs": WORKFLOW_RUNS,
        "statuses": [],
    }
    github = SimpleNamespace(fetch_pages=lambda _path, key, kind: msgspec.convert(responses[key], list[kind]))
    assert ci.summarize_checks(ci.fetch_checks(github, "0" * 40)).result == expected


def test_pull_request_is_merged_once_its_failed_check_passes(project, hub):
    project.write_config(delivery={"autoMerge": True, "fixForward": 1})
    project.start_run()
    candidate = project.run_json("deliver")["candidate"]
    with hub.update_state() as state:
        state["workflow_runs"] = WORKFLOW_RUNS
        runs = [create_check_run(1, "cancelled", 4), create_check_run(2, "failure"), create_check_run(3, "success", 2)]
        state["check_runs"][candidate] = runs
    assert project.run_json("reconcile")[0]["state"] == "delivered"
    assert hub.get_pull_request()["headRefOid"] == candidate

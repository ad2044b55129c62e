"""The released version derives these results from the text of stored records, which has no enum to replace it."""

import json

import pytest

LOOP_LOG = "delivery/loop.jsonl"
AUTOMATIC_PAUSE_AUTHOR = "the loop"
USER_NAME = "tester"


def truncate_loop_log(workspace, pause_author, **replaced_fields):
    """Make the stored pause by `pause_author` the last record of the loop's log."""
    records = [json.loads(line) for line in (workspace.root / LOOP_LOG).read_text().splitlines()]
    index = [(record["action"], record["by"]) for record in records].index(("pause", pause_author))
    records[index:] = [records[index] | replaced_fields]
    workspace.write_file(LOOP_LOG, "".join(f"{json.dumps(record)}\n" for record in records))


def test_only_a_rejection_counts_as_a_card_failure(workspace):
    """US-2 was rejected, US-3 stopped, and US-4 rejected after an infrastructure failure. All are CANCELLED."""
    workspace.extract_archive("loop")
    status = workspace.read_json("loop", "status")
    assert status["failures"] == {"US-2": 1}
    assert status["streak"] == ["US-2"]


def test_merge_ends_an_automatic_hold_but_not_a_manual_hold(workspace):
    workspace.extract_archive("loop")
    backlog_rows = (workspace.root / "delivery/backlog.md").read_text().splitlines()
    assert any("FIX-1" in row and "(failed in 3 Runs)" in row for row in backlog_rows)
    statuses = {card["id"]: card["status"] for card in workspace.read_json("backlog", "list")}
    assert (statuses["FIX-1"], statuses["US-1"]) == ("done", "hold")


@pytest.mark.parametrize(
    ("pause_author", "exit_status", "expected_kind"), [(AUTOMATIC_PAUSE_AUTHOR, 0, "idle"), (USER_NAME, 3, "paused")]
)
def test_only_a_manual_pause_ends_a_loop_over_named_cards(workspace, pause_author, exit_status, expected_kind):
    workspace.extract_archive("loop")
    truncate_loop_log(workspace, pause_author, ts="2999-01-01T00:00:00.000Z")  # later than the start of `loop go`
    summary = workspace.read_json("loop", "go", "--cards", "US-7", exit_status=exit_status)
    assert summary["ended"]["kind"] == expected_kind


@pytest.mark.parametrize(("pause_author", "suggests_gc"), [(AUTOMATIC_PAUSE_AUTHOR, True), (USER_NAME, False)])
def test_only_the_worktree_limit_pause_suggests_gc(workspace, pause_author, suggests_gc):
    workspace.extract_archive("loop")
    truncate_loop_log(workspace, pause_author)
    status = workspace.read_json("loop", "status")
    assert "worktrees" in status["pause"]["reason"]
    assert (["buildbeat", "gc", "--apply"] in [hint["argv"] for hint in status["next"]]) == suggests_gc


def test_stored_policy_reason_is_evaluated_again_after_acceptance(workspace):
    workspace.extract_archive("open_runs")
    (reason_before,) = workspace.read_json("status", "--work", "POLICY")["request"]["reasons"]
    workspace.run_command("accept", "--work", "POLICY")
    (reason_after,) = workspace.read_json("status", "--work", "POLICY")["request"]["reasons"]
    assert reason_after != reason_before

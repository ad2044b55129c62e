"""Repositories written by the released version can be read, continued and cleaned up."""

import json
import shutil

import pytest

from tests.golden.scenarios import ARCHIVED_SCENARIOS
from tests.golden.support import assert_compatible

#: Extraction resets the change time of a Git-ignored file, so `gc` may treat it as written by the user.
FORCED_GC = ("gc", "--apply", "--force")


def list_worktrees(workspace):
    return {path.name for path in (workspace.root / ".buildbeat/worktrees").glob("RUN-*")}


def read_ledgers(workspace):
    runs_directory = workspace.root / ".buildbeat/runtime/runs"
    return {path.parent.name: path.read_text() for path in runs_directory.glob("*/events.jsonl")}


def get_stages(workspace):
    return {work["work"]: work["stage"] for work in workspace.read_json("overview")}


@pytest.mark.parametrize("name", ARCHIVED_SCENARIOS)
def test_queries_give_the_released_results(workspace, name):
    workspace.extract_archive(name)
    ledgers = read_ledgers(workspace)
    _, record_queries = ARCHIVED_SCENARIOS[name]
    record_queries(workspace)
    assert_compatible(f"stored_{name}", workspace.observations)
    for run_id, ledger in ledgers.items():
        last_event = json.loads(ledger.splitlines()[-1])
        replay = workspace.read_json("replay", "--run", run_id)
        assert (replay["events"], replay["lastDigest"]) == (last_event["seq"], last_event["digest"])
    assert read_ledgers(workspace) == ledgers


def test_run_records_replace_deleted_ledgers(workspace):
    workspace.extract_archive("history")
    shutil.rmtree(workspace.root / ".buildbeat/runtime")
    assert get_stages(workspace) == {"MERGED": "MERGED", "ENDED": "CANCELLED"}
    view = workspace.read_json("status", "--run", "RUN-MERGED-01")
    assert (view["status"], view["hasLedger"], view["cost"]["reviewRounds"]) == ("SUCCEEDED", False, 3)
    terminal_counts = workspace.read_json("metrics")["terminal"]
    assert {status: count for status, count in terminal_counts.items() if count} == {
        "SUCCEEDED": 1,
        "SUPERSEDED": 1,
        "CANCELLED": 2,
    }
    findings = workspace.read_json("findings", "list", "--work", "MERGED")["findings"]
    assert {finding["severity"]: finding["state"] for finding in findings} == {"P1": "resolved", "P2": "accepted"}
    assert workspace.read_json("audit")["drift"] == []


def test_gc_removes_worktrees_and_keeps_unmerged_commits(workspace):
    workspace.extract_archive("history")
    workspace.run_command("gc", "--apply")
    assert list_worktrees(workspace) <= {"RUN-MERGED-01"}
    workspace.run_command(*FORCED_GC)
    assert list_worktrees(workspace) == set()
    branches = workspace.run_git("branch", "--format=%(refname:short)").split()
    assert "run/RUN-MERGED-01" not in branches
    assert "run/RUN-ENDED-01" in branches
    assert workspace.read_json("audit")["drift"] == []


@pytest.mark.parametrize(
    ("work_id", "commands", "expected_paths"),
    [
        ("FINAL", [["status"]], ["src/app.txt"]),
        ("SETUP", [["approve", "--resume"]], ["src/app.txt"]),
        ("FIXER", [["approve", "--resume"]], ["src/app.txt"]),
        ("APPROVED", [["resume"]], ["src/app.txt"]),
        ("POLICY", [["accept"], ["approve", "--resume"]], ["src/app.txt"]),
        ("INTERRUPTED", [["resume"]], ["src/app.txt", "src/partial.txt"]),
        ("KILLED", [["resume"]], ["src/app.txt"]),
    ],
)
def test_open_run_completes_without_flags(workspace, work_id, commands, expected_paths):
    run_id = f"RUN-{work_id}-01"
    workspace.extract_archive("open_runs")
    stored_ledger = read_ledgers(workspace)[run_id]
    (workspace.home / "ready").touch()
    for arguments in commands:
        view = workspace.read_json(*arguments, "--work", work_id)
    assert view["request"]["kind"] == "final-decision"
    assert view["candidate"]["flags"] == []
    assert {check["result"] for check in view["candidate"]["checks"]} == {"passed"}
    assert [change["path"] for change in view["candidate"]["changes"]] == expected_paths

    assert workspace.read_json("approve", "--run", run_id)["status"] == "SUCCEEDED"
    assert read_ledgers(workspace)[run_id].startswith(stored_ledger)
    workspace.run_git("merge", "--quiet", f"run/{run_id}")
    workspace.run_command(*FORCED_GC)
    assert list_worktrees(workspace) == set(read_ledgers(workspace)) - {run_id}
    assert workspace.read_json("audit")["drift"] == []


def test_delivery_ledgers_give_each_pull_request_state(workspace):
    workspace.extract_archive("delivery")
    deliveries = workspace.read_json("reconcile", "--offline")
    assert {item["work"]: (item["state"], item["cause"], item["pullRequest"]) for item in deliveries} == {
        "MERGED": ("delivered-externally", None, 1),
        "OPEN": ("degraded", "draft", 2),
    }


def test_pool_state_is_derived_from_stored_runs(workspace):
    workspace.extract_archive("loop")
    agents = {agent["name"]: agent for agent in workspace.read_json("agents", "list")["agents"]}
    assert {name: (agent["recentAttempts"], agent["recentFailures"]) for name, agent in agents.items()} == {
        "stable": (6, 0),
        "limited": (1, 1),
    }
    # Whether the suspension has expired depends on the current time.
    assert [name for name, agent in agents.items() if agent["suspension"] or agent["onTrial"]] == ["limited"]


def test_observe_continues_its_ledger_and_keeps_triage_decisions(workspace):
    workspace.extract_archive("observe")
    workspace.run_command("observe", "run", exit_status=3)
    assert workspace.read_json("replay", "--observe")["cycles"] == 3
    (draft,) = workspace.read_json("inbox")["drafts"]
    assert draft["header"]["provider"] == "open"
    assert workspace.read_json("observe", "triage", "--intent", draft["file"], "--action", "fix_now")["work"]
    assert workspace.read_json("inbox")["drafts"] == []

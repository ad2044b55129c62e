import json
import re
import shutil
import sys

import pytest

from tests.support.project import RUN, Project

SECOND_RUN = "RUN-1-02"
#: Like Codex, this script reports the cumulative tokens of its conversation.
FAKE_CODEX = f"""#!{sys.executable}
import json, sys
resumed = "resume" in sys.argv
open("src/app.txt", "w").write("right" if resumed else "wrong")
print(json.dumps({{"type": "thread.started", "thread_id": "conversation-1"}}))
print(json.dumps({{"type": "turn.completed", "usage": {{"input_tokens": 3000 if resumed else 1000}}}}))
"""


@pytest.fixture(scope="module")
def project_with_runs(tmp_path_factory):
    """One Work: a quick Run that needed a fix, a verified one with a revert, and one whose builder crashed."""
    project = Project(tmp_path_factory.mktemp("runs"))
    project.write_config({"fixer": None, "verifier": "grep right src/app.txt"})
    project.write_file("bin/codex", FAKE_CODEX, 0o755)
    agents = {
        "paid": {"agent": "codex", "env": {"PATH": str(project.root / "bin")}},
        "free": "echo no > src/app.txt; buildbeat tcr No; echo right > src/app.txt",
        "broken": "kill -9 $$",
    }
    pool = {"agents": agents, "roles": {"builder": {"select": "least-recent"}}, "resumeConversation": True}
    project.write_file(".buildbeat/agents.yaml", json.dumps(pool))
    project.start_run("--profile", "quick")
    project.start_run()
    project.start_run(expected_status=3)
    return project


def test_resumed_conversation_is_charged_only_for_new_tokens(project_with_runs):
    assert [
        row["usage"]["inputTokens"] for row in project_with_runs.list_events("STEP_FINISHED") if "usage" in row
    ] == [1000, 2000]
    assert project_with_runs.list_events("STEP_STARTED")[2]["command"].endswith("resume conversation-1 -")


def test_metrics_compare_profiles_and_agents_without_counting_crashes(project_with_runs):
    metrics = project_with_runs.run_json("metrics")
    assert [(row["name"], row["runs"], row["firstPassRate"]) for row in metrics["profiles"]] == [
        ("quick", 1, 0),
        ("verified", 2, 1),
    ]
    builders = {row["name"]: row for row in metrics["agents"] if row["role"] == "builder"}
    assert {name: (row["firstPassRate"], row["fixRounds"], row["reverts"]) for name, row in builders.items()} == {
        "broken": (None, 0, 0),
        "free": (1, 0, 1),
        "paid": (0, 1, 0),
    }
    text = project_with_runs.run_cli("metrics")
    assert re.search(r"broken as builder +1 +\? .*\$\?\n", text)
    assert re.search(r"quick .*\$\?, 3.0k tokens\n", text)


def test_compare_works_from_ledgers_and_from_run_records(project_with_runs, tmp_path):
    clone = shutil.copytree(
        project_with_runs.root, tmp_path / "copy", ignore=shutil.ignore_patterns("runtime", "worktrees")
    )
    for directory in (project_with_runs.root, clone):
        text = project_with_runs.run_cli("compare", RUN, SECOND_RUN, cwd=directory)
        for row in ("profile +quick +verified", "builder +paid +free", "fixer +paid +-", "reverts +0 +1", "git diff"):
            assert re.search(row, text), text


def test_compare_requires_two_runs_of_one_work(project):
    project.start_run()
    project.run_cli("start", "other")
    assert "WORK-other" in project.run_json("compare", RUN, "RUN-other-01", expected_status=1)["error"]
    assert SECOND_RUN in project.run_json("compare", RUN, SECOND_RUN, expected_status=1)["error"]
    project.run_cli("compare", RUN, RUN, expected_status=2)

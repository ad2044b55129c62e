import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.project import BUILDBEAT, RUN, WORK, make_reviewer, select_by_attempt

pytestmark = pytest.mark.slow

PLAN = f"delivery/work/{WORK}/plan.md"


def run_suggested_command(output, substring, directory, expected_status=0):
    """Run the suggested command that contains `substring`, in a shell in `directory`."""
    line = next(line for line in output.splitlines() if line.startswith("    ") and substring in line)
    env = {**os.environ, "PATH": f"{Path(BUILDBEAT).parent}{os.pathsep}{os.environ['PATH']}"}
    process = subprocess.run(line, shell=True, cwd=directory, env=env, capture_output=True, text=True, check=False)
    assert process.returncode == expected_status, process.stdout + process.stderr
    return process.stdout


def test_suggested_commands_reach_merge_from_any_directory(project):
    project.write_config({"reviewer": make_reviewer("P3 [bold]a nit")})
    project.write_file(PLAN, "# Not accepted yet\n")
    outside_directory = project.root.parent
    output = project.start_run("--repo", str(project.root), cwd=outside_directory, expected_status=3)
    run_suggested_command(output, " accept ", outside_directory)
    output = run_suggested_command(output, " approve ", outside_directory)
    for expected_text in (
        "src/app.txt  +1 -0",
        "[bold]a nit",
        "merges cleanly into main",
        "tokens and price not reported",
        "bubblewrap",
    ):
        assert expected_text in output
    assert "+built" in run_suggested_command(output, " diff ", outside_directory)
    project.run_git("switch", "-q", "-c", "elsewhere")
    output = run_suggested_command(
        run_suggested_command(output, " revise ", outside_directory), " approve ", outside_directory
    )
    run_suggested_command(output, " switch ", outside_directory)
    run_suggested_command(output, " merge --no-edit", outside_directory)
    assert project.run_git("show", "main:src/app.txt") == "built\nfixed"
    assert project.run_json("status")["next"] == []


def test_status_reports_conflict_with_target(project):
    project.start_run()
    project.write_file("src/app.txt", "something else\n")
    project.commit_paths("src")
    assert project.run_json("status")["candidate"]["merge"]["conflicts"] == ["src/app.txt"]
    assert "conflicts with main" in project.run_cli("status")


def test_decision_requires_selecting_one_of_several_open_runs(project):
    project.start_run()
    project.run_cli("start", "another thing")
    refusal = project.run_cli("approve", expected_status=1)
    assert RUN in refusal and "RUN-another-thing-01" in refusal
    assert [item["work"] for item in project.run_json("inbox")["items"]] == [WORK, "WORK-another-thing"]
    config = project.write_file("run.yaml", f"work: {WORK}\n")
    assert project.run_json("approve", "--config", str(config))["run"] == RUN


def test_final_approval_works_with_invalid_config_and_notify_file(project):
    project.start_run()
    project.write_file(".buildbeat/notify.yaml", "nonsense: [")
    project.run_cli("start", "another thing", expected_status=2)
    assert not (project.root / "delivery/work/WORK-another-thing").exists()
    project.write_file(".buildbeat/project.yaml", "nonsense: [")
    output = project.run_cli("approve", "--resume")
    assert project.list_events("RUN_TERMINAL")[0]["status"] == "SUCCEEDED"
    assert "notify.yaml" in output


def test_inbox_lists_run_that_is_approved_but_not_resumed(project):
    project.write_config(stopAt=["review"])
    project.start_run(expected_status=3)
    project.run_cli("approve")
    assert [item["run"] for item in project.run_json("inbox")["items"]] == [RUN]
    run_suggested_command(project.run_cli("inbox"), " resume ", project.root)
    assert project.get_request()["kind"] == "final-decision"


def test_advisory_policy_warns_without_refusing_approval(project):
    policy = {"kind": "policy", "version": 1, "name": "pictures", "type": "transition", "enforcement": "ADVISORY"}
    rule = {"appliesTo": "enter-wait-merge", "rule": {"evidence.exists": {"kind": "screenshot", "minGrade": "L2"}}}
    project.write_file(".buildbeat/pictures.yaml", json.dumps(policy | rule))
    project.write_config(policies=["pictures.yaml"])
    project.start_run()
    assert "policy pictures" in project.run_cli("approve")
    assert project.list_events("RUN_TERMINAL")[0]["status"] == "SUCCEEDED"


def test_status_reads_run_record_when_ledger_is_missing(project):
    project.start_run()
    project.run_cli("reject", "--reason", "not now")
    shutil.rmtree(project.root / ".buildbeat/runtime")
    view = project.run_json("status")
    assert (view["status"], view["hasLedger"]) == ("CANCELLED", False) and "not now" in view["reason"]
    assert [(step["step"], step["typical"]["samples"]) for step in view["steps"]] == [
        ("build", 1),
        ("verify", 1),
        ("review", 1),
    ]


def test_damaged_ledger_is_reported_with_line_number_and_repair_command(project):
    project.start_run()
    event_count = len(project.run_json("events"))
    with (project.get_run_directory() / "events.jsonl").open("a") as ledger:
        ledger.write('{"torn')
    assert f"events.jsonl:{event_count + 1}" in project.run_cli("status", expected_status=1)
    assert len(project.run_json("events", expected_status=1)) == event_count
    project.run_cli("replay", expected_status=1)
    run_suggested_command(project.run_cli("inbox"), " repair ", project.root)
    assert project.run_json("replay")["status"] == "WAITING_HUMAN"


def test_logs_selects_step_and_strips_control_sequences(project):
    project.write_config(
        {"verifier": select_by_attempt(r"printf '\033]0;title\007\033[31mred\377\n'; exit 1", "echo second")}
    )
    project.start_run()
    assert "\nsecond\n" in project.run_cli("logs", "--step", "verify")
    first_log = project.run_cli("logs", "--step", "verify", "--attempt", "1")
    assert "\nred\ufffd\n" in first_log and "\x1b" not in first_log
    assert project.run_json("logs")["step"] == "review"
    assert "--step fix --attempt 1" in project.run_cli("logs", "--step", "nope", expected_status=1)


def test_demo_works_without_git_identity_and_suggests_approval(project, tmp_path):
    output = project.run_cli("demo", env={"GIT_CONFIG_GLOBAL": os.devnull, "TMPDIR": str(tmp_path)})
    for expected_text in ("scripted", "verify #1 failed", "review #1 blocked", "7 tests"):
        assert expected_text in output
    assert "SUCCEEDED" in run_suggested_command(output, " approve ", project.root)


def test_stop_reason_tracks_plan_acceptance(project):
    def assert_only_reason(expected_reason):
        for command in ("status", "inbox", "overview"):
            output = project.run_cli(command)
            assert [reason for reason in reasons if reason in output] == [expected_reason], output

    reasons = ("plan.md is not accepted", "plan.md is accepted", "plan.md changed after it was accepted")
    (project.root / f"delivery/work/{WORK}/decisions.jsonl").unlink()
    project.start_run(expected_status=3)
    assert_only_reason(reasons[0])
    project.run_cli("accept")
    assert_only_reason(reasons[1])
    project.write_file(PLAN, "# Build another\n")
    assert_only_reason(reasons[2])

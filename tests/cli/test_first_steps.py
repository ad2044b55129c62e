"""Scenarios of a new user who follows the documentation."""

import os
import re
import signal
from pathlib import Path

import pytest

from buildbeat.common.errors import BadInput
from buildbeat.git.repository import find_root
from tests.support.project import RUN, WORK, Project, make_reviewer, wait_until

pytestmark = pytest.mark.slow


def test_repository_of_another_user_reports_the_git_error(project, monkeypatch):
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    monkeypatch.setattr(os, "geteuid", lambda: -1)
    for directory in (project.root, project.root / "src"):
        with pytest.raises(BadInput, match=r"(?s)dubious ownership.*safe\.directory"):
            find_root(directory)


def test_documented_sample_worker_plans_builds_and_reviews(project):
    sample = re.search(r"(?s)```sh\n(#!.*?)```", (Path(__file__).parents[2] / "docs/workers.md").read_text())[1]
    project.write_file("worker.sh", sample.replace("my-agent <", './my-agent "$1" <'), 0o755)
    plan_command = "echo A plan > delivery/work/WORK-say/plan.md"
    verdict = '{"status":"succeeded","findings":[]}'
    agent_script = f"case $1 in plan) {plan_command};; review) echo '{verdict}';; *) echo a > src/app.txt;; esac"
    project.write_file("my-agent", f"#!/bin/sh\n{agent_script}\n", 0o755)
    (project.root / ".buildbeat/project.yaml").unlink()
    project.commit_paths()
    project.run_cli("init", "--agent", "./worker.sh {step}", "--test", ". /dev/null && grep -q a src/app.txt")
    checks = project.run_json("doctor")["checks"]
    assert [check["level"] for check in checks if check["text"].startswith("verifier: ")] == ["ok"]
    project.run_cli("start", "say a", "--plan", expected_status=3)
    project.run_cli("accept")
    project.run_cli("approve")
    assert project.run_json("resume")["request"]["final"]


def test_revise_after_review_without_fix_suggests_review_with_fix(project):
    project.run_git("switch", "-qc", "topic")
    project.write_file("src/app.txt", "mine\n")
    project.commit_paths("src")
    project.run_cli("review")
    project.run_hint(project.run_cli("revise", "more", expected_status=1), "review", "--fix")
    project.run_cli("revise", "more")
    assert project.list_steps("RUN-REVIEW-topic-02") == ["verify", "review", "fix", "verify", "review"]


def test_dismissed_finding_is_not_output_as_blocking(project):
    project.write_config({"reviewer": make_reviewer("P1 Wrong")}, reviewTriage="required")
    project.start_run(expected_status=3)
    fingerprint = project.run_json("findings", "list")["findings"][0]["fingerprint"]
    commands = ("overview", "status", "inbox")
    blocking_reason = project.get_request()["reasons"][0].splitlines()[0]
    [fix_hint] = [hint["why"] for hint in project.run_json("status")["next"] if "approve" in hint["argv"]]
    for command in commands:
        output = project.run_cli(command)
        assert blocking_reason in output
        assert fix_hint in output
    project.run_cli("findings", "adjudicate", "--fingerprint", fingerprint, "--action", "dismiss")
    for command in commands:
        output = project.run_cli(command)
        assert "dismissed" in output
        assert blocking_reason not in output
        assert fix_hint not in output
    assert f"--run {RUN}" in project.run_cli("approve", "--run", WORK, expected_status=1)
    project.run_hint(output, "approve")
    assert "fix" not in project.list_steps()


def test_revision_without_a_fixer_is_not_reported_as_an_approval_or_an_empty_fix(project):
    project.write_config({"fixer": None})
    project.start_run()
    output = project.run_cli("revise", "more", expected_status=3)
    assert project.run_json("metrics")["instantApprovalRate"] is None
    project.run_cli("stop")
    project.write_config({"fixer": "true"})
    project.start_run()
    assert "changed nothing" in project.run_cli("revise", "more")
    assert "changed nothing" not in output


def test_status_during_setup_and_metrics_after_interrupt(project):
    project.write_config(setup=["touch started; sleep 60"])
    runner = project.spawn_cli("start", "--work", WORK)
    try:
        wait_until((project.get_worktree() / "started").exists)
        assert "setup for build" in project.run_cli("status")
        assert "tokens and price not reported" in project.run_cli("overview")
        refusal = project.run_cli("start", "say more", expected_status=1)
    finally:
        runner.send_signal(signal.SIGINT)
        runner.communicate(timeout=60)
    assert project.run_json("metrics")["infraFailures"] == 0
    project.write_config()
    assert "as the Work WORK-say-more" in refusal
    project.run_hint(refusal, "buildbeat start")
    assert project.get_request("RUN-say-more-01")["kind"] == "final-decision"


@pytest.mark.parametrize("command_line", ["start say more --plan --by me", "start --plan --by me say more"])
def test_unquoted_goal_gets_a_quoted_hint(project, command_line):
    output = project.run_cli(*command_line.split(), expected_status=2)
    assert "buildbeat start 'say more' --plan --by me" in project.list_hints(output)


def test_second_clone_can_review_a_pushed_candidate_until_it_is_merged(project):
    project.start_run()
    project.run_cli("stop")
    project.commit_paths("delivery", ".buildbeat/project.yaml")
    clone = object.__new__(Project)
    clone.root = project.root.parent / "clone"
    project.run_git("clone", "-q", ".", str(clone.root))
    output = clone.run_cli("overview")
    clone.run_git("merge", "-q", "--no-edit", f"origin/run/{RUN}")
    assert "--fix" not in clone.run_cli("overview")
    clone.run_git("reset", "-q", "--hard", "origin/main")
    clone.run_hint(output, f"review origin/run/{RUN}", "--fix")
    assert clone.run_json("status")["request"]["final"]

"""An approval is bound to its candidate, artifacts, evidence and frozen rules."""

import json

import pytest

from tests.support.project import BUILDBEAT, RUN, WORK, make_reviewer, select_by_attempt

PLAN = f"delivery/work/{WORK}/plan.md"
DECISIONS = f"delivery/work/{WORK}/decisions.jsonl"


def test_final_approval_ends_run_and_records_user_and_channel(project):
    output = project.run_hint(project.start_run(), "approve")
    row = json.loads((project.root / DECISIONS).read_text().splitlines()[-1])
    record = json.loads((project.root / f"delivery/work/{WORK}/runs/{RUN}/run-record.json").read_text())
    assert (row["by"], row["via"], record["terminal"]["status"]) == ("tester", "script", "SUCCEEDED")
    assert project.run_git("rev-parse", "main") == record["workspaces"][RUN]["base"]
    project.run_hint(output, "git", "merge")
    assert project.run_git("rev-parse", "main") == row["subject"]["candidate"]


def test_commit_after_review_is_refused_until_checked_and_reviewed(project):
    project.start_run()
    (project.get_worktree() / "src/app.txt").write_text("by hand\n")
    commit = project.commit_paths(cwd=project.get_worktree())
    project.run_cli("approve", expected_status=1)
    refusal = project.run_cli("approve", expected_status=1)
    assert "the candidate changed" in refusal
    project.run_hint(project.run_hint(refusal, "--adopt"), "approve")
    assert project.list_steps() == ["build", "verify", "review", "verify", "review"]
    assert project.list_events("DECISION_RECORDED")[-1]["subject"]["candidate"] == commit


@pytest.mark.parametrize("commands", [("add", "commit", "--adopt"), ("stash",)])
def test_uncommitted_changes_refuse_approval_until_adopted_or_stashed(project, commands):
    project.start_run()
    (project.get_worktree() / "src/new.txt").write_text("by hand\n")
    refusal = project.run_cli("approve", expected_status=1)
    assert "src/new.txt" in refusal
    for command in commands:
        project.run_hint(refusal, f" {command} ")
    project.run_cli("approve")


@pytest.mark.parametrize("name", ["plan", "intent"])
def test_changed_artifact_refuses_approval(project, name):
    project.write_file(f"delivery/work/{WORK}/{name}.md", "# Original\n")
    project.run_cli("accept", "--work", WORK, "--artifact", name)
    project.start_run()
    project.write_file(f"delivery/work/{WORK}/{name}.md", "# Something else\n")
    refusal = project.run_cli("approve", expected_status=1)
    assert f"{name}.md changed" in refusal
    project.run_hint(refusal, "accept")
    project.run_cli("approve", expected_status=1)
    project.run_hint(refusal, "cp ")
    project.run_cli("accept", "--work", WORK, "--artifact", name)
    project.run_cli("approve")


def test_changed_plan_continues_in_new_run_that_supersedes_old_run(project):
    project.start_run()
    project.write_file(PLAN, "# Something else\n")
    refusal = project.run_cli("approve", expected_status=1)
    project.run_hint(refusal, "accept")
    project.run_hint(project.run_hint(refusal, "start"), "approve")
    assert project.list_events("RUN_TERMINAL")[0]["status"] == "SUPERSEDED"


@pytest.mark.parametrize(
    ("file", "repeated_steps"), [("logs/verify-1.log", ["verify"]), ("outputs/review-1.json", ["verify", "review"])]
)
def test_changed_evidence_refuses_approval_until_regenerated(project, file, repeated_steps):
    project.start_run()
    (project.get_run_directory() / file).write_text("{}")
    refusal = project.run_cli("approve", expected_status=1)
    assert file in refusal
    project.run_hint(project.run_hint(refusal, "--adopt"), "approve")
    assert project.list_steps()[3:] == repeated_steps


def test_approval_can_be_bound_to_candidate_and_transition(project):
    project.start_run()
    base = project.run_git("rev-parse", "main")
    assert base in project.run_cli("approve", "--candidate", base, expected_status=1)
    project.run_cli("approve", "--transition", "enter-fix", expected_status=1)
    project.run_cli("approve", "--candidate", project.run_git("rev-parse", f"run/{RUN}"), "--resume")


def test_commit_after_approval_makes_it_stale(project):
    project.write_config(stopAt=["review"])
    project.start_run(expected_status=3)
    project.run_cli("approve")
    project.run_git("commit", "--allow-empty", "-qm", "later", cwd=project.get_worktree())
    output = project.run_cli("resume", expected_status=3)
    assert project.list_events("APPROVAL_STALE")[0]["changed"] == ["candidate"]
    project.run_hint(project.run_hint(output, "--adopt", expected_status=3), "approve")


def test_frozen_rules_apply_after_config_changes(project):
    project.write_config({"reviewer": make_reviewer("P2 untidy")}, riskPreset="controlled", stopAt=["verify"])
    project.write_file(f"delivery/work/{WORK}/intent.md", "why\n")
    output = project.start_run(expected_status=3)
    project.run_hint(output, "accept")
    project.run_hint(output, "approve", expected_status=3)
    project.write_config({"reviewer": make_reviewer("P2 untidy"), "verifier": "true"}, riskPreset="fast")
    project.run_cli("approve", "--resume")
    assert any("verify" in reason and reason.endswith(": true") for reason in project.get_request()["reasons"])
    refusal = project.run_cli("approve", expected_status=1)
    assert "untidy" in refusal
    project.run_hint(refusal, "--adopt")
    project.run_cli("approve", expected_status=1)
    project.run_hint(refusal, "adjudicate")
    project.run_cli("approve")


def test_adoption_enforces_plan_acceptance_and_scope(project):
    project.write_config({"builder": None}, allowedPaths=["src"])
    project.write_file(PLAN, "# Not accepted yet\n")
    project.start_run(expected_status=3)
    (project.get_worktree() / "other.txt").write_text("x")
    project.commit_paths(cwd=project.get_worktree())
    project.run_hint(project.run_cli("resume", "--adopt", "HEAD", expected_status=1), "accept")
    assert "out of scope: other.txt" in project.run_cli("resume", "--adopt", "HEAD", expected_status=1)


def test_rebased_commit_is_adopted_with_new_base(project):
    project.write_config(allowedPaths=["src"])
    project.start_run()
    project.write_file("README", "moved on")
    new_base = project.commit_paths("README")
    project.run_git("rebase", "-q", "main", cwd=project.get_worktree())
    project.run_cli("resume", "--adopt", "HEAD")
    assert project.list_events("CANDIDATE_PINNED")[-1]["base"] == new_base


def test_dismissing_all_blockers_skips_fixer_and_is_rechecked_at_approval(project):
    project.write_config({"reviewer": make_reviewer("P1 Wrong, I think."), "fixer": None}, reviewTriage="required")
    output = project.start_run(expected_status=3)
    assert project.get_request()["kind"] == "finding-triage"
    project.run_hint(output, "adjudicate")
    project.run_hint(output, "approve")
    fingerprint = project.list_hints(output)[0].split("--fingerprint ")[1][:6]
    project.run_cli("findings", "adjudicate", "--work", WORK, "--fingerprint", fingerprint, "--action", "accept")
    project.run_hint(project.run_cli("approve", expected_status=1), "adjudicate")
    project.run_cli("approve")
    assert project.list_steps() == ["build", "verify", "review"]


def test_dismissal_persists_to_next_run_and_reaches_reviewer_input(project):
    project.write_config({"reviewer": make_reviewer("P1 Wrong, I think.")}, reviewTriage="required")
    project.run_hint(project.start_run(expected_status=3), "adjudicate")
    project.write_config({"reviewer": f'echo "$BUILDBEAT_INPUT"; {make_reviewer("P1 wrong i think")}'})
    project.start_run()
    assert '"adjudication":"dismiss"' in project.run_cli("logs", "--step", "review")


def test_adoption_at_budget_stop_extends_limit_for_one_round(project):
    project.write_config(
        {"reviewer": select_by_attempt(make_reviewer("P1 wrong"), make_reviewer())}, budgets={"reviewRoundsPerWork": 1}
    )
    output = project.start_run(expected_status=3)
    assert project.get_request()["grants"] == [{"step": "review", "scope": "run"}, {"step": "review", "scope": "work"}]
    (project.get_worktree() / "src/app.txt").write_text("by hand\n")
    project.commit_paths(cwd=project.get_worktree())
    project.run_hint(output, "--adopt")
    assert project.list_steps() == ["build", "verify", "review", "verify", "review"]


def test_review_rounds_count_across_runs_without_runtime_directory(project):
    project.write_config(budgets={"reviewRoundsPerWork": 1})
    project.run_hint(project.start_run(), "reject")
    project.run_git("clean", "-qffdx", ".buildbeat/runtime")
    output = project.start_run(expected_status=3)
    assert project.get_request("RUN-1-02")["kind"] == "work-review-cap"
    project.run_hint(output, "approve")


@pytest.mark.parametrize(
    "command",
    [f"accept --work {WORK}", "approve", f"findings adjudicate --work {WORK} --fingerprint a --action dismiss"],
)
def test_worker_cannot_record_decision_with_cleared_environment(each_project, command):
    project = each_project
    project.write_config({"builder": f'env -i PATH="$PATH" {BUILDBEAT} {command}; exit $?'})
    original_decisions = (project.root / DECISIONS).read_text()
    assert "a worker cannot make a decision" in project.start_run(expected_status=3)
    assert (project.root / DECISIONS).read_text() == original_decisions


def test_final_decision_shows_changes_findings_cost_conflicts_and_flags(project):
    project.write_file("tests/test_app.py", "assert False\n")
    project.commit_paths("tests")
    builder = 'printf "one\\ntwo\\n" > src/app.txt; echo theirs > ../../../src/app.txt'
    workers = {"builder": builder, "verifier": "test ! -f tests/test_app.py", "fixer": "rm tests/test_app.py"}
    project.write_config(
        {**workers, "reviewer": make_reviewer({"severity": "P2", "summary": "odd", "file": "a.py", "line": 3})},
        sandbox="off",
    )
    project.start_run()
    reasons = project.get_request()["reasons"]
    assert any("deleted" in reason and "tests/test_app.py" in reason for reason in reasons)
    assert any("main checkout" in reason and "src/app.txt" in reason for reason in reasons)
    project.commit_paths("src")
    output = project.run_cli("status")
    for part in ("+2", "src/app.txt", "odd", "a.py:3", "not reported", "conflict"):
        assert part in output


def test_final_decision_names_policy_that_would_refuse_it(project):
    assert "\n  approve:" in project.start_run()
    project.write_config(conditions=["ui-delivery"])
    output = project.start_run()
    assert "policy ui-render-gate" in output and "\n  approve:" not in output
    assert "policy ui-render-gate" in project.run_hint(output, "approve", expected_status=1)


def test_approval_completes_review_step_without_worker(project):
    steps = "[{id: build, worker: builder}, {id: verify, worker: verifier}, {id: sign, kind: review}, {id: done}]"
    header = "kind: workflow\nversion: 1\nname: own\nentry: build\nterminal: [done]"
    project.write_file(".buildbeat/own.yaml", f"{header}\nsteps: {steps}\n")
    project.write_config(workflow="own.yaml")
    project.run_hint(project.run_hint(project.start_run(expected_status=3), "approve"), "approve")
    assert project.list_events("RUN_TERMINAL")[0]["status"] == "SUCCEEDED"

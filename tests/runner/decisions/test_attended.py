import json

import pytest

from tests.support.project import RUN, WORK

pytestmark = pytest.mark.slow

PASSING_VERDICT = json.dumps({"status": "succeeded", "findings": []})


@pytest.fixture
def attended_project(project):
    project.write_config({"builder": None, "fixer": None, "reviewer": None}, allowedPaths=["src"])
    assert f"buildbeat step show --run {RUN}" in project.start_run(expected_status=3)
    return project


def submit_build(project, *claims, text="mine", expected_status=3):
    (project.get_worktree() / "src/app.txt").write_text(text)
    return project.run_cli("step", "submit", *claims, expected_status=expected_status)


def submit_review(project, text, *claims, expected_status=0):
    with project.write_file("../verdict.json", text).open() as stdin:
        return project.run_cli(
            "step", "submit", "--verdict", "-", *claims, stdin=stdin, expected_status=expected_status
        )


def test_show_prints_prompt_and_input_without_modifying_edits(attended_project):
    edited_file = attended_project.get_worktree() / "src/app.txt"
    edited_file.write_text("half done")
    text = attended_project.run_cli("step", "show")
    assignment = attended_project.run_json("step", "show")["assignment"]
    assert all(
        substring in text
        for substring in ("Build the app", str(attended_project.get_worktree()), "buildbeat step submit")
    )
    assert (assignment["step"], assignment["input"]["allowedPaths"]) == ("build", ["src"])
    assert edited_file.read_text() == "half done"


def test_attended_run_records_claims_and_unknown_cost(attended_project):
    submit_build(attended_project, "--host", "editor", "--model", "m1", "--session", "s1")
    assert "+mine" in attended_project.run_cli("step", "show")
    submit_review(
        attended_project,
        json.dumps({"status": "succeeded", "findings": [{"severity": "P1", "summary": "Too short"}]}),
        "--session",
        "s2",
        expected_status=3,
    )
    assert "Too short" in attended_project.run_cli("step", "show")
    submit_build(attended_project, "--session", "s1", text="mine, longer")
    output = attended_project.run_cli(
        "step",
        "submit",
        "--verdict",
        str(attended_project.write_file("../v.md", f"Fine.\n```json\n{PASSING_VERDICT}\n```")),
        "--session",
        "s2",
    )

    assert attended_project.list_steps() == ["build", "verify", "review", "fix", "verify", "review"]
    claim = attended_project.list_events("STEP_STARTED")[0]["attendant"]
    assert claim == {"by": "tester", "host": "editor", "model": "m1", "session": "s1"}
    assert "price not reported" in output
    attended_project.run_cli("approve")


@pytest.mark.parametrize("claims", [(), ("--session", "s1"), ("--host", "editor", "--model", "m1")])
def test_builder_cannot_be_reviewer(attended_project, claims):
    submit_build(attended_project, *claims)
    submit_review(attended_project, PASSING_VERDICT, *claims, expected_status=1)
    assert attended_project.list_steps() == ["build", "verify"]
    submit_review(attended_project, PASSING_VERDICT, "--by", "another")


def test_submission_is_validated_like_worker_output(attended_project):
    attended_project.run_cli("step", "submit", expected_status=3)
    assert attended_project.get_request()["kind"] == "empty-build"
    out_of_scope_file = attended_project.get_worktree() / "stray.txt"
    out_of_scope_file.write_text("x")
    submit_build(attended_project)
    assert attended_project.get_request()["kind"] == "scope-violation"
    out_of_scope_file.unlink()
    submit_build(attended_project)
    submit_review(attended_project, "Looks good to me", "--by", "another", expected_status=3)
    assert attended_project.list_events("STEP_FINISHED")[-1]["status"] == "invalid-output"
    submit_review(attended_project, PASSING_VERDICT, "--by", "another")


def test_verdict_is_refused_if_worktree_differs_from_candidate(attended_project):
    submit_build(attended_project)
    edited_file = attended_project.get_worktree() / "src/app.txt"
    edited_file.write_text("edited by the reviewer")
    submit_review(attended_project, PASSING_VERDICT, "--by", "another", expected_status=1)
    assert (edited_file.read_text(), attended_project.list_steps()) == ("edited by the reviewer", ["build", "verify"])


def test_verdict_is_required_for_review_and_refused_for_other_steps(attended_project):
    assert "verdict" in submit_review(attended_project, PASSING_VERDICT, expected_status=2)
    submit_build(attended_project)
    assert "--verdict" in attended_project.run_cli("step", "submit", "--by", "another", expected_status=2)
    assert "missing.json" in attended_project.run_cli("step", "submit", "--verdict", "missing.json", expected_status=2)


def test_unaccepted_plan_blocks_submission(project):
    project.write_config({"builder": None})
    project.write_file(f"delivery/work/{WORK}/plan.md", "# Not accepted yet\n")
    project.start_run(expected_status=3)
    assert f"accept --work {WORK}" in submit_build(project, expected_status=1)
    project.run_cli("accept", "--work", WORK)
    submit_build(project, expected_status=0)


def test_check_and_decision_steps_cannot_be_submitted(project):
    project.write_config(stopAt=["verify"])
    project.start_run(expected_status=3)
    assert "check" in project.run_cli("step", "submit", expected_status=1)
    project.run_cli("approve", "--resume")
    assert "decision" in project.run_cli("step", "show", expected_status=1)


def test_plan_can_be_drafted_manually(project):
    project.write_config({"builder": None})
    project.run_cli("start", "paint", "--plan", expected_status=3)
    assert "delivery/work/WORK-paint/plan.md" in project.run_cli("step", "show")
    (project.get_worktree("RUN-paint-01") / "delivery/work/WORK-paint/plan.md").write_text("my plan")
    project.run_cli("step", "submit", expected_status=3)
    assert (project.root / "delivery/work/WORK-paint/plan.md").read_text() == "my plan"


def test_builder_cannot_review_by_omitting_claims(attended_project):
    submit_build(attended_project, "--host", "editor", "--model", "m1", "--session", "s1")
    for claims in [(), ("--host", "Editor"), ("--host", "editor", "--model", "m1")]:
        submit_review(attended_project, PASSING_VERDICT, *claims, expected_status=1)
        assert attended_project.list_steps() == ["build", "verify"]
    submit_review(attended_project, PASSING_VERDICT, "--host", "editor", "--model", "m1", "--session", "s2")


def test_verdict_file_in_worktree_is_not_an_edit(attended_project):
    submit_build(attended_project, "--session", "s1")
    (attended_project.get_worktree() / "verdict.json").write_text(PASSING_VERDICT)
    attended_project.run_cli(
        "step", "submit", "--session", "s2", "--verdict", "verdict.json", cwd=attended_project.get_worktree()
    )
    assert attended_project.list_candidate_files() == ["src/app.txt"]
    attended_project.run_cli("approve")


def test_submitted_step_does_not_count_as_approval(attended_project):
    submit_build(attended_project, "--session", "s1")
    submit_review(attended_project, PASSING_VERDICT, "--session", "s2")
    assert attended_project.run_json("metrics")["instantApprovalRate"] is None
    attended_project.run_cli("approve")
    metrics = attended_project.run_json("metrics")
    assert metrics["instantApprovalRate"] == (metrics["approvalWaitMs"][-1] < 10_000)

"""What counts as a pass: verdicts, test reports, screenshots, criteria and reused checks."""

import json
import shlex

import pytest

from buildbeat.execution.results.junit import read_report
from tests.support.project import WORK, make_reviewer, select_by_attempt

pytestmark = pytest.mark.slow


def make_print_command(text):
    return f"printf %s {shlex.quote(text)}"


def make_junit_verifier(cases, status=0):
    return {
        "run": f"{make_print_command(f'<testsuite>{cases}</testsuite>')} > report.xml; exit {status}",
        "report": "report.xml",
    }


@pytest.mark.parametrize(
    ("reviewer", "status", "expected_text"),
    [
        ("true", "invalid-output", "empty"),
        ("echo Looks good to me", "invalid-output", "Looks good to me"),
        ('echo {} > "$BUILDBEAT_OUTPUT"', "invalid-output", "no valid JSON object"),
        (make_reviewer(status="failed"), "failed", "status failed"),
        (make_reviewer(status="blocked"), "failed", "status blocked"),
        (f"{make_reviewer()}; exit 1", "failed", "status 1"),
    ],
)
def test_a_review_passes_only_on_an_explicit_verdict(project, reviewer, status, expected_text):
    project.write_config({"reviewer": reviewer})
    assert expected_text in project.start_run(expected_status=3)
    assert (project.list_events("STEP_FINISHED")[-1]["status"], project.get_request()["transition"]) == (
        status,
        "resume-review",
    )


def test_verdict_inside_text_code_fence_and_colors_reaches_the_fixer(project):
    finding = {"severity": "P1", "summary": "off by one", "file": "src/app.txt", "line": 1}
    reviewer_output = f"Here you go:\n```json\n\x1b[32m{json.dumps({'findings': [finding]})}\x1b[0m\n```\nBye"
    project.write_config(
        {
            "reviewer": select_by_attempt(make_print_command(reviewer_output), make_reviewer()),
            "fixer": 'echo "$BUILDBEAT_INPUT" > src/in',
        }
    )
    project.start_run()
    (received_finding,) = json.loads((project.get_worktree() / "src/in").read_text())["findings"]
    assert finding.items() <= received_finding.items()


def test_fixer_input_has_the_failing_command_exit_code_and_log(project):
    check = "test -f src/in || { echo it broke >&2; exit 7; }"
    project.write_config({"verifier": check, "fixer": 'echo "$BUILDBEAT_INPUT" > src/in'})
    project.start_run()
    failure = json.loads((project.get_worktree() / "src/in").read_text())["failure"]
    assert (failure["command"], failure["exitCode"], failure["excerpt"]) == (check, 7, "it broke")
    assert failure["log"] == str(project.get_run_directory() / "logs/verify-1.log")


def test_oversized_input_is_shortened_and_names_the_full_file(project):
    verdict = json.dumps({"findings": [{"severity": "P1", "summary": f"{index} {'x' * 900}"} for index in range(300)]})
    path = project.write_file("../many.json", verdict)
    project.write_config(
        {"reviewer": select_by_attempt(f"cat '{path}'", make_reviewer()), "fixer": 'echo "$BUILDBEAT_INPUT" > src/in'}
    )
    project.start_run()
    with open(json.loads((project.get_worktree() / "src/in").read_text())["inputFile"]) as input_file:  # noqa: PTH123
        assert len(json.load(input_file)["findings"]) == 300


def test_build_without_changes_stops_the_run(project):
    project.write_config({"builder": "git commit -q --allow-empty -m nothing", "verifier": "true"})
    project.start_run(expected_status=3)
    assert (project.get_request()["kind"], project.list_steps()) == ("empty-build", ["build"])


def test_same_tree_failing_twice_stops_the_run_even_if_the_output_differs(project):
    project.write_config({"verifier": "echo took $$ ms; false", "fixer": "git commit -q --allow-empty -m nothing"})
    project.start_run(expected_status=3)
    assert (project.get_request()["kind"], project.list_steps()) == (
        "repeated-failure",
        ["build", "verify", "fix", "verify"],
    )


def test_a_flaky_check_is_flagged_and_a_tree_is_reviewed_once(project):
    project.write_config({"verifier": select_by_attempt("false", "true"), "fixer": "true"})
    project.start_run()
    project.run_cli("revise", "try something")
    assert "verify is flaky" in project.get_reasons()
    assert "changed nothing in answer to the revision" in project.get_reasons()
    assert project.list_steps().count("review") == 1


@pytest.mark.parametrize("cases", ["", '<testcase name="a"><skipped/></testcase>'])
def test_a_check_in_which_no_test_ran_is_unverified(project, cases):
    project.write_config({"verifier": make_junit_verifier(cases)})
    assert "UNVERIFIED" in project.start_run(expected_status=3)
    assert {item["status"] for item in project.list_events("EVIDENCE_RECORDED")[1:]} == {"unverified"}


def test_failing_tests_reach_the_fixer_even_when_the_check_exits_with_zero(project):
    cases = '<testcase name="good"/><testcase name="bad"><failure message="1 != 2"/></testcase>'
    project.write_config({"verifier": make_junit_verifier(cases), "fixer": 'echo "$BUILDBEAT_INPUT"'})
    project.start_run(expected_status=3)
    assert project.list_events("EVIDENCE_RECORDED")[1]["tests"]["total"] == 2
    assert '"failingTests":["bad: 1 != 2"]' in project.run_cli("logs", "--step", "fix")


def test_ui_gate_requires_an_image_file(project):
    project.write_config({"verifier": 'echo text > "$BUILDBEAT_SCREENSHOT_DIR/a.png"'}, conditions=["ui-delivery"])
    project.start_run()
    refusal = project.run_cli("approve", expected_status=1)
    assert "screenshot" in refusal
    write_screenshot = r'printf "\211PNG\r\n\032\n" > "$BUILDBEAT_SCREENSHOT_DIR/a.png"'
    project.write_config({"verifier": write_screenshot}, conditions=["ui-delivery"])
    project.run_hint(project.run_hint(refusal, "--adopt"), "approve")


def test_release_workflow_waits_for_the_user_and_records_l4_evidence(project):
    project.write_config({"readback": "true", "observe": "true"}, workflow="release-readback", riskPreset="release")
    output = project.start_run(expected_status=3)
    assert project.get_request()["transition"] == "enter-apply-readback"
    project.run_hint(project.run_hint(output, "approve"), "approve", "enter-wait-close")
    assert [item["grade"] for item in project.list_events("EVIDENCE_RECORDED")] == ["L4"] * 3


def test_only_an_intact_pass_on_the_same_tree_command_and_environment_is_reused(project):
    def is_check_executed(run, **env):
        project.write_config({"verifier": {"run": "echo checked", "env": env}}, cache={"verify": "tree"})
        output = project.start_run()
        is_reused = "reused" in project.list_events("EVIDENCE_RECORDED", run)[1]
        assert ("reused" in output) == is_reused
        return not is_reused

    assert is_check_executed("RUN-1-01")
    assert not is_check_executed("RUN-1-02")
    (project.get_run_directory() / "logs/verify-1.log").write_text("forged")
    project.run_cli("approve", expected_status=1)
    assert is_check_executed("RUN-1-03")
    assert is_check_executed("RUN-1-04", MODE="other")


CRITERIA = "# Plan\n\n## Acceptance Criteria\n- [ ] the app is built\n- [ ] it is tested\n"


def make_criteria_reviewer(*claims):
    rows = [
        {"id": f"AC-{index}", "status": "met", "evidence": [reference]} for index, reference in enumerate(claims, 1)
    ]
    return make_print_command(json.dumps({"status": "succeeded", "findings": [], "criteria": rows}))


def test_a_criterion_whose_evidence_does_not_exist_is_a_blocking_finding(project):
    project.write_plan(CRITERIA)
    project.write_file("tests/test_app.py", "def test_built(): ...\n")
    project.commit_paths("tests")
    invalid_reviewer = make_criteria_reviewer({"file": "src/app.txt", "line": 99})
    valid_reviewer = make_criteria_reviewer(
        {"file": "src/app.txt", "line": 1}, {"test": "tests/test_app.py::test_built"}
    )
    verifier = make_junit_verifier('<testcase classname="tests.test_app" name="test_built"/>')
    project.write_config({"reviewer": select_by_attempt(invalid_reviewer, valid_reviewer), "verifier": verifier})
    project.start_run()
    first, second = (item for item in project.list_events("EVIDENCE_RECORDED") if item["kind"] == "review")
    assert [finding["summary"] for finding in first["findings"]] == [
        "Acceptance criterion AC-1 is only claimed: the app is built",
        "Acceptance criterion AC-2 has no evidence: it is tested",
    ]
    assert [criterion["status"] for criterion in second["criteria"]] == ["met", "met"]
    assert "src/app.txt:1" in (project.get_run_directory() / "prompts/review-1.md").read_text()


def test_criteria_map_is_optional_without_the_built_in_prompt(project):
    project.write_plan(CRITERIA)
    project.start_run("--config", str(project.write_file("run.yaml", f"work: {WORK}\n")))
    assert "UNVERIFIED: AC-1, AC-2" in project.get_reasons()


@pytest.mark.parametrize(
    "output",
    [
        '{"status":"succeeded","issues":[{"severity":"P0","summary":"it drops the table"}]}',
        '{"status":"succeeded","review":{"findings":[{"severity":"P0","summary":"it drops the table"}]}}',
        '{"severity":"P0","summary":"it drops the table"} {"status":"succeeded"}',
    ],
)
def test_findings_under_the_wrong_key_are_invalid_output(project, output):
    project.write_config({"reviewer": f"echo '{output}'"})
    project.start_run(expected_status=3)
    assert project.list_events("STEP_FINISHED")[-1]["status"] == "invalid-output"


def test_a_fixer_may_list_the_findings_that_it_fixed(project):
    output = make_print_command('{"status":"succeeded","fixed":[{"severity":"P1","summary":"it drops the table"}]}')
    fixer = f'echo fixed > src/app.txt; {output} > "$BUILDBEAT_OUTPUT"'
    project.write_config({"verifier": "grep -q fixed src/app.txt", "fixer": fixer})
    project.start_run()


@pytest.mark.parametrize(
    "line",
    [
        "grep -q fixed src/app.txt\necho lint ok\n",
        "grep -q fixed src/app.txt; echo lint ok",
        "false; rc=${?}; test $rc = 1 && grep -q fixed src/app.txt",
        "trap 'rc=$?; exit $rc' EXIT  # rc=$?\ngrep -q fixed src/app.txt\necho \"exit: $?\"",
        "false; [ 1 = $? ] && grep -q fixed src/app.txt",
        "grep -q fixed src/app.txt; echo rc=$?",
        "grep fixed src/app.txt 2>&1 | tee /dev/null",
        "set -o pipefail; grep fixed src/app.txt | tee /dev/null",
    ],
)
def test_a_check_of_several_commands_fails_at_its_first_unexpected_failure(project, line):
    project.write_config({"verifier": line})
    project.start_run()
    assert project.list_steps() == ["build", "verify", "fix", "verify", "review"]


def test_secret_is_redacted_before_truncation_and_escaping(project):
    secret = "Zk3&pQ9" + "x" * 40
    failure = f'<failure message="{"." * 180}{secret.replace("&", "&amp;")}{"." * 300}">Bearer abc</failure>'
    verifier = {"run": f"cp '{project.root}/report.xml' j.xml", "report": "j.xml", "env": {"API_TOKEN": secret}}
    project.write_file("report.xml", f'<testsuite><testcase name="a">{failure}</testcase></testsuite>')
    project.write_config({"verifier": verifier, "fixer": None}, redact=[r"Bearer \S+"])
    output = project.start_run(expected_status=3)
    stored_report = project.get_run_directory() / "reports/verify-1.xml"
    assert read_report(stored_report).failed == 1
    project.write_config({"reviewer": {"run": f'echo {"." * 280}"$API_TOKEN"', "env": {"API_TOKEN": secret}}})
    output += project.start_run(expected_status=3)
    assert "pQ9" not in output + stored_report.read_text() + (project.get_run_directory() / "events.jsonl").read_text()


@pytest.mark.parametrize(
    "heading", ["## Acceptance criteria for the export", "**Acceptance criteria**\n\nAll must hold:"]
)
def test_skipped_test_does_not_match_a_passing_test_of_the_same_name(project, heading):
    project.write_plan(f"# Export\n\n{heading}\n\n- An empty file works\n")
    for name in ("export", "import"):
        project.write_file(f"tests/test_{name}.py", "def test_empty(): ...\n")
    project.commit_paths("tests")
    cases = '<testcase classname="tests.test_export" name="test_empty"><skipped/></testcase>'
    cases += '<testcase classname="tests.test_import" name="test_empty"/>'
    claims = [{"id": "AC-1", "status": "met", "evidence": [{"test": "tests/test_export.py::test_empty"}]}]
    verifier = {"run": f"echo '<testsuite>{cases}</testsuite>' > j.xml", "report": "j.xml"}
    verifier["env"] = {"DATABASE_URL": "postgres://test:test@db.invalid/app"}
    reviewer = f"echo '{json.dumps({'findings': [], 'criteria': claims})}'"
    project.write_config({"verifier": verifier, "reviewer": reviewer, "fixer": None})
    assert "AC-1 is only claimed" in project.start_run(expected_status=3)
    project.write_config({"verifier": verifier, "reviewer": reviewer.replace("export", "import")})
    project.start_run()


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [('<failure message="got &#226;&#128;&#157;"/>', "1 failed test"), ("<a>" * 2000 + "</a>" * 2000, "too deeply")],
    ids=["control character", "deep"],
)
def test_redacting_a_malformed_report_does_not_crash_the_runner(project, content, expected_text):
    project.write_config(
        {"verifier": make_junit_verifier(f'<testcase name="a">{content}</testcase>'), "fixer": None}, redact=["sk-.+"]
    )
    assert expected_text in project.start_run(expected_status=3)


def test_plain_word_password_of_the_verifier_is_not_redacted_from_citations(project):
    project.write_plan("# Store\n\n## Acceptance criteria\n\n- It connects\n")
    claims = [{"id": "AC-1", "status": "met", "evidence": [{"file": "src/postgres.py", "line": 1}]}]
    verifier = {"run": "true", "env": {"POSTGRES_PASSWORD": "postgres"}}
    reviewer = make_print_command(json.dumps({"findings": [], "criteria": claims}))
    project.write_config({"builder": "echo x > src/postgres.py", "verifier": verifier, "reviewer": reviewer})
    project.start_run()
    assert project.list_steps() == ["build", "verify", "review"]


def test_redaction_pattern_can_span_attributes_of_a_report(project):
    verifier = make_junit_verifier('<property name="token" value="abc123"/><testcase name="visible"/>')
    project.write_config({"verifier": verifier}, redact=['name="token" value="[^"]+"'])
    project.start_run()
    stored_report = (project.get_run_directory() / "reports/verify-1.xml").read_text()
    assert "abc123" not in stored_report and 'name="visible"' in stored_report

"""A criterion, a policy or a failed Git command is never silently dropped."""

import json

import pytest

from buildbeat.common.resources import get_resource_path
from buildbeat.git.command import GitFailed
from buildbeat.git.files import read_committed_file
from buildbeat.git.repository import find_merge_base, is_ancestor, read_patch, resolve_commit
from buildbeat.runner.attempt.criteria import find_cited_tests
from tests.support.project import WORK
from tests.support.report import configure_report_workers

TABLE_PLAN = "# Build\n\n## Acceptance Scenarios\n\n| Criterion |\n|--|\n| it is built |\n| it is tested |\n"
STRICT_POLICY = {
    **{"kind": "policy", "version": 1, "name": "strict", "type": "transition", "appliesTo": "enter-wait-merge"},
    **{"enforcement": "LOCAL_ENFORCED", "rule": {"evidence.exists": {"kind": "screenshot"}}},
}


def test_table_criterion_that_cites_a_test_in_a_missing_file_is_not_met(project):
    cited_tests = [{"test": "test_built"}, {"test": "tests/test_missing.py::test_built"}]
    configure_report_workers(project, plan=TABLE_PLAN, cited=cited_tests, workers={"fixer": None})
    project.run_cli("accept", "--work", WORK)
    project.start_run(expected_status=3)
    criteria = project.run_json("status")["candidate"]["criteria"]
    assert [(row["text"], row["status"]) for row in criteria] == [("it is built", "met"), ("it is tested", "claimed")]


def test_criteria_heading_without_criteria_is_reported(project):
    project.write_file(f"delivery/work/{WORK}/plan.md", "# Build\n\n## Acceptance Criteria\n\nIt works.\n")
    project.run_cli("accept", "--work", WORK)
    assert "plan.md:3:" in project.run_cli("doctor", "--work", WORK)
    assert "plan.md:3:" in project.start_run()
    (flag,) = project.run_json("status")["candidate"]["flags"]
    assert flag.startswith("plan.md:3:")


def test_policy_of_a_workflow_file_is_enforced(project):
    workflow = get_resource_path("presets", "workflows", "software-delivery.yaml").read_text()
    project.write_file(".buildbeat/own.yaml", f"{workflow}\npolicies: [{{ref: strict.yaml}}]\n")
    project.write_file(".buildbeat/strict.yaml", json.dumps(STRICT_POLICY))
    project.write_config(workflow="own.yaml")
    project.spawn_cli("start", "--work", WORK).communicate(timeout=120)
    assert project.get_request()["transition"] == "enter-wait-merge"
    assert "strict" in project.run_cli("approve", expected_status=1)
    assert not project.list_events("RUN_TERMINAL")


@pytest.mark.parametrize(
    ("cited_test", "cited_file", "expected"),
    [
        ("test_x", None, ["tests.test_a.test_x", "tests.test_b.TestB.test_x"]),
        ("tests/test_a.py::test_x", None, ["tests.test_a.test_x"]),
        ("test_x", "tests/test_a.py", ["tests.test_a.test_x"]),
        ("TestB::test_x", None, ["tests.test_b.TestB.test_x"]),
        ("adds numbers", "sum.test.js", ["adds numbers"]),
        ("sum.test.js::adds numbers", None, ["adds numbers"]),
        ("tests/missing.py::test_x", None, []),
        ("test_x", "tests/missing.py", []),
        ("sum.test.js::test_x", None, []),
        ("TestMissing::test_x", None, []),
    ],
)
def test_cited_test_must_belong_to_the_cited_file(cited_test, cited_file, expected):
    names = ["tests.test_a.test_x", "tests.test_b.TestB.test_x", "adds numbers"]
    files = {"tests/test_a.py": b"def test_x(): ...", "sum.test.js": b"test('adds numbers')"}
    assert find_cited_tests(cited_test, cited_file, names, files.get) == expected


def test_missing_object_is_an_error_and_missing_file_is_not(project):
    base = project.run_git("rev-parse", "HEAD")
    project.write_file("src/app.txt", "changed\n")
    head = project.commit_paths("src")
    assert read_committed_file(project.root, head, "./src/app.txt") == b"changed\n"
    assert [read_committed_file(project.root, head, path) for path in ("missing", "src", "../x", "/x")] == [None] * 4
    blob = project.run_git("rev-parse", "HEAD:src/app.txt")
    (project.root / ".git/objects" / blob[:2] / blob[2:]).unlink()
    (project.root / "src/app.txt").unlink()  # otherwise Git reads this copy
    with pytest.raises(GitFailed):
        read_patch(project.root, base, head)
    with pytest.raises(GitFailed):
        read_committed_file(project.root, head, "src/app.txt")


def test_fatal_git_error_is_not_treated_as_a_negative_result(project):
    head = project.run_git("rev-parse", "HEAD")
    assert resolve_commit(project.root, "missing") is resolve_commit(project.root, "main@{upstream}") is None
    assert not is_ancestor(project.root, "1" * 40, head)
    assert find_merge_base(project.root, "main@{upstream}", head) is None
    project.write_file(".git/config", "[broken")
    with pytest.raises(GitFailed):
        resolve_commit(project.root, "main")
    with pytest.raises(GitFailed):
        is_ancestor(project.root, "main", head)

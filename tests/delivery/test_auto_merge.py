"""`autoMerge` merges only an unflagged candidate whose merge with the remote's current target passes the checks."""

import json
import shutil

import pytest

from buildbeat.runner.decisions.merge_verification import MAX_UNVERIFIED_COUNT
from tests.support.fake_github import FakeGitHub
from tests.support.merging import RENAMED_LIBRARY, commit_file, create_library, list_merge_logs
from tests.support.project import RUN, WORK

pytestmark = pytest.mark.slow

FIX_RUN = "RUN-1-02"
DELETE_TEST = {
    "builder": "echo 'missing_function' > src/caller.sh",
    "fixer": "echo true > tests/test_other.sh && rm tests/test_caller.sh",
}


@pytest.fixture
def host_library(project, tmp_path, monkeypatch):
    """A function that creates the library in `project`, pushes it and returns the fake GitHub."""

    def create_hosted_library(workers=None, **delivery):
        create_library(project, workers, delivery={"autoMerge": True, **delivery})
        hub = FakeGitHub(tmp_path / "hub").add_as_origin(project)
        monkeypatch.setenv("PATH", hub.install_gh())
        return hub

    return create_hosted_library


def publish_with_checks(project, hub, conclusion="success"):
    project.start_run()
    project.run_cli("deliver")
    hub.report_checks(conclusion)


def run_reconcile(project, *args):
    (row,) = project.run_json("reconcile", *args)
    return row


def test_candidate_whose_fixer_deleted_the_failing_test_waits_for_approval(project, host_library):
    hub = host_library(DELETE_TEST)
    publish_with_checks(project, hub)
    assert (run_reconcile(project)["cause"], hub.get_pull_request()["state"]) == ("flagged", "OPEN")
    (item,) = project.run_json("inbox")["items"]
    assert item["pullRequest"]["cause"] == "flagged"
    assert "tests/test_caller.sh" in str(item["request"]["reasons"])
    project.run_cli("approve")
    assert run_reconcile(project)["state"] == "delivered"


def test_fix_forward_run_keeps_the_flags_of_its_starting_candidate(project, host_library):
    hub = host_library(DELETE_TEST, fixForward=1)
    publish_with_checks(project, hub, "failure")
    project.write_config({"verifier": "sh check.sh"}, delivery={"autoMerge": True, "fixForward": 1})
    run_reconcile(project)
    hub.report_checks("success")
    assert FIX_RUN in hub.get_pull_request()["body"]
    assert (run_reconcile(project)["cause"], hub.get_pull_request()["state"]) == ("flagged", "OPEN")


@pytest.mark.parametrize("is_approved", [False, True], ids=["waiting", "approved"])
def test_failing_merge_is_checked_once_and_repaired_by_fix_forward(project, host_library, is_approved):
    hub = host_library()
    publish_with_checks(project, hub)
    if is_approved:
        project.run_cli("approve")
    hub.push_commit("main", "src/lib.sh", RENAMED_LIBRARY)
    assert (run_reconcile(project)["cause"], hub.get_pull_request()["state"]) == ("merge-failed", "OPEN")
    assert project.run_json("status", "--run", RUN)["candidate"]["merge"]["check"] == "failed"
    first_logs = list_merge_logs(project, RUN)
    assert run_reconcile(project)["cause"] == "merge-failed"
    assert list_merge_logs(project, RUN) == first_logs
    row = run_reconcile(project, "--recheck")
    assert len(list_merge_logs(project, RUN)) == 2 * len(first_logs)

    project.run_cli(*row["next"][0]["argv"][1:])
    assert project.list_steps(FIX_RUN) == ["fix", "verify", "review"]
    hub.report_checks("success")
    assert run_reconcile(project)["state"] == "delivered"
    assert hub.run_git("show", "main:src/caller.sh") == "welcome again"
    assert "greet" in json.loads(hub.run_git("show", "main:src/input.json"))["failure"]["excerpt"]


def test_failing_target_starts_no_fixer_and_is_merged_into_once_fixed(project, host_library):
    hub = host_library(fixForward=1)
    publish_with_checks(project, hub)
    hub.push_commit("main", "tests/test_broken.sh", "false")
    assert run_reconcile(project)["cause"] == "target-failed"
    assert not project.get_run_directory(FIX_RUN).exists()
    hub.push_commit("main", "tests/test_broken.sh", "true")
    assert run_reconcile(project)["state"] == "delivered"


def test_moved_target_is_not_merged_into_without_the_ledger(project, host_library):
    hub = host_library()
    publish_with_checks(project, hub)
    project.run_cli("approve")
    shutil.rmtree(project.get_run_directory())
    hub.push_commit("main", "src/lib.sh", RENAMED_LIBRARY)
    row = run_reconcile(project, "--work", WORK)
    assert (row["cause"], hub.get_pull_request()["state"]) == ("no-ledger", "OPEN")
    project.run_cli(*row["next"][0]["argv"][1:])


@pytest.mark.parametrize("commits_records", [False, True], ids=["behind", "diverged"])
def test_next_card_is_built_and_checked_on_an_automatically_merged_rename(project, host_library, commits_records):
    rename = f"printf %s '{RENAMED_LIBRARY}' > src/lib.sh"
    builder = f"case $PWD in *US-1*) {rename};; *) echo 'greet again' > src/caller.sh;; esac"
    hub = host_library({"builder": builder}, mode="pr")
    backlog = "| ID | Description | Status |\n|-|-|-|\n| US-1 | Rename | Todo |\n| US-2 | Call | Todo |\n"
    project.write_file("delivery/backlog.md", backlog)
    project.run_cli("loop", "go", "--cards", "US-1")
    hub.report_checks("success")
    if commits_records:
        commit_file(project, "delivery/notes.md", "a record\n")
    project.run_cli("loop", "go")
    assert project.list_events("RUN_CREATED", "RUN-US-2-01")[0]["base"] == hub.get_pull_request()["mergeCommit"]["oid"]
    assert project.list_steps("RUN-US-2-01") == ["build", "verify", "fix", "verify", "review"]
    assert hub.run_git("show", "buildbeat/US-2:src/caller.sh") == "welcome again"


def test_merge_check_that_times_out_is_retried_a_limited_number_of_times(project, host_library):
    hub = host_library(fixForward=1)
    publish_with_checks(project, hub)
    hub.push_commit("main", "src/other.txt", "unrelated")
    verifier = {"run": "sleep 60", "timeoutMs": 100}
    project.write_config({"verifier": verifier}, delivery={"autoMerge": True, "fixForward": 1})
    for _ in range(MAX_UNVERIFIED_COUNT + 1):
        assert run_reconcile(project)["cause"] == "merge-unverified"
    assert len(project.list_events("MERGE_CHECKED")) == MAX_UNVERIFIED_COUNT
    assert hub.get_pull_request()["state"] == "OPEN"
    assert not project.get_run_directory(FIX_RUN).exists()

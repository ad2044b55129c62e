"""The commands that `deliver`, `reconcile` and `audit` suggest have the described effect."""

import pytest

from tests.delivery.test_pull_requests import BRANCH, FIX_RUN, get_delivery_status, list_decisions, publish_run
from tests.support.project import RUN, WORK

pytestmark = pytest.mark.slow


def test_unreconciled_merge_prevents_a_second_pull_request(project, hub):
    project.write_file("src/app.txt", "a\nb\nc\nd\n")
    project.commit_paths("src")
    project.run_git("push", "-q")
    publish_run(project, {"builder": "echo built >> src/app.txt"})
    hub.push_commit("main", "src/app.txt", "a\nB\nc\nd")
    hub.merge_pull_request()
    project.run_hint(project.run_cli("deliver", expected_status=1), "reconcile")
    assert get_delivery_status(project, "--offline")["state"] == "delivered-externally"
    assert len(hub.state["pulls"]) == len(list_decisions(project)) == 1


def test_external_commits_on_an_approved_branch_can_be_verified_or_discarded(project, hub):
    candidate = publish_run(project)
    hints = project.list_hints(project.run_cli("approve"))
    assert hints
    assert not any(hint.startswith("git ") for hint in hints)
    hub.push_commit(BRANCH, "src/extra.txt", "discarded")
    project.run_hint(project.run_cli("deliver", expected_status=1), "--delete")
    assert project.run_json("deliver")["candidate"] == hub.get_pull_request()["headRefOid"] == candidate
    external_commit = hub.push_commit(BRANCH, "src/extra.txt", "verified")
    output = project.run_cli("reconcile")
    project.run_hint(output, "fetch")
    project.run_hint(output, "review")
    output = project.run_hint(project.run_cli("reconcile"), "deliver")
    assert external_commit[:12] in output
    assert FIX_RUN in output
    project.write_config({"builder": "echo other > src/app.txt"})
    project.start_run()
    assert "did not push" in project.run_cli("deliver", expected_status=1)
    assert hub.get_pull_request()["headRefOid"] == external_commit


def test_hints_lead_from_a_damaged_ledger_wrong_target_and_failed_checks_to_a_merge(project, hub):
    publish_run(project)
    ledger_path = project.root / f"delivery/work/{WORK}/deliveries.jsonl"
    project.commit_paths(ledger_path)
    ledger_path.write_text("invalid")
    project.run_hint(project.run_cli("reconcile", expected_status=1), "git restore")
    hub.run_git("branch", "other", "main")
    hub.update_pull_request(baseRefName="other")
    output = project.run_cli("reconcile")
    project.run_hint(output, "gh pr close")
    assert "/pull/2" in project.run_hint(output, "deliver", RUN)
    hub.update_pull_request(2, isDraft=True)
    hub.report_checks("failure", number=2)
    project.run_hint(project.run_cli("reconcile"), "gh pr ready")
    assert f"published the candidate of {FIX_RUN}" in project.run_hint(project.run_cli("reconcile"), "--fix")
    hub.report_checks("success", number=2)
    project.run_hint(project.run_cli("reconcile"), "gh pr merge")
    assert get_delivery_status(project)["state"] == "delivered-externally"


def test_uncommitted_damaged_delivery_ledger_can_be_backed_up(project, hub):
    publish_run(project)
    (project.root / f"delivery/work/{WORK}/deliveries.jsonl").write_text("invalid")
    project.run_hint(project.run_cli("reconcile", expected_status=1), "mv ")
    assert "/pull/1" in project.run_cli("deliver")


def test_deliver_suggests_status_for_an_unfinished_run(project, hub):
    project.write_config(stopAt=["review"])
    project.start_run(expected_status=3)
    output = project.run_hint(project.run_cli("deliver", "--run", RUN, expected_status=1), "status")
    assert "enter-review" in output


def test_audit_hint_restores_a_modified_run_record(project):
    project.start_run()
    project.run_cli("approve")
    project.commit_paths("delivery")
    record = project.root / f"delivery/work/{WORK}/runs/{RUN}/run-record.json"
    record.write_text(record.read_text().replace("software-delivery", "another"))
    project.run_hint(project.run_cli("audit", expected_status=1), "git restore")
    project.run_cli("audit")

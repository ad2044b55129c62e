import shutil
import signal

import psutil
import pytest

from tests.delivery.test_pull_requests import (
    BRANCH,
    FIX_RUN,
    get_delivery_status,
    list_decisions,
    list_delivery_events,
    publish_run,
)
from tests.support.project import BUILDBEAT, RUN, WORK, wait_until

pytestmark = pytest.mark.slow


def test_only_a_verified_candidate_is_published_and_only_on_a_user_request(project, hub):
    project.write_config(
        {"builder": f"echo built > src/app.txt; {BUILDBEAT} deliver --run {RUN} > src/output 2>&1 || true"}
    )
    project.start_run()
    assert "a worker cannot" in project.run_git("show", f"run/{RUN}:src/output")
    assert get_delivery_status(project)["state"] == "awaiting-merge"
    project.write_file(project.get_worktree() / "src/app.txt", "unverified\n")
    project.commit_paths(cwd=project.get_worktree())
    assert "the candidate changed" in project.run_cli("deliver", expected_status=1)
    project.run_cli("reject")
    assert "has ended as CANCELLED" in project.run_cli("deliver", expected_status=1)
    assert hub.state["calls"] == []
    assert hub.run_git("branch", "--list", "buildbeat/*") == ""


def test_unpushed_base_commits_block_publishing_and_an_approved_run_needs_no_ledger(project, hub):
    project.write_file("private.txt", "not pushed")
    project.commit_paths("private.txt")
    project.start_run()
    project.run_cli("approve")
    shutil.rmtree(project.root / ".buildbeat/runtime")
    refusal = project.run_json("deliver", expected_status=1)
    assert "commits that are not on origin/main" in refusal["error"]
    project.run_git(*refusal["next"][0]["argv"][1:])
    assert project.run_json("deliver")["candidate"] == hub.get_pull_request()["headRefOid"]


def test_deliver_is_idempotent_and_a_new_run_replaces_the_published_commits(project, hub):
    first_candidate = publish_run(project, autoMerge=True)
    recorded_events = list_delivery_events(project)
    assert project.run_json("deliver")["pullRequest"] == 1
    assert list_delivery_events(project) == recorded_events
    hub.report_checks("success")
    project.write_config({"builder": "echo other > src/app.txt"}, delivery={"autoMerge": True})
    project.start_run()
    assert get_delivery_status(project)["cause"] == "outdated"
    assert hub.get_pull_request()["headRefOid"] == first_candidate
    assert project.run_json("deliver")["candidate"] == hub.get_pull_request()["headRefOid"] != first_candidate
    assert len(hub.state["pulls"]) == 1


def test_delivery_recovers_from_a_kill_or_failure_at_each_stage(project, hub):
    project.write_config(delivery={"autoMerge": True})
    project.start_run()
    hub.inject_failure(create=(502, "Bad Gateway"))
    assert "Bad Gateway" in project.run_cli("deliver", expected_status=1)
    assert hub.run_git("branch", "--list", BRANCH)
    hub.inject_failure()
    project.run_cli("reconcile", env={"KILL_CALLER_AFTER": "create"}, expected_status=-signal.SIGKILL)
    assert get_delivery_status(project)["pullRequest"] == len(hub.state["pulls"]) == 1
    hub.report_checks("success")
    project.run_cli("reconcile", env={"KILL_CALLER_AFTER": "merge"}, expected_status=-signal.SIGKILL)
    assert get_delivery_status(project)["state"] == "delivered"
    assert len(list_decisions(project)) == 1


def test_sigint_terminates_a_hung_push(project, hub, tmp_path):
    project.start_run()
    project.write_file(".git/hooks/pre-push", f"#!/bin/sh\necho $$ > {tmp_path}/pid\nexec sleep 600\n", 0o755)
    deliver_process = project.spawn_cli("deliver")
    hook = psutil.Process(int(wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())))
    deliver_process.send_signal(signal.SIGINT)
    assert "interrupted" in deliver_process.communicate(timeout=60)[0]
    assert deliver_process.returncode == 130
    assert not psutil.wait_procs([hook], 5)[1] or hook.status() == psutil.STATUS_ZOMBIE
    assert hub.run_git("branch", "--list", BRANCH) == ""


def test_conflict_is_fixed_on_a_merge_commit_and_markers_are_never_published(project, hub):
    first_candidate = publish_run(project, {"fixer": "echo more > src/more.txt"})
    external_commit = hub.push_commit("main", "src/app.txt", "external")
    assert get_delivery_status(project)["cause"] == "conflict"
    assert not project.get_run_directory(FIX_RUN).exists()
    assert get_delivery_status(project, "--fix")["did"] == [f"executed the fix-forward Run {FIX_RUN}"]
    project.commit_paths(cwd=project.get_worktree(FIX_RUN))
    assert "conflict markers" in project.run_cli("resume", "--run", FIX_RUN, "--adopt", "HEAD", expected_status=1)
    assert get_delivery_status(project)["did"] == []
    assert hub.get_pull_request()["headRefOid"] == first_candidate
    project.write_file(project.get_worktree(FIX_RUN) / "src/app.txt", "both\n")
    project.commit_paths(cwd=project.get_worktree(FIX_RUN))
    project.run_cli("resume", "--run", FIX_RUN, "--adopt", "HEAD")
    assert get_delivery_status(project)["did"] == [f"published the candidate of {FIX_RUN}"]
    assert hub.get_pull_request()["mergeable"] == "MERGEABLE"
    assert project.list_events("RUN_CREATED", FIX_RUN)[0]["base"] == external_commit
    hub.merge_pull_request()
    assert get_delivery_status(project)["delivered"]
    assert list_decisions(project)[-1]["run"] == FIX_RUN


def test_conflict_markers_without_a_merge_are_returned_to_the_fixer(project, hub):
    project.write_config({"builder": f"echo '<<<<<<< {'a' * 40}' > src/app.txt", "fixer": "echo both > src/app.txt"})
    project.start_run()
    project.run_hint(project.run_cli("deliver", expected_status=1), "revise", "conflict markers")
    assert hub.state["pulls"] == []
    assert project.run_json("deliver")["pullRequest"] == 1


def test_fix_forward_runs_are_limited(project, hub):
    publish_run(project, fixForward=1)
    hub.report_checks("failure")
    get_delivery_status(project)
    hub.report_checks("failure", hours_ago=25)
    row = get_delivery_status(project)
    assert (row["cause"], row["did"]) == (
        "ci-stuck",
        ["skipped fix-forward: the delivery.fixForward limit of 1 was reached"],
    )


def test_auto_merge_skips_tagged_cards_manual_paths_and_changed_plans(project, hub):
    publish_run(project, autoMerge=True, manualPaths=["src/*.txt"])
    hub.report_checks("success")
    assert get_delivery_status(project)["did"] == ["requires a manual merge: it changes src/app.txt"]
    project.write_config(delivery={"autoMerge": True})
    card = f"| ID | Description | Status |\n|-|-|-|\n| {WORK} | Build it `manual-merge` | Todo |\n"
    backlog = project.write_file("delivery/backlog.md", card)
    assert get_delivery_status(project)["did"] == ["requires a manual merge: its card is tagged manual-merge"]
    backlog.write_text(card.replace(" Todo |", ""))
    assert "its card cannot be read" in get_delivery_status(project)["did"][0]
    backlog.unlink()
    project.write_file(f"delivery/work/{WORK}/plan.md", "# Something else\n")
    assert "plan.md changed" in get_delivery_status(project, expected_status=1)["error"]
    assert "merge" not in hub.state["calls"]


@pytest.mark.parametrize("squash", [True, False])
def test_branch_update_on_github_counts_as_the_same_candidate(project, hub, squash):
    candidate = publish_run(project)
    external_commit = hub.push_commit("main", "other.txt", "external")
    tree = hub.run_git("merge-tree", "--write-tree", candidate, external_commit)
    hub.run_git(
        "update-ref",
        f"refs/heads/{BRANCH}",
        hub.run_git("commit-tree", "-p", candidate, "-p", external_commit, "-m", "Update", tree),
    )
    hub.merge_pull_request(squash=squash)
    assert get_delivery_status(project)["delivered"]
    assert list_decisions(project)[0]["subject"]["candidate"] == candidate


def test_same_patch_at_another_location_is_a_different_merge(project, hub):
    block = " a\n b\n c\n d\n e\n f\n"
    patched = block.replace("c\n", "c\n checked\n")
    project.write_file("src/app.txt", f"1\n{block}2\n{block}3\n")
    project.commit_paths("src")
    project.run_git("push", "-q")
    publish_run(project, {"builder": f"printf '1\n{patched}2\n{block}3\n' > src/app.txt"})
    hub.push_commit(BRANCH, "src/app.txt", f"1\n{block}2\n{patched}3")
    hub.merge_pull_request()
    assert get_delivery_status(project)["state"] == "merged-differently"
    assert list_decisions(project) == []


def test_differing_squash_counts_as_delivered_while_the_target_contains_it(project, hub):
    project.write_file("src/app.txt", "a\nb\nc\nd\n")
    project.commit_paths("src")
    project.run_git("push", "-q")
    publish_run(project, {"builder": "echo built >> src/app.txt"})
    shutil.rmtree(project.root / ".buildbeat/runtime")
    previous_tip = hub.push_commit("main", "src/app.txt", "a\nB\nc\nd")
    hub.merge_pull_request()
    assert get_delivery_status(project)["state"] == "delivered-externally"
    assert project.run_json("overview")[0]["merged"]
    assert list_decisions(project)[0]["transition"] == "merge-pull-request"
    assert project.run_json("audit")["drift"] == []
    merge_commit = project.run_git("rev-parse", "origin/main")
    hub.run_git("update-ref", "refs/heads/main", previous_tip)
    project.run_git("fetch", "-q")
    assert get_delivery_status(project)["cause"] == "not-on-target"
    assert not project.run_json("overview")[0]["merged"]
    hub.run_git("update-ref", "refs/heads/main", merge_commit)
    project.run_hint(project.run_cli("reconcile", "--offline"), "git fetch")
    assert project.run_json("overview")[0]["merged"]


def test_merge_of_a_force_pushed_branch_is_not_a_delivery(project, hub):
    publish_run(project, autoMerge=True)
    hub.report_checks("success")
    hub.run_git("update-ref", f"refs/heads/{BRANCH}", "main")
    hub.push_commit(BRANCH, "src/app.txt", "rewritten")
    assert get_delivery_status(project)["cause"] == "other-commits"
    hub.merge_pull_request(message=f"{WORK}: Build the app (#1)\n\nRun: {RUN}")
    row = get_delivery_status(project)
    assert (row["state"], row["delivered"], list_decisions(project)) == ("merged-differently", False, [])

"""A final approval checks the merge with a target that has moved, and `resume --merge-target` repairs it."""

import json
import shlex
import signal

import psutil
import pytest

from buildbeat import api
from tests.support.merging import RENAMED_LIBRARY, SAVE_INPUT, commit_file, create_library, list_merge_logs
from tests.support.project import RUN, wait_until

pytestmark = pytest.mark.slow


def get_merge(project):
    return project.run_json("status", "--run", RUN)["candidate"]["merge"]


def get_status(project, run=RUN):
    return project.run_json("status", "--run", run)["status"]


def get_fixer_failure(project):
    return json.loads(project.run_git("show", f"run/{RUN}:src/input.json"))["failure"]


def test_rename_on_target_blocks_approval_until_fixer_repairs_merge(each_project):
    project = each_project
    create_library(project)
    project.start_run()
    assert (get_merge(project)["moved"], get_merge(project)["check"]) == (False, None)
    tip = commit_file(project, "src/lib.sh", RENAMED_LIBRARY)
    assert project.run_json("inbox")["items"][0]["merge"]["check"] == get_merge(project)["check"] == "unchecked"

    refusal = project.run_cli("approve", expected_status=1)
    (check,) = project.list_events("MERGE_CHECKED")
    assert (check["tip"], check["status"], check["targetStatus"]) == (tip, "failed", "passed")
    (item,) = project.run_json("inbox")["items"]
    assert item["merge"]["check"] == "failed" and any("--merge-target" in step["argv"] for step in item["next"])
    assert "--merge-target" in project.run_cli("overview")
    project.run_cli("report", "--run", RUN, "--output", "../page.html")
    assert "verify fails on the merge with main" in (project.root.parent / "page.html").read_text()

    project.run_hint(refusal, "--merge-target")
    assert project.list_steps() == ["build", "verify", "review", "fix", "verify", "review"]
    assert "greet" in get_fixer_failure(project)["excerpt"]
    candidate = project.run_json("status")["candidate"]
    assert (candidate["base"], candidate["flags"]) == (tip, [])
    assert project.list_candidate_files() == ["src/caller.sh", "src/input.json"]
    project.run_hint(project.run_cli("approve"), "git merge")
    assert (project.root / "src/caller.sh").read_text() == "welcome again\n"
    assert len(project.list_events("MERGE_CHECKED")) == 1 and project.run_cli("audit")


def test_conflict_keeps_run_open_and_goes_to_fixer(project):
    resolving_fixer = f"{SAVE_INPUT} && echo 'greet both' > src/caller.sh"
    create_library(project, {"fixer": "true"})
    project.start_run()
    commit_file(project, "src/caller.sh", "greet target\n")
    refusal = project.run_cli("approve", expected_status=1)
    (item,) = project.run_json("inbox")["items"]
    assert item["merge"]["conflicts"] == ["src/caller.sh"] and all(
        "approve" not in hint["argv"] for hint in item["next"]
    )

    output = project.run_hint(refusal, "--merge-target", expected_status=3)
    assert project.list_steps()[3:] == ["fix"], "a fixer that leaves the conflict markers must not reach the checks"
    project.write_config({"verifier": "sh check.sh", "fixer": resolving_fixer})
    project.run_hint(output, "approve", "--resume")
    project.run_hint(project.run_cli("approve"), "git merge")
    assert (project.root / "src/caller.sh").read_text() == "greet both\n"
    assert "src/caller.sh" in json.dumps(get_fixer_failure(project))


def test_without_fixer_user_resolves_conflict_in_worktree(project):
    create_library(project, {"fixer": None})
    project.start_run()
    tip = commit_file(project, "src/caller.sh", "greet target\n")
    refusal = project.run_cli("resume", "--merge-target", expected_status=1)
    conflicting_file = project.get_worktree() / "src/caller.sh"
    assert "<<<<<<<" in conflicting_file.read_text()
    conflicting_file.write_text("greet both\n")
    project.run_hint(refusal, "commit")
    project.run_hint(refusal, "--adopt")
    assert project.run_json("approve")["candidate"]["base"] == tip


def test_without_fixer_failing_merge_stops_with_target_merged_in(project):
    create_library(project, {"fixer": None})
    project.start_run()
    commit_file(project, "src/lib.sh", RENAMED_LIBRARY)
    output = project.run_hint(project.run_cli("approve", expected_status=1), "--merge-target", expected_status=3)
    (project.get_worktree() / "src/caller.sh").write_text("welcome again\n")
    project.commit_paths("src", cwd=project.get_worktree())
    project.run_hint(output, "--adopt")
    assert project.run_json("approve")["status"] == "SUCCEEDED"


def test_failing_target_is_reported_and_check_repeats_once_it_is_fixed(project):
    create_library(project)
    project.start_run()
    commit_file(project, "tests/test_broken.sh", "false\n")
    refusal = project.run_cli("approve", expected_status=1)
    assert get_merge(project)["failure"]["targetStatus"] == "failed"
    commit_file(project, "tests/test_broken.sh", "true\n")
    assert get_merge(project)["check"] == "unchecked"
    project.run_hint(refusal, "approve")
    assert (get_status(project), get_merge(project)["check"]) == ("SUCCEEDED", "passed")


def test_records_do_not_move_target_and_later_change_is_reported(project):
    create_library(project, backlog="docs/cards.md")
    project.start_run()
    project.write_file("docs/cards.md", "no cards\n")
    project.commit_paths("delivery", "docs")
    assert "nothing to merge" in project.run_cli("resume", "--merge-target", expected_status=1)
    commit_file(project, "src/other.txt", "unrelated\n")
    assert project.run_json("approve")["candidate"]["merge"]["check"] == "passed"
    project.commit_paths("delivery")
    assert [step["argv"][:2] for step in project.run_json("status", "--run", RUN)["next"]] == [["git", "merge"]]

    commit_file(project, "src/lib.sh", RENAMED_LIBRARY)
    assert get_merge(project)["check"] == "unchecked"
    status = project.run_cli("status", "--run", RUN)
    assert "has moved since the approval" in status
    assert project.list_hints(project.run_cli("overview")) == project.list_hints(status)
    project.run_hint(status, "review")
    project.run_cli("approve", "--run", "RUN-1-02", expected_status=1)


def test_target_that_moves_during_check_is_checked_again(project):
    create_library(project, sandbox="off")  # the check moves `main`, which the sandbox would prevent
    project.start_run()
    first_tip = commit_file(project, "src/other.txt", "unrelated\n")
    second_tip = commit_file(project, "src/lib.sh", RENAMED_LIBRARY)
    project.run_git("reset", "--hard", first_tip)
    move_target = f"git -C {shlex.quote(str(project.root))} update-ref refs/heads/main {second_tip}"
    project.write_config({"verifier": f"{move_target} && sh check.sh"}, sandbox="off")
    project.run_cli("approve", expected_status=1)
    results = [(check["tip"], check["status"]) for check in project.list_events("MERGE_CHECKED")]
    assert results == [(first_tip, "passed"), (second_tip, "failed")]


def test_retry_runs_only_failed_step(project, tmp_path):
    marker = tmp_path / "fail"
    steps = [
        {"id": "build", "worker": "builder"},
        {"id": "verify", "worker": "verifier"},
        {"id": "lint", "worker": "linter", "kind": "check"},
        {"id": "wait-merge"},
    ]
    workflow = {"kind": "workflow", "version": 1, "name": "two-checks", "entry": "build", "terminal": ["wait-merge"]}
    project.write_file("workflow.yaml", json.dumps({**workflow, "steps": steps}))
    create_library(project, {"linter": f"test ! -e {shlex.quote(str(marker))}"}, workflow="../workflow.yaml")
    project.start_run()
    commit_file(project, "src/other.txt", "unrelated\n")
    marker.touch()
    project.run_cli("approve", expected_status=1)
    marker.unlink()
    project.run_cli("approve")
    results = [(check["step"], check["status"]) for check in project.list_events("MERGE_CHECKED")]
    assert results == [("verify", "passed"), ("lint", "failed"), ("lint", "passed")]
    assert len(list_merge_logs(project, RUN)) == 1


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_check_leaves_run_waiting_and_no_process(project, tmp_path, signal_number):
    create_library(project)
    project.start_run()
    commit_file(project, "src/other.txt", "unrelated\n")
    pid_file = tmp_path / "pid"
    project.write_config({"verifier": f"echo $$ > {shlex.quote(str(pid_file))}; exec sleep 60"})
    approval = project.spawn_cli("approve")
    check_process = psutil.Process(int(wait_until(lambda: pid_file.exists() and pid_file.read_text())))
    approval.send_signal(signal_number)
    assert "running verify" in approval.communicate(timeout=30)[0]
    assert (get_status(project), project.list_events("MERGE_CHECKED")) == ("WAITING_HUMAN", [])
    if signal_number == signal.SIGKILL:
        project.write_config({"verifier": "sh check.sh"})
        project.run_cli("approve")
    wait_until(lambda: not check_process.is_running() or check_process.status() == psutil.STATUS_ZOMBIE, seconds=5)
    assert not list(project.get_run_directory().glob("*.live"))


@pytest.mark.anyio
async def test_api_checks_and_repairs_merge(project):
    create_library(project)
    project.start_run()
    commit_file(project, "src/lib.sh", RENAMED_LIBRARY)
    with pytest.raises(api.BuildbeatError):
        await api.approve(project.root, RUN)
    assert (await api.read(project.root, RUN)).candidate.merge.check == "failed"
    await api.resume(project.root, RUN, merge_target=True)
    assert (await api.approve(project.root, RUN)).status == "SUCCEEDED"


def test_merge_setup_receives_credentials_only_when_user_allows_it(project, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", "dummy-token-1234")
    commit_file(project, "install.sh", "true\n")
    create_library(project, {"builder": "echo '. ./src/lib.sh' > install.sh"}, setup="sh install.sh")
    project.start_run()
    commit_file(project, "src/lib.sh", 'test -n "$DEPLOY_TOKEN"\n')
    refusal = project.run_cli("approve", expected_status=1)
    assert (get_merge(project)["check"], get_merge(project)["failure"]["needsCredentials"]) == ("unverified", True)
    project.run_hint(refusal, "--with-credentials")
    assert get_status(project) == "SUCCEEDED"

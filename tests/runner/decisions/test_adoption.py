"""A user edits a Run's worktree or repairs its files between two steps."""

import pytest

from tests.support.project import RUN, WORK, make_reviewer, select_by_attempt

pytestmark = pytest.mark.slow

BRANCH = f"run/{RUN}"


def commit_in_worktree(project):
    (project.get_worktree() / "src/hand.txt").write_text("mine\n")
    return project.commit_paths(cwd=project.get_worktree())


def commit_conflict_on_main(project):
    project.write_file("src/app.txt", "theirs\n")
    project.commit_paths("src", "delivery")


def test_repair_that_drops_workspace_event_keeps_worktree_content(project):
    project.start_run()
    user_commit = commit_in_worktree(project)
    (project.get_worktree() / "src/unsaved.txt").write_text("mine too\n")
    ledger = project.get_run_directory() / "events.jsonl"
    ledger.write_bytes(ledger.read_bytes().replace(b"WORKSPACE_BOUND", b"WORKSPACE_BOUNT"))
    project.run_cli("repair", "--run", RUN)
    project.run_cli("resume")
    project.run_git("merge-base", "--is-ancestor", user_commit, BRANCH)
    assert project.list_candidate_files() == ["src/app.txt", "src/hand.txt", "src/unsaved.txt"]


def test_branch_commit_is_backed_up_when_head_is_detached(project):
    project.write_config({"reviewer": select_by_attempt("exit 75", make_reviewer())})
    project.start_run(expected_status=3)
    user_commit = commit_in_worktree(project)
    project.run_git("checkout", "-q", "HEAD~", cwd=project.get_worktree())
    project.run_cli("approve", "--resume")
    assert project.run_git("for-each-ref", "--contains", user_commit, "--format=%(refname)") in project.get_reasons()
    assert project.run_git("for-each-ref", "--contains", user_commit)


def test_adoption_does_not_bypass_transition_policy(project):
    rule = "rule: {artifact.accepted: {artifact: spec}}"
    header = "kind: policy\nversion: 1\nname: spec-first\ntype: transition\nenforcement: LOCAL_ENFORCED"
    project.write_file(".buildbeat/spec.yaml", f"{header}\nappliesTo: enter-verify\n{rule}\n")
    project.write_config(policies=["spec.yaml"])
    project.start_run(expected_status=3)
    assert "spec-first" in project.run_cli("resume", "--adopt", "HEAD", expected_status=3)
    assert project.list_steps() == ["build"]


def test_unfinished_rebase_is_refused_and_suggested_commands_complete_it(project):
    project.write_config({"builder": "echo built > src/app.txt; git commit -qam one; echo 2 > src/two.txt"})
    project.start_run()
    commit_conflict_on_main(project)
    with pytest.raises(AssertionError, match="could not apply"):
        project.run_git("rebase", "main", cwd=project.get_worktree())
    (project.get_worktree() / "src/app.txt").write_text("both\n")
    refusal = project.run_cli("resume", "--adopt", "HEAD", expected_status=1)
    for substring in ("add", "--continue", "--adopt"):
        project.run_hint(refusal, substring)
    assert project.list_candidate_files() == ["src/app.txt", "src/two.txt"]


def test_uncommitted_plan_change_does_not_block_rebase(project):
    project.commit_paths("delivery")
    project.write_plan("# Build the app\nwell\n")
    project.write_config({"verifier": f"grep -q well delivery/work/{WORK}/plan.md"})
    project.start_run()
    project.commit_paths("delivery")
    project.run_git("rebase", "main", cwd=project.get_worktree())
    project.run_cli("resume", "--adopt", "HEAD")
    assert project.list_candidate_files() == ["src/app.txt"]


def test_build_continues_after_out_of_scope_commit_is_reset_and_log_is_deleted(project):
    builder = select_by_attempt("echo x > out.txt; git add -A; git commit -qm stray", "echo built > src/app.txt")
    project.write_config({"builder": builder}, allowedPaths=["src"])
    output = project.start_run(expected_status=3)
    project.run_git("reset", "-q", "--hard", "main", cwd=project.get_worktree())
    (project.get_run_directory() / "logs/build-1.log").unlink()
    project.run_hint(project.run_hint(output, "approve"), "approve")
    assert project.list_events("RUN_TERMINAL")[0]["status"] == "SUCCEEDED"


def test_branch_checked_out_elsewhere_is_released_by_suggested_command(project):
    project.start_run()
    project.run_git("worktree", "remove", str(project.get_worktree()))
    project.run_git("checkout", "-q", BRANCH)
    project.run_hint(project.run_cli("approve", expected_status=1), "switch")
    project.run_cli("approve")


def test_adoption_does_not_skip_manual_review_step(project):
    steps = "[{id: build, worker: builder}, {id: sign, kind: review}, {id: verify, worker: verifier}, {id: done}]"
    header = "kind: workflow\nversion: 1\nname: own\nentry: build\nterminal: [done]"
    project.write_file(".buildbeat/own.yaml", f"{header}\nsteps: {steps}\n")
    project.write_config(workflow="own.yaml")
    project.start_run(expected_status=3)
    commit_in_worktree(project)
    project.run_cli("resume", "--adopt", "HEAD", expected_status=3)
    assert project.get_request()["transition"] == "enter-sign"

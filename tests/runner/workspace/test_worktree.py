"""The worktree preserves every change, and the candidate contains only the intended ones."""

import json
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support.project import RUN, WORK, WORKERS, make_reviewer, select_by_attempt

pytestmark = pytest.mark.slow

PLAN = f"delivery/work/{WORK}/plan.md"
BUILD = WORKERS["builder"]


def write_hook(project, script, name="pre-commit", directory=".git/hooks"):
    project.write_file(f"{directory}/{name}", f"#!/bin/sh\n{script}\n", 0o755)


def list_backup_refs(project):
    return project.run_git("for-each-ref", "--format=%(refname)", "refs/buildbeat").split()


@pytest.mark.parametrize(
    ("change", "path"),
    [
        ("git mv lib/a src/a", "lib/a"),
        ("git mv src/app.txt lib/b; git commit -qm moved", "lib/b"),
        ("rm lib/a", "lib/a"),
        ("touch 'lib/\"é x'", 'lib/"é x'),
        ("touch \"$(printf 'lib/\\377')\"", "lib/"),
        ("mkdir src2; touch src2/a", "src2/a"),
    ],
)
def test_scope_covers_renames_deletions_and_any_name(project, change, path):
    project.write_file("lib/a", "library\n")
    project.commit_paths("lib")
    project.write_config({"builder": f"{BUILD}; {change}"}, allowedPaths=["./src/**"])
    project.start_run(expected_status=3)
    assert (project.get_request()["kind"], project.list_events("CANDIDATE_PINNED")) == ("scope-violation", [])
    assert f"out of scope: {path}" in project.get_reasons()


def test_worker_receives_its_scope_violation_and_can_fix_it(project):
    builder = select_by_attempt(f"{BUILD}; touch stray", 'echo "$BUILDBEAT_INPUT" | grep -q "scope: stray" && rm stray')
    project.write_config({"builder": builder}, allowedPaths=["src"])
    project.run_hint(project.start_run(expected_status=3), "approve")
    assert project.run_git("log", "--format=", "--name-only", f"main..run/{RUN}") == "src/app.txt"


@pytest.mark.parametrize("committed_plan", [None, "# An older plan\n", "# Build the app\n"])
def test_workers_see_the_accepted_plan_without_it_entering_the_candidate(project, committed_plan):
    if committed_plan:
        project.write_file(PLAN, committed_plan)
        project.commit_paths(PLAN)
    project.write_file(PLAN, "# Build the app\n")
    builder = f"cp {PLAN} src/app.txt; echo ticked >> {PLAN}; git add -A; git commit -qm mine"
    project.write_config({"builder": builder, "verifier": f"cmp {PLAN} src/app.txt"})
    project.run_cli("accept", "--work", WORK)
    project.start_run()
    assert project.list_candidate_files() == ["src/app.txt"]
    assert project.run_git("show", f"run/{RUN}:src/app.txt") == "# Build the app"


def test_a_worker_gets_only_the_allowed_environment_and_cannot_push(project, tmp_path):
    remote = tmp_path / "remote.git"
    project.run_git("init", "-q", "--bare", str(remote))
    project.run_git("remote", "add", "origin", str(remote))
    project.run_git("remote", "add", "mirror", "../elsewhere")
    project.run_git("remote", "set-url", "--push", "mirror", str(remote))
    pushes = f"for to in origin mirror {remote}; do git push $to HEAD:refs/heads/x; done"
    project.write_config({"builder": {"run": f"env > src/app.txt; {pushes}; true", "env": {"MINE": "1"}}})
    project.start_run(env={"SECRET_TOKEN": "hunter2", "GIT_DIR": "/nowhere"})
    environment = project.run_git("show", f"run/{RUN}:src/app.txt")
    assert "MINE=1" in environment and "hunter2" not in environment
    assert project.run_git("for-each-ref", cwd=remote) == ""
    project.run_git("push", "-q", "origin", "main")


def test_checks_import_the_candidate_and_not_an_editable_install_of_the_main_checkout(project, tmp_path):
    project.write_file("pyproject.toml", "")
    project.write_file("src/thing.py", "WHERE = 'main'\n")
    project.commit_paths("pyproject.toml", "src")
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": venv})
    project.write_file(f"{packages}/thing.pth", f"{project.root}/src\n")
    verifier = f"{venv}/bin/python -c 'import thing; assert thing.WHERE == \"work\"'"
    project.write_config({"builder": "echo \"WHERE = 'work'\" > src/thing.py", "verifier": verifier})
    project.start_run()
    assert project.list_steps() == ["build", "verify", "review"]


@pytest.mark.parametrize("sandbox", ["off", "auto"])
def test_commit_is_retried_after_a_hook_rewrites_files(project, sandbox):
    write_hook(project, "grep -q tidy src/app.txt || { echo tidy >> src/app.txt; exit 1; }")
    project.write_config(sandbox=sandbox)
    project.start_run()
    assert (project.run_git("show", f"run/{RUN}:src/app.txt"), project.list_steps()[1]) == ("built\ntidy", "verify")


def test_a_hooks_refusal_goes_to_the_fixer_with_the_edits_intact(project):
    write_hook(project, "grep -q lint src/app.txt || { echo lint says no; exit 9; }", directory=".husky/_")
    project.run_git("config", "core.hooksPath", ".husky/_")
    project.write_config({"fixer": 'echo "$BUILDBEAT_INPUT" | grep -o "lint says no" >> src/app.txt'})
    project.start_run()
    assert project.run_git("show", f"run/{RUN}:src/app.txt") == "built\nlint says no"


@pytest.mark.parametrize(("fixer", "steps"), [(None, ["build"]), ("true", ["build", "fix"])])
def test_repeated_hook_failure_stops_the_run_and_shows_its_output(project, fixer, steps):
    write_hook(project, "touch untracked-$$; echo never >&2; exit 1")
    project.write_config({"fixer": fixer})
    assert "never" in project.start_run(expected_status=3)
    assert (project.list_steps(), (project.get_worktree() / "src/app.txt").read_text()) == (steps, "built\n")


def test_a_signing_failure_stops_with_gits_message_and_calls_no_fixer(project):
    project.run_git("config", "commit.gpgsign", "true")
    project.run_git("config", "gpg.program", "false")
    output = project.start_run(expected_status=3)
    assert "failed to sign" in output
    assert (project.get_request()["kind"], project.list_steps()) == ("infra", ["build"])
    project.run_git("config", "commit.gpgsign", "false")
    project.run_hint(output, "approve")


def test_untracked_output_of_a_check_is_neither_committed_nor_blocking(project):
    verifier = "mkdir -p src/__pycache__ out; touch src/__pycache__/a.pyc .coverage out/x; grep -q fixed src/app.txt"
    project.write_config({"verifier": verifier}, allowedPaths=["src"])
    project.start_run()
    assert project.list_candidate_files() == ["src/app.txt"]
    project.run_cli("approve")


def test_a_lock_file_that_a_check_rewrites_makes_a_new_candidate_that_is_checked_again(project):
    project.write_file("app.lock", "old\n")
    project.commit_paths("app.lock")
    project.write_config({"verifier": "echo new > app.lock; touch untracked"})
    project.start_run()
    assert project.list_steps() == ["build", "verify", "verify", "review"]
    assert project.list_candidate_files() == ["app.lock", "src/app.txt"]
    assert "made a new candidate: app.lock" in project.get_reasons()
    project.run_cli("approve")


def test_a_check_that_rewrites_every_time_stops_and_names_the_file(project):
    project.write_config({"verifier": "echo again >> src/app.txt"})
    project.start_run(expected_status=3)
    assert "each time that it runs: src/app.txt" in project.get_reasons()


@pytest.mark.parametrize("write", ["echo mine >> src/app.txt", "touch notes", "git commit -q --allow-empty -m mine"])
def test_review_that_writes_fails_and_its_changes_are_discarded(project, write):
    reviewer = select_by_attempt(f"{write}; {make_reviewer()}", make_reviewer())
    project.write_config({"reviewer": reviewer}, sandbox="off")  # the sandbox would deny the write
    output = project.start_run(expected_status=3)
    assert project.list_events("STEP_FINISHED")[-1]["objection"] == "readonly"
    assert project.run_git("status", "--porcelain", cwd=project.get_worktree()) == ""
    project.run_hint(output, "approve")
    assert project.run_git("show", f"run/{RUN}:src/app.txt") == "built"


@pytest.mark.parametrize("switch_command", ["git switch -qc feature", "git switch -q --detach"])
def test_commits_on_another_branch_move_to_the_run_branch(project, switch_command):
    project.write_config({"builder": f"{switch_command}; {BUILD}; git commit -qam mine; touch src/more"})
    project.start_run()
    assert project.list_candidate_files() == ["src/app.txt", "src/more"]
    assert project.run_git("branch", "--show-current", cwd=project.get_worktree()) == f"run/{RUN}"


def test_unrelated_branch_is_not_pinned_and_changes_are_backed_up(project):
    project.run_git("branch", "theirs", project.run_git("commit-tree", "-p", "main", "-m", "theirs", "main^{tree}"))
    project.write_config({"builder": "git switch -q theirs; touch src/mine"})
    project.start_run(expected_status=3)
    assert project.list_events("CANDIDATE_PINNED") == []
    assert "src/mine" in project.run_git("ls-tree", "-r", "--name-only", list_backup_refs(project)[0])


def test_a_fixer_that_rewinds_the_branch_loses_no_candidate(project):
    fixer = "git reset -q --hard HEAD~; echo fixed > src/app.txt"
    project.write_config({"verifier": "grep -q fixed src/app.txt", "fixer": fixer})
    project.start_run()
    assert project.run_git("show", f"{list_backup_refs(project)[0]}:src/app.txt") == "built"


def test_a_nested_repository_is_not_committed_as_an_empty_link(project):
    project.write_config({"builder": f"{BUILD}; git init -q src/inner; touch src/inner/code"})
    assert "src/inner/" in project.start_run(expected_status=3)


def test_a_worktree_that_lost_its_git_file_does_not_reach_the_main_checkout(project):
    project.write_file("user-data", "uncommitted")
    project.write_config({"verifier": "rm .git"})
    project.start_run(expected_status=3)
    assert (project.root / "user-data").exists()
    project.write_config()
    project.run_cli("approve", "--resume")


@pytest.mark.parametrize("fault", ["deleted", "moved", "locked"])
def test_run_continues_after_its_worktree_is_damaged(project, fault):
    project.write_config(stopAt=["build"])
    project.start_run(expected_status=3)
    if fault == "deleted":
        shutil.rmtree(project.get_worktree())
    elif fault == "moved":
        project.root = project.root.rename(project.root.with_name("moved"))
    else:
        project.write_file(f".git/worktrees/{RUN}/index.lock", "")
    project.run_cli("approve", "--resume")
    assert project.list_candidate_files() == ["src/app.txt"]


def test_a_failed_start_leaves_no_worktree_branch_or_run(project):
    project.write_file(".git/info/attributes", "* filter=failing\n")
    project.run_git("config", "filter.failing.smudge", "echo no checkouts >&2; exit 1")
    project.run_git("config", "filter.failing.clean", "cat")
    project.run_git("config", "filter.failing.required", "true")
    assert "no checkouts" in project.start_run(expected_status=1)
    assert (project.run_git("branch", "--list", "run/*"), project.run_git("worktree", "list").count("\n")) == ("", 0)
    assert not project.get_run_directory().exists() and not project.get_worktree().exists()


def test_the_next_start_works_after_the_runtime_was_deleted(project):
    project.write_config(run="RUN-X")
    project.start_run()
    project.run_hint(project.start_run(expected_status=1), "--attempt new")
    shutil.rmtree(project.root / ".buildbeat/runtime")
    project.start_run()
    assert project.list_steps("RUN-X-02")


@pytest.mark.parametrize("damage", [lambda data: data[:-20], lambda data: data[:-300] + b"x" + data[-299:]])
def test_corrupt_ledger_is_reported_and_unchanged_until_repaired(project, damage):
    project.start_run()
    ledger = project.get_run_directory() / "events.jsonl"
    corrupt_content = damage(ledger.read_bytes())
    ledger.write_bytes(corrupt_content)
    for command in ("approve", "resume", "stop", "replay"):
        refusal = project.run_cli(command, "--run", RUN, expected_status=1)
        assert "events.jsonl:" in refusal
    assert ledger.read_bytes() == corrupt_content
    status = project.run_hint(project.run_hint(refusal, "repair"), "status")
    project.run_hint(project.run_hint(status, "resume"), "approve")
    assert next(project.get_run_directory().glob("events.damaged-*Z.jsonl")).read_bytes() == corrupt_content
    assert json.loads(next(project.get_run_directory().glob("*.repair.json")).read_text())["by"] == "tester"


def test_repair_does_not_reopen_a_rejected_run(project):
    project.run_hint(project.start_run(), "reject")
    ledger = project.get_run_directory() / "events.jsonl"
    ledger.write_bytes(ledger.read_bytes().replace(b'"rejected"', b'"approved"'))
    project.run_cli("repair", "--run", RUN)
    assert "CANCELLED" in project.run_cli("approve", "--run", RUN, expected_status=1)


def test_error_names_the_corrupt_line_of_a_work_record(project):
    project.write_file(f"delivery/work/{WORK}/decisions.jsonl", "\n<<<<<<< HEAD\n")
    assert "decisions.jsonl:2" in project.start_run(expected_status=1)


def test_a_planner_must_write_its_plan_and_builds_nothing(project):
    planner = select_by_attempt(BUILD, f"{BUILD}; echo steps > delivery/work/WORK-tidy/plan.md")
    project.write_config({"planner": planner})
    output = project.run_cli("start", "tidy", "--plan", expected_status=3)
    assert "did not write delivery/work/WORK-tidy/plan.md" in output
    assert "accept" in project.run_hint(output, "approve", expected_status=3)
    assert project.list_events("CANDIDATE_PINNED", "RUN-tidy-01") == []


def test_top_level_changes_in_the_main_checkout_are_flagged_once_and_records_never(project):
    project.write_file("notes.txt", "mine\n")
    project.commit_paths("notes.txt")
    main = "../../.."
    builder = f"echo built > src/app.txt; rm {main}/notes.txt; mkdir {main}/new; touch {main}/new/a {main}/delivery/b"
    project.write_config({"builder": builder}, sandbox="off")
    project.start_run()
    flags = [line for line in project.list_events("HUMAN_REQUESTED")[-1]["reasons"] if "main checkout" in line]
    assert flags == ["files in the main checkout changed while build ran: new/a, notes.txt"]


def test_main_checkout_is_compared_with_its_state_at_worker_start(project):
    project.write_file("gone/a.txt", "a\n")
    project.commit_paths("gone")
    project.run_git("rm", "-rq", "gone")
    project.write_file(".git/info/attributes", "src/app.txt filter=slow\n")
    smudge = f"case $PWD in */{RUN}) sleep 0.2; touch '{project.root}/tags';; esac; cat"
    project.run_git("config", "filter.slow.smudge", smudge)
    project.write_config(
        {"builder": "echo built > src/app.txt; git -C ../../.. restore -SW gone; rm ../../../tags"}, sandbox="off"
    )
    project.start_run()
    assert project.get_reasons().endswith("changed while build ran: gone/a.txt, tags")

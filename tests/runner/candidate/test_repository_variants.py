"""Candidates in repositories with merges, submodules, hooks and unusual checkouts."""

import signal

import pytest

from tests.support.project import RUN, WORK, WORKERS, Project, make_reviewer, select_by_attempt, wait_until

pytestmark = pytest.mark.slow

BUILD = WORKERS["builder"]


def commit_file(project, name, text):
    project.write_file(name, text)
    project.commit_paths(name)


def add_submodule(project):
    project.run_git("submodule", "add", str(Project(project.root.with_name("library")).root), "lib")
    project.commit_paths(".gitmodules", "lib")


def interrupt_run(project, marker):
    runner = project.spawn_cli("start", "--work", WORK)
    wait_until(marker.exists)
    runner.send_signal(signal.SIGINT)
    assert runner.wait(30) == 130


def test_a_fixer_may_merge_the_target_but_not_undo_its_protected_changes(project):
    commit_file(project, "auth", "open\n")
    fixer = select_by_attempt(
        "git merge -q --no-edit main", f"git checkout {project.run_git('rev-parse', 'main')} -- auth"
    )
    project.write_config({"fixer": fixer}, protectedPaths=["auth"])
    project.start_run()
    commit_file(project, "auth", "closed\n")
    project.run_cli("revise", "catch up")
    assert "out of scope: auth" in project.run_cli("revise", "undo it", expected_status=3)


def test_conflict_markers_are_never_committed_and_a_resolved_merge_is(project):
    project.write_config({"fixer": select_by_attempt("git merge main; true", "echo both > src/app.txt")})
    project.start_run()
    commit_file(project, "src/app.txt", "theirs\n")
    output = project.run_cli("revise", "catch up", expected_status=3)
    assert "unresolved in src/app.txt" in output
    assert "merges cleanly" in project.run_hint(output, "approve")


def test_a_merge_with_conflict_markers_is_not_adopted(project):
    project.start_run()
    commit_file(project, "src/app.txt", "theirs\n")
    project.run_git("merge", "-q", "--strategy=ours", "--no-commit", "main", cwd=project.get_worktree())
    (project.get_worktree() / "src/app.txt").write_text("<<<<<<< HEAD\n")
    project.commit_paths(cwd=project.get_worktree())
    assert "conflict markers" in project.run_cli("resume", "--adopt", "HEAD", expected_status=1)


def test_assume_unchanged_does_not_bypass_the_scope_check(project):
    commit_file(project, "check.sh", "exit 1\n")
    builder = f"{BUILD}; git update-index --assume-unchanged check.sh; echo true > check.sh"
    project.write_config({"builder": builder, "verifier": "sh check.sh"}, protectedPaths=["check.sh"])
    assert "out of scope: check.sh" in project.start_run(expected_status=3)


def test_a_submodule_commit_that_exists_only_in_the_worktree_is_flagged(project):
    add_submodule(project)
    project.write_config(
        {"builder": f"{BUILD}; git -C lib -c user.name=a -c user.email=a@b commit --allow-empty -qm x"}
    )
    project.start_run(expected_status=3)  # a fresh clone could not check it out either
    assert "no remote is known to have: lib" in project.run_json("status")["candidate"]["flags"][0]


def test_sparse_checkout_gets_a_full_worktree(project):
    commit_file(project, "other/file", "x")
    project.run_git("sparse-checkout", "set", "src", "delivery", ".buildbeat")
    project.write_config({"builder": "touch other/new", "verifier": "test -f other/file"})
    project.start_run()
    assert project.list_candidate_files() == ["other/new"]


def test_file_dirty_at_checkout_and_the_plan_are_not_worker_changes(project):
    commit_file(project, "run.bat", "a\r\n")
    commit_file(project, ".gitattributes", "*.bat text eol=crlf\n")
    commit_file(project, ".gitignore", "!*.md\n")
    project.write_config(allowedPaths=["src"])
    project.start_run()
    assert project.list_candidate_files() == ["src/app.txt"]


def test_check_that_rewrote_a_tree_is_not_evidence_for_it(project):
    commit_file(project, "x.lock", "old\n")
    reviewer = select_by_attempt(make_reviewer("P1 leave the lock alone"), make_reviewer())
    project.write_config({"verifier": "echo new > x.lock", "reviewer": reviewer, "fixer": "echo old > x.lock"})
    project.start_run(expected_status=3)
    assert project.get_request()["kind"] == "review-not-converging"


def test_user_edits_after_an_interrupted_setup_are_committed(project, tmp_path):
    commit_file(project, "deps", "bad\n")
    project.write_config(setup=f"touch setup-output; grep -q good deps || {{ touch {tmp_path}/in; sleep 60; }}")
    interrupt_run(project, tmp_path / "in")
    (project.get_worktree() / "deps").write_text("good\n")
    project.run_cli("resume")
    assert project.list_candidate_files() == ["deps", "src/app.txt"]


def test_user_edits_after_an_interrupted_check_are_backed_up_and_flagged(project, tmp_path):
    add_submodule(project)
    project.write_config({"verifier": f"test -e {tmp_path}/in || {{ touch {tmp_path}/in; sleep 60; }}"})
    interrupt_run(project, tmp_path / "in")
    worktree = project.get_worktree()
    for name, text in (("lib/src/app.txt", "inside"), (".gitignore", "notes\n"), ("notes", "user-data")):
        (worktree / name).write_text(text)
    Project(worktree / "experiment")
    project.run_cli("resume")
    refs = project.run_git("for-each-ref", "--format=%(refname)", "refs/buildbeat").split()
    assert all(ref in project.get_reasons() for ref in refs)
    assert "user-data" in project.run_git("log", "-p", *refs)
    assert "inside" in project.run_git("stash", "show", "-p", cwd=worktree / "lib")
    assert (project.get_run_directory() / "kept/experiment/.git").is_dir()


def test_planner_does_not_overwrite_the_users_intent(project):
    work_directory = "delivery/work/WORK-2"
    project.write_file(f"{work_directory}/intent.md", "mine\n")
    project.write_config(
        {"planner": f"echo plan > {work_directory}/plan.md; echo reworded > {work_directory}/intent.md"}
    )
    project.run_cli("start", "--work", "WORK-2", "--plan", expected_status=3)
    assert [(project.root / work_directory / name).read_text() for name in ("intent.md", "intent.draft.md")] == [
        "mine\n",
        "reworded\n",
    ]


def test_secrets_reach_neither_a_hook_nor_the_setup_log(project):
    project.write_file(".git/hooks/pre-commit", "#!/bin/sh\nenv | grep MY_; exit 1\n", 0o755)
    project.write_config({"fixer": None}, setup="env | grep MY_")
    project.start_run(expected_status=3, env={"MY_TOKEN": "dummy-token-123456"})
    logs = "".join(path.read_text() for path in (project.get_run_directory() / "logs").iterdir())
    assert "MY_TOKEN=<REDACTED>" in logs and "dummy-token" not in logs


def test_setup_output_stays_ignored_when_the_builder_rewrites_gitignore(project):
    commit_file(project, ".gitignore", ".npmrc\n.env/\n")
    commit_file(project, ".worktreeinclude", ".env/\n")
    project.write_file(".env/lib/x", "x")
    (project.root / ".env/lib64").symlink_to("lib")
    project.write_config({"builder": f"{BUILD}; echo dist/ > .gitignore"}, setup="echo token > .npmrc")
    project.start_run()
    assert project.list_candidate_files() == [".gitignore", "src/app.txt"]


def test_a_run_started_in_a_linked_worktree_builds_on_its_branch(project):
    project.start_run()
    linked_worktree = project.root.with_name("feature")
    project.run_git("worktree", "add", "-qb", "feature", str(linked_worktree))
    project.run_git("commit", "--allow-empty", "-qm", "ahead", cwd=linked_worktree)
    project.start_run(cwd=linked_worktree)
    (created,) = project.list_events("RUN_CREATED", "RUN-1-02")
    assert (created["base"], created["frozen"]["target"]) == (project.run_git("rev-parse", "feature"), "feature")


def test_manual_commit_is_adopted_after_a_hook_refuses_the_message(project):
    project.write_file(".git/hooks/commit-msg", '#!/bin/sh\ngrep -q TICKET "$1"\n', 0o755)
    project.write_config({"fixer": None})
    output = project.start_run(expected_status=3)
    project.commit_paths(cwd=project.get_worktree(), message="TICKET-1 build")
    project.run_hint(output, "--adopt")


def test_post_policy_refusal_suggests_adjudication_and_approval(project):
    rule = "{finding.maxSeverity: {atMost: P3}}"
    head = "kind: policy, version: 1, name: tidy, type: post, appliesTo: review, enforcement: LOCAL_ENFORCED"
    project.write_file(".buildbeat/tidy.yaml", f"{{{head}, rule: {rule}}}")
    project.write_config({"reviewer": make_reviewer("P2 untidy")}, policies=["tidy.yaml"])
    output = project.start_run(expected_status=3)
    project.run_hint(output, "adjudicate")
    project.run_hint(output, "approve")


def test_deleted_work_directory_can_be_restored(project):
    project.start_run()
    project.run_git("clean", "-fdq", "delivery")
    refusal = project.run_cli("approve", expected_status=1)
    project.run_hint(refusal, "mkdir")
    project.run_hint(refusal, "cp ")
    project.run_cli("approve")


@pytest.mark.parametrize("rebase", [False, True])
def test_an_adopted_commit_is_flagged_for_deleting_tests(project, rebase):
    commit_file(project, "tests/test_a.py", "x")
    project.start_run()
    if rebase:
        commit_file(project, "tests/test_theirs.py", "x")
        project.run_git("rebase", "-q", "main", cwd=project.get_worktree())
    project.run_git("rm", "-q", "tests/test_a.py", cwd=project.get_worktree())
    project.commit_paths(cwd=project.get_worktree())
    project.run_cli("resume", "--run", RUN, "--adopt", "HEAD")
    assert project.get_reasons().endswith("tests deleted: tests/test_a.py")


def test_check_sees_only_the_empty_directories_of_setup(project):
    workers = {"builder": f"{BUILD}; mkdir src/data", "verifier": "test -d src/own && test -d src/data"}
    workers["fixer"] = 'echo "$BUILDBEAT_INPUT" | grep -q "empty src/data/" && touch src/data/.keep'
    project.write_config(workers, setup="mkdir src/own")
    project.start_run()
    assert project.list_candidate_files() == ["src/app.txt", "src/data/.keep"]


@pytest.mark.parametrize(
    ("setup", "edit"),
    [
        ("mkdir -p var/log", "touch var/README"),
        ("mkdir -p var/log; touch var/pid", "touch var/README"),
        ("mkdir -p var/log; touch var/log/old", "rm var/log/old"),
        ("mkdir -p var/log lib/out", "rm lib/old"),
    ],
)
def test_setup_directory_stays_when_neighboring_files_change(project, setup, edit):
    commit_file(project, "lib/old", "")
    verifier = "test -d var/log && ls lib"
    project.write_config({"builder": f"{BUILD}; {edit}", "verifier": verifier, "fixer": None}, setup=setup)
    project.start_run()


def test_repeated_setup_does_not_adopt_a_workers_empty_directory(project):
    builder = f"{BUILD}; touch requirements.txt; mkdir src/data"
    project.write_config(
        {"builder": builder, "verifier": "test -d src/own && ! test -d src/data"}, setup="mkdir -p src/own"
    )
    project.start_run()


def test_directory_with_only_a_link_is_not_empty(project):
    commit_file(project, ".gitignore", "current\n")
    project.write_config({"builder": f"{BUILD}; mkdir links; ln -s ../src links/current"})
    project.start_run()
    assert (project.get_worktree() / "links/current").is_symlink()


@pytest.mark.parametrize("ref", ["origin/bob/main", "bob/main"])
def test_merging_another_branch_with_the_targets_name_counts_as_a_change(project, ref):
    project.run_git("switch", "-qc", "theirs")
    commit_file(project, "infra/deploy.sh", "")
    project.run_git("update-ref", f"refs/remotes/{ref}", "HEAD")
    project.run_git("switch", "-q", "main")
    project.write_config({"builder": f"git merge -q {ref}; {BUILD}"}, protectedPaths=["{infra,deploy}/**"])
    assert "out of scope: infra/deploy.sh" in project.start_run(expected_status=3)


def test_the_fixer_gets_a_rewrite_that_a_hook_refused(project):
    commit_file(project, "src/lock", "old\n")
    project.write_file(".git/hooks/pre-commit", "#!/bin/sh\n! grep -q raw src/lock\n", 0o755)
    verifier, fixer = "grep -q tidy src/lock || echo raw > src/lock", "sed -i.bak s/raw/tidy/ src/lock; rm src/lock.bak"
    project.write_config({"verifier": verifier, "fixer": fixer})
    project.start_run()
    assert project.list_steps() == ["build", "verify", "fix", "verify", "review"]

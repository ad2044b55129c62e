import pytest

from buildbeat.execution.local import sandbox
from tests.support.project import RUN

VERIFIER = "touch left-by-check; echo looked at $(cat src/app.txt); ! grep -q bad src/app.txt"
CYCLES = """
echo one > src/app.txt && buildbeat tcr "Add one" || exit 1
echo bad > src/app.txt && echo user-data > src/new.txt && buildbeat tcr "Break it" && exit 1
test ! -e src/new.txt && cd src && echo two >> app.txt && buildbeat tcr "Add two" && cat ../delivery/work/*/plan.md
"""
NO_BUILDBEAT = {"PATH": "/usr/bin:/bin"}
SANDBOXED = pytest.param(
    "required", marks=pytest.mark.skipif(bool(sandbox.get_blocking_reason()), reason="needs bubblewrap")
)


@pytest.mark.parametrize("level", ["off", SANDBOXED])
def test_green_is_committed_and_red_is_reverted_onto_a_ref(project, level):
    project.commit_paths()
    project.write_plan("# Edited since\n")
    project.write_config({"builder": CYCLES, "verifier": VERIFIER}, tcr="required", sandbox=level)
    project.start_run(env=NO_BUILDBEAT)

    assert project.run_git("log", "--format=%s", f"main..run/{RUN}").split("\n") == ["Add two", "Add one"]
    assert project.run_git("diff", "--name-only", f"main..run/{RUN}") == "src/app.txt"
    assert "# Edited since" in (project.get_run_directory() / "logs/build-1.log").read_text()
    backup_ref = project.run_git("for-each-ref", "--format=%(refname)", f"refs/buildbeat/{RUN}")
    assert project.run_git("show", f"{backup_ref}:src/new.txt") == "user-data"
    build = project.list_events("STEP_FINISHED")[0]
    assert (build["commits"], build["reverts"]) == (2, 1)
    assert "looked at bad" in project.run_cli("logs", "--step", "build")


def test_a_build_with_only_a_plain_commit_fails_where_tcr_is_required(project):
    project.write_config({"builder": "echo x > src/app.txt; git commit -qam 'tcr: honest'"}, tcr="required")
    assert "no commit through" in project.start_run(expected_status=3)
    assert "buildbeat tcr" in (project.get_run_directory() / "prompts/build-1.md").read_text()


def test_commit_does_not_trigger_git_maintenance(project):
    project.run_git("config", "maintenance.commit-graph.enabled", "true")
    project.run_git("config", "maintenance.commit-graph.auto", "-1")
    project.write_config({"builder": None})
    project.start_run(expected_status=3)
    (project.get_worktree() / "src/app.txt").write_text("mine")
    project.run_cli("tcr", "Mine", cwd=project.get_worktree())
    assert not (project.root / ".git/objects/info/commit-graphs").exists()


def test_user_can_run_tcr_in_an_attended_step(project):
    project.write_config({"builder": None}, tcr="required")
    project.start_run(expected_status=3)
    assert "nothing has changed" in project.run_cli("tcr", "Nothing", cwd=project.get_worktree(), expected_status=1)
    (project.get_worktree() / "src/app.txt").write_text("mine")
    assert "empty" in project.run_cli("tcr", " ", cwd=project.get_worktree(), expected_status=2)
    project.run_cli("tcr", "Mine", cwd=project.get_worktree())
    project.run_cli("step", "submit")


@pytest.mark.parametrize("verifier", ["no-such-program", "exit 75", {"run": "sleep 60", "timeoutMs": 50}])
def test_a_verifier_that_could_not_run_reverts_nothing(project, verifier):
    project.write_config({"builder": None, "verifier": verifier})
    project.start_run(expected_status=3)
    edited_path = project.get_worktree() / "src/app.txt"
    edited_path.write_text("mine")
    assert "untouched" in project.run_cli("tcr", "Mine", cwd=project.get_worktree(), expected_status=1)
    assert edited_path.read_text() == "mine"


def test_failing_hook_preserves_the_edit(project):
    project.write_config({"builder": None})
    project.start_run(expected_status=3)
    project.write_file(".git/hooks/pre-commit", "#!/bin/sh\necho not today; exit 1", 0o755)
    edited_path = project.get_worktree() / "src/app.txt"
    edited_path.write_text("mine")
    assert "not today" in project.run_cli("tcr", "Mine", cwd=project.get_worktree(), expected_status=1)
    assert edited_path.read_text() == "mine"


def test_tcr_is_refused_in_the_main_checkout(project):
    edited_path = project.write_file("src/app.txt", "mine")
    assert "only inside a Run's worktree" in project.run_cli("tcr", "Mine", expected_status=1)
    assert edited_path.read_text() == "mine"


def test_tcr_is_refused_during_a_merge(project):
    project.run_git("switch", "-qc", "other")
    project.write_file("theirs.txt", "theirs\n")
    project.commit_paths("theirs.txt")
    project.run_git("switch", "-q", "main")
    builder = "git merge -q --no-commit --no-ff other; echo bad > src/app.txt; buildbeat tcr x; echo ok > src/app.txt"
    project.write_config({"builder": builder, "verifier": VERIFIER})
    project.start_run()
    assert project.list_candidate_files() == ["src/app.txt", "theirs.txt"]


def test_a_failure_in_the_report_is_red_and_the_verifiers_secret_stays_out_of_the_builders_log(project):
    case = "$(grep -q bad src/app.txt && echo '<failure/>')"
    run = f'echo "$API_TOKEN"; echo "<testsuite><testcase>{case}</testcase></testsuite>" > j.xml'
    builder = "echo bad > src/app.txt; buildbeat tcr Break && exit 1; echo good > src/app.txt"
    project.write_config(
        {"builder": builder, "verifier": {"run": run, "report": "j.xml", "env": {"API_TOKEN": "s3cr3t-value"}}}
    )
    project.start_run()
    log = (project.get_run_directory() / "logs/build-1.log").read_text()
    assert "<REDACTED>" in log and "s3cr3t" not in log

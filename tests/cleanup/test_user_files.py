"""`gc` retains the Git-ignored files that a user wrote in a worktree."""

import signal

from tests.support.project import WORK, wait_until


def ignore_local_files(project):
    project.write_file(".gitignore", "*.local\n*.log\n.env\npackages/\n")
    project.write_file(".worktreeinclude", ".env\n")
    project.commit_paths(".gitignore", ".worktreeinclude")
    project.write_file(".env", "PORT=1\n")


def test_ignored_user_files_are_retained_and_listed_unless_forced(each_project):
    project = each_project
    ignore_local_files(project)
    project.write_file(".git/hooks/pre-commit", "#!/bin/sh\ntouch hook.log\n", 0o755)
    project.write_config(
        {"builder": "echo built | tee build.log > src/app.txt"}, setup="mkdir packages; touch packages/a"
    )
    project.start_run()
    project.run_cli("approve")
    assert project.run_json("gc")["items"][0]["action"] == "remove"
    user_files = [".env", f"delivery/work/{WORK}/plan.md", "packages/patch", "settings.local"]
    for name in [*user_files, "src/__pycache__/app.pyc"]:
        project.write_file(project.get_worktree() / name, "edited by the user\n")
    output = project.run_cli("gc", "--apply")
    assert f": {', '.join(user_files)}\n" in output and (project.get_worktree() / "settings.local").exists()
    project.run_hint(output, "--force")
    assert not project.get_worktree().exists()


def interrupt_builder(project, signal_number):
    ignore_local_files(project)
    project.write_config({"builder": "touch build.log; sleep 60"})
    runner = project.spawn_cli("start", "--work", WORK)
    wait_until((project.get_worktree() / "build.log").exists)
    runner.send_signal(signal_number)
    runner.communicate()


def test_file_written_after_a_runner_was_killed_is_retained(project):
    interrupt_builder(project, signal.SIGKILL)
    project.write_file(project.get_worktree() / "settings.local", "")
    project.run_cli("stop")
    assert "settings.local" in project.run_cli("gc", "--apply") and project.get_worktree().exists()


def test_files_of_a_cancelled_attempt_do_not_block_removal(project):
    interrupt_builder(project, signal.SIGTERM)
    project.run_cli("stop")
    project.run_cli("gc", "--apply")
    assert not project.get_worktree().exists()

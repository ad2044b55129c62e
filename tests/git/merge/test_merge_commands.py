"""The printed merge commands lead to the MERGED stage, regardless of HEAD."""

import pytest

from tests.support.project import RUN, WORK

#: Git commands before the Run, config keys, and Git commands between the Run and its approval.
SCENARIOS = {
    "detached-start": (["switch --detach"], {}, []),
    "detached-start-then-another-branch": (["switch --detach"], {}, ["switch -c feature"]),
    "remote-target": ([], {"base": "origin/main"}, ["switch -c feature"]),
    "remote-target-without-local-branch": (["switch -c feature", "branch -D main"], {"base": "origin/main"}, []),
    "target-in-linked-worktree": ([], {}, ["switch -c feature", "worktree add ../linked main"]),
    "renamed-target": ([], {}, ["branch -m trunk", "switch --detach"]),
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_printed_merge_commands_are_detected_as_a_merge(project, scenario):
    commands_before, settings, commands_after = SCENARIOS[scenario]
    project.write_config(workflow="quick", **settings)
    for command in ("remote add origin .", "fetch origin", *commands_before):
        project.run_git(*command.split())
    project.start_run()
    for command in commands_after:
        project.run_git(*command.split())

    output = project.run_cli("approve", "--run", RUN, cwd=project.root / "src")
    commands = [line for line in project.list_hints(output) if line.startswith("git ")]
    assert commands == project.list_hints(project.run_cli("overview", cwd=project.root / "src"))
    for command in commands:
        project.run_hint(command)
    assert project.run_json("overview", "--work", WORK)[0]["stage"] == "MERGED"

    project.run_git("switch", "--detach", "origin/main")
    project.run_cli("gc", "--apply")
    assert project.run_git("branch", "--list", "run/*") == ""
    assert project.run_json("overview", "--work", WORK)[0]["stage"] == "MERGED"

"""Git was killed while it wrote its record of a Run's worktree."""

import pytest

from tests.support.project import RUN


@pytest.fixture
def interrupted_project(project):
    project.write_config({"builder": None})
    project.start_run(expected_status=3)
    ledger = project.get_run_directory() / "events.jsonl"
    git_directory = project.root / f".git/worktrees/{RUN}"
    ledger.write_bytes(b"".join(ledger.read_bytes().splitlines(keepends=True)[:2]))
    (git_directory / "commondir").write_text("")
    (git_directory / "locked").write_text("initializing")
    project.write_config({"builder": "echo built > src/app.txt"})
    return project


def test_resume_recreates_the_worktree(interrupted_project):
    interrupted_project.run_cli("resume")
    assert interrupted_project.list_candidate_files() == ["src/app.txt"]
    assert interrupted_project.run_git("worktree", "list", "--porcelain").count("worktree ") == 2


def test_another_run_can_start(interrupted_project):
    interrupted_project.start_run()
    assert interrupted_project.get_request("RUN-1-02")["kind"] == "final-decision"


def test_gc_prints_the_recovery_command(interrupted_project):
    interrupted_project.run_cli("stop")
    interrupted_project.run_hint(interrupted_project.run_cli("gc", expected_status=1), "rm ")
    interrupted_project.run_cli("gc", "--apply")

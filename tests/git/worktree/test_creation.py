"""Repositories whose filters, hooks or branch names interfere with `git worktree add`."""

import shutil

import pytest

from tests.support.project import RUN, WORK


@pytest.mark.skipif(not shutil.which("git-crypt"), reason="git-crypt is not installed")
def test_git_crypt_files_are_decrypted_for_workers_and_committed_encrypted(each_project):
    project = each_project
    project.run_git("crypt", "init")
    project.write_file(".gitattributes", "*.key filter=git-crypt diff=git-crypt\n")
    project.write_file("service.key", "old secret\n")
    project.commit_paths(".gitattributes", "service.key")
    builder = "grep -q 'old secret' service.key && echo new secret >> service.key"
    project.write_config({"builder": builder, "verifier": "grep -q 'new secret' service.key"})
    project.start_run()
    assert project.run_git("grep", "--no-textconv", "-l", "-e", "GITCRYPT", f"run/{RUN}") == f"run/{RUN}:service.key"
    assert project.run_git("cat-file", "--filters", f"run/{RUN}:service.key") == "old secret\nnew secret"


def test_failing_checkout_hook_does_not_stop_a_run(project):
    project.write_file(".git/hooks/post-checkout", "#!/bin/sh\nexit 1\n", 0o755)
    project.start_run()
    assert project.list_candidate_files() == ["src/app.txt"]


def test_branch_named_run_is_reported_by_start_and_doctor(project):
    project.run_git("branch", "run")
    assert project.list_hints(project.run_cli("doctor", "--work", WORK, expected_status=1)) == project.list_hints(
        project.start_run(expected_status=1)
    )
    project.run_hint(project.start_run(expected_status=1), "branch -m")
    project.start_run()


def test_missing_filter_program_is_reported_by_start_and_doctor(project):
    project.run_git("config", "filter.vault.smudge", "missing-vault-program smudge")
    project.run_cli("doctor", "--work", WORK)
    project.write_file(".gitattributes", "*.txt filter=vault\n")
    project.commit_paths(".gitattributes")
    project.run_git("config", "filter.vault.required", "true")
    assert "missing-vault-program" in project.run_cli("doctor", "--work", WORK, expected_status=1)
    assert "missing-vault-program" in project.start_run(expected_status=1)

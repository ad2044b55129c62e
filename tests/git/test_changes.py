"""Git queries that cover several commits at once."""

import os
import shutil

import pytest

from buildbeat.git.command import GitFailed
from buildbeat.git.merge.trial import MergeCheck, check_merges
from buildbeat.git.repository import list_changes_by_range


def commit_file_on(project, parent, name, text):
    project.run_git("switch", "-q", "--detach", parent)
    project.write_file(name, text)
    return project.commit_paths(name)


@pytest.mark.parametrize("supports_batches", [True, False])
def test_merges_are_checked_with_and_without_batch_support(project, tmp_path, monkeypatch, supports_batches):
    target = commit_file_on(project, "main", "first.txt", "ours\n")
    candidates = [commit_file_on(project, "main", name, "theirs\n") for name in ("first.txt", "second.txt")]
    if not supports_batches:
        wrapper = tmp_path / "older/git"
        wrapper.parent.mkdir()
        wrapper.write_text(
            f'#!/bin/sh\ncase "$*" in *e-tree?--stdin*) exit 129;; esac\nexec {shutil.which("git")} "$@"'
        )
        wrapper.chmod(0o755)
        monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")
    assert check_merges(project.root, target, [candidates[0], "1" * 40, candidates[1], target]) == {
        candidates[0]: MergeCheck("conflicts", ("first.txt",)),
        candidates[1]: MergeCheck("clean"),
        target: MergeCheck("present"),
    }


@pytest.mark.parametrize("invalid_id", ["1" * 40, "main", ""])
def test_missing_or_symbolic_commit_id_raises_git_failed(project, invalid_id):
    old_commit = commit_file_on(project, "main", "first.txt", "old\n")
    new_commit = commit_file_on(project, old_commit, "first.txt", "new\n")
    for commit_range in ((invalid_id, new_commit), (old_commit, invalid_id)):
        with pytest.raises(GitFailed):
            list_changes_by_range(project.root, [commit_range, (old_commit, new_commit)])

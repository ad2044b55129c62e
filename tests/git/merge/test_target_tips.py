"""The selection of a target's tips, and of the merges into them that need a check."""

import pytest

from buildbeat.git.merge.target_tips import (
    TargetTip,
    find_destination_tips,
    find_target_tips,
    find_trial_merges,
    has_advanced,
)
from tests.support.merging import commit_file

BACKLOG = "docs/[cards].md"


def find_refs(project, target="main", remote=None):
    return [tip.ref for tip in find_target_tips(project.root, target, remote)]


def commit_on_branch(project, branch, path, text="text\n"):
    project.run_git("switch", "-q", "-c", branch)
    commit = commit_file(project, path, text)
    project.run_git("switch", "-q", "main")
    return commit


def test_newer_tip_is_selected_and_both_once_they_diverge(project):
    assert (find_refs(project), find_refs(project, "missing")) == (["main"], [])
    project.run_git("update-ref", "refs/remotes/origin/main", "main")
    commit_file(project, "src/local.txt", "first\n")
    assert find_refs(project) == ["main"]
    project.run_git("update-ref", "refs/remotes/origin/main", commit_on_branch(project, "other", "src/remote.txt"))
    assert find_refs(project) == find_refs(project, "origin/main") == ["origin/main"]
    assert find_refs(project, remote="fork") == ["main"]
    commit_file(project, "src/local.txt", "second\n")
    assert find_refs(project) == ["main", "origin/main"]


def test_locally_amended_remote_tip_is_ignored(project):
    project.run_git("update-ref", "refs/remotes/origin/main", commit_file(project, "src/local.txt", "first\n"))
    project.run_git("commit", "-q", "--amend", "-m", "Reworded")
    assert find_refs(project) == ["main"]


def test_non_local_target_resolves_to_the_merge_destination(project):
    project.run_git("update-ref", "refs/remotes/fork/main", "main")
    expected_tips = (TargetTip("main", commit_file(project, "src/local.txt", "first\n")),)
    for target in ("fork/main", "deleted", None):
        assert find_destination_tips(project.root, target) == expected_tips, target


def test_only_records_and_the_backlog_do_not_advance_the_target(project):
    records = ["delivery/work/W/runs/R/run-record.json", "delivery/loop.jsonl", "delivery/backlog.md", BACKLOG]
    sources = ["delivery/http/handler.go", "docs/c.md", "src/delivery/work/app.py"]
    for path in (*records, *sources):
        base = project.run_git("rev-parse", "main")
        tip = commit_file(project, path, "text\n")
        assert has_advanced(project.root, base, tip, BACKLOG) == (path in sources), path
        assert not has_advanced(project.root, tip, base, "../outside.md"), "a target behind the base has not moved"


@pytest.mark.parametrize(
    ("candidate_path", "target_path", "target_text", "expected_conflicts"),
    [
        ("src/a.txt", "src/b.txt", "other\n", [None]),
        ("src/a.txt", "src/a.txt", "other\n", [("src/a.txt",)]),
        ("src/a.txt", "src/a.txt", "text\n", []),
        ("src/a.txt", "delivery/backlog.md", "other\n", []),
        ("delivery/backlog.md", "delivery/backlog.md", "other\n", [("delivery/backlog.md",)]),
    ],
    ids=["moved", "conflict", "already-merged", "records", "conflict-in-records"],
)
def test_trial_merge_is_returned_for_an_advanced_or_conflicting_target(
    project, candidate_path, target_path, target_text, expected_conflicts
):
    base = project.run_git("rev-parse", "main")
    candidate = commit_on_branch(project, "candidate", candidate_path)
    tip = TargetTip("main", commit_file(project, target_path, target_text))
    merges = find_trial_merges(project.root, base, candidate, [tip], BACKLOG)
    assert [merge.conflicts for merge in merges] == expected_conflicts

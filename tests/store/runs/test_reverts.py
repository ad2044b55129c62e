"""Reverts of merged changes. `History.detect_merge` also asserts that the cached and uncached results are equal."""

import pytest

from buildbeat.store.runs.merges import MergeClaim, find_merges
from tests.store.runs.test_merges import LINES, History, record_inspected_ranges


@pytest.fixture
def history(project):
    return History(project)


def merge_candidate(history, method):
    """Merge the candidate with `method`, and return the `git revert` arguments that undo the merge."""
    if method != "fast-forward":
        history.commit_file("other.txt", "x")
    if method == "squash":
        return [history.squash()]
    if method == "rebase":
        history.run_git("cherry-pick", history.first_commit, history.candidate)
    else:
        history.run_git("merge", "--no-edit", history.candidate)
    if method == "merge":
        return ["-m", "1", history.run_git("rev-parse", "HEAD")]
    return history.run_git("rev-list", "-2", "HEAD").split()


@pytest.mark.parametrize("method", ["merge", "squash", "rebase", "fast-forward"])
@pytest.mark.parametrize("evidence", ["message", "patch"])
def test_a_revert_undoes_a_merge_until_it_is_reverted(history, method, evidence):
    def revert_commits(*arguments):
        previous_head = history.run_git("rev-parse", "HEAD")
        history.run_git("revert", "--no-edit" if evidence == "message" else "--no-commit", *arguments)
        if evidence == "patch":
            history.run_git("commit", "-qm", "Undo")
        return f"{previous_head}..{history.run_git('rev-parse', 'HEAD')}"

    arguments = merge_candidate(history, method)
    if evidence == "message":  # changes the context lines, so that no patch id matches
        history.commit_file("src/long.txt", LINES.replace("line 30\n", "    thirty\n").replace("line 28", "edited"))
    assert history.detect_merge() is not None
    reverts = revert_commits(*arguments)
    assert history.detect_merge() is None
    reverts = revert_commits(reverts)
    assert history.detect_merge() is not None
    revert_commits(reverts)
    assert history.detect_merge() is None


def test_partial_revert_applies_until_that_part_is_reapplied(history):
    merge_candidate(history, "fast-forward")
    history.run_git("revert", "--no-edit", history.candidate, history.first_commit)
    history.run_git("cherry-pick", history.first_commit)
    assert history.detect_merge() is None
    history.run_git("cherry-pick", history.candidate)
    assert history.detect_merge() == "merge"


def test_reference_format_revert_of_a_combined_merge_is_detected(history):
    history.run_git("switch", "-qc", "integration")
    history.squash()
    history.commit_file("other.txt", "x")
    history.run_git("switch", "-q", "main")
    history.run_git("merge", "--no-ff", "--no-edit", "integration")
    assert history.detect_merge() == "squash"
    history.run_git("revert", "--no-edit", "--reference", "-m", "1", "HEAD")
    assert history.detect_merge() is None


def test_unrelated_or_empty_revert_is_ignored(history):
    unrelated_commit = history.commit_file("other.txt", "x")
    history.run_git("switch", "-q", "side")
    history.run_git("merge", "--no-edit", "main")
    candidate = history.run_git("rev-parse", "HEAD")
    history.run_git("switch", "-q", "main")
    history.run_git("merge", candidate)
    history.run_git("revert", "--no-edit", unrelated_commit)
    history.run_git("commit", "-q", "--allow-empty", "-m", f"This reverts commit {history.first_commit}.")
    assert history.detect_merge(candidate) == "merge"


def test_merge_commit_after_a_reverted_squash_is_detected(history):
    history.run_git("revert", "--no-edit", history.squash())
    assert history.detect_merge() is None
    history.run_git("merge", "--no-edit", history.candidate)
    assert history.detect_merge() == "merge"


def test_a_new_commit_does_not_repeat_the_search_for_a_merged_change(history, monkeypatch):
    history.squash()
    assert history.detect_merge() == "squash"
    inspected_ranges = record_inspected_ranges(monkeypatch)
    previous_commit = history.run_git("rev-parse", "HEAD")
    new_commit = history.commit_file("src/new.txt", "edited\n")
    assert find_merges(history.repo, [MergeClaim("main", history.base, history.candidate)])
    assert inspected_ranges == [(previous_commit, new_commit)]

import shutil

import pytest

from buildbeat.git.merge import detection
from buildbeat.store.layout import Repo
from buildbeat.store.runs.merges import MergeClaim, find_deliveries, find_merges
from buildbeat.store.runs.summary import RunSummary

LINES = "".join(f"line {number}\n" for number in range(40))


class History:
    """A main branch, and a two-commit candidate on the branch `side`."""

    def __init__(self, project):
        self.project = project
        self.run_git = project.run_git
        self.repo = Repo(project.root)
        self.base = self.commit_file("src/long.txt", LINES)
        self.run_git("switch", "-qc", "side")
        self.first_commit = self.commit_file("src/long.txt", LINES.replace("line 30\n", "    thirty\n"))
        self.candidate = self.commit_file("src/new.txt", "new\n")
        self.run_git("switch", "-q", "main")

    def commit_file(self, name, text, mode=None, message="Change things"):
        self.project.write_file(name, text, mode)
        return self.project.commit_paths(name, message=message)

    def squash(self, commit=None):
        self.run_git("merge", "--squash", commit or self.candidate)
        self.run_git("commit", "-qm", "Squashed")
        return self.run_git("rev-parse", "HEAD")

    def detect_merge(self, commit=None, *, base=None, target="main"):
        """Return the merge method of `commit`, or None. Assert that the cached and uncached results are equal."""
        claim = MergeClaim(target, base or self.base, commit or self.candidate)
        cached_merges = find_merges(self.repo, [claim])
        shutil.rmtree(self.repo.runtime, ignore_errors=True)
        assert find_merges(self.repo, [claim]) == cached_merges
        return cached_merges[claim].merge_point.how if cached_merges else None


def record_inspected_ranges(monkeypatch):
    """Return a list that receives each commit range whose paths merge detection reads from now on."""
    inspected_ranges = []
    compute_path_digests = detection.compute_path_digests

    def record_ranges(root, ranges):
        inspected_ranges.extend(ranges)
        return compute_path_digests(root, ranges)

    monkeypatch.setattr(detection, "compute_path_digests", record_ranges)
    return inspected_ranges


@pytest.fixture
def history(project):
    unmerged_history = History(project)
    assert unmerged_history.detect_merge() is None
    return unmerged_history


def test_merge_commit_is_detected(history):
    history.commit_file("other.txt", "x")
    history.run_git("merge", "--no-edit", history.candidate)
    assert history.detect_merge() == "merge"


def test_squash_is_detected_at_other_line_numbers_and_after_later_edits(history):
    history.commit_file("src/long.txt", "top\n" + LINES)
    assert history.detect_merge() is None
    squash_commit = history.squash()
    history.commit_file("src/new.txt", "rewritten\n")
    assert history.detect_merge() == "squash"
    claim = MergeClaim("main", history.base, history.candidate)
    assert find_merges(history.repo, [claim])[claim].merge_point.commit == squash_commit


def test_rebase_is_detected_only_when_every_commit_is_applied(history):
    history.commit_file("other.txt", "x")
    history.run_git("cherry-pick", history.first_commit)
    assert history.detect_merge() is None
    history.run_git("cherry-pick", history.candidate)
    assert history.detect_merge() == "rebase"


def test_commits_after_a_squash_are_not_merged(history):
    history.squash(history.first_commit)
    assert history.detect_merge(history.first_commit) == "squash"
    assert history.detect_merge() is None


def test_squash_is_detected_after_main_was_merged_into_the_candidate(history):
    history.commit_file("other.txt", "x")
    history.run_git("switch", "-q", "side")
    history.run_git("merge", "--no-edit", "main")
    candidate = history.run_git("rev-parse", "HEAD")
    history.run_git("switch", "-q", "main")
    assert history.detect_merge(candidate) is None
    history.squash(candidate)
    assert history.detect_merge(candidate) == "squash"


def test_changes_in_a_merge_commit_must_be_on_the_target(history):
    history.commit_file("other.txt", "x")
    history.run_git("switch", "-q", "side")
    history.run_git("merge", "--no-commit", "main")
    candidate = history.commit_file("extra.txt", "only in the merge")
    history.run_git("switch", "-q", "main")
    history.run_git("cherry-pick", history.first_commit, history.candidate)
    assert history.detect_merge(candidate) is None


def test_force_push_invalidates_a_merge(history):
    history.squash()
    assert history.detect_merge() == "squash"
    history.run_git("reset", "-q", "--hard", history.base)
    history.commit_file("other.txt", "x")
    assert history.detect_merge() is None


def test_commit_message_that_names_the_work_is_not_a_merge(history):
    history.commit_file("src/new.txt", "else\n", message=f"Merge WORK-1 (run/RUN-1-01, {history.candidate})")
    assert history.detect_merge() is None


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (("    return\n", None), ("\treturn\n", None)),
        (("a\r\n", None), ("a\n", None)),
        (("a\n", None), ("a", None)),
        (("a\n", 0o755), ("a\n", 0o644)),
        ((b"\0one", None), (b"\0two", None)),
    ],
)
def test_patch_with_different_whitespace_mode_or_binary_content_does_not_match(history, ours, theirs):
    history.run_git("switch", "-qc", "third")
    candidate = history.commit_file("file", *ours)
    history.run_git("switch", "-q", "main")
    history.commit_file("file", *theirs)
    assert history.detect_merge(candidate) is None
    history.run_git("revert", "--no-edit", "HEAD")
    history.commit_file("file", *ours)
    assert history.detect_merge(candidate) == "squash"


def test_equal_patch_before_the_base_does_not_match(history):
    history.commit_file("flag", "on\n")
    history.run_git("revert", "--no-edit", "HEAD")
    base = history.run_git("rev-parse", "HEAD")
    history.run_git("switch", "-qc", "again")
    candidate = history.commit_file("flag", "on\n")
    claims = [MergeClaim("main", base, candidate), MergeClaim("main", history.base, history.first_commit)]
    assert find_merges(history.repo, claims) == {}


def test_repeated_patch_requires_two_copies(history):
    history.run_git("switch", "-qc", "twice")
    history.commit_file("flag", "on\n")
    history.run_git("revert", "--no-edit", "HEAD")
    history.commit_file("flag", "on\n", message="Again")
    candidate = history.commit_file("other.txt", "x")
    history.run_git("switch", "-q", "main")
    history.commit_file("other.txt", "x")
    history.run_git("cherry-pick", "twice~3", "twice~2")
    assert history.detect_merge(candidate) is None


def test_empty_candidate_is_not_merged(history):
    history.run_git("commit", "-q", "--allow-empty", "-m", "Nothing")
    assert history.detect_merge(history.run_git("rev-parse", "HEAD")) is None
    assert history.detect_merge(history.base) is None


def test_pruned_or_symbolic_candidate_is_not_merged(history):
    history.squash()
    assert history.detect_merge() == "squash"
    history.run_git("branch", "-D", "side")
    history.run_git("reflog", "expire", "--expire=now", "--all")
    history.run_git("gc", "-q", "--prune=now")
    assert history.detect_merge() is None
    assert history.detect_merge("main") is None


def test_upstream_is_searched_and_other_branches_are_not(history):
    history.run_git("branch", "elsewhere", history.candidate)
    assert history.detect_merge() is None
    history.run_git("remote", "add", "origin", str(history.repo.root / "unused"))
    history.run_git("update-ref", "refs/remotes/origin/main", history.candidate)
    history.run_git("branch", "--set-upstream-to=origin/main")
    assert history.detect_merge() == "merge"


def test_missing_target_defaults_to_the_current_branch(history):
    assert history.detect_merge(target=None) is None
    history.run_git("switch", "-q", "side")
    assert history.detect_merge(target=None) == "merge"
    history.run_git("switch", "-qc", "run/RUN-1-01")
    assert history.detect_merge(target=None) is None
    history.run_git("switch", "-q", "--detach")
    assert history.detect_merge(target=None) is None


def test_only_new_commits_are_inspected(history, monkeypatch):
    inspected_ranges = record_inspected_ranges(monkeypatch)
    new_commit = history.commit_file("other.txt", "x")
    for _ in range(2):
        assert find_merges(history.repo, [MergeClaim("main", history.base, history.candidate)]) == {}
    assert inspected_ranges == [(history.base, new_commit)]


def test_a_work_is_delivered_by_any_run_until_a_later_candidate_is_approved(history):
    def create_summary(name, status, candidate):
        fields = {"target": "main", "base": history.base, "candidate": candidate}
        return RunSummary(id=name, work="W", status=status, has_ledger=True, **fields)

    history.squash(history.first_commit)
    merged_run = create_summary("A", "CANCELLED", history.first_commit)
    assert find_deliveries(history.repo, [merged_run, create_summary("B", "FAILED", history.candidate)])["W"].run == "A"
    assert find_deliveries(history.repo, [merged_run, create_summary("B", "SUCCEEDED", history.candidate)]) == {}


@pytest.mark.parametrize("commit_count", [1, 2])
def test_equal_patch_to_a_similar_block_does_not_match(history, commit_count):
    block = " a\n b\n c\n limit: {}\n d\n e\n f\n"
    format_blocks = f" one:\n{block} two:\n{block}".format
    base = history.commit_file("services.yaml", format_blocks(5, 5))
    history.run_git("switch", "-qc", "limits")
    extra_commits = [history.commit_file("extra.txt", "x\n") for _ in range(commit_count - 1)]
    candidate = history.commit_file("services.yaml", format_blocks(9, 5))
    history.run_git("switch", "-q", "main")
    history.commit_file("services.yaml", format_blocks(5, 9))
    for commit in extra_commits:
        history.run_git("cherry-pick", commit)
    assert history.detect_merge(candidate, base=base) is None
    history.run_git("cherry-pick", candidate)
    assert history.detect_merge(candidate, base=base) == ("rebase" if extra_commits else "squash")

"""Reads the Git data of many candidates in one batch, so that each report need not start its own Git processes."""

from collections.abc import Sequence

from msgspec import Struct, field

from buildbeat.git.command import GitFailed
from buildbeat.git.contents import DiffContents, read_diff_contents
from buildbeat.git.merge.detection import filter_existing_commits
from buildbeat.git.merge.patches import CommitRange
from buildbeat.queries.candidate import Outlines, read_outlines
from buildbeat.store.layout import Repo
from buildbeat.store.runs.summary import RunSummary


class PrefetchedData(Struct, frozen=True):
    """Missing entries are read on demand."""

    outlines: Outlines = field(default_factory=dict)
    contents: dict[CommitRange, DiffContents] = field(default_factory=dict)


def prefetch_git_data(repo: Repo, runs: Sequence[RunSummary]) -> PrefetchedData:
    keys = {(run.base, run.candidate, run.target) for run in runs if run.base and run.candidate}
    try:
        existing_commits = (
            filter_existing_commits(repo.root, (commit for key in keys for commit in key[:2])) if keys else set()
        )
        outlines = read_outlines(repo, [key for key in keys if existing_commits.issuperset(key[:2])])
        commit_ranges = {commit_range for commit_range, outline in outlines.items() if outline.changes}
        return PrefetchedData(outlines, read_diff_contents(repo.root, commit_ranges) if commit_ranges else {})
    except GitFailed:  # each Run is then read separately, which attributes the error to it
        return PrefetchedData()

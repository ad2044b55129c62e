"""Decides on which trees a passing check runs again, to find out whether it passed only because tests changed."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from buildbeat.git.command import run_git
from buildbeat.git.repository import list_changed_paths
from buildbeat.git.snapshot import BlobStore, Snapshot, read_snapshot, write_tree
from buildbeat.runner.verification.base_tests.line_comparison import has_only_insertions
from buildbeat.runner.verification.base_tests.overlay import Revision, SuiteComparison


class Overlay(Struct, frozen=True):
    #: The base or an earlier candidate, whose tests the tree has.
    reference_commit: str
    tree: str
    #: The restored files that can explain a failure.
    paths: tuple[str, ...]
    #: `tree` plus the candidate's tests, if the check has a coverage threshold that new code alone would miss.
    combined_tree: str | None = None


class BaseTestPlan(Struct, frozen=True):
    deleted_tests: tuple[str, ...]
    overlays: tuple[Overlay, ...]


def plan_base_tests(root: Path, base: str, earlier_commits: Sequence[str], commit: str, line: str) -> BaseTestPlan:
    """Compare the candidate `commit` with `base` and with `earlier_commits`, the Run's previous candidates.

    `line` is the check's shell line.
    """
    store = BlobStore(root)
    base_revision, candidate = Revision(base, read_snapshot(root, base)), Revision(commit, read_snapshot(root, commit))
    references = [base_revision]
    for earlier_commit in earlier_commits:
        references.append(
            Revision(earlier_commit, _rebase_snapshot(store, earlier_commit, base_revision, candidate.files))
        )
    deleted_tests: set[str] = set()
    overlays: dict[str, Overlay] = {}
    for reference in references:
        comparison = SuiteComparison(store, reference, candidate, line)
        deleted_tests.update(comparison.list_deleted_tests())
        for overlay in _create_overlays(root, comparison, reference.commit, commit):
            overlays.setdefault(overlay.tree, overlay)
    return BaseTestPlan(tuple(sorted(deleted_tests)), tuple(overlays.values()))


def _create_overlays(root: Path, comparison: SuiteComparison, reference_commit: str, commit: str) -> Iterator[Overlay]:
    """Yield one overlay for each rank, so that restoring the program under test cannot hide a weakened test."""
    restorations = comparison.list_restorations()
    causes = [item for item in restorations if item.can_weaken]
    for rank in sorted({item.rank for item in causes}):
        edits = {item.path: item.entry for item in restorations if item.rank <= rank}
        combined_edits = comparison.add_candidate_tests(edits) if comparison.has_coverage_threshold() else edits
        yield Overlay(
            reference_commit,
            write_tree(root, commit, edits),
            tuple(item.path for item in causes if item.rank <= rank),
            write_tree(root, commit, combined_edits) if combined_edits != edits else None,
        )


def _rebase_snapshot(store: BlobStore, commit: str, base: Revision, candidate_files: Snapshot) -> Snapshot:
    """Return the files of `base` with the changes of the earlier candidate `commit`, which may have an older base.

    A rewrite that the candidate has since reverted to the base's version is left out.
    """
    fork_commit = run_git(store.root, "merge-base", base.commit, commit)
    paths = list_changed_paths(store.root, fork_commit, commit)
    fork_files = base.files if fork_commit == base.commit else read_snapshot(store.root, fork_commit)
    earlier_files, files = read_snapshot(store.root, commit), dict(base.files)
    for path in paths:
        entry, base_entry = earlier_files.get(path), base.files.get(path)
        if base_entry != fork_files.get(path):
            entry = store.merge_entries(base_entry, fork_files.get(path), entry) if base_entry and entry else None
        is_reverted = base_entry is not None and candidate_files.get(path) == base_entry
        if is_reverted and not has_only_insertions(store.read_text(base_entry), store.read_text(entry)):
            continue
        if entry:
            files[path] = entry
        else:
            files.pop(path, None)
    return files

"""Computes patch identifiers that stay the same when a change is replayed on another commit.

`git patch-id` is unsuitable: before Git 2.39 it ignores whitespace, so a wrongly indented copy would match.
"""

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path

from buildbeat.git.repository import run_batch_diff

#: The old commit and the new commit.
CommitRange = tuple[str, str]

_BATCH_SIZE = 1000


def compute_path_digests(root: Path, ranges: Iterable[CommitRange]) -> dict[CommitRange, str]:
    """Return a digest of the changed paths of each range, or an empty string if nothing changes.

    Git reads no file content for this, so it is a cheap filter before `compute_patch_ids`.
    """
    return {
        commit_range: _hash_diff(re.sub(r":\d+ \d+ \w+ \w+ ", "", diff))
        for commit_range, diff in _iter_diffs(root, ranges, "--raw")
    }


def compute_patch_ids(root: Path, ranges: Iterable[CommitRange]) -> dict[CommitRange, str]:
    """Return a digest of each range's changed bytes, modes and context lines, or an empty string if nothing changes.

    Line numbers do not affect the digest.
    """
    diffs = _iter_diffs(root, ranges, "--patch", "--unified=3", "--full-index")
    return {commit_range: _hash_diff(_strip_positions(diff)) for commit_range, diff in diffs}


def filter_same_location(
    root: Path, pairs: Collection[tuple[CommitRange, CommitRange]]
) -> set[tuple[CommitRange, CommitRange]]:
    """Return the `pairs` of ranges with equal patch ids that apply the patch at the same location.

    If the patch is applied to two similar locations, the new commits differ in more lines than the old commits.
    """
    # Most pairs have identical blobs and need no line counts.
    raw_diffs = dict(_iter_diffs(root, chain(*pairs), "--raw"))
    cross_ranges = {
        (first, second): tuple(zip(first, second, strict=True))
        for first, second in pairs
        if raw_diffs[first] != raw_diffs[second]
    }
    line_counts = {
        commit_range: sum(int(count) for count in re.findall(r"(?<=\s)\d+(?=\t)", diff))
        for commit_range, diff in _iter_diffs(root, chain(*cross_ranges.values()), "--numstat", "--minimal")
    }
    return set(pairs) - {pair for pair, (old, new) in cross_ranges.items() if line_counts[new] > line_counts[old]}


def _strip_positions(diff: str) -> str:
    # A binary file keeps its `index` line, which is the only record of its content.
    return re.sub(r"\n(?:index [^\n]*(?=\n--- )|(@@) [-+\d, ]+ @@)", r"\n\1", diff)


def _iter_diffs(root: Path, ranges: Iterable[CommitRange], *options: str) -> Iterator[tuple[CommitRange, str]]:
    unique_ranges = list(dict.fromkeys(ranges))
    for start in range(0, len(unique_ranges), _BATCH_SIZE):
        batch = unique_ranges[start : start + _BATCH_SIZE]
        output = run_batch_diff(root, batch, "--no-renames", *options)
        yield from zip(batch, re.split(r"\n[0-9a-f]{40,64}(?=\n|\Z)", f"\n{output}")[1:], strict=True)


def _hash_diff(diff: str) -> str:
    return diff and hashlib.sha256(diff.encode(errors="surrogateescape")).hexdigest()[:32]

"""Reads the file versions, edits and commit subjects of many commit ranges with batched Git commands."""

import io
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from msgspec import Struct

from buildbeat.git.command import query_git, read_git_output, run_git, split_fields
from buildbeat.git.merge.patches import CommitRange
from buildbeat.git.repository import run_batch_diff

#: The blobs of a range are prefetched only if its old and new files total at most this size.
_MAX_PREFETCH_BYTES = 2**20


class FileVersion(Struct, frozen=True):
    path: str
    #: All zeros, like `blob`, if the file does not exist.
    mode: str
    blob: str

    @property
    def exists(self) -> bool:
        return bool(self.mode.strip("0"))


class FilePair(Struct, frozen=True):
    old: FileVersion
    new: FileVersion

    @property
    def is_edited(self) -> bool:
        return self.old.exists and self.new.exists and self.old.blob != self.new.blob


class Edit(Struct, frozen=True):
    """A replacement of the lines in `old` with the lines in `new`. Line indexes start at 0."""

    old: range
    new: range


class DiffContents(Struct, frozen=True):
    #: A renamed file is one pair.
    pairs: list[FilePair]
    #: The id and subject of each commit, newest first.
    subjects: list[tuple[str, str]]
    #: `blobs` and `edits` are shared between ranges. They omit ranges larger than `_MAX_PREFETCH_BYTES`.
    blobs: dict[str, bytes]
    edits: dict[tuple[str, str], list[Edit]]


def read_diff_contents(root: Path, ranges: Collection[CommitRange]) -> dict[CommitRange, DiffContents]:
    pairs = _read_file_pairs(root, ranges)
    subjects = _read_subjects(root, ranges)
    blob_ids = {key: {version.blob for pair in pairs[key] for version in (pair.old, pair.new)} for key in ranges}
    sizes = read_blob_sizes(root, (blob_id for range_blob_ids in blob_ids.values() for blob_id in range_blob_ids))
    total_sizes = {key: sum(sizes.get(blob_id, 0) for blob_id in blob_ids[key]) for key in ranges}
    small_ranges = [key for key in ranges if total_sizes[key] <= _MAX_PREFETCH_BYTES]
    blobs = read_blobs(root, (blob_id for key in small_ranges for blob_id in blob_ids[key] if blob_id in sizes))
    edits = read_edits(root, small_ranges)
    return {key: DiffContents(pairs[key], subjects[key], blobs, edits) for key in ranges}


def list_unchanged_pairs(root: Path, commit: str, paths: Sequence[str]) -> list[FilePair]:
    """Return a pair of identical versions for each of `paths` that is a file in `commit`."""
    listing = run_git(root, "ls-tree", "-z", "--full-tree", "--end-of-options", commit, *paths) if paths else ""
    rows = ((*header.split(), path) for header, _, path in (entry.partition("\t") for entry in split_fields(listing)))
    versions = (
        FileVersion(path, mode, blob)
        for mode, object_type, blob, path in rows
        if object_type == "blob" and path in paths
    )
    return [FilePair(version, version) for version in versions]


def read_blob_sizes(root: Path, names: Iterable[str]) -> dict[str, int]:
    """Return the size in bytes of each object in `names` that is a blob."""
    rows = map(str.split, run_git(root, "cat-file", "--batch-check", stdin=_encode_unique_lines(names)).splitlines())
    return {row[0]: int(row[2]) for row in rows if row[1] == "blob"}


def read_blobs(root: Path, names: Iterable[str]) -> dict[str, bytes]:
    output = io.BytesIO(read_git_output(root, "cat-file", "--batch", stdin=_encode_unique_lines(names)))
    contents = {}
    while row := output.readline().split():
        if row[1] == b"blob":
            contents[row[0].decode()] = output.read(int(row[2]) + 1)[:-1]
    return contents


def read_edits(root: Path, ranges: Collection[CommitRange], *paths: str) -> dict[tuple[str, str], list[Edit]]:
    """Return the edits by old and new blob id. Files are diffed as text, so that `.gitattributes` hides no change."""
    options = ("-M", "--diff-filter=MR", "--patch", "--unified=0", "--inter-hunk-context=0", "--text", "--full-index")
    parts = re.split(r"(?m)^index (\w+)\.\.(\w+)", run_batch_diff(root, ranges, *options, "--", *paths))
    return {(parts[index], parts[index + 1]): _parse_edits(parts[index + 2]) for index in range(1, len(parts), 3)}


def _read_file_pairs(root: Path, ranges: Collection[CommitRange]) -> dict[CommitRange, list[FilePair]]:
    groups: list[list[FilePair]] = []
    entries = iter(split_fields(run_batch_diff(root, ranges, "-z", "-M", "--raw")))
    for entry in entries:
        if entry[0] != ":":
            groups.append([])
            continue
        old_mode, new_mode, old_blob, new_blob, status = entry[1:].split()
        old_path = next(entries)
        new_path = next(entries) if status[0] == "R" else old_path
        groups[-1].append(
            FilePair(FileVersion(old_path, old_mode, old_blob), FileVersion(new_path, new_mode, new_blob))
        )
    return dict(zip(ranges, groups, strict=True))


def _read_subjects(root: Path, ranges: Collection[CommitRange]) -> dict[CommitRange, list[tuple[str, str]]]:
    """Return the commit subjects of each range, newest first.

    Linear ranges share one log. Any other range needs a separate log, because Git determines its order.
    """
    common_ancestor = query_git(root, "merge-base", "--octopus", *{base for base, _ in ranges})
    shared_log = _read_log(root, [tip for _, tip in ranges], common_ancestor)
    subjects = {}
    for base, tip in ranges:
        commit = tip
        linear_log = {}
        while commit != base and commit in shared_log:
            linear_log[commit] = shared_log[commit]
            commit = shared_log[commit][0]
        range_log = linear_log if commit == base else _read_log(root, [tip], base)
        subjects[base, tip] = [(commit, subject) for commit, (_, subject) in range_log.items()]
    return subjects


def _read_log(root: Path, tips: Sequence[str], base: str | None) -> dict[str, tuple[str, str]]:
    """Return the space-separated parents and the subject of each commit in `base..tips`."""
    revisions = _encode_unique_lines([*tips, f"^{base}"] if base else tips)
    log = run_git(root, "rev-list", "--stdin", "--parents", "--format=>%s", "--encoding=UTF-8", stdin=revisions)
    return {row[0]: row[1:] for row in re.findall(r"(?m)^commit (\w+) ?(.*)\n>(.*)", log)}


def _parse_edits(patch: str) -> list[Edit]:
    headers = re.findall(r"(?m)^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", patch)
    return [Edit(_parse_line_range(*header[:2]), _parse_line_range(*header[2:])) for header in headers]


def _parse_line_range(start: str, count: str) -> range:
    """Convert one side of a hunk header. Git numbers an empty range with the preceding line."""
    first_index = int(start) - (count != "0")
    return range(first_index, first_index + int(count or 1))


def _encode_unique_lines(names: Iterable[str]) -> bytes:
    return "".join(f"{name}\n" for name in dict.fromkeys(names)).encode()

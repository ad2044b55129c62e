"""Builds the line-by-line diff. Whole files are redacted before lines are selected, so no partial secret is shown."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Literal

from msgspec import Struct

from buildbeat.common.text import Redactor
from buildbeat.git import contents
from buildbeat.git.contents import DiffContents, Edit, FilePair, FileVersion
from buildbeat.git.merge.patches import CommitRange
from buildbeat.git.repository import escape_path
from buildbeat.queries.formatting import pluralize

MAX_FILES = 300
MAX_FILE_BYTES = 2**21
MAX_BYTES = 2**24
MAX_FILE_ROWS = 1000
MAX_ROWS = 6000
MAX_WIDTH = 1000
_CONTEXT_LINES = 3
_MODE_DESCRIPTIONS = {
    "100644": "a regular file",
    "100755": "executable",
    "120000": "a symbolic link",
    "160000": "a submodule",
}


class Row(Struct, frozen=True, gc=False):
    """`old` and `new` are line numbers. A `gap` replaces unchanged lines, and a `cut` replaces changed lines too."""

    kind: Literal["same", "added", "removed", "gap", "cut"]
    old: int = 0
    new: int = 0


class FileDiff(Struct, frozen=True):
    path: str
    #: Changes other than to its lines, such as a rename or a new mode.
    notes: Sequence[str]
    #: False for a file that is included only because a finding or a criterion cites it.
    is_changed: bool
    added: int = 0
    removed: int = 0
    old: Sequence[str] = ()
    new: Sequence[str] = ()
    rows: Sequence[Row] = ()
    #: Describes the content that is not shown.
    omission_notice: str | None = None


class Diff(Struct, frozen=True):
    files: Sequence[FileDiff] = ()
    omitted_file_count: int = 0

    @property
    def is_shortened(self) -> bool:
        return bool(self.omitted_file_count) or any(file.omission_notice for file in self.files)


def build_diff(
    root: Path,
    commit_range: CommitRange,
    diff_contents: DiffContents,
    cited_lines: Mapping[str, Collection[int]],
    redactor: Redactor,
) -> Diff:
    """`cited_lines` holds line numbers by path. They are included even if they are unchanged."""
    changed_pairs = [
        pair for index, pair in enumerate(diff_contents.pairs) if index < MAX_FILES or pair.new.path in cited_lines
    ]
    unchanged_paths = sorted(cited_lines.keys() - {pair.new.path for pair in diff_contents.pairs})[:MAX_FILES]
    pairs = [*changed_pairs, *contents.list_unchanged_pairs(root, commit_range[1], unchanged_paths)]
    pairs_by_priority = sorted(pairs, key=lambda pair: pair.new.path not in cited_lines)
    blobs = _read_blobs_within_limits(root, pairs_by_priority, diff_contents.blobs)
    text_pairs = [pair for pair in pairs if pair.is_edited and _classify_content(pair, blobs) == "text"]
    edits = diff_contents.edits
    if any((pair.old.blob, pair.new.blob) not in edits for pair in text_pairs):
        paths = {version.path for pair in text_pairs for version in (pair.old, pair.new)}
        edits = contents.read_edits(root, [commit_range], *paths)
    files = []
    remaining_rows = MAX_ROWS
    for pair in pairs:
        file_edits = edits.get((pair.old.blob, pair.new.blob))
        max_rows = min(remaining_rows, MAX_FILE_ROWS)
        files.append(_build_file_diff(pair, blobs, file_edits, cited_lines.get(pair.new.path, ()), max_rows, redactor))
        remaining_rows = max(0, remaining_rows - len(files[-1].rows))
    return Diff(files, len(diff_contents.pairs) - len(changed_pairs))


def _read_blobs_within_limits(
    root: Path, pairs: Sequence[FilePair], cached_blobs: dict[str, bytes]
) -> dict[str, bytes]:
    blob_ids = [version.blob for pair in pairs for version in (pair.old, pair.new) if version.exists]
    if (
        all(blob_id in cached_blobs for blob_id in blob_ids)
        and sum(len(cached_blobs[blob_id]) for blob_id in blob_ids) <= MAX_BYTES
    ):
        return cached_blobs
    sizes = {blob: size for blob, size in contents.read_blob_sizes(root, blob_ids).items() if size <= MAX_FILE_BYTES}
    selected_ids = (blob for blob, total in zip(sizes, accumulate(sizes.values()), strict=True) if total <= MAX_BYTES)
    return contents.read_blobs(root, selected_ids)


def _get_content(version: FileVersion, blobs: Mapping[str, bytes]) -> bytes | None:
    if version.mode == "160000":
        return f"commit {version.blob}\n".encode()
    return blobs.get(version.blob) if version.exists else b""


def _classify_content(pair: FilePair, blobs: Mapping[str, bytes]) -> Literal["large", "binary", "text"]:
    old_content = _get_content(pair.old, blobs)
    new_content = _get_content(pair.new, blobs)
    if old_content is None or new_content is None:
        return "large"
    return "binary" if b"\0" in old_content[:8000] + new_content[:8000] else "text"


def _build_file_diff(
    pair: FilePair,
    blobs: Mapping[str, bytes],
    edits: list[Edit] | None,
    cited_lines: Collection[int],
    max_rows: int,
    redactor: Redactor,
) -> FileDiff:
    path = escape_path(pair.new.path)
    notes = list(_describe_metadata_changes(pair))
    is_changed = pair.old != pair.new
    content_kind = _classify_content(pair, blobs)
    if content_kind == "binary":
        return FileDiff(path, [*notes, "binary"], is_changed)
    if content_kind == "large":
        notice = "The file is too large to show." if pair.old.blob != pair.new.blob else None
        return FileDiff(path, notes, is_changed, omission_notice=notice)
    old_content = _get_content(pair.old, blobs) or b""
    new_content = _get_content(pair.new, blobs) or b""
    old_lines = _split_redacted_lines(old_content, redactor)
    new_lines = _split_redacted_lines(new_content, redactor)
    if edits is None:
        edits = [] if old_content == new_content else [Edit(range(len(old_lines)), range(len(new_lines)))]
    rows = list(_select_rows(list(_iter_rows(edits, len(new_lines))), cited_lines, max_rows))
    added_count = sum(len(edit.new) for edit in edits)
    removed_count = sum(len(edit.old) for edit in edits)
    notes += _describe_newline_changes(old_content, new_content)
    notice = _describe_omissions(rows, added_count + removed_count, old_lines, new_lines)
    return FileDiff(path, notes, is_changed, added_count, removed_count, old_lines, new_lines, rows, notice)


def _describe_metadata_changes(pair: FilePair) -> Iterator[str]:
    old = pair.old
    new = pair.new
    if not (old.exists and new.exists):
        yield "new" if new.exists else "deleted"
    if old.path != new.path:
        yield f"renamed from {escape_path(old.path)}"
    if new.exists and new.mode != (old.mode if old.exists else "100644"):
        yield ("now " if old.exists else "") + _MODE_DESCRIPTIONS.get(new.mode, new.mode)


def _describe_newline_changes(old: bytes, new: bytes) -> Iterator[str]:
    if old and new and (b"\r\n" in old) != (b"\r\n" in new):
        yield "line endings changed"
    if old and new and old.endswith(b"\n") != new.endswith(b"\n"):
        yield "final newline added" if new.endswith(b"\n") else "final newline removed"


def _split_redacted_lines(data: bytes, redactor: Redactor) -> list[str]:
    line_count = data.count(b"\n") + (data[-1:] not in (b"", b"\n"))
    return redactor.redact_lines(data.decode(errors="backslashreplace").replace("\r\n", "\n")).split("\n")[:line_count]


def _iter_rows(edits: Sequence[Edit], line_count: int) -> Iterator[Row]:
    old_offset = new_offset = 0
    for edit in [*edits, Edit(range(0), range(line_count, line_count))]:
        yield from (
            Row("same", old_offset + index + 1, new_offset + index + 1) for index in range(edit.new.start - new_offset)
        )
        yield from (Row("removed", old=index + 1) for index in edit.old)
        yield from (Row("added", new=index + 1) for index in edit.new)
        old_offset = edit.old.stop
        new_offset = edit.new.stop


def _select_rows(rows: Sequence[Row], cited_lines: Collection[int], max_rows: int) -> Iterator[Row]:
    """Yield up to `max_rows` rows of changes, and all `cited_lines`, each with its context lines."""

    def add_context(indexes: Sequence[int]) -> set[int]:
        return {
            neighbor
            for index in indexes
            for neighbor in range(max(index - _CONTEXT_LINES, 0), min(index + _CONTEXT_LINES + 1, len(rows)))
        }

    changed_indexes = [index for index, row in enumerate(rows) if row.kind != "same"][:max_rows]
    cited_indexes = [index for index, row in enumerate(rows) if row.new in cited_lines]
    selected_indexes = {*sorted(add_context(changed_indexes))[:max_rows], *add_context(cited_indexes)}
    previous_index = -1
    for index in [*sorted(selected_indexes), len(rows)]:
        if any(row.kind != "same" for row in rows[previous_index + 1 : index]):
            yield Row("cut")
        elif previous_index >= 0 and previous_index + 1 < index < len(rows):
            yield Row("gap")
        yield from rows[index : index + 1]
        previous_index = index


def _describe_omissions(
    rows: Sequence[Row], change_count: int, old_lines: Sequence[str], new_lines: Sequence[str]
) -> str | None:
    sentences = []
    if omitted_count := change_count - sum(row.kind in ("added", "removed") for row in rows):
        sentences.append(f"Not shown: {pluralize(omitted_count, 'changed line')}.")
    lines = (new_lines[row.new - 1] if row.new else old_lines[row.old - 1] for row in rows if row.new or row.old)
    if truncated_count := sum(len(line) > MAX_WIDTH for line in lines):
        sentences.append(f"Truncated at {MAX_WIDTH:,} characters: {pluralize(truncated_count, 'line')}.")
    return " ".join(sentences) or None

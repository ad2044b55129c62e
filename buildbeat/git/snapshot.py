"""Reads a commit's files as a mapping and writes edited trees, without modifying any checkout or index."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec import Struct

from buildbeat.git.command import GitFailed, invoke_git, run_git, split_fields
from buildbeat.git.contents import read_blobs

_REGULAR_MODE = "100644"
_SUBMODULE_MODE = "160000"


class TreeEntry(Struct, frozen=True, gc=False):
    mode: str
    blob_id: str


#: The files of a tree by path, without submodules.
Snapshot = Mapping[str, TreeEntry]
#: New entries by path. None removes the file.
TreeEdits = dict[str, TreeEntry | None]


def read_snapshot(root: Path, commit: str) -> dict[str, TreeEntry]:
    snapshot = {}
    for row in split_fields(run_git(root, "ls-tree", "-r", "-z", "--full-tree", "--end-of-options", commit)):
        header, _, path = row.partition("\t")
        mode, _, blob_id = header.split()
        if mode != _SUBMODULE_MODE:
            snapshot[path] = TreeEntry(mode, blob_id)
    return snapshot


def list_differences(old: Snapshot, new: Snapshot) -> list[str]:
    return sorted(path for path in old.keys() | new.keys() if old.get(path) != new.get(path))


def write_tree(root: Path, commit: str, edits: TreeEdits) -> str:
    """Return the id of the tree of `commit` with `edits` applied."""
    null_entry = TreeEntry("0", "0" * len(commit))
    rows = ((entry or null_entry, path) for path, entry in edits.items())
    index_info = os.fsencode("".join(f"{entry.mode} {entry.blob_id}\t{path}\0" for entry, path in rows))
    options = ("-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false", "-c", f"core.hooksPath={os.devnull}")
    with tempfile.TemporaryDirectory() as directory:
        env = {"GIT_INDEX_FILE": f"{directory}/index"}
        run_git(root, *options, "read-tree", commit, env=env)
        run_git(root, *options, "update-index", "-z", "--index-info", stdin=index_info, env=env)
        return run_git(root, *options, "write-tree", env=env)


def search_files(root: Path, commit: str, pattern: str) -> list[str]:
    """Return the paths of the text files in `commit` that match the extended regular expression `pattern`."""
    result = invoke_git(root, "grep", "--no-color", "--no-recurse-submodules", "-lzIE", "-e", pattern, commit, "--")
    if result.returncode > 1:
        raise GitFailed(f"git grep failed: {result.stderr.decode(errors='replace').strip()}")
    return [row.removeprefix(f"{commit}:") for row in split_fields(os.fsdecode(result.stdout))]


class BlobStore:
    """Reads and writes blobs as text. Bytes that are not UTF-8 survive the round trip."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._texts: dict[str, str] = {}

    def prefetch_texts(self, entries: Iterable[TreeEntry | None]) -> None:
        """Read all of `entries` with one Git process."""
        blob_ids = {entry.blob_id for entry in entries if entry} - self._texts.keys()
        contents = read_blobs(self.root, blob_ids) if blob_ids else {}
        if missing_ids := blob_ids - contents.keys():
            raise GitFailed(f"git cat-file failed: cannot read blob {min(missing_ids)}")
        self._texts |= {blob_id: data.decode(errors="surrogateescape") for blob_id, data in contents.items()}

    def read_text(self, entry: TreeEntry | None) -> str:
        """Return the content of `entry`, or an empty string for None."""
        self.prefetch_texts([entry])
        return self._texts[entry.blob_id] if entry else ""

    def write_text(self, text: str, template: TreeEntry | None) -> TreeEntry:
        """Store `text`, and return an entry with the mode of `template`."""
        data = text.encode(errors="surrogateescape")
        blob_id = run_git(self.root, "hash-object", "-w", "--no-filters", "--stdin", stdin=data)
        self._texts[blob_id] = text
        return TreeEntry(template.mode if template else _REGULAR_MODE, blob_id)

    def merge_entries(self, ours: TreeEntry, ancestor: TreeEntry | None, theirs: TreeEntry) -> TreeEntry:
        """Return the three-way merge, resolving conflicts in favor of `ours`. For a binary file, return `ours`."""
        contents = [self.read_text(entry).encode(errors="surrogateescape") for entry in (ours, ancestor, theirs)]
        if any(b"\0" in data for data in contents):
            return ours
        with tempfile.TemporaryDirectory() as directory:
            paths = [Path(directory, name) for name in ("ours", "ancestor", "theirs")]
            for path, data in zip(paths, contents, strict=True):
                path.write_bytes(data)
            run_git(self.root, "merge-file", "--ours", *map(str, paths))
            return self.write_text(paths[0].read_bytes().decode(errors="surrogateescape"), ours)

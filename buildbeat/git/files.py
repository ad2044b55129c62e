"""Reads one file from a commit, distinguishing a missing file from a failed Git command."""

import posixpath
from pathlib import Path

from buildbeat.git.command import read_git_output, run_git, split_fields


def read_committed_file(root: Path, commit: str, path: str) -> bytes | None:
    """Return the content of `path` in `commit`, or None if the commit has no such file."""
    path = posixpath.normpath(path)
    if path.partition("/")[0] in ("", ".", "..") or "\0" in path:
        return None
    for entry in split_fields(run_git(root, "ls-tree", "-z", "--full-tree", "--end-of-options", commit, path)):
        _, object_type, object_id = entry.partition("\t")[0].split()
        if object_type == "blob":
            return read_git_output(root, "cat-file", "blob", object_id)
    return None

"""Detects changes to the main checkout during an attempt, and lists the ignored files to copy into a worktree."""

import os
from pathlib import Path

from msgspec import Struct

from buildbeat.git.command import run_git, split_fields, try_git
from buildbeat.git.repository import list_changed_paths
from buildbeat.git.status import UNBORN, read_status

#: buildbeat writes to this directory while Runs are active.
_RECORDS_DIRECTORY = "delivery"
#: Git compares each file with each pathspec, so a longer list is slower than no list.
_MAX_PATHSPEC_COUNT = 100


class CheckoutSnapshot(Struct, frozen=True):
    head: str
    #: The size and change time of each file that differs from HEAD.
    files: dict[str, tuple[int, int] | None]
    #: The current and previous entries of the root directory.
    names: frozenset[str]


def capture_snapshot(root: Path, previous: CheckoutSnapshot | None = None) -> CheckoutSnapshot:
    """Return the state of the checkout `root`, including the top-level entries of `previous`.

    The entries are passed as pathspecs, because Git traverses a directory that a pathspec only excludes.
    """
    previous_names = (
        previous.names if previous else split_fields(try_git(root, "ls-tree", "-z", "--name-only", "HEAD") or "")
    )
    names = frozenset((*previous_names, *(path.name for path in root.iterdir()))) - {_RECORDS_DIRECTORY, ".git"}
    status = read_status(root, only=names if len(names) <= _MAX_PATHSPEC_COUNT else ())
    return CheckoutSnapshot(status.head, {path: _read_file_stamp(root / path) for path in status.paths}, names)


def list_modified_after(root: Path, timestamp: float) -> list[str]:
    """Return the uncommitted files modified at or after `timestamp`. Use it if no earlier snapshot exists."""
    paths = (path for path in capture_snapshot(root).files if not path.startswith(f"{_RECORDS_DIRECTORY}/"))
    return sorted(path for path in paths if _get_nearest_stat(root / path).st_mtime >= timestamp)


def _get_nearest_stat(path: Path) -> os.stat_result:
    """Return the `lstat` of `path`, or of its nearest existing ancestor if it does not exist."""
    return next(ancestor.lstat() for ancestor in (path, *path.parents) if os.path.lexists(ancestor))


def list_changed_since(root: Path, before: CheckoutSnapshot, after: CheckoutSnapshot, backlog: str = "") -> list[str]:
    """Return the paths that changed since `before`.

    Records, `backlog` and its draft file are excluded, because the loop writes them while workers run.
    """
    directory, separator, name = backlog.rpartition("/")
    backlog_paths = (backlog, f"{directory}{separator}.{name}.draft")
    has_head_moved = before.head != after.head and UNBORN not in (before.head, after.head)
    paths = {
        *before.files,
        *after.files,
        *(list_changed_paths(root, before.head, after.head) if has_head_moved else ()),
    }
    changed_paths = (
        path for path in paths if path not in before.files or before.files[path] != _read_file_stamp(root / path)
    )
    return sorted(
        path for path in changed_paths if not path.startswith(f"{_RECORDS_DIRECTORY}/") and path not in backlog_paths
    )


def list_included_files(root: Path) -> list[str]:
    """Return the untracked files that match `.worktreeinclude`, which has the syntax of `.gitignore`."""
    if not (root / ".worktreeinclude").is_file():
        return []
    paths = split_fields(run_git(root, "ls-files", "-z", "--others", "--ignored", "--exclude-from=.worktreeinclude"))
    return [path for path in paths if not path.startswith(".buildbeat/") and not path.endswith("/")]


def _read_file_stamp(path: Path) -> tuple[int, int] | None:
    try:
        stat = path.lstat()
    except OSError:
        return None
    return stat.st_size, stat.st_ctime_ns

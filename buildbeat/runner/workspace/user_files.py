"""Finds the Git-ignored files that a user wrote in a Run's worktree, which `gc` must not delete.

Setup, `.worktreeinclude`, workers and hooks write only during an attempt, and the ledger has the start and end time of
each attempt. An ignored file whose inode last changed at any other time is the user's.
"""

import filecmp
import stat
import time
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path

from buildbeat.git.worktree.worktree import Worktree
from buildbeat.kernel.run.state import Attempt
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.run_ledger import read_ledger

#: Running code or opening a directory creates these.
_CACHE_NAMES = frozenset(
    ("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".coverage", ".eslintcache", ".DS_Store")
)
#: File times come from a coarser clock than the ledger's, whose times are truncated to milliseconds.
_START_TOLERANCE_SECONDS = 0.01
_END_TOLERANCE_SECONDS = 0.001
_END_TIMES_FILE = "command-end-times"

_Interval = tuple[float, float]


def record_command_end(run_directory: Path) -> None:
    """Store the current time: the event that closes an interrupted attempt may be written days later."""
    with (run_directory / _END_TIMES_FILE).open("a") as file:
        file.write(f"{int(time.time() * 1000)}\n")


def list_user_files(repo: Repo, run: str, worktree: Worktree, ignored_paths: Iterable[str]) -> list[str]:
    """Return those of `ignored_paths` that no attempt of `run` wrote. Without a ledger, no attempt is known."""
    state = read_ledger(repo, run).state if repo.get_ledger_path(run).exists() else None
    end_times = _read_end_times(repo.get_run_directory(run))
    intervals = [_get_interval(attempt, end_times) for attempt in (state.attempts if state else ())]
    paths = (path for path in ignored_paths if _CACHE_NAMES.isdisjoint(path.split("/")))
    return [
        path
        for path in paths
        if not _is_written_during(worktree.path / path, intervals) and not _is_overlay(repo, worktree, path, intervals)
    ]


def _read_end_times(run_directory: Path) -> list[float]:
    path = run_directory / _END_TIMES_FILE
    return [int(line) / 1000 for line in path.read_bytes().split() if line.isdigit()] if path.exists() else []


def _get_interval(attempt: Attempt, end_times: Sequence[float]) -> _Interval:
    start = datetime.fromisoformat(attempt.started_at).timestamp()
    end = datetime.fromisoformat(attempt.finished_at or attempt.started_at).timestamp()
    if attempt.result and attempt.result.interrupted:
        end = max((end_time for end_time in end_times if start <= end_time <= end), default=start)
    return start - _START_TOLERANCE_SECONDS, end + _END_TOLERANCE_SECONDS


def _is_written_during(path: Path, intervals: Sequence[_Interval]) -> bool:
    """A file with other hard links also counts: it exists elsewhere, and each new link changes its inode."""
    try:
        status = path.lstat()
    except FileNotFoundError:
        return True
    if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
        return True
    return any(start <= status.st_ctime <= end for start, end in intervals)


def _is_overlay(repo: Repo, worktree: Worktree, path: str, intervals: Sequence[_Interval]) -> bool:
    """Return whether `path` is the runner's copy of a Work's artifact, which it writes before an attempt starts."""
    original, copy = repo.root / path, worktree.path / path
    if original.parent.parent != repo.works:
        return False
    if copy.name == ".gitignore" or (original.is_file() and filecmp.cmp(original, copy, shallow=False)):
        return True
    return any(copy.lstat().st_ctime <= end for _, end in intervals)

"""Marks the Runs that the loop started. The loop resumes only those, never a Run that a user started."""

from collections.abc import Iterator
from contextlib import contextmanager

from buildbeat.common.files import replace_file
from buildbeat.store.layout import Repo, validate_id
from buildbeat.store.runs.history import list_directory

#: Held by `loop go`, so that a repository has at most one loop.
LOOP_LOCK = "loop"


def list_scheduled_runs(repo: Repo) -> set[str]:
    return {name for name in list_directory(repo.runtime / "loop/picked") if not name.startswith(".")}


@contextmanager
def mark_scheduled(repo: Repo, run: str) -> Iterator[None]:
    """Mark `run` before its ledger exists, so that a kill leaves no unmarked Run.

    Unmark it if the body creates no ledger.
    """
    replace_file(repo.runtime / "loop/picked" / validate_id(run, "Run"), b"")
    try:
        yield
    finally:
        if not repo.get_ledger_path(run).exists():
            remove_marker(repo, run)


def remove_marker(repo: Repo, run: str) -> None:
    (repo.runtime / "loop/picked" / validate_id(run, "Run")).unlink(missing_ok=True)

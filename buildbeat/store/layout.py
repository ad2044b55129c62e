"""The paths of buildbeat's files in a repository. Only this module turns ids into paths, after validating them."""

import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import Struct

from buildbeat.common.errors import BadInput

_ID_PATTERN = r"(?!.*\.\.)(?!.*\.(lock)?\Z)\w[\w.-]{0,119}\Z"


def validate_id(value: str, id_kind: str) -> str:
    """Return `value` if it is safe as a directory name, a branch name and an argument. Otherwise raise `BadInput`."""
    if not re.match(_ID_PATTERN, value):
        raise BadInput(f"{value!r} is not a usable {id_kind} id: use letters, digits, '.', '_' and '-'")
    return value


class Repo(Struct, frozen=True, dict=True):
    """The main checkout of a repository."""

    root: Path

    @cached_property
    def loaded_caches(self) -> dict[str, Any]:
        """The entries that `cache.get_cached` last used, by name, so that one command decodes each file once."""
        return {}

    @property
    def project_file(self) -> Path:
        return self.root / ".buildbeat/project.yaml"

    @property
    def runtime(self) -> Path:
        return self.root / ".buildbeat/runtime"

    @property
    def runs(self) -> Path:
        return self.root / ".buildbeat/runtime/runs"

    @property
    def worktrees(self) -> Path:
        return self.root / ".buildbeat/worktrees"

    @property
    def works(self) -> Path:
        return self.root / "delivery/work"

    def get_run_directory(self, run: str) -> Path:
        return self.runs / validate_id(run, "Run")

    def get_ledger_path(self, run: str) -> Path:
        return self.get_run_directory(run) / "events.jsonl"

    def get_log_path(self, run: str, step: str, attempt: int) -> Path:
        return self.get_run_directory(run) / "logs" / f"{step}-{attempt}.log"

    def get_bound_artifact_path(self, run: str, name: str) -> Path:
        """Return the path of the copy of the artifact `name` that was made when `run` was bound to it."""
        return self.get_run_directory(run) / "artifacts" / f"{name}.md"

    def get_worktree_path(self, run: str) -> Path:
        return self.worktrees / validate_id(run, "Run")

    def get_work_directory(self, work: str) -> Path:
        return self.works / validate_id(work, "Work")

    def get_artifact_path(self, work: str, name: str) -> Path:
        return self.get_work_directory(work) / f"{validate_id(name, 'artifact')}.md"

    def get_run_record_path(self, work: str, run: str) -> Path:
        return self.get_work_directory(work) / "runs" / validate_id(run, "Run") / "run-record.json"

    def get_relative_path(self, path: Path) -> str:
        """Return `path` relative to the repository root, which is its stored form."""
        return os.path.relpath(path, self.root)

    def create_directories(self) -> None:
        """Create the runtime and worktrees directories, both ignored by Git."""
        for directory in (self.runtime, self.worktrees):
            if not (directory / ".gitignore").exists():
                directory.mkdir(parents=True, exist_ok=True)
                (directory / ".gitignore").write_text("*\n")
        # Gemini CLI and dotenv libraries load the nearest `.env` above a worktree, which must not be the user's.
        if not (self.worktrees / ".env").exists():
            (self.worktrees / ".env").touch()


def get_run_branch(run: str) -> str:
    return f"run/{run}"

"""Parses `git status` for a checkout."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec import Struct

from buildbeat.git.command import run_git, split_fields
from buildbeat.git.worktree.hooks import NO_HOOKS

#: The HEAD that Git reports for a branch without commits.
UNBORN = "(initial)"
_STATUS_COMMAND = (
    *("status", "--porcelain=v2", "--branch", "-z", "--no-ahead-behind", "--no-renames"),
    *("--untracked-files=all", "--ignored=matching", "--ignore-submodules=none"),
)


class WorktreeStatus(Struct, frozen=True):
    #: A commit, or UNBORN.
    head: str
    #: "(detached)" if HEAD is detached.
    branch: str
    changed: tuple[str, ...]
    #: A nested repository appears as its directory, with a trailing slash.
    untracked: tuple[str, ...]
    #: The paths in `changed` that are submodules with modified files.
    edited_modules: tuple[str, ...]
    #: Paths that a commit would omit: ignored paths, and submodules with untracked files.
    ignored_paths: tuple[str, ...]

    @property
    def is_dirty(self) -> bool:
        return bool(self.changed or self.untracked)

    @property
    def paths(self) -> tuple[str, ...]:
        return self.changed + self.untracked

    @property
    def repositories(self) -> list[str]:
        return [path for path in self.untracked if path.endswith("/")]


def read_status(directory: Path, env: Mapping[str, str] | None = None, *, only: Iterable[str] = ()) -> WorktreeStatus:
    """Return the status of the checkout `directory`, limited to the paths in `only` if there are any."""
    headers = {}
    changed = []
    untracked = []
    edited_modules = []
    ignored_paths = []
    for entry in split_fields(run_git(directory, *NO_HOOKS, *_STATUS_COMMAND, "--", *only, env=env)):
        entry_type, fields = entry[0], entry[2:]
        path = fields.split(" ", 9 if entry_type == "u" else 7)[-1] if entry_type in "1u" else fields
        if entry_type == "#":
            name, _, value = fields.partition(" ")
            headers[name] = value
        elif entry_type == "?":
            untracked.append(path)
        elif entry_type == "!" or fields.startswith(".M S..U"):
            ignored_paths.append(path)
        else:
            changed.append(path)
            if fields[3] == "S" and fields[5] == "M":
                edited_modules.append(path)
    return WorktreeStatus(
        head=headers["branch.oid"],
        branch=headers["branch.head"],
        changed=tuple(changed),
        untracked=tuple(untracked),
        edited_modules=tuple(edited_modules),
        ignored_paths=tuple(ignored_paths),
    )

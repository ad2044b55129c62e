"""Adapts a hint to the directory in which it will be run."""

import os
import shlex
from functools import lru_cache
from pathlib import Path

from buildbeat.common.errors import Hint
from buildbeat.store.layout import Repo

_REPOSITORY_INDEPENDENT_ARGUMENTS = {"--help", "demo"}
#: A listing may hold thousands of hints, which repeat the same few arguments.
_quote_argument = lru_cache(shlex.quote)


def build_argv(hint: Hint, repo: Repo | None, directory: Path | None) -> list[str]:
    """If `directory` is None, the command works from anywhere. Paths in `hint` are relative to the repository."""
    argv = list(hint.argv)
    if repo is None or directory == repo.root:
        return argv
    if argv[0] == "git" and argv[1:2] != ["-C"]:
        return ["git", "-C", str(repo.root), *argv[1:]]
    if argv[0] != "buildbeat" or _REPOSITORY_INDEPENDENT_ARGUMENTS.intersection((argv[1], argv[-1])):
        return argv
    is_inside = directory is not None and _is_in_repository(directory, repo)
    if "--config" in argv[:-1]:
        index = argv.index("--config") + 1
        argv[index] = (
            os.path.relpath(repo.root / argv[index], directory)
            if is_inside
            else os.path.normpath(repo.root / argv[index])
        )
    return argv if is_inside or "--repo" in argv else [*argv, "--repo", str(repo.root)]


def format_command_line(hint: Hint, repo: Repo | None, directory: Path | None) -> str:
    return " ".join(map(_quote_argument, build_argv(hint, repo, directory)))


@lru_cache(maxsize=1)
def _is_in_repository(directory: Path, repo: Repo) -> bool:
    return next((parent for parent in (directory, *directory.parents) if (parent / ".git").exists()), None) == repo.root

"""Inspects the repositories nested in a worktree, whose objects are deleted with the worktree."""

import os
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from buildbeat.git.command import run_git, split_fields
from buildbeat.git.repository import get_common_directory
from buildbeat.git.status import read_status


class UnreachableCommits(Struct, frozen=True):
    """Commits that exist only in one nested repository."""

    git_dir: Path
    tips: tuple[str, ...]
    #: The Git directory outside the worktree into which the commits can be fetched.
    destination: Path


class WorktreeContents(Struct, frozen=True):
    uncommitted: tuple[str, ...]
    unreachable_commits: tuple[UnreachableCommits, ...]
    ignored: tuple[str, ...]


def read_worktree_contents(root: Path, worktree: Path) -> WorktreeContents:
    """Return the files and commits that removing `worktree` would delete. Its directory may already be missing."""
    common_directory = get_common_directory(root)
    uncommitted = []
    ignored = []
    destinations = {}
    for directory, paths, ignored_paths in _iter_checkouts(worktree) if worktree.exists() else ():
        prefix = f"{directory.relative_to(worktree)}/".removeprefix("./")
        uncommitted += [prefix + path.removesuffix("/") for path in paths]
        ignored += [prefix + path for path in ignored_paths]
        if (directory / ".git").is_dir():
            destinations[directory / ".git"] = common_directory
    for record in common_directory.glob("worktrees/*/gitdir"):
        if os.path.normpath(record.parent / os.fsdecode(record.read_bytes()).rstrip("\n")) == str(worktree / ".git"):
            for module in _iter_module_directories(record.parent / "modules"):
                main_module = common_directory / module.relative_to(record.parent)
                destinations[module] = main_module if main_module.is_dir() else common_directory
    modules = (
        UnreachableCommits(git_dir, _list_exclusive_tips(git_dir, destination), destination)
        for git_dir, destination in destinations.items()
    )
    return WorktreeContents(tuple(uncommitted), tuple(module for module in modules if module.tips), tuple(ignored))


def _iter_checkouts(directory: Path) -> Iterator[tuple[Path, tuple[str, ...], list[str]]]:
    """Yield `directory` and each nested checkout, even an ignored one, with its uncommitted and ignored paths."""
    environment = {"GIT_CEILING_DIRECTORIES": str(directory.parent)}
    uncommitted = read_status(directory, environment).paths
    untracked_paths = split_fields(run_git(directory, "ls-files", "-z", "--others", env=environment))
    yield (
        directory,
        uncommitted,
        sorted({path for path in untracked_paths if not path.endswith("/")}.difference(uncommitted)),
    )
    index_entries = split_fields(run_git(directory, "ls-files", "-z", "--stage", env=environment))
    submodule_paths = [entry.partition("\t")[2] for entry in index_entries if entry.startswith("160000")]
    for nested_path in (*submodule_paths, *(path for path in untracked_paths if path.endswith("/"))):
        if (directory / nested_path / ".git").exists():
            yield from _iter_checkouts(directory / nested_path)


def _iter_module_directories(directory: Path) -> Iterator[Path]:
    for child in filter(Path.is_dir, directory.glob("*")):
        if (child / "HEAD").is_file():
            yield child
            yield from _iter_module_directories(child / "modules")
        else:
            yield from _iter_module_directories(child)


def _list_exclusive_tips(git_dir: Path, destination: Path) -> tuple[str, ...]:
    """Return the tips in `git_dir` that neither a remote branch nor a ref of `destination` reaches.

    The reflog is included, because a commit of the outer repository may refer to a previous HEAD.
    """
    rows = [
        line.split()
        for line in _read_git_lines(git_dir, "rev-list", "--parents", "--all", "--reflog", "--not", "--remotes")
    ]
    tips = {row[0] for row in rows} - {parent for row in rows for parent in row[1:]}
    if (shallow_path := git_dir / "shallow").exists():
        tips -= set(shallow_path.read_text().split())  # these were fetched, even if no branch reaches them
    return tuple(sorted(tip for tip in tips if not _contains_commit(destination, tip)))


def _contains_commit(git_dir: Path, commit: str) -> bool:
    existing_commits = _read_git_lines(git_dir, "rev-list", "--ignore-missing", "--no-walk", commit)
    return bool(existing_commits and _read_git_lines(git_dir, "for-each-ref", "--count=1", "--contains", commit))


def _read_git_lines(git_dir: Path, *args: str) -> list[str]:
    """Return the output lines of Git in `git_dir`, overriding the configured work tree, which may not exist."""
    return run_git(git_dir, *args, env={"GIT_DIR": str(git_dir), "GIT_WORK_TREE": str(git_dir)}).splitlines()

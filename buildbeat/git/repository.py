"""Locates the repository and queries its commits."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from buildbeat.common.errors import BadInput
from buildbeat.git.command import GitFailed, invoke_git, query_git, read_git_output, run_git, split_fields, try_git
from buildbeat.kernel.events import Change

_DIFF_COMMAND = ("diff-tree", "-r", "--no-ext-diff", "--no-textconv", "--ignore-submodules=none")


def find_root(start: Path) -> Path:
    """Return the checkout that contains `start`. Inside a Run's worktree, return the checkout that owns the Run."""
    directory = start.resolve()
    for ancestor in (directory, *directory.parents) if directory.is_dir() else ():
        if ancestor.parent.parts[-2:] == (".buildbeat", "worktrees"):
            return ancestor.parents[2]
    nearest_checkout = next(
        (ancestor for ancestor in (directory, *directory.parents) if (ancestor / ".git").exists()), directory
    )
    is_regular_checkout = directory.is_dir() and ".git" not in directory.parts and _is_owned_checkout(nearest_checkout)
    root = nearest_checkout if is_regular_checkout else _query_top_level(start, directory)
    if (root / ".git").is_file() and not (root / ".buildbeat/runtime").is_dir():
        common_directory = get_common_directory(root)
        if common_directory.name == ".git" and (common_directory.parent / ".buildbeat/runtime").is_dir():
            return common_directory.parent
    return root


def _is_owned_checkout(directory: Path) -> bool:
    """Return whether `directory` is a checkout of the current user. Git must decide whether to trust any other."""
    return (directory / ".git/HEAD").is_file() and {path.stat().st_uid for path in (directory, directory / ".git")} == {
        os.geteuid()
    }


def _query_top_level(start: Path, directory: Path) -> Path:
    process = invoke_git(directory, "rev-parse", "--show-toplevel", env={"LC_ALL": "C"})
    stderr_text = process.stderr.decode(errors="replace").strip()
    if not process.returncode:
        return Path(os.fsdecode(process.stdout).removesuffix("\n"))
    if directory.is_dir() and "not a git repository" not in stderr_text:
        raise BadInput(f"Git cannot open {start}: {stderr_text.removeprefix('fatal: ')}")
    raise BadInput(f"{start} is not inside a Git repository; change to a repository, or pass --repo")


def get_common_directory(directory: Path) -> Path:
    """Return the Git directory that all checkouts of the repository share."""
    return Path(run_git(directory, "rev-parse", "--path-format=absolute", "--git-common-dir"))


def resolve_commit(directory: Path, revision: str) -> str | None:
    """Return the id of the commit that `revision` names, or None."""
    return _parse_revision(directory, f"{revision}^{{commit}}")


def _parse_revision(directory: Path, revision: str, *options: str) -> str | None:
    """Return the output of `git rev-parse --verify`, or None if `revision` does not exist.

    Git reports a missing upstream or reflog entry, as in `main@{upstream}`, with the exit status of a fatal error.
    """
    execute_git = try_git if "@{" in revision else query_git
    return execute_git(directory, "rev-parse", "--verify", "--quiet", *options, "--end-of-options", revision)


def get_tree_id(directory: Path, commit: str) -> str:
    return run_git(directory, "rev-parse", f"{commit}^{{tree}}")


def resolve_branch(directory: Path, revision: str) -> str | None:
    """Return the local or remote branch that `revision` names, or None. HEAD names the current branch."""
    ref = _parse_revision(directory, revision, "--symbolic-full-name") or ""
    return ref.split("/", 2)[2] if ref.startswith(("refs/heads/", "refs/remotes/")) else None


def get_default_branch(directory: Path) -> str | None:
    remote = resolve_branch(directory, "origin/HEAD")
    names = [remote.partition("/")[2], remote] if remote else []
    names += ["main", "master", "trunk", query_git(directory, "config", "init.defaultBranch") or "develop"]
    return next((name for name in names if resolve_branch(directory, name)), None)


def is_ancestor(directory: Path, ancestor: str, commit: str) -> bool:
    return ancestor == commit or _query_merge_base(directory, (ancestor, commit), "--is-ancestor") is not None


def find_merge_base(directory: Path, first_commit: str, second_commit: str) -> str | None:
    return _query_merge_base(directory, (first_commit, second_commit))


def _query_merge_base(directory: Path, revisions: tuple[str, str], *options: str) -> str | None:
    """Return the output of `git merge-base`, or None if there is none or one of `revisions` does not exist."""
    try:
        return query_git(directory, "merge-base", *options, "--end-of-options", *revisions)
    except GitFailed:
        if all(resolve_commit(directory, revision) for revision in revisions):
            raise
        return None


def list_fork_points(directory: Path, heads: Collection[str], branch: str) -> list[str]:
    """Return the newest commits of `heads` that `branch` contains, locally or on a remote."""
    exclusions = ("--ignore-missing", "--not", f"--remotes=*/{branch}", "--end-of-options", branch, "--")
    commits = run_git(directory, "rev-list", "--boundary", *heads, *exclusions).split()
    return [*(commit[1:] for commit in commits if commit[0] == "-"), *(head for head in heads if head not in commits)]


def get_user_name(directory: Path) -> str | None:
    return query_git(directory, "config", "user.name")


def list_changed_paths(directory: Path, old: str, new: str) -> dict[str, str]:
    """Return the status (A, D, M or T) of each path that differs between the commits or trees `old` and `new`.

    A rename appears as a deletion and an addition.
    """
    entries = split_fields(run_git(directory, *_DIFF_COMMAND, "-z", "--no-renames", "--name-status", old, new))
    return dict(zip(entries[1::2], entries[::2], strict=True))


def list_changes(directory: Path, old: str, new: str) -> list[Change]:
    return list_changes_by_range(directory, [(old, new)])[old, new]


def list_changes_by_range(directory: Path, ranges: Collection[tuple[str, str]]) -> dict[tuple[str, str], list[Change]]:
    groups: list[list[Change]] = []
    for entry in split_fields(run_batch_diff(directory, ranges, "-z", "--no-renames", "--numstat")):
        if "\t" in entry:
            *counts, path = entry.split("\t", 2)
            groups[-1].append(Change(escape_path(path), *(None if count == "-" else int(count) for count in counts)))
        else:
            groups.append([])
    if len(groups) != len(ranges):  # Git skips a range whose newer commit does not exist
        raise GitFailed("git diff-tree failed: a commit is not in this repository")
    return dict(zip(ranges, groups, strict=True))


def run_batch_diff(directory: Path, ranges: Collection[tuple[str, str]], *options: str) -> str:
    """Return the diff of each `(old, new)` range, each preceded by the id of `new`."""
    # For anything but a full id, Git would silently use the newer commit's parent.
    if not all(re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", name) for commit_range in ranges for name in commit_range):
        raise GitFailed("git diff-tree failed: a commit is not named by its full id")
    query = "".join(f"{new} {old}\n" for old, new in ranges).encode()
    return run_git(directory, *_DIFF_COMMAND, "--stdin", "--always", *options, stdin=query) if ranges else ""


def read_patch(directory: Path, old: str, new: str) -> bytes:
    return read_git_output(directory, "diff-tree", "-r", "-p", "-M", "--no-ext-diff", "--no-textconv", old, new)


def escape_path(path: str) -> str:
    """Return `path` with bytes that are not UTF-8 escaped, so that JSON can encode it."""
    return os.fsencode(path).decode(errors="backslashreplace")

"""Computes the result of merging a commit into a branch, without modifying any checkout."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct

from buildbeat.git.command import GitFailed, invoke_git, query_git, split_fields
from buildbeat.git.repository import escape_path, get_common_directory

_OUTPUT_OPTIONS = ("--name-only", "--no-messages", "-z")
#: The merged tree, including conflict markers, and the conflicting paths, or None if the merge is clean.
MergeResult = tuple[str, tuple[str, ...] | None]


class MergeCheck(Struct, frozen=True):
    #: `present` means that the merge would change nothing.
    result: Literal["clean", "conflicts", "present", "unknown"]
    conflicts: tuple[str, ...] = ()


def check_merges(root: Path, target: str, commits: Sequence[str]) -> dict[str, MergeCheck]:
    """Return the result of merging each of `commits` into `target`.

    A commit is omitted if it or `target` does not exist, or if Git is older than 2.38.
    """
    results = _merge_batch(root, target, commits) if len(commits) > 1 else {}
    for commit in set(commits) - results.keys():
        with suppress(GitFailed):
            results[commit] = merge_tree(root, target, commit)
    target_tree = None
    if any(conflicts is None for _, conflicts in results.values()):
        target_tree = query_git(root, "rev-parse", "--verify", "--end-of-options", f"{target}^{{tree}}")
    checks = {}
    for commit, (tree, conflicts) in results.items():
        if conflicts is not None:
            checks[commit] = MergeCheck("conflicts", conflicts)
        else:
            checks[commit] = MergeCheck("present" if tree == target_tree else "clean")
    return checks


def merge_tree(root: Path, ours: str, theirs: str) -> MergeResult:
    process = invoke_git(root, "merge-tree", "--write-tree", *_OUTPUT_OPTIONS, "--", ours, theirs)
    if process.returncode not in (0, 1) or not process.stdout:
        raise GitFailed(f"git merge-tree failed (requires Git 2.38): {process.stderr.decode(errors='replace').strip()}")
    return _parse_merge_result(process.stdout, is_clean=not process.returncode)


def _merge_batch(root: Path, target: str, commits: Sequence[str]) -> dict[str, MergeResult]:
    """Merge `commits` into `target` in one process, up to the first that Git cannot attempt (all, before 2.39).

    The merged trees are written to a temporary object directory, because thousands of loose objects would trigger `git
    gc` at each commit.
    """
    from tempfile import TemporaryDirectory

    query = os.fsencode("".join(f"{target} {commit}\n" for commit in commits))
    with TemporaryDirectory() as object_directory:
        Path(object_directory, "info").mkdir()
        Path(object_directory, "info/alternates").write_bytes(os.fsencode(get_common_directory(root) / "objects"))
        process = invoke_git(
            root, "merge-tree", "--stdin", *_OUTPUT_OPTIONS, stdin=query, env={"GIT_OBJECT_DIRECTORY": object_directory}
        )
    outputs = process.stdout.split(b"\0\0")[:-1]
    return {
        commit: _parse_merge_result(output[2:], is_clean=output[:1] == b"1")
        for commit, output in zip(commits, outputs, strict=False)
    }


def _parse_merge_result(output: bytes, *, is_clean: bool) -> MergeResult:
    tree, *paths = split_fields(os.fsdecode(output))
    return tree, None if is_clean else tuple(map(escape_path, paths))

"""Keeps symbolic links that only make sense on this machine out of a candidate.

A link that leaves the repository is broken in every other clone. A link at the path of an ignored directory makes Git
delete that directory on merge, and `node_modules/` in `.gitignore` does not match a link.
"""

import os
from collections.abc import Collection
from pathlib import Path

from buildbeat.git.command import run_git, split_fields
from buildbeat.git.rewrite import LINK_MODE, drop_links_from_history
from buildbeat.git.status import WorktreeStatus
from buildbeat.git.worktree.worktree import Worktree
from buildbeat.kernel.scope import format_list
from buildbeat.runner.attempt.context import AttemptContext


def remove_unsafe_links(context: AttemptContext, status: WorktreeStatus) -> tuple[WorktreeStatus, list[str]]:
    """Remove unsafe links from the worktree, the index and the step's commits. Return its status and flags."""
    worktree, state = context.worktree, context.state
    committed_links = _list_committed_links(worktree, state.head, status.head, state.target)
    uncommitted_links = {
        (path, os.readlink(worktree.path / path))  # noqa: PTH115 - Path.readlink normalizes the target
        for path in status.paths
        if (worktree.path / path).is_symlink()
    }
    links = committed_links | (uncommitted_links - _list_merged_links(worktree, uncommitted_links))
    ignored_directories = _list_ignored_directories(worktree, {path for path, _ in links})
    unsafe_links = {
        (path, target) for path, target in links if path in ignored_directories or _is_external(path, target)
    }
    if not unsafe_links:
        return status, []
    if unsafe_links & committed_links:
        exclusions = _build_exclusions(state.head, state.target)
        worktree.attach_head(
            drop_links_from_history(worktree, status.head, exclusions, unsafe_links, fallback=state.head)
        )
    paths = sorted({path for path, _ in unsafe_links})
    for path, target in unsafe_links:
        if (worktree.path / path).is_symlink() and os.readlink(worktree.path / path) == target:  # noqa: PTH115
            (worktree.path / path).unlink()
            worktree.run_git("reset", "--quiet", "HEAD", "--", path)
            if worktree.run_git("ls-files", "--", path) == path:
                worktree.run_git("checkout-index", "--index", "--", path)
    external_paths = [path for path in paths if path not in ignored_directories]
    flag = f"links that leave the repository were not committed: {format_list(external_paths)}"
    return worktree.read_status(), [flag] if external_paths else []


def _build_exclusions(previous_head: str, target: str | None) -> list[str]:
    """Return the `rev-list` arguments that exclude earlier candidates and the target's commits."""
    branches = [f"refs/heads/{target}", f"refs/remotes/{target}", f"--remotes=*/{target}"] if target else []
    return ["--ignore-missing", "--not", previous_head, *branches]


def _list_committed_links(worktree: Worktree, old_head: str, new_head: str, target: str | None) -> set[tuple[str, str]]:
    """Return the path and target of each link that a commit of this step adds or changes."""
    if old_head == new_head:
        return set()
    commits = run_git(worktree.root, "rev-list", new_head, *_build_exclusions(old_head, target))
    options = ("--stdin", "-r", "-c", "-z", "--raw", "--no-renames", "--no-commit-id")
    entries = (
        split_fields(run_git(worktree.root, "diff-tree", *options, stdin=f"{commits}\n".encode())) if commits else []
    )
    links = set()
    for header, path in zip(entries[::2], entries[1::2], strict=True):
        parent_count, columns = header.count(":"), header.lstrip(":").split()
        if columns[parent_count] == LINK_MODE:
            links.add((path, run_git(worktree.root, "cat-file", "blob", columns[-2])))
    return links


def _list_merged_links(worktree: Worktree, links: Collection[tuple[str, str]]) -> set[tuple[str, str]]:
    """Return those of `links` that an unfinished merge brings in."""
    heads = worktree.list_merge_heads() if links else []
    return {
        link for link in links for head in heads if worktree.try_git("cat-file", "blob", f"{head}:{link[0]}") == link[1]
    }


def _list_ignored_directories(worktree: Worktree, paths: Collection[str]) -> set[str]:
    """Return those of `paths` that are ignored directories in the main checkout."""
    root = worktree.root
    directories = [path for path in paths if _is_real_directory(root / path)]
    options = ("-z", "--others", "--ignored", "--exclude-standard", "--directory")
    ignored = split_fields(run_git(root, "ls-files", *options, "--", *directories)) if directories else []
    return {path for path in directories if f"{path}/" in ignored}


def _is_real_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _is_external(path: str, target: str) -> bool:
    resolved = Path(os.path.normpath(Path(path).parent / target))
    return resolved.is_absolute() or resolved.parts[:1] == ("..",)

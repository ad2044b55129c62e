"""Rewrites a worker's commits to remove given symbolic links."""

import os
from collections.abc import Collection, Sequence

from buildbeat.git.command import split_fields
from buildbeat.git.worktree.worktree import Worktree

LINK_MODE = "120000"


def drop_links_from_history(
    worktree: Worktree, head: str, exclusions: Sequence[str], links: Collection[tuple[str, str]], *, fallback: str
) -> str:
    """Return the commit that replaces `head`. `exclusions` are `rev-list` arguments for commits to leave unchanged.

    `links` contains pairs of path and target. A file that such a link replaced is restored from the commit `fallback`.
    """
    replacements: dict[str, str] = {}
    for line in worktree.run_git("rev-list", "--reverse", "--topo-order", "--parents", head, *exclusions).splitlines():
        commit, *parents = line.split()
        new_parents = [replacements.get(parent, parent) for parent in parents]
        tree = _build_tree_without_links(worktree, commit, links, fallback)
        if new_parents != parents or tree != worktree.get_tree_id(commit):
            replacements[commit] = _copy_commit(worktree, commit, tree, new_parents)
    return replacements.get(head, head)


def _build_tree_without_links(
    worktree: Worktree, commit: str, links: Collection[tuple[str, str]], fallback: str
) -> str:
    environment = {"GIT_INDEX_FILE": str(worktree.metadata_directory / "rewrite-index")}
    worktree.run_git("read-tree", commit, env=environment)
    for entry in split_fields(worktree.run_git("ls-tree", "-z", commit, "--", *(path for path, _ in links))):
        header, _, path = entry.partition("\t")
        mode, _, blob = header.split()
        if mode == LINK_MODE and (path, worktree.run_git("cat-file", "blob", blob)) in links:
            worktree.run_git("update-index", "--force-remove", "--", path, env=environment)
            original = worktree.run_git("ls-tree", "-r", "-z", fallback, "--", path)
            worktree.run_git("update-index", "-z", "--index-info", stdin=os.fsencode(original), env=environment)
    return worktree.run_git("write-tree", env=environment)


def _copy_commit(worktree: Worktree, commit: str, tree: str, parents: Sequence[str]) -> str:
    """Copy `commit` with a new `tree` and `parents`, preserving its identities, message and whether it is signed."""
    variable_names = [f"GIT_{role}_{field}" for role in ("AUTHOR", "COMMITTER") for field in ("NAME", "EMAIL", "DATE")]
    options = ("-1", "--no-commit-header", "--date=raw", "--format=%an%n%ae%n%ad%n%cn%n%ce%n%cd")
    identities = worktree.run_git("rev-list", *options, commit).split("\n")
    headers, _, message = worktree.run_git("cat-file", "commit", commit).partition("\n\n")
    signing_option = "--gpg-sign" if "\ngpgsig" in headers else "--no-gpg-sign"
    return worktree.run_git(
        *("commit-tree", signing_option, *(argument for parent in parents for argument in ("-p", parent)), tree),
        stdin=os.fsencode(f"{message}\n"),
        env=dict(zip(variable_names, identities, strict=True)),
    )

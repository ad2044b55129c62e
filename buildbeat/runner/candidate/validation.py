"""Validates a tree that is to become the candidate, whether a worker or the user created it."""

from pathlib import Path

from msgspec import Struct

from buildbeat.git.refs import read_branches
from buildbeat.git.repository import is_ancestor, list_changed_paths, list_fork_points
from buildbeat.git.worktree.worktree import Worktree
from buildbeat.kernel import scope
from buildbeat.kernel.run.state import RunState


class TreeValidation(Struct, frozen=True):
    base: str
    #: The paths that differ from `base`, with Git's status letter: A, D, M or T.
    changed: dict[str, str]
    #: The paths that differ from the last candidate.
    new: dict[str, str]
    out_of_scope: list[str]
    #: Files in which a merge left its conflict markers.
    conflicts: list[str]


def validate_tree(worktree: Worktree, state: RunState, tree: str, *heads: str) -> TreeValidation:
    """Compare `tree` with the base and the last candidate. `heads` are the commits that it will descend from."""
    root = worktree.root
    base = _find_base(worktree, state, heads)
    changed = list_changed_paths(root, base, tree)
    new_changes = changed if state.head == base else list_changed_paths(root, state.head, tree)
    if base != state.base:
        target_changes = list_changed_paths(root, state.base, base)
        new_changes = {
            path: status for path, status in new_changes.items() if path in changed or path not in target_changes
        }
    out_of_scope_paths = scope.filter_out_of_scope(state.rules, state.work, changed)
    if out_of_scope_paths and state.created.head:  # changes that the user submitted for review are not a worker's
        worker_changes = list_changed_paths(root, state.created.head, tree)
        out_of_scope_paths = [path for path in out_of_scope_paths if path in worker_changes]
    may_have_conflicts = len(heads) > 1 or base != state.created.base or state.created.cause
    return TreeValidation(
        base,
        changed,
        new_changes,
        out_of_scope_paths,
        worktree.list_conflicted_paths(base, tree) if may_have_conflicts else [],
    )


def list_submodule_flags(worktree: Worktree, validation: TreeValidation) -> list[str]:
    if unpublished_paths := [path for path in validation.new if worktree.is_unpublished_module(path)]:
        return [f"submodules point at commits that no remote is known to have: {scope.format_list(unpublished_paths)}"]
    return []


def _find_base(worktree: Worktree, state: RunState, heads: tuple[str, ...]) -> str:
    """Return the Run's base, or the newer commit of the target that a rebase or merge brought into `heads`.

    Measured from the old base, the target's own commits would count as changes, and undoing them as none.
    """
    root, base, target = worktree.root, state.base, state.target
    new_heads = set(heads) - {state.head}
    for fork_point in list_fork_points(root, new_heads, target) if target and new_heads else ():
        if (
            fork_point != base
            and is_ancestor(root, base, fork_point)
            and _is_on_target(root, target or "", fork_point)
            and not (state.candidate and is_ancestor(root, state.head, fork_point))
        ):
            base = fork_point
    return base


def _is_on_target(root: Path, target: str, commit: str) -> bool:
    """Ignore other remotes: a fork's branch of the same name is not `target`, so its commits count as changes."""
    tips = (*read_branches(root, [target]).get_tips(target), f"refs/remotes/origin/{target}")
    return any(is_ancestor(root, commit, tip) for tip in tips)

"""Maps a Run's target to branches. The printed merge command and merge detection share this, so that they agree."""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from buildbeat.common.errors import Hint
from buildbeat.git.command import run_git
from buildbeat.git.refs import Branches, list_worktrees, read_branches
from buildbeat.git.repository import get_default_branch, resolve_commit

_RUN_BRANCH_PREFIX = "run/"


def find_containing_branch(root: Path, revision: str) -> str | None:
    """Return the default branch if it contains `revision`, otherwise the only branch that does, otherwise None.

    This is the target of a Run that starts on a detached HEAD.
    """
    if not (commit := resolve_commit(root, revision)):
        return None
    listing = run_git(root, "for-each-ref", "--format=%(refname:lstrip=2)", f"--contains={commit}", "refs/heads")
    names = [name for name in listing.split() if not name.startswith(_RUN_BRANCH_PREFIX)]
    if (default_branch := get_default_branch(root)) in names:
        return default_branch
    return names[0] if len(names) == 1 else None


class MergeTargets:
    """Resolves `targets` with one lazy Git query. A target is None if the Run recorded none."""

    def __init__(self, root: Path, targets: Collection[str | None]) -> None:
        self._root = root
        self._targets = set(targets)

    def get_tips(self, branch: str) -> tuple[str, ...]:
        return self._branches.get_tips(branch)

    def list_branches(self, target: str | None) -> list[str]:
        """Return the branches on which a merge delivers to `target`. The printed command merges into the first."""
        branches = self._branches
        if target and branches.get_tips(target):
            local_name = self._get_local_name(target)
            return (
                [local_name, target]
                if local_name != target and f"refs/heads/{local_name}" in branches.commits
                else [target]
            )
        current = [branches.current] if branches.current and not branches.current.startswith(_RUN_BRANCH_PREFIX) else []
        default = [self._default_branch] if self._default_branch else []
        if target:  # renamed or deleted
            return default or current
        return list(dict.fromkeys([*current, *default]))

    def get_destination(self, target: str | None) -> str:
        """Return the local branch to merge into, which may not exist yet."""
        return self._get_local_name(next(iter(self.list_branches(target)), "main"))

    def create_commands(self, target: str | None, arguments: tuple[str, ...], reason: str) -> list[Hint]:
        """Return the commands that run `git arguments` on the destination of `target`, regardless of HEAD."""
        branch = self.get_destination(target)
        commits = self._branches.commits
        command = Hint(("git", *arguments), reason)
        if branch == self._branches.current:
            return [command]
        if checkout := self._checkout_paths.get(f"refs/heads/{branch}"):
            if checkout.is_dir():
                return [Hint(("git", "-C", str(checkout), *arguments), reason)]
            return [Hint(("git", "switch", "--ignore-other-worktrees", branch), reason), command]
        if f"refs/heads/{branch}" in commits:
            return [Hint(("git", "switch", branch), reason), command]
        start_points = [name for name in (target, f"origin/{branch}") if name and f"refs/remotes/{name}" in commits][:1]
        return [Hint(("git", "switch", "--create", branch, *start_points), reason), command]

    def _get_local_name(self, branch: str) -> str:
        """Return the local name of `branch`, such as `main` for the remote-tracking branch `origin/main`."""
        commits = self._branches.commits
        is_remote = f"refs/heads/{branch}" not in commits and f"refs/remotes/{branch}" in commits
        return branch.partition("/")[2] if is_remote else branch

    @cached_property
    def _branches(self) -> Branches:
        names = self._targets | {target.partition("/")[2] for target in self._targets if target}
        branches = read_branches(self._root, names)
        if all(target and branches.get_tips(target) for target in self._targets):
            return branches
        return read_branches(self._root, names | {self._default_branch})

    @cached_property
    def _default_branch(self) -> str | None:
        return get_default_branch(self._root)

    @cached_property
    def _checkout_paths(self) -> dict[str | None, Path]:
        return {checkout.branch: path for path, checkout in list_worktrees(self._root).items()}

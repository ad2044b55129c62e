"""Lists refs and worktrees with one Git command per listing."""

from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from buildbeat.git.command import query_git, run_git


class Branches(Struct, frozen=True):
    #: The commit of each local and remote branch, by full ref name.
    commits: dict[str, str]
    upstreams: dict[str, str]
    current: str | None

    def get_tips(self, name: str) -> tuple[str, ...]:
        """Return the commits of the branch `name` and of its upstream. In a new clone, only origin's may exist."""
        ref_names = (f"refs/heads/{name}", f"refs/remotes/{name}", f"refs/remotes/origin/{name}")
        ref = next((ref for ref in ref_names if ref in self.commits), "")
        return tuple(
            sorted({self.commits[tip_ref] for tip_ref in (ref, self.upstreams.get(ref)) if tip_ref in self.commits})
        )


class WorktreeRecord(Struct, frozen=True):
    head: str
    #: The full name of the branch that is checked out.
    branch: str | None
    locked: bool


def read_branches(root: Path, names: Iterable[str | None]) -> Branches:
    """Return the branches in `names`, the current branch and all remote branches.

    Listing every local branch would read one file per Run.
    """
    current = (query_git(root, "symbolic-ref", "--quiet", "HEAD") or "").removeprefix("refs/heads/") or None
    local_refs = (f"refs/heads/{name}" for name in {*names, current} if name)
    listing = run_git(
        root, "for-each-ref", "--format=%(refname) %(objectname) %(upstream)", "refs/remotes", *local_refs
    )
    rows = [line.split(" ") for line in listing.split("\n") if line]
    commits = {row[0]: row[1] for row in rows}
    upstreams = {row[0]: row[2] for row in rows if row[2]}
    if missing_upstreams := set(upstreams.values()) - commits.keys():
        commits |= list_refs(root, *missing_upstreams)
    return Branches(commits, upstreams, current)


def list_refs(root: Path, *prefixes: str) -> dict[str, str]:
    listing = run_git(root, "for-each-ref", "--format=%(refname) %(objectname)", *prefixes)
    return {ref: commit for ref, _, commit in (line.partition(" ") for line in listing.split("\n") if line)}


def list_worktrees(root: Path) -> dict[Path, WorktreeRecord]:
    """Return every registered worktree by path, including the main checkout."""
    blocks = run_git(root, "worktree", "list", "--porcelain").strip().split("\n\n")
    rows = ({key: value for key, _, value in (line.partition(" ") for line in block.split("\n"))} for block in blocks)
    return {
        Path(row["worktree"]): WorktreeRecord(row.get("HEAD", ""), row.get("branch"), "locked" in row) for row in rows
    }


def filter_run_only_commits(root: Path, commits: Iterable[str]) -> set[str]:
    """Return the `commits` and their ancestors that no tag, remote branch or branch outside `run/` reaches."""
    exclusions = ("--not", "--exclude=run/*", "--branches", "--tags", "--remotes")
    return set(
        run_git(
            root, "rev-list", "--stdin", *exclusions, stdin="".join(f"{commit}\n" for commit in commits).encode()
        ).split()
    )

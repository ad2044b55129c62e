"""Finds a target branch's tips, and the trial merges of a candidate into them. No checkout or ref is modified."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from buildbeat.git.command import GitFailed, invoke_git, query_git, run_git, try_git
from buildbeat.git.merge.target_branches import MergeTargets
from buildbeat.git.merge.trial import merge_tree
from buildbeat.git.repository import get_tree_id

#: The records that buildbeat writes. Other files under `delivery/` may be the project's source code.
_RECORD_GLOBS = ("delivery/work/**", "delivery/observe/**", "delivery/*.md", "delivery/*.jsonl")


class TargetTip(Struct, frozen=True):
    #: The short ref name, such as `main` or `origin/main`.
    ref: str
    commit: str


class TrialMerge(Struct, frozen=True):
    candidate: str
    tip: TargetTip
    #: Contains conflict markers if `conflicts` is not None.
    tree: str
    #: The conflicting paths; None if the merge is clean.
    conflicts: tuple[str, ...] | None


def find_target_tips(root: Path, target: str, remote: str | None = None) -> tuple[TargetTip, ...]:
    """Return the newer of `target` and its counterpart on the remote, or both, local first, if they have diverged.

    `remote` defaults to the branch's upstream remote, then to `origin`. The result is empty if `target` does not exist.
    """
    return _select_tips(root, _list_refs(root, target), target, remote)


def find_destination_tips(root: Path, target: str | None) -> tuple[TargetTip, ...]:
    """Return the tips of the branch that the printed merge command of a Run with `target` merges into."""
    rows = _list_refs(root, target) if target else {}
    if target and f"refs/heads/{target}" in rows:
        return _select_tips(root, rows, target, None)
    remote = target.partition("/")[0] if target and f"refs/remotes/{target}" in rows else None
    return find_target_tips(root, MergeTargets(root, [target]).get_destination(target), remote)


def _list_refs(root: Path, branch: str) -> dict[str, list[str]]:
    """Return the commit and the upstream remote of each ref that `branch` may name, by full ref name."""
    patterns = (f"refs/heads/{branch}", f"refs/remotes/{branch}", f"refs/remotes/*/{branch}")
    listing = run_git(root, "for-each-ref", "--format=%(refname) %(objectname) %(upstream:remotename)", *patterns)
    return {ref: values for ref, *values in (line.split(" ", 2) for line in listing.split("\n") if line)}


def _select_tips(root: Path, rows: dict[str, list[str]], target: str, remote: str | None) -> tuple[TargetTip, ...]:
    local_ref, remote_prefix = f"refs/heads/{target}", "refs/remotes/"
    if local_ref not in rows and remote_prefix + target in rows:
        return (TargetTip(target, rows[remote_prefix + target][0]),)
    local_commit, upstream_remote = rows.get(local_ref, ("", ""))
    remote_name = f"{remote or upstream_remote or 'origin'}/{target}"
    remote_commit = rows.get(remote_prefix + remote_name, ("", ""))[0]
    local_tip, remote_tip = TargetTip(target, local_commit), TargetTip(remote_name, remote_commit)
    if remote_commit in ("", local_commit):
        return (local_tip,) if local_commit else ()
    if not local_commit:
        return (remote_tip,)
    newest_commits = run_git(root, "merge-base", "--independent", local_commit, remote_commit).split()
    # A remote tip that is in the branch's reflog was replaced locally by an amend or a rebase.
    if (
        len(newest_commits) > 1
        and query_git(root, "merge-base", "--fork-point", local_ref, remote_commit) == remote_commit
    ):
        return (local_tip,)
    return tuple(tip for tip in (local_tip, remote_tip) if tip.commit in newest_commits)


def has_advanced(root: Path, base: str, tip: str, backlog: str) -> bool:
    """Return whether `tip` has changed any file other than records since its merge base with `base`."""
    return base != tip and _has_diff(root, f"{base}...{tip}", _get_record_pathspecs(backlog, "exclude"))


def is_equivalent(root: Path, first_commit: str, second_commit: str, backlog: str) -> bool:
    """Return whether `first_commit` and `second_commit` are equal except for records."""
    pathspecs = _get_record_pathspecs(backlog, "exclude")
    return first_commit == second_commit or not _has_diff(root, f"{first_commit}..{second_commit}", pathspecs)


def find_trial_merges(
    root: Path, base: str, candidate: str, tips: Sequence[TargetTip], backlog: str
) -> list[TrialMerge]:
    """Return the merges into `tips` that conflict or that the candidate's own checks do not cover.

    The result is empty if a tip already has the candidate's changes.
    """
    merges = []
    for tip in (tip for tip in tips if tip.commit != base):
        is_advanced = has_advanced(root, base, tip.commit, backlog)
        if not is_advanced and not _has_diff(root, f"{base}..{candidate}", _get_record_pathspecs(backlog)):
            continue
        merge = create_trial_merge(root, candidate, tip)
        if merge.conflicts is None and merge.tree == get_tree_id(root, tip.commit):
            return []
        if is_advanced or merge.conflicts is not None:
            merges.append(merge)
    return merges


def create_trial_merge(root: Path, candidate: str, tip: TargetTip) -> TrialMerge:
    return TrialMerge(candidate, tip, *merge_tree(root, candidate, tip.commit))


def commit_trial_merge(root: Path, merge: TrialMerge) -> str:
    """Create the merge commit, with conflict markers if there are any, and return its id."""
    from buildbeat.git.worktree.worktree import get_fallback_identity

    identity = {} if try_git(root, "var", "GIT_COMMITTER_IDENT") else get_fallback_identity()
    parents = ("-p", merge.candidate, "-p", merge.tip.commit)
    return run_git(root, "commit-tree", *parents, "-m", f"Merge {merge.tip.ref}", merge.tree, env=identity)


def _get_record_pathspecs(backlog: str, magic: str = "top") -> list[str]:
    pathspecs = [f":({magic},glob){pattern}" for pattern in _RECORD_GLOBS]
    # Git rejects a pathspec outside the repository.
    return pathspecs if backlog.startswith("../") else [*pathspecs, f":({magic},literal){backlog}"]


def _has_diff(root: Path, revision_range: str, pathspecs: Sequence[str]) -> bool:
    options = ("--quiet", "--no-ext-diff", "--no-textconv", "--no-renames", "--ignore-submodules=none")
    process = invoke_git(root, "--no-literal-pathspecs", "diff", *options, revision_range, "--", *pathspecs)
    if process.returncode not in (0, 1):
        raise GitFailed(f"git diff failed: {process.stderr.decode(errors='replace').strip()}")
    return process.returncode == 1

"""Plans which worktrees and refs of Runs can be removed without losing a commit. Planning modifies nothing."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from buildbeat.common.errors import BuildbeatError, Hint, create_hint
from buildbeat.git import refs
from buildbeat.git.command import GitFailed
from buildbeat.git.repository import is_ancestor
from buildbeat.git.worktree import submodules
from buildbeat.git.worktree.worktree import Worktree
from buildbeat.kernel.scope import format_list
from buildbeat.runner.workspace.user_files import list_user_files
from buildbeat.store.cache import compute_stamp, get_cached
from buildbeat.store.layout import Repo, get_run_branch
from buildbeat.store.locks import get_npm_lock_path, has_active_runner
from buildbeat.store.runs.history import list_directory
from buildbeat.store.runs.merges import MergeClaim, find_merges
from buildbeat.store.runs.run_record import read_record
from buildbeat.store.runs.summary import RunSummary

ItemKind = Literal["record", "worktree", "branch", "ref", "lock"]
_BRANCH_PREFIX = f"refs/heads/{get_run_branch('')}"
_BACKUP_PREFIX = "refs/buildbeat/"
_CACHE_NAME = "records-1"


class CleanupItem(Struct, frozen=True):
    run: str
    kind: ItemKind
    #: A path relative to the repository, or a ref's full name.
    name: str
    action: Literal["write", "remove", "keep"]
    why: str
    commit: str | None = None
    hints: tuple[Hint, ...] = ()


class _RunResources(Struct):
    """One Run's worktree, branch and backup refs."""

    #: The worktree's path, if the directory exists or Git has a record of it.
    path: Path | None = None
    checkout: refs.WorktreeRecord | None = None
    #: Other worktrees of the repository that are nested in this one.
    nested: list[Path] = field(default_factory=list)
    refs: dict[str, str] = field(default_factory=dict)

    @property
    def commits(self) -> list[str]:
        head = self.checkout.head if self.checkout else ""
        return [*self.refs.values(), *([head] if head.strip("0") else [])]


def plan_cleanup(
    repo: Repo, runs: Sequence[RunSummary], *, force: bool = False, uncached: bool = False
) -> list[CleanupItem]:
    """Return an action for each worktree and ref that does not belong to an open Run.

    `force` discards uncommitted files, but never a commit. `uncached` is for the check just before a removal: it
    inspects only `runs`, and reads their run-records again.
    """
    checkouts = refs.list_worktrees(repo.root)
    runs_by_id = {run.id: run for run in runs}
    resources = _collect_resources(repo, checkouts, runs_by_id.keys() if uncached else None)
    finished_runs = [run for run in runs if not run.is_open and run.status != "DAMAGED"]
    runs_with_resources = [run for run in finished_runs if run.id in resources]
    commits = [(run, commit) for run in runs_with_resources for commit in resources[run.id].commits]
    removable_commits = _find_removable_commits(repo, commits)
    record_validity = _validate_records(repo, [run for run in runs_with_resources if run.compacted], uncached=uncached)
    npm_lock_names = set(list_directory(get_npm_lock_path(repo, "").parent))
    paths_by_branch = defaultdict[str | None, list[Path]](list)
    for path, checkout in checkouts.items():
        paths_by_branch[checkout.branch].append(path)

    plan: list[CleanupItem] = []
    for run in finished_runs:
        if f"{run.id}.lock" in npm_lock_names:
            plan.append(_create_npm_lock_item(repo, run.id))
            continue
        if not run.compacted:
            reason = "the Run ended without its run-record"
            plan.append(CleanupItem(run.id, "record", _get_record_name(repo, run), "write", reason))
        if not record_validity.get(run.id, True):
            reason = f"{_get_record_name(repo, run)} is missing or damaged; restore it from Git"
            plan += _keep_resources(repo, run.id, resources[run.id], reason)
        elif run.id in resources:
            plan += _plan_finished_run(
                repo, run.id, resources[run.id], removable_commits[run.id], paths_by_branch, force
            )
    for run_id, run_resources in sorted(resources.items()):
        summary = runs_by_id.get(run_id)
        if summary is None and not has_active_runner(repo, run_id):
            plan += _plan_orphan(repo, run_id, run_resources)
        elif summary and summary.status == "DAMAGED":
            repair_hint = create_hint("repair", "--run", run_id, why="continue from the last valid event")
            hints = [repair_hint] if summary.has_ledger else []
            plan += _keep_resources(repo, run_id, run_resources, summary.reason or "its record is damaged", *hints)
    return plan


def _collect_resources(
    repo: Repo, checkouts: dict[Path, refs.WorktreeRecord], run_ids: Collection[str] | None
) -> dict[str, _RunResources]:
    """Return the resources of the Runs in `run_ids`, or of all Runs if it is None."""
    paths = [repo.worktrees / name for name in list_directory(repo.worktrees) if (repo.worktrees / name).is_dir()]
    paths += [path for path in checkouts if path.parent == repo.worktrees]
    resources = {
        path.name: _RunResources(path, checkouts.get(path)) for path in paths if run_ids is None or path.name in run_ids
    }
    for path in checkouts:
        if repo.worktrees in path.parent.parents:
            outer_run = path.relative_to(repo.worktrees).parts[0]
            if outer_run in resources:
                resources[outer_run].nested.append(path)
    prefixes = (prefix + run for prefix in (_BRANCH_PREFIX, _BACKUP_PREFIX) for run in run_ids or [""])
    for ref, commit in refs.list_refs(repo.root, *prefixes).items():
        run = ref.removeprefix(_BRANCH_PREFIX).removeprefix(_BACKUP_PREFIX).partition("/")[0]
        resources.setdefault(run, _RunResources()).refs[ref] = commit
    return resources


def _find_removable_commits(repo: Repo, commits: list[tuple[RunSummary, str]]) -> dict[str, dict[str, str]]:
    """Return, by Run and commit, the reason why a ref to that commit can be removed.

    The refs of other Runs do not count as copies, because both could be removed together.
    """
    claims = [(run.id, MergeClaim(run.target, run.base or "", commit)) for run, commit in commits]
    merges = find_merges(repo, (claim for _, claim in claims))
    unmerged_commits = (claim.commit for _, claim in claims if claim not in merges)
    run_only_commits = refs.filter_run_only_commits(repo.root, unmerged_commits)
    reasons = defaultdict[str, dict[str, str]](dict)
    for run, claim in claims:
        if claim in merges:
            reasons[run][claim.commit] = f"it is merged into {merges[claim].target}"
        elif claim.commit not in run_only_commits:
            reasons[run][claim.commit] = "another branch or a tag contains its commits"
    return reasons


def _validate_records(repo: Repo, runs: list[RunSummary], *, uncached: bool) -> dict[str, bool]:
    """Return whether the run-record of each of `runs` is readable. A removal passes `uncached` to bypass the cache."""
    works = {run.id: run.work for run in runs}

    def is_record_valid(run: str) -> bool:
        try:
            read_record(repo, repo.get_run_record_path(works[run], run))
        except (BuildbeatError, OSError):
            return False
        return True

    if uncached:
        return {run: is_record_valid(run) for run in works}
    directory = str(repo.works)
    stamps = {run: compute_stamp([f"{directory}/{work}/runs/{run}/run-record.json"]) for run, work in works.items()}
    return get_cached(repo, _CACHE_NAME, bool, stamps, is_record_valid, bool)


def _get_record_name(repo: Repo, run: RunSummary) -> str:
    return repo.get_relative_path(repo.get_run_record_path(run.work, run.id))


def _create_npm_lock_item(repo: Repo, run: str) -> CleanupItem:
    lock_path = get_npm_lock_path(repo, run)
    removal_hint = Hint(("rm", "-r", str(lock_path)), "only if the npm tool is no longer running")
    reason = "the npm tool has locked this Run"
    return CleanupItem(run, "lock", repo.get_relative_path(lock_path), "keep", reason, hints=(removal_hint,))


def _plan_finished_run(
    repo: Repo,
    run: str,
    resources: _RunResources,
    removable_commits: dict[str, str],
    paths_by_branch: dict[str | None, list[Path]],
    force: bool,
) -> Iterator[CleanupItem]:
    worktree_item = None
    if resources.path:
        worktree_item = _plan_worktree(repo, run, resources.path, resources, removable_commits, force)
        yield worktree_item
    for ref, commit in resources.refs.items():
        kind = _get_ref_kind(ref)
        dependent_paths = [path for path in paths_by_branch.get(ref, ()) if path != resources.path]
        if resources.path and worktree_item and worktree_item.action == "keep" and ref == _BRANCH_PREFIX + run:
            dependent_paths.append(resources.path)
        if dependent_paths:
            reason = f"the worktree {repo.get_relative_path(dependent_paths[-1])} uses it"
            yield CleanupItem(run, kind, ref, "keep", reason, commit)
        elif commit in removable_commits:
            yield CleanupItem(run, kind, ref, "remove", removable_commits[commit], commit)
        else:
            reason = "it has unmerged commits that no other branch or tag contains"
            hints = () if worktree_item else _suggest_ref_deletion(repo, ref)
            yield CleanupItem(run, kind, ref, "keep", reason, commit, hints)


def _plan_worktree(
    repo: Repo, run: str, path: Path, resources: _RunResources, removable_commits: dict[str, str], force: bool
) -> CleanupItem:
    def keep_worktree(reason: str, *hints: Hint) -> CleanupItem:
        return CleanupItem(run, "worktree", repo.get_relative_path(path), "keep", reason, hints=hints)

    if resources.checkout is None:
        relink_hint = create_hint("gc", "--apply", why="relink it, if the repository was moved or copied")
        return keep_worktree("Git has no record of a worktree here", relink_hint)
    if resources.checkout.locked:
        return keep_worktree("it is locked", _create_git_hint(repo, "to allow its removal", "worktree", "unlock", path))
    if resources.nested:
        removal_hints = (
            _create_git_hint(repo, "if it is no longer needed", "worktree", "remove", nested_path)
            for nested_path in resources.nested
        )
        return keep_worktree("it contains another worktree", *removal_hints)
    head = resources.checkout.head
    tip = resources.refs.get(_BRANCH_PREFIX + run)
    if head in resources.commits and head not in removable_commits and not (tip and is_ancestor(repo.root, head, tip)):
        branch_hint = _create_git_hint(repo, "save them on a branch", "branch", f"kept/{run}-{head[:7]}", head)
        return keep_worktree("its HEAD has unmerged commits that no branch or tag contains", branch_hint)
    worktree = Worktree(repo.root, path, get_run_branch(run))
    try:
        contents = submodules.read_worktree_contents(repo.root, path)
        skipped_paths = worktree.list_unexpected_skip_flags() if path.exists() else []
    except GitFailed as error:
        return keep_worktree(str(error))
    if contents.unreachable_commits:
        fetch_hints = _suggest_fetches(run, contents.unreachable_commits)
        return keep_worktree("a nested repository has the only copy of some commits", *fetch_hints)
    uncommitted_paths = [*contents.uncommitted, *(name for name in skipped_paths if (path / name).exists())]
    uncommitted_paths += list_user_files(repo, run, worktree, contents.ignored)
    if uncommitted_paths and not force:
        force_hint = create_hint("gc", "--apply", "--force", why="discard the uncommitted files of every finished Run")
        return keep_worktree(f"it has uncommitted files: {format_list(uncommitted_paths)}", force_hint)
    reason = (
        f"--force discards {format_list(uncommitted_paths)}" if uncommitted_paths else "it has no uncommitted files"
    )
    return CleanupItem(run, "worktree", repo.get_relative_path(path), "remove", reason, head)


def _suggest_fetches(run: str, modules: Sequence[submodules.UnreachableCommits]) -> Iterator[Hint]:
    for module in modules:
        refspecs = (f"{tip}:refs/heads/kept/{run}-{tip[:7]}" for tip in module.tips)
        # Without GIT_WORK_TREE, Git refuses to serve a submodule whose checkout does not exist.
        arguments = ("fetch", "--upload-pack=GIT_WORK_TREE=. git upload-pack", str(module.git_dir), *refspecs)
        yield Hint(("git", f"--git-dir={module.destination}", *arguments), "copy them out of the worktree")


def _plan_orphan(repo: Repo, run: str, resources: _RunResources) -> Iterator[CleanupItem]:
    reason = "its Run has no ledger or run-record; inspect it and remove it manually"
    if path := resources.path:
        hints = []
        if resources.checkout:
            if path.exists():
                hints.append(Hint(("git", "-C", str(path), "status", "--short"), "list its uncommitted files"))
            description = "remove it, including its uncommitted files"
            hints.append(_create_git_hint(repo, description, "worktree", "remove", "--force", path))
        yield CleanupItem(run, "worktree", repo.get_relative_path(path), "keep", reason, hints=tuple(hints))
    for ref, commit in resources.refs.items():
        yield CleanupItem(run, _get_ref_kind(ref), ref, "keep", reason, commit, _suggest_ref_deletion(repo, ref))


def _keep_resources(repo: Repo, run: str, resources: _RunResources, reason: str, *hints: Hint) -> Iterator[CleanupItem]:
    if resources.path and resources.path.exists():
        yield CleanupItem(run, "worktree", repo.get_relative_path(resources.path), "keep", reason, hints=hints)
    for ref, commit in resources.refs.items():
        yield CleanupItem(run, _get_ref_kind(ref), ref, "keep", reason, commit, hints)


def _suggest_ref_deletion(repo: Repo, ref: str) -> tuple[Hint, ...]:
    is_branch = _get_ref_kind(ref) == "branch"
    arguments = ("branch", "-D", ref.removeprefix("refs/heads/")) if is_branch else ("update-ref", "-d", ref)
    return (
        _create_git_hint(repo, "list its commits", "log", "--stat", f"HEAD..{ref}"),
        _create_git_hint(repo, "delete them", *arguments),
    )


def _get_ref_kind(ref: str) -> ItemKind:
    return "branch" if ref.startswith(_BRANCH_PREFIX) else "ref"


def _create_git_hint(repo: Repo, description: str, *args: str | Path) -> Hint:
    return Hint(("git", "-C", str(repo.root), *map(str, args)), description)

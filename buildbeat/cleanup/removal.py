"""Applies a plan from `cleanup.plan`, planning each Run's items again under that Run's lock."""

import os
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import groupby

from anyio.to_thread import run_sync
from msgspec.structs import replace

from buildbeat.cleanup.plan import CleanupItem, plan_cleanup
from buildbeat.common.errors import BuildbeatError
from buildbeat.git.command import run_git
from buildbeat.git.refs import filter_run_only_commits
from buildbeat.git.worktree.provision import repair_links
from buildbeat.git.worktree.worktree import Worktree
from buildbeat.runner.session import open_run
from buildbeat.runner.termination import compact_run
from buildbeat.runner.user import identify_user
from buildbeat.store.layout import Repo, get_run_branch
from buildbeat.store.locks import lock_run, wait_for_lock
from buildbeat.store.runs.history import list_directory, list_runs
from buildbeat.store.runs.summary import RunSummary

#: Each Run in a batch needs an open lock file, and macOS allows 256 open files by default.
_MAX_BATCH_SIZE = 200


def repair_worktree_links(repo: Repo) -> None:
    """Relink all worktrees, which Git would otherwise look for at their old location after a move or a copy."""
    with wait_for_lock(repo, "worktrees"):
        for name in list_directory(repo.worktrees):
            if (repo.worktrees / name).is_dir():
                repair_links(Worktree(repo.root, repo.worktrees / name, get_run_branch(name)))


async def apply_cleanup_plan(
    repo: Repo, plan: Sequence[CleanupItem], *, force: bool = False
) -> AsyncIterator[CleanupItem]:
    """Yield the outcome of each item of `plan`. An item that has changed or cannot be removed becomes `keep`."""
    identify_user(repo)
    runs = {run.id: run for run in await run_sync(list_runs, repo)}
    for batch in _split_batches(_group_by_run(plan).values()):
        results = await _apply_batch(repo, runs, [items for items in batch if _has_pending_action(items)], force)
        for items in batch:
            for item in results.get(items[0].run, []) if _has_pending_action(items) else items:
                yield item


def _has_pending_action(items: list[CleanupItem]) -> bool:
    return any(item.action != "keep" for item in items)


def _split_batches(run_plans: Iterable[list[CleanupItem]]) -> Iterator[list[list[CleanupItem]]]:
    """Batch consecutive Runs that remove only refs, because Git rewrites `packed-refs` for each transaction."""

    def has_only_ref_removals(items: list[CleanupItem]) -> bool:
        return all(item.action == "keep" or _is_ref(item) for item in items)

    for is_batchable, group in groupby(run_plans, has_only_ref_removals):
        plans = list(group)
        batch_size = _MAX_BATCH_SIZE if is_batchable else 1
        yield from (plans[start : start + batch_size] for start in range(0, len(plans), batch_size))


async def _apply_batch(
    repo: Repo, runs: Mapping[str, RunSummary], run_plans: list[list[CleanupItem]], force: bool
) -> dict[str, list[CleanupItem]]:
    """Apply `run_plans`, and return the resulting items by Run."""
    if not run_plans:
        return {}
    planned_items = [item for items in run_plans for item in items]
    record_items = [item for item in planned_items if item.action == "write"]
    try:
        for item in record_items:
            async with open_run(repo, item.run) as session:
                await compact_run(session)
        finished_runs = [replace(runs[items[0].run], compacted=True) for items in run_plans]
        return _group_by_run(record_items + await run_sync(_remove_items, repo, finished_runs, planned_items, force))
    except BuildbeatError as error:
        if len(run_plans) == 1:
            return _group_by_run(_mark_failed(item, error) for item in planned_items)
    # Retry each Run separately, so that one failure does not prevent the other removals.
    results: dict[str, list[CleanupItem]] = {}
    for items in run_plans:
        results |= await _apply_batch(repo, runs, [items], force)
    return results


def _remove_items(
    repo: Repo, runs: list[RunSummary], planned_items: list[CleanupItem], force: bool
) -> list[CleanupItem]:
    planned_names = {item.name for item in planned_items if item.action == "remove"}
    removed_items: dict[str, CleanupItem] = {}
    with ExitStack() as locks:
        for run in runs:
            locks.enter_context(lock_run(repo, run.id))
        locks.enter_context(wait_for_lock(repo, "worktrees"))
        while True:  # plan again after each removal, so that a branch remains if its worktree was not removed
            current_plan = plan_cleanup(repo, runs, force=force, uncached=True)
            remaining_items = [item for item in current_plan if item.name not in removed_items]
            removable_items = [
                item for item in remaining_items if item.action == "remove" and item.name in planned_names
            ]
            if not removable_items:
                reason = "it changed after the plan was computed"
                retained_items = (
                    item if item.action == "keep" else replace(item, action="keep", why=reason)
                    for item in remaining_items
                )
                return [*removed_items.values(), *retained_items]
            try:
                removed_items |= {item.name: item for item in _remove_next(repo, removable_items)}
            except BuildbeatError as error:
                if len(runs) > 1 and not removed_items:
                    raise
                return [*removed_items.values(), *(_mark_failed(item, error) for item in remaining_items)]


def _remove_next(repo: Repo, items: list[CleanupItem]) -> list[CleanupItem]:
    """Remove the first worktree in `items`, or else all refs in one transaction. Return the removed items."""
    if worktree_item := next((item for item in items if not _is_ref(item)), None):
        # Without --force, Git refuses to remove even a clean worktree that has a submodule.
        run_git(repo.root, "worktree", "remove", "--force", str(repo.root / worktree_item.name))
        return [worktree_item]
    tips = {item.run: item.commit or "" for item in items if item.kind == "branch"}
    run_only_commits = filter_run_only_commits(repo.root, tips.values())
    # Detecting a squash or a rebase requires the original candidate, which Git would prune without a ref.
    commands = [f"update refs/buildbeat-merged/{run} {tip}\n" for run, tip in tips.items() if tip in run_only_commits]
    commands += [f"delete {item.name} {item.commit}\n" for item in items]
    run_git(repo.root, "update-ref", "--stdin", stdin=os.fsencode("".join(commands)))
    return items


def _is_ref(item: CleanupItem) -> bool:
    return item.kind in ("branch", "ref")


def _group_by_run(items: Iterable[CleanupItem]) -> dict[str, list[CleanupItem]]:
    items_by_run: dict[str, list[CleanupItem]] = {}
    for item in items:
        items_by_run.setdefault(item.run, []).append(item)
    return items_by_run


def _mark_failed(item: CleanupItem, error: BuildbeatError) -> CleanupItem:
    return item if item.action == "keep" else replace(item, action="keep", why=str(error), hints=error.hints)

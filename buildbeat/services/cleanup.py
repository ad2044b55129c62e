"""Removes the worktrees and branches of Runs that have ended."""

from collections.abc import Callable

from buildbeat.cleanup import plan
from buildbeat.cleanup.plan import CleanupItem
from buildbeat.services.context import RequestContext
from buildbeat.store.runs.history import list_runs


def plan_cleanup(context: RequestContext, *, force: bool = False) -> list[CleanupItem]:
    """Return what `apply_cleanup` would do. `force` includes worktrees with uncommitted files."""
    return plan.plan_cleanup(context.repository, list_runs(context.repository), force=force)


async def apply_cleanup(
    context: RequestContext, *, force: bool = False, on_item: Callable[[CleanupItem], None] | None = None
) -> list[CleanupItem]:
    """Apply a new plan. Pass each item to `on_item` when it is processed, and return them all."""
    from anyio.to_thread import run_sync

    from buildbeat.cleanup.removal import apply_cleanup_plan, repair_worktree_links

    await run_sync(repair_worktree_links, context.repository)
    planned_items = await run_sync(lambda: plan_cleanup(context, force=force))
    processed_items = []
    async for item in apply_cleanup_plan(context.repository, planned_items, force=force):
        processed_items.append(item)
        if on_item:
            on_item(item)
    return processed_items

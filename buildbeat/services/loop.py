"""Runs, pauses and inspects the loop that gives each ready card a Run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from buildbeat.backlog.snapshot import BacklogSnapshot
from buildbeat.common.errors import BadInput, Hint
from buildbeat.scheduler.eligibility import CardSelector, SelectedCard, SkippedCard, list_skipped_cards
from buildbeat.scheduler.options import LoopOptions, LoopSummary
from buildbeat.scheduler.status import LoopView, build_loop_view, get_active_pause, suggest_resume_commands
from buildbeat.services.backlog import load_backlog_snapshot
from buildbeat.services.context import RequestContext

if TYPE_CHECKING:
    from buildbeat.backlog.circuit_breakers import LoopEvent


class SelectionPreview(Struct, frozen=True, kw_only=True):
    selected_cards: list[SelectedCard]
    skipped_cards: list[SkippedCard]
    #: The record of the pause that prevents the loop from selecting cards.
    pause: LoopEvent | None
    hints: list[Hint]


def preview_selection(
    context: RequestContext,
    *,
    card_ids: Sequence[str] = (),
    epic: str | None = None,
    jobs: int | None = None,
    config_path: Path | None = None,
) -> SelectionPreview:
    """Return the cards that `run_loop` would select now. Changes nothing."""
    snapshot = load_backlog_snapshot(context, config_path)
    card_filter = snapshot.create_filter(card_ids, epic)
    pause = None if card_filter.cards else get_active_pause(context.repository, snapshot)
    job_count = 0 if pause else _get_job_count(jobs, snapshot)
    selection = CardSelector(context.repository, snapshot, card_filter).select_cards(job_count)
    return SelectionPreview(
        selected_cards=selection.selected_cards,
        skipped_cards=list_skipped_cards(selection),
        pause=pause,
        hints=suggest_resume_commands(pause) if pause else [],
    )


async def run_loop(
    context: RequestContext,
    *,
    card_ids: Sequence[str] | None = None,
    epic: str | None = None,
    jobs: int | None = None,
    max_cycles: int | None = None,
    duration_seconds: float | None = None,
    config_path: Path | None = None,
    on_started: Callable[[LoopOptions], None] | None = None,
    on_message: Callable[[str], None] | None = None,
) -> LoopSummary:
    """Run ready cards until none is left or a limit is reached.

    `on_started` is called after validation, when the loop's lock is held. `on_message` receives each progress line.
    """
    from anyio.to_thread import run_sync

    from buildbeat.runner.user import identify_user
    from buildbeat.runner.work_config import load_work_config
    from buildbeat.scheduler.loop import Loop, lock_loop
    from buildbeat.services.hooks import create_run_hooks

    if max_cycles is not None and max_cycles < 1:
        raise BadInput("--max-cycles must be 1 or more")
    if card_ids is not None and not "".join(card_ids).strip(", "):
        raise BadInput("--cards names no card")
    repository = context.repository
    snapshot = await run_sync(load_backlog_snapshot, context, config_path)
    run_hooks = create_run_hooks(context)
    await run_sync(lambda: load_work_config(repository, config_path, None, {}))  # validates it before any Run starts
    options = LoopOptions(
        config=snapshot.config,
        scope=snapshot.create_filter(card_ids or (), epic),
        by=(await run_sync(identify_user, repository, context.user)).name,
        jobs=_get_job_count(jobs, snapshot),
        max_cycles=max_cycles,
        time_limit_seconds=duration_seconds,
    )
    with lock_loop(repository):
        if on_started:
            on_started(options)
        return await Loop(repository, options, run_hooks, on_message or context.listener.on_progress).run()


def get_loop_status(context: RequestContext, *, config_path: Path | None = None) -> LoopView:
    return build_loop_view(context.repository, load_backlog_snapshot(context, config_path, is_optional=True))


def pause_loop(context: RequestContext, *, reason: str | None = None, config_path: Path | None = None) -> LoopView:
    from buildbeat.scheduler import pause

    pause.pause_loop(context.repository, reason, context.user)
    return get_loop_status(context, config_path=config_path)


def resume_loop(context: RequestContext, *, config_path: Path | None = None) -> LoopView:
    from buildbeat.scheduler import pause

    pause.resume_loop(context.repository, context.user)
    return get_loop_status(context, config_path=config_path)


def _get_job_count(jobs: int | None, snapshot: BacklogSnapshot) -> int:
    if jobs is not None and jobs < 1:
        raise BadInput("--jobs must be 1 or more")
    return jobs or snapshot.config.settings.jobs

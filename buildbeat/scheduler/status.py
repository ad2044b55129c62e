"""Reports the loop's state and evaluates its circuit breakers."""

from collections import Counter
from typing import Literal

from msgspec import Struct

from buildbeat.backlog.circuit_breakers import (
    FAILURES_TO_PAUSE,
    LOOP_AUTHOR,
    LoopEvent,
    PauseCause,
    find_recorded_pause,
    get_pause_cause,
    list_consecutive_failures,
)
from buildbeat.backlog.snapshot import BacklogSnapshot
from buildbeat.common.errors import Hint, create_hint
from buildbeat.kernel.scope import format_list
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.chain import get_current_timestamp
from buildbeat.store.locks import has_active_runner, is_held
from buildbeat.store.runs.history import list_directory
from buildbeat.store.runs.scheduled_runs import LOOP_LOCK


class LoopView(Struct, frozen=True, rename="camel"):
    state: Literal["ACTIVE", "PAUSED"]
    pause: LoopEvent | None
    #: Whether a `loop go` process is running.
    running: bool
    #: The number of cards, by status.
    cards: dict[str, int]
    #: Open Runs with an active runner.
    in_flight: list[str]
    #: Open Runs with no runner and no pending request.
    interrupted: list[str]
    #: Runs with a pending request.
    waiting: list[str]
    #: The cards that have failed consecutively.
    streak: list[str]
    #: The number of failed Runs, by card id.
    failures: dict[str, int]
    next: list[Hint]


def build_loop_view(repo: Repo, snapshot: BacklogSnapshot) -> LoopView:
    pause = get_active_pause(repo, snapshot)
    is_running = is_held(repo, LOOP_LOCK)
    unblocked_ids = [run.id for run in snapshot.card_runs if run.is_open and not run.request_kind]
    active_ids = [run_id for run_id in unblocked_ids if has_active_runner(repo, run_id)]
    waiting_ids = [run.id for run in snapshot.card_runs if run.request_kind]
    failed_runs = list_consecutive_failures(snapshot.card_runs, snapshot.notes, snapshot.deliveries)
    hints = [create_hint("inbox", why="list the pending decisions")] if waiting_ids else []
    if pause:
        hints += suggest_resume_commands(pause)
    elif not snapshot.card_statuses:
        hints.append(create_hint("backlog", "add", "what to build", why="add a card"))
    elif is_running:
        hints.append(create_hint("loop", "pause", why="start no more Runs"))
    else:
        hints.append(create_hint("loop", "go", why="process the backlog"))
    return LoopView(
        state="PAUSED" if pause else "ACTIVE",
        pause=pause,
        running=is_running,
        cards=dict(Counter(status.status for status in snapshot.card_statuses)),
        in_flight=active_ids,
        interrupted=[run_id for run_id in unblocked_ids if run_id not in active_ids],
        waiting=waiting_ids,
        streak=[run.card for run in failed_runs],
        failures={status.card.id: status.failure_count for status in snapshot.card_statuses if status.failure_count},
        next=hints,
    )


def get_active_pause(repo: Repo, snapshot: BacklogSnapshot) -> LoopEvent | None:
    """Return the recorded pause, or that of a tripped circuit breaker, which the loop's next iteration records."""
    return (
        find_recorded_pause(snapshot.notes)
        or _check_consecutive_failures(snapshot)
        or _check_worktree_limit(repo, snapshot)
    )


def suggest_resume_commands(pause: LoopEvent) -> list[Hint]:
    resume_hint = create_hint("loop", "resume", why="allow the loop to start Runs again")
    if get_pause_cause(pause) is PauseCause.WORKTREE_LIMIT:
        return [create_hint("gc", "--apply", why="remove unused worktrees"), resume_hint]
    return [resume_hint]


def _check_consecutive_failures(snapshot: BacklogSnapshot) -> LoopEvent | None:
    failed_runs = list_consecutive_failures(snapshot.card_runs, snapshot.notes, snapshot.deliveries)
    if len(failed_runs) < FAILURES_TO_PAUSE:
        return None
    reason = f"{len(failed_runs)} consecutive cards failed: {format_list([run.card for run in failed_runs])}"
    details = tuple(f"{run.id}: {run.request_kind or run.reason or run.request_history[-1]}" for run in failed_runs)
    return _create_pause(PauseCause.CONSECUTIVE_FAILURES, reason, details)


def _check_worktree_limit(repo: Repo, snapshot: BacklogSnapshot) -> LoopEvent | None:
    worktree_names = set(list_directory(repo.worktrees))
    limit = snapshot.config.settings.max_worktrees
    ended_ids = {run.id for run in snapshot.all_runs if run.id in worktree_names and not run.is_open}
    if len(ended_ids) <= limit:
        return None
    from buildbeat.cleanup.plan import plan_cleanup

    items = (
        item for item in plan_cleanup(repo, snapshot.all_runs) if item.kind == "worktree" and item.run in ended_ids
    )
    details = tuple(f"{item.name}: gc would {item.action} it ({item.why})" for item in items)
    reason = f"{len(ended_ids)} worktrees of ended Runs exceed loop.maxWorktrees ({limit})"
    return _create_pause(PauseCause.WORKTREE_LIMIT, reason, details)


def _create_pause(cause: PauseCause, reason: str, details: tuple[str, ...]) -> LoopEvent:
    return LoopEvent(get_current_timestamp(), "pause", LOOP_AUTHOR, reason=reason, details=details, cause=cause)

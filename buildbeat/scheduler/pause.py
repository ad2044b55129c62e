"""Pauses and resumes the loop, on a user's request or when a circuit breaker trips."""

from anyio.to_thread import run_sync

from buildbeat import notify
from buildbeat.backlog.circuit_breakers import LoopEvent, PauseCause, find_recorded_pause
from buildbeat.backlog.snapshot import BacklogSnapshot
from buildbeat.backlog.storage import record_loop_event
from buildbeat.runner.user import identify_user
from buildbeat.scheduler.status import get_active_pause, suggest_resume_commands
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.chain import get_current_timestamp


def pause_loop(repo: Repo, reason: str | None, by: str | None) -> None:
    """Prevent new Runs. Active Runs continue until they stop."""
    user = identify_user(repo, by)
    reason = reason and reason.encode(errors="replace").decode()
    record_loop_event(
        repo, LoopEvent(get_current_timestamp(), "pause", user.name, reason=reason, cause=PauseCause.MANUAL)
    )


def resume_loop(repo: Repo, by: str | None) -> None:
    """End the pause, and reset the count of consecutive failures."""
    record_loop_event(repo, LoopEvent(get_current_timestamp(), "resume", identify_user(repo, by).name))


async def apply_circuit_breakers(repo: Repo, snapshot: BacklogSnapshot) -> LoopEvent | None:
    """Return the active pause. If a circuit breaker has just tripped, record the pause and send a notification."""
    pause = await run_sync(get_active_pause, repo, snapshot)
    if pause and not find_recorded_pause(snapshot.notes):
        await run_sync(record_loop_event, repo, pause)
        hints = tuple(suggest_resume_commands(pause))
        await notify.send_notification(repo, f"The loop is paused: {pause.reason}", pause.details, hints)
    return pause

"""Reads the running step from its live files."""

import time
from collections.abc import Iterable
from datetime import datetime

from msgspec import Struct

from buildbeat.kernel.run.state import RunState
from buildbeat.store.layout import Repo
from buildbeat.store.output.live import LiveStep, get_last_activity_time, get_last_output_time, read_live, read_tail

#: The default for steps of the npm tool, which records no threshold.
_DEFAULT_STALL_AFTER_MS = 15 * 60 * 1000
#: Most agent events have no description, so more lines are read than are shown.
_AGENT_TAIL_LINES = 200


class InFlight(Struct, frozen=True, rename="camel"):
    #: `<step>.setup` and `<step>.commit` are the parts before and after the worker.
    step: str
    attempt: int
    command: str
    elapsed_ms: int
    #: None before the first output.
    since_output_ms: int | None = None
    #: The time since the last output or change to the worktree.
    idle_ms: int = 0
    stalled: bool = False
    tail: tuple[str, ...] = ()


class Retry(Struct, frozen=True, rename="camel"):
    """A pending retry after a failure of the agent's service."""

    step: str
    cause: str
    left_ms: int


def read_in_flight(
    repo: Repo, state: RunState, *, stall_after_ms: int | None = None, tail_lines: int = 10
) -> InFlight | None:
    if not (attempt := state.running_attempt):
        return None
    elapsed_ms = compute_age_ms(attempt.started_at)
    if not (live := read_current_live_step(repo, state)):
        return InFlight(attempt.step, attempt.number, attempt.started.command, elapsed_ms)
    directory = repo.get_run_directory(state.id)
    last_output_time = get_last_output_time(directory, live)
    last_activity_time = get_last_activity_time(directory, live)
    idle_ms = compute_age_ms(last_activity_time) if last_activity_time else 0
    tail = []
    if tail_lines:
        lines = read_tail(directory, live, _AGENT_TAIL_LINES if live.agent else tail_lines)
        tail = describe_output(live.agent, lines)[-tail_lines:]
    return InFlight(
        step=live.step,
        attempt=live.attempt,
        command=live.command,
        elapsed_ms=elapsed_ms,
        since_output_ms=compute_age_ms(last_output_time) if last_output_time else None,
        idle_ms=idle_ms,
        stalled=idle_ms >= get_stall_threshold(live, stall_after_ms),
        tail=tuple(tail),
    )


def read_current_live_step(repo: Repo, state: RunState) -> LiveStep | None:
    """Return live.json if it describes the attempt that is running according to the ledger."""
    live = read_live(repo.get_run_directory(state.id))
    attempt = state.running_attempt
    is_current = live and attempt and (live.step.partition(".")[0], live.attempt) == (attempt.step, attempt.number)
    return live if is_current else None


def get_stall_threshold(live: LiveStep, override_ms: int | None) -> int:
    return override_ms or live.stall_after_ms or _DEFAULT_STALL_AFTER_MS


def get_retry(state: RunState) -> Retry | None:
    if not state.retry:
        return None
    result = state.attempts[-1].result
    remaining_ms = max(0, state.retry.wait_ms - compute_age_ms(state.updated_at))
    return Retry(state.retry.step, (result and result.fault) or "service", remaining_ms)


def describe_output(agent: str | None, lines: Iterable[str]) -> list[str]:
    """Convert an agent's event stream to activity descriptions. Other workers' `lines` are returned unchanged."""
    if agent is None:
        return list(lines)
    from buildbeat import agents

    return list(filter(None, map(agents.load_profile(agent).describe_line, lines)))


def compute_age_ms(timestamp: str | float) -> int:
    """`timestamp` is a ledger timestamp, or seconds since the epoch."""
    seconds = datetime.fromisoformat(timestamp).timestamp() if isinstance(timestamp, str) else timestamp
    return max(0, round((time.time() - seconds) * 1000))

"""Derives each agent's status from the history of Runs, so that a failure never modifies a config file."""

import shutil
from collections.abc import Mapping, Sequence

from buildbeat.agents import load_profile
from buildbeat.config.pool import Agent, Pool
from buildbeat.pool.selection import AgentStatus, Suspension
from buildbeat.store.runs.participation import Participation
from buildbeat.store.runs.summary import RunSummary

#: The number of latest participations that determine an agent's failure rate, so that old failures expire.
_HEALTH_WINDOW_SIZE = 20

_AgentHistory = list[tuple[RunSummary, Participation]]


def derive_agent_statuses(
    pool: Pool, runs: Sequence[RunSummary], busy: Mapping[str, int], now: float
) -> dict[str, AgentStatus]:
    """Return the status of every agent in `pool` or `runs`, by name."""
    histories: dict[str, _AgentHistory] = {name: [] for name in pool.agents}
    for run in runs:
        for participation in run.participations:
            histories.setdefault(participation.agent, []).append((run, participation))
    return {name: _derive_status(pool, name, history, busy.get(name, 0), now) for name, history in histories.items()}


def get_last_builder(runs: Sequence[RunSummary]) -> str | None:
    participations = (participation for run in reversed(runs) for participation in run.participations)
    return next((participation.agent for participation in participations if participation.role == "builder"), None)


def _derive_status(pool: Pool, name: str, history: _AgentHistory, active_run_count: int, now: float) -> AgentStatus:
    agent = pool.agents.get(name)
    suspension = _find_suspension(pool, history)
    recent = [participation for _, participation in history if participation.attempts][-_HEALTH_WINDOW_SIZE:]
    return AgentStatus(
        name=name,
        installed=agent is None or _is_installed(agent),
        capabilities=agent.capabilities if agent else (),
        capacity=agent.capacity if agent else None,
        busy=active_run_count,
        suspension=suspension if suspension and suspension.until > now else None,
        on_trial=suspension is not None and suspension.until <= now,
        last_assigned_at={participation.role: run.created_at for run, participation in history},
        recent_attempts=sum(participation.attempts for participation in recent),
        recent_failures=sum(participation.failures for participation in recent),
    )


def _find_suspension(pool: Pool, history: _AgentHistory) -> Suspension | None:
    """Return the suspension, expired or not, that the agent's latest attempt in any Run and role caused."""
    if not history:
        return None
    run, participation = max(history, key=lambda entry: entry[1].ended_at)
    if not participation.fault:
        return None
    until = participation.ended_at + (participation.wait_ms or pool.suspend_ms) / 1000
    return Suspension(f"{participation.fault} in {run.id}", until)


def _is_installed(agent: Agent) -> bool:
    """Assume True for a shell command, a template or a path, which can only be resolved in the worktree."""
    program = load_profile(agent.agent).program if agent.agent else agent.command
    if program is None or "{" in program or program.find("/") > 0:
        return True
    return shutil.which(program, path=agent.env.get("PATH")) is not None

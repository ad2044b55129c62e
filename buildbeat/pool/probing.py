"""Probes an agent whose suspension has expired, so that no Run is wasted on an agent that is still unavailable."""

import time
from collections.abc import Mapping, Sequence

import anyio
from msgspec.structs import replace

from buildbeat.config.model import Requirement
from buildbeat.config.pool import Pool
from buildbeat.pool.health import derive_agent_statuses
from buildbeat.pool.selection import AgentStatus, Suspension
from buildbeat.runner.requirements import probe_requirement
from buildbeat.store.cache import load_cache, save_cache
from buildbeat.store.layout import Repo
from buildbeat.store.runs.summary import RunSummary

#: The cache that maps a probe command to the time of its last failure.
_CACHE_NAME = "probes-1"


def probe_agent_statuses(
    repo: Repo, pool: Pool, runs: Sequence[RunSummary], busy: Mapping[str, int]
) -> dict[str, AgentStatus]:
    statuses = derive_agent_statuses(pool, runs, busy, time.time())
    return {name: _probe_agent(repo, pool, agent) for name, agent in statuses.items()}


def _probe_agent(repo: Repo, pool: Pool, agent: AgentStatus) -> AgentStatus:
    """Return `agent` updated with the result of its probe. A failed probe is not repeated within `suspendMs`."""
    command = pool.agents[agent.name].probe if agent.name in pool.agents else None
    if not (agent.on_trial and command):
        return agent
    suspend_seconds = pool.suspend_ms / 1000
    failure_times = load_cache(repo, _CACHE_NAME, dict[str, float]) or {}
    if failure_times.get(command, 0) + suspend_seconds <= time.time():
        has_passed = anyio.run(probe_requirement, repo.root, Requirement(probe=command))[0]
        if has_passed:
            return replace(agent, on_trial=False)
        failure_times[command] = time.time()
        save_cache(repo, _CACHE_NAME, failure_times)
    suspension = Suspension("its probe failed", failure_times[command] + suspend_seconds)
    return replace(agent, on_trial=False, suspension=suspension)

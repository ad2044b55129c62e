"""Reports the agent pool, and previews the routing of a Run."""

import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from buildbeat.backlog.card_plans import get_card_tags
from buildbeat.config.pool import POOL_FILE, Pool, get_machine_pool_path, load_pool
from buildbeat.diagnostics.programs import find_missing_program
from buildbeat.pool.dispatch import Route, route_run
from buildbeat.pool.health import derive_agent_statuses
from buildbeat.pool.selection import AgentStatus
from buildbeat.runner.work_config import load_work_config
from buildbeat.services.context import RequestContext
from buildbeat.store.layout import Repo, validate_id
from buildbeat.store.locks import has_active_runner
from buildbeat.store.runs.history import list_runs
from buildbeat.store.runs.summary import RunSummary


class PoolStatus(Struct, frozen=True, kw_only=True):
    pool: Pool
    #: The agents of the pool, and any other agent that is suspended.
    agents: list[AgentStatus]
    #: The program that does not exist, by agent name.
    missing_programs: dict[str, str]
    #: The files that can define a pool.
    config_paths: tuple[str, ...]


def get_pool_status(context: RequestContext) -> PoolStatus:
    """Derive each agent's status from the Run history, without running a probe."""
    repository = context.repository
    pool = load_pool(repository.root)
    runs = list_runs(repository)
    statuses = derive_agent_statuses(pool, runs, _count_active_runs(repository, runs), time.time())
    missing_programs = {}
    for name, agent in pool.agents.items():
        if program := find_missing_program(repository.root, agent.create_worker(None)):
            missing_programs[name] = program
    return PoolStatus(
        pool=pool,
        agents=[status for name, status in statuses.items() if name in pool.agents or status.suspension],
        missing_programs=missing_programs,
        config_paths=(POOL_FILE, str(get_machine_pool_path())),
    )


def preview_route(
    context: RequestContext,
    *,
    work_id: str | None = None,
    tags: Sequence[str] = (),
    profile: str | None = None,
    config_path: Path | None = None,
) -> Route:
    """Return the profile and the agents that a new Run would get. `tags` replace those of the Work's card."""
    repository = context.repository
    config = load_work_config(repository, config_path, work_id and validate_id(work_id, "Work"), {})
    run_counts = _count_active_runs(repository, list_runs(repository))
    return route_run(repository, config, tags or get_card_tags(repository, config), profile=profile, busy=run_counts)


def _count_active_runs(repository: Repo, runs: list[RunSummary]) -> Counter[str]:
    """Return the number of active Runs that use each agent."""
    run_counts: Counter[str] = Counter()
    for run in runs:
        if run.is_open and has_active_runner(repository, run.id):
            run_counts.update({participation.agent for participation in run.participations})
    return run_counts

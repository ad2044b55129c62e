"""`agents list` and `agents route`."""

import time
from collections.abc import Iterator
from typing import Annotated

from buildbeat.cli.options import ConfigOption, ContextOption, JsonOption, WorkOption
from buildbeat.cli.output import print_json, print_lines
from buildbeat.cli.rendering.table import render_table
from buildbeat.common.styled_text import Line, Span, make_bold, make_dim
from buildbeat.config.pool import Binding
from buildbeat.config.profiles import Profile
from buildbeat.pool.dispatch import Route
from buildbeat.pool.selection import AgentStatus
from buildbeat.queries.formatting import format_duration
from buildbeat.services import pool


def list_agents(*, context: ContextOption, json: JsonOption = False) -> None:
    """List the state, load and health of each agent in the pool, and the roles. Runs no probe."""
    status = pool.get_pool_status(context)
    if json:
        print_json({"agents": status.agents, "roles": _build_json_roles(status), "missing": status.missing_programs})
    else:
        print_lines(*_render_pool(status))


def preview_route(
    *,
    context: ContextOption,
    work: WorkOption = None,
    tag: Annotated[list[str] | None, "a tag such as profile:quick; replaces the tags of the Work's card", "TAG"] = None,
    profile: Annotated[Profile | None, "as for `start`"] = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> int:
    """Show the profile and the agents that a new Run would get now, with the reasons. Starts no Run.

    Exits with 3 if a role has no available agent.
    """
    route = pool.preview_route(context, work_id=work, tags=tag or (), profile=profile, config_path=config)
    if json:
        dispatch = route.dispatch
        print_json(
            {"profile": dispatch.profile, "why": dispatch.why, "cast": dispatch.cast, "unavailable": route.unavailable}
        )
    else:
        print_lines(*_render_route(route))
    return 3 if route.unavailable else 0


def _build_json_roles(status: pool.PoolStatus) -> dict[str, object]:
    return {
        role: {
            "select": binding.select,
            "from": binding.agent_names or list(status.pool.agents),
            "needs": binding.needs,
            "source": status.pool.sources[role],
        }
        for role, binding in status.pool.roles.items()
    }


def _render_pool(status: pool.PoolStatus) -> Iterator[Line]:
    if not status.pool.agents:
        yield f"there is no pool in {' or '.join(status.config_paths)}, so the configured workers are used"
    if status.agents:
        agent_rows = [_build_agent_row(agent, status.missing_programs.get(agent.name)) for agent in status.agents]
        yield from render_table(("agent", "state", "busy", "recent failures", "capabilities"), agent_rows)
    if status.pool.roles:
        role_rows = [
            (role, binding.select, _format_eligible_agents(binding), status.pool.sources[role])
            for role, binding in status.pool.roles.items()
        ]
        yield ""
        yield from render_table(("role", "select", "from", "scope"), role_rows)


def _build_agent_row(agent: AgentStatus, missing_program: str | None) -> list[str | Span]:
    load = f"{agent.busy} of {agent.capacity}" if agent.capacity else str(agent.busy)
    health = f"{agent.recent_failures} of {agent.recent_attempts}" if agent.recent_attempts else "?"
    return [make_bold(agent.name), _format_state(agent, missing_program), load, health, ", ".join(agent.capabilities)]


def _format_state(agent: AgentStatus, missing_program: str | None) -> Span:
    if not agent.installed:
        return Span("not installed", "red")
    if missing_program:
        return Span(f"{missing_program} not found", "red")
    if suspension := agent.suspension:
        return Span(f"suspended for {_format_time_until(suspension.until)}: {suspension.cause}", "yellow")
    if agent.on_trial:
        return Span("due for a trial", "yellow")
    return Span("ready", "green")


def _format_eligible_agents(binding: Binding) -> str:
    names = ", ".join(binding.agent_names or ["all"])
    return f"{names} with {', '.join(binding.needs)}" if binding.needs else names


def _render_route(route: Route) -> Iterator[Line]:
    dispatch = route.dispatch
    yield ["profile: ", make_bold(dispatch.profile or ""), make_dim(f" ({dispatch.why})")]
    for role, assignment in dispatch.cast.items():
        origin = make_dim(f" ({assignment.strategy}, {assignment.source})")
        yield [f"{role}: ", make_bold(assignment.agent or "none"), origin]
        yield from (f"  {line}" for line in assignment.trace)
    workflow_roles = dict.fromkeys(step.worker for step in route.config.rules.workflow.steps if step.worker)
    configured_roles = [role for role in workflow_roles if role in route.config.workers and role not in dispatch.cast]
    if configured_roles:
        yield f"outside the pool: {', '.join(configured_roles)}"
    if unavailable := route.unavailable:
        retry_text = f"; retry in {_format_time_until(unavailable.retry_at)}" if unavailable.retry_at else ""
        yield [Span("unavailable: ", "yellow"), unavailable.reason, retry_text]


def _format_time_until(timestamp: float) -> str:
    return format_duration(max(0, round((timestamp - time.time()) * 1000)), whole_seconds=True)

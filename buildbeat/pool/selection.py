"""Selects the agent for a role. The selection is deterministic, and includes the reason for each candidate."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct, field

from buildbeat.common.record import compute_json_digest
from buildbeat.config.pool import Strategy


class Suspension(Struct, frozen=True):
    cause: str
    #: When the suspension expires, in seconds since the epoch.
    until: float


class AgentStatus(Struct, frozen=True, kw_only=True, rename="camel"):
    """The input of a selection for one agent."""

    name: str
    installed: bool = True
    capabilities: tuple[str, ...] = ()
    capacity: int | None = None
    #: The number of its active Runs.
    busy: int = 0
    suspension: Suspension | None = None
    #: Whether its suspension has expired without a successful attempt or probe since. Its capacity is then 1.
    on_trial: bool = False
    #: By role, the creation time of the latest Run in which it had that role.
    last_assigned_at: dict[str, str] = field(default_factory=dict, name="lastCast")
    recent_attempts: int = 0
    recent_failures: int = 0

    @property
    def is_at_capacity(self) -> bool:
        capacity = 1 if self.on_trial else self.capacity
        return capacity is not None and self.busy >= capacity


class RoleRequirements(Struct, frozen=True, kw_only=True):
    role: str
    strategy: Strategy
    capabilities: tuple[str, ...] = ()
    #: The reason why an agent may not take the role, by agent name.
    exclusions: Mapping[str, str] = {}
    seed: str = ""


class AgentSelection(Struct, frozen=True):
    agent: str | None
    trace: tuple[str, ...]
    #: The agents that meet the requirements, including those that are suspended or at capacity.
    eligible_agents: tuple[AgentStatus, ...]

    @property
    def retry_at(self) -> float | None:
        return min((agent.suspension.until for agent in self.eligible_agents if agent.suspension), default=None)


class _Rank(NamedTuple):
    #: The agent with the lowest key is selected.
    sort_key: tuple[float | str, ...]
    description: str


def select_agent(requirements: RoleRequirements, candidates: Sequence[AgentStatus]) -> AgentSelection:
    """Select the best of `candidates`. Ties are resolved by their order."""
    skip_reasons: dict[str, str] = {}
    ranks: dict[str, _Rank] = {}
    for agent in candidates:
        if reason := _get_ineligibility_reason(requirements, agent) or _get_unavailability_reason(agent):
            skip_reasons[agent.name] = reason
        else:
            ranks[agent.name] = _rank_agent(requirements, agent)
    ranked_names = sorted(ranks, key=lambda name: ranks[name].sort_key)
    selected_name = ranked_names[0] if ranked_names else None
    trace = [
        f"{name}: {'selected' if name == selected_name else 'ranked lower'}, {ranks[name].description}"
        for name in ranked_names
    ]
    trace += [f"{name}: skipped, {reason}" for name, reason in skip_reasons.items()]
    eligible_agents = tuple(agent for agent in candidates if not _get_ineligibility_reason(requirements, agent))
    return AgentSelection(selected_name, tuple(trace), eligible_agents)


def _get_ineligibility_reason(requirements: RoleRequirements, agent: AgentStatus) -> str | None:
    if missing := [capability for capability in requirements.capabilities if capability not in agent.capabilities]:
        return f"lacks {', '.join(missing)}"
    return requirements.exclusions.get(agent.name) if agent.installed else "not installed"


def _get_unavailability_reason(agent: AgentStatus) -> str | None:
    if agent.suspension:
        return f"suspended ({agent.suspension.cause})"
    if agent.is_at_capacity:
        return f"{'on trial' if agent.on_trial else 'at capacity'} with {agent.busy} Run(s)"
    return None


def _rank_agent(requirements: RoleRequirements, agent: AgentStatus) -> _Rank:
    """A busy agent counts as recently used, because its Run may not have a ledger yet."""
    role = requirements.role
    assigned_at = agent.last_assigned_at.get(role, "")
    recency = f"last {role} at {assigned_at}" if assigned_at else f"never {role} before"
    if agent.busy:
        recency += f", in {agent.busy} Run(s) now"
    match requirements.strategy:
        case "least-recent":
            return _Rank((agent.busy, assigned_at), recency)
        case "seeded-random":
            random_key = compute_json_digest([requirements.seed, role, agent.name])[-8:]
            return _Rank((random_key,), f"random key {random_key}")
        case "health-aware":
            failure_rate = agent.recent_failures / (agent.recent_attempts or 1)
            health = f"{agent.recent_failures} of its last {agent.recent_attempts} attempts failed"
            return _Rank((failure_rate, agent.busy, assigned_at), f"{health}, {recency}")
    return _Rank((), "available")

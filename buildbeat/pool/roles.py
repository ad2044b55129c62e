"""Assigns an agent of the pool to each role of a workflow, or keeps the worker that the config defines."""

from collections.abc import Mapping

from msgspec import Struct

from buildbeat.config.model import RunConfig
from buildbeat.config.pool import Binding, Pool
from buildbeat.kernel.events import RoleAssignment
from buildbeat.kernel.rules import Rules
from buildbeat.pool.selection import AgentSelection, AgentStatus, RoleRequirements, select_agent


class Unavailable(Struct, frozen=True, rename="camel"):
    reason: str
    #: In seconds since the epoch. None if no suspension will expire that makes an agent available.
    retry_at: float | None = None


class RoleAssigner:
    """Assigns every role on construction. `capabilities` are required of the builder and the fixer."""

    def __init__(
        self,
        config: RunConfig,
        pool: Pool,
        agents: Mapping[str, AgentStatus],
        capabilities: tuple[str, ...],
        last_builder: str | None,
    ) -> None:
        self._config = config
        self._pool = pool
        self._agents = agents
        self._capabilities = capabilities
        self._last_builder = last_builder
        self._fallback_roles = {"fixer": "builder"} | config.rules.workflow.fallback_roles
        #: By role. An assignment has an empty `agent` if no agent was available.
        self.assignments: dict[str, RoleAssignment] = {}
        #: The first reason why a role cannot be filled.
        self.unavailable: Unavailable | None = None
        self.is_tester_missing = False
        for role in _list_required_roles(config.rules):
            self._assign_role(role)

    @property
    def filled_assignments(self) -> dict[str, RoleAssignment]:
        return {role: assignment for role, assignment in self.assignments.items() if assignment.agent}

    @property
    def builder_aliases(self) -> list[str]:
        """The names of all workers and agents that have the builder's command."""
        workers = self._config.workers
        builder_digest = self._get_builder_digest()
        config_roles = (role for role in ("builder", "tester") if role in workers and role not in self._pool.roles)
        worker_names = [f"workers.{role}" for role in config_roles if workers[role].digest == builder_digest]
        return worker_names + self._list_builder_agents()

    def _assign_role(self, role: str) -> None:
        fallback_role = self._fallback_roles.get(role, "")
        if binding := self._pool.roles.get(role):
            self._assign_from_pool(role, binding, self._pool.sources[role])
        elif worker := self._config.workers.get(role):
            if role == "tester" and worker.digest == self._get_builder_digest():
                self.is_tester_missing = True
            agent = self._agents.get(worker.agent or "")
            if agent and agent.suspension:
                reason = f"the {role}, {agent.name}, is suspended ({agent.suspension.cause})"
                self._mark_unavailable(reason, agent.suspension.until)
        elif role == "tester":
            self._assign_from_pool(role, Binding(), "default")
        elif fallback := self.filled_assignments.get(fallback_role):
            self.assignments[role] = RoleAssignment(fallback.agent, f"as-{fallback_role}", "default")
        elif role == "fixer" and "builder" in self._pool.roles and "builder" not in self.assignments:
            self._assign_from_pool(role, self._pool.roles["builder"], self._pool.sources["builder"])

    def _assign_from_pool(self, role: str, binding: Binding, source: str) -> None:
        selection = self._select_agent(role, binding)
        self.assignments[role] = RoleAssignment(selection.agent or "", binding.select, source, selection.trace)
        if selection.agent:
            return
        if role == "tester" and all(agent.suspension for agent in selection.eligible_agents):
            self.is_tester_missing = True
        details = "; ".join(selection.trace) or "the pool is empty"
        self._mark_unavailable(f"no agent is available as the {role}: {details}", selection.retry_at)

    def _select_agent(self, role: str, binding: Binding) -> AgentSelection:
        card_capabilities = self._capabilities if role in ("builder", "fixer") else ()
        requirements = RoleRequirements(
            role=role,
            strategy=binding.select,
            capabilities=tuple(dict.fromkeys(binding.needs + card_capabilities)),
            exclusions=self._get_exclusions(role, binding),
            seed=f"{self._pool.seed} {self._config.work}",
        )
        return select_agent(requirements, [self._agents[name] for name in binding.agent_names or self._pool.agents])

    def _get_exclusions(self, role: str, binding: Binding) -> dict[str, str]:
        if role == "tester":
            return dict.fromkeys(self._list_builder_agents(), "it is the builder")
        if role != "builder":
            return {}
        exclusions = {}
        if self._pool.rotate_builder and self._last_builder:
            exclusions[self._last_builder] = "it built the last Run, and rotateBuilder is on"
        testers = self._pool.roles.get("tester", Binding()).agent_names or ()
        has_tester_step = any(step.worker == "tester" for step in self._config.rules.workflow.steps)
        if has_tester_step and len(testers) == 1 and len(binding.agent_names or self._pool.agents) > 1:
            exclusions[testers[0]] = "it is the only tester"
        return exclusions

    def _list_builder_agents(self) -> list[str]:
        builder_digest = self._get_builder_digest()
        return [name for name in self._pool.agents if self._get_agent_digest(name) == builder_digest]

    def _get_builder_digest(self) -> str | None:
        if assignment := self.filled_assignments.get("builder"):
            return self._get_agent_digest(assignment.agent)
        worker = None if "builder" in self._pool.roles else self._config.workers.get("builder")
        return worker.digest if worker else None

    def _get_agent_digest(self, name: str) -> str:
        """Return the digest of the agent's command. Two names with the same digest count as one agent."""
        return self._pool.agents[name].create_worker(None).digest

    def _mark_unavailable(self, reason: str, retry_at: float | None) -> None:
        self.unavailable = self.unavailable or Unavailable(reason, retry_at)


def _list_required_roles(rules: Rules) -> list[str]:
    """Return the roles of the reachable steps. The builder is first, because other assignments depend on it."""
    reachable_steps = rules.workflow.list_reachable_steps(rules.entry)
    roles = (step.worker for step in rules.workflow.steps if step.id in reachable_steps and not rules.is_skipped(step))
    unique_roles = dict.fromkeys(role for role in roles if role and role not in rules.idle_workers)
    return sorted(unique_roles, key=lambda role: role != "builder")

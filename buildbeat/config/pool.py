"""Loads `agents.yaml`: the agents of a machine or a project, and the roles that they are bound to."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from buildbeat.common.errors import Refused, create_hint
from buildbeat.common.record import Name, Record
from buildbeat.config.model import RunConfig, Text
from buildbeat.config.profiles import ProfileRule
from buildbeat.config.settings import WorkerSettings
from buildbeat.config.yaml.conversion import find_closest_match, format_suggestion
from buildbeat.config.yaml.document import ConfigErrors, Document, read_document
from buildbeat.kernel.events import Dispatch

Strategy = Literal["fixed", "first-available", "least-recent", "seeded-random", "health-aware"]
POOL_FILE = ".buildbeat/agents.yaml"
DEFAULT_SUSPEND_MS = 5 * 60 * 1000

_ROLES = ("builder", "fixer", "reviewer", "planner", "tester")


class Agent(WorkerSettings, frozen=True):
    capabilities: tuple[Text, ...] = ()
    #: The maximum number of Runs of one loop that use the agent concurrently.
    capacity: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
    #: A shell line that succeeds once a suspended agent is available again.
    probe: Text | None = None


class Binding(Record, frozen=True):
    select: Strategy = "first-available"
    agent_names: tuple[Name, ...] | None = field(default=None, name="from")
    needs: tuple[Text, ...] = ()


class PoolFile(Record, frozen=True):
    inherits: Literal["machine"] | None = None
    agents: dict[Name, Text | Agent] = field(default_factory=dict)
    roles: dict[Name, Name | tuple[Name, ...] | Binding] = field(default_factory=dict)
    profiles: tuple[ProfileRule, ...] | None = None
    seed: str | None = None
    suspend_ms: Annotated[int, Meta(ge=1, le=30 * 86_400_000)] | None = None
    rotate_builder: bool | None = None
    resume_conversation: bool | None = None


class Pool(Struct, frozen=True, kw_only=True):
    agents: dict[str, Agent] = {}
    roles: dict[str, Binding] = {}
    #: For each role, the scope that binds it: `machine` or `project`.
    sources: dict[str, str] = {}
    #: Whether the project has a file. If not, the machine's pool only fills the roles that the config does not define.
    has_project_file: bool = False
    profiles: tuple[ProfileRule, ...] = ()
    seed: str = ""
    suspend_ms: int = DEFAULT_SUSPEND_MS
    rotate_builder: bool = False
    resume_conversation: bool = False


def get_machine_pool_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "buildbeat", "agents.yaml")


def load_pool(repo: Path) -> Pool:
    """Return the project's and the machine's pool, merged. It is empty if neither file exists."""
    errors = ConfigErrors()
    pool = Pool(has_project_file=(repo / POOL_FILE).exists())
    documents = _read_pool_documents(repo, errors)
    for scope, document in documents.items():
        if document.value:
            pool = _merge_pool_file(pool, document.value, scope)
    # Bindings are validated only against a complete pool, so that an invalid agent is not also reported as unknown.
    complete_pool = None if errors else pool
    for scope, document in documents.items():
        if document.value:
            _validate_pool_file(document, document.value, complete_pool, scope)
    if errors:
        raise errors.to_exception()
    return pool if pool.has_project_file else replace(pool, profiles=())


def apply_role_assignments(config: RunConfig, dispatch: Dispatch | None, pool: Pool | None = None) -> RunConfig:
    """Return `config` with the agents that `dispatch` assigns. Their names are frozen; their commands are reloaded."""
    if dispatch is None:
        return config
    agents = (pool or load_pool(config.repo)).agents if dispatch.cast else {}
    workers = dict(config.workers)
    for role, assignment in dispatch.cast.items():
        if assignment.agent not in agents:
            raise Refused(
                f"this Run's {role} is {assignment.agent}, which is no longer in agents.yaml; agents are never "
                "substituted, so restore it or start a new Run",
                create_hint("agents", "list", why="list the pool's agents"),
            )
        workers[role] = agents[assignment.agent].create_worker(config.step_timeout_ms)
    timed_workers = {
        role: replace(worker, timeout_ms=worker.timeout_ms or dispatch.timeout_ms) for role, worker in workers.items()
    }
    return replace(config, workers=timed_workers, dispatch=dispatch)


def _read_pool_documents(repo: Path, errors: ConfigErrors) -> dict[str, Document[PoolFile]]:
    """Return the documents that apply to `repo` by scope, in increasing precedence."""
    documents = {}
    if (repo / POOL_FILE).exists():
        documents["project"] = read_document(repo / POOL_FILE, PoolFile, errors)
    inherits_machine_pool = all(document.value and document.value.inherits for document in documents.values())
    if inherits_machine_pool and get_machine_pool_path().exists():
        return {"machine": read_document(get_machine_pool_path(), PoolFile, errors), **documents}
    return documents


def _merge_pool_file(pool: Pool, pool_file: PoolFile, scope: str) -> Pool:
    agents = {name: Agent(run=agent) if isinstance(agent, str) else agent for name, agent in pool_file.agents.items()}
    roles = {role: _normalize_binding(binding) for role, binding in pool_file.roles.items()}
    option_names = ("profiles", "seed", "suspend_ms", "rotate_builder", "resume_conversation")
    return replace(
        pool,
        agents=pool.agents | agents,
        roles=pool.roles | roles,
        sources=pool.sources | dict.fromkeys(roles, scope),
        **{name: value for name in option_names if (value := getattr(pool_file, name)) is not None},
    )


def _normalize_binding(binding: str | tuple[str, ...] | Binding) -> Binding:
    if isinstance(binding, str):
        return Binding("fixed", (binding,))
    return Binding(agent_names=binding) if isinstance(binding, tuple) else binding


def _validate_pool_file(document: Document[PoolFile], pool_file: PoolFile, pool: Pool | None, scope: str) -> None:
    if scope == "machine" and pool_file.inherits:
        document.add_error(("inherits",), "is valid only in a project's agents.yaml")
    for name, agent in pool_file.agents.items():
        if isinstance(agent, Agent):
            document.add_errors((("agents", name, *key), message) for key, message in agent.iter_errors())
    for role in pool_file.roles:
        if pool and pool.sources[role] == scope:
            messages = _iter_binding_errors(role, pool.roles[role], pool.agents)
            document.add_errors((("roles", role), message) for message in messages)


def _iter_binding_errors(role: str, binding: Binding, agents: Mapping[str, Agent]) -> Iterator[str]:
    if role == "verifier":
        yield "a check runs the project's own command, never an agent; define it under workers in the config"
    elif role not in _ROLES and (closest_role := find_closest_match(role, _ROLES, cutoff=0.85)):
        yield f"did you mean {closest_role}?"
    if not agents:
        yield "the pool has no agents; list them under agents"
    elif binding.select == "fixed" and len(binding.agent_names or ()) != 1:
        yield "a fixed role must list exactly one agent"
    elif binding.agent_names == ():
        yield "must list at least one agent"
    else:
        unknown_names = (name for name in binding.agent_names or () if name not in agents)
        yield from (f"there is no agent {name}; {format_suggestion(name, agents)}" for name in unknown_names)

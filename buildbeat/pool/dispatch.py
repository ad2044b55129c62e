"""Selects a Run's profile and agents before it starts. These functions block: they read the history and run probes."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from buildbeat.backlog.card_plans import get_card_tags
from buildbeat.common.errors import Refused, create_hint
from buildbeat.common.tags import get_tag_values
from buildbeat.config.model import RunConfig
from buildbeat.config.pool import Pool, apply_role_assignments, load_pool
from buildbeat.config.profiles import get_requested_profile
from buildbeat.config.run import PROJECT_FILE
from buildbeat.config.settings import Settings
from buildbeat.config.yaml.document import load_document
from buildbeat.git.repository import find_root
from buildbeat.kernel.events import Dispatch
from buildbeat.kernel.run.state import RunState
from buildbeat.kernel.workflow import get_profile_name
from buildbeat.pool.health import get_last_builder
from buildbeat.pool.probing import probe_agent_statuses
from buildbeat.pool.roles import RoleAssigner, Unavailable
from buildbeat.runner.work_config import apply_fallback_workers, load_work_config, reload_config
from buildbeat.store.layout import Repo
from buildbeat.store.runs.history import list_runs
from buildbeat.store.runs.participation import list_participations
from buildbeat.store.runs.run_record import build_run_record

#: The value of `Dispatch.why` when no option, tag or rule requested a profile.
DEFAULT_PROFILE_REASON = "the config's workflow"


class Route(Struct, frozen=True):
    """The result of routing. `config` is ready to start unless `unavailable` is set."""

    config: RunConfig
    dispatch: Dispatch
    unavailable: Unavailable | None


def dispatch_card(
    repo: Repo,
    config_path: Path | None,
    work: str,
    tags: Sequence[str],
    *,
    busy: Mapping[str, int],
    timeout_ms: int,
    last_builder: str | None = None,
) -> RunConfig | Unavailable:
    """Load the config of `work` and route it. See `route_run` for the parameters."""
    config = load_work_config(repo, config_path, work, {})
    route = route_run(repo, config, tags, busy=busy, timeout_ms=timeout_ms, last_builder=last_builder)
    return route.unavailable or route.config


def dispatch_manual_start(config: RunConfig, profile: str | None = None) -> RunConfig:
    """Route a Run that a user starts. Suspended agents are a fallback, since the user may have fixed the cause."""
    repo = Repo(find_root(config.repo))
    tags = get_card_tags(repo, config) if _has_build_step(config) else ()
    route = route_run(repo, config, tags, profile=profile, ignore_suspensions=not load_pool(repo.root).agents)
    if route.unavailable:
        route = route_run(repo, config, tags, profile=profile, ignore_suspensions=True)
    if route.unavailable:
        raise Refused(route.unavailable.reason, create_hint("agents", "list", why="show the agent pool"))
    return route.config


def route_run(
    repo: Repo,
    config: RunConfig,
    tags: Sequence[str],
    *,
    profile: str | None = None,
    busy: Mapping[str, int] = {},
    timeout_ms: int | None = None,
    last_builder: str | None = None,
    ignore_suspensions: bool = False,
) -> Route:
    """Select the profile of `config` and assign an agent to each role.

    `busy` is the number of active Runs of each agent. `last_builder` overrides the history, for a Run that may not
    have a ledger yet.
    """
    pool = load_pool(repo.root)
    work_settings = _load_work_settings(config)
    runs = list_runs(repo) if pool.agents or not ignore_suspensions else []
    agents = probe_agent_statuses(repo, pool, runs, busy)
    if ignore_suspensions:
        agents = {name: replace(agent, suspension=None) for name, agent in agents.items()}

    profile_rules = pool.profiles if _has_build_step(config) and not work_settings.workflow else ()
    requested = get_requested_profile(config.work or "", tags, profile_rules)
    if profile:
        requested = (profile, "requested with --profile")
    profile, reason = requested or (get_profile_name(config.rules.workflow.name), DEFAULT_PROFILE_REASON)
    if requested:
        config, reason = _apply_profile(repo, config, profile, reason)

    def assign_roles(run_config: RunConfig) -> RoleAssigner:
        effective_pool = _remove_overridden_roles(pool, run_config, work_settings)
        capabilities = tuple(get_tag_values(tags, "needs"))
        return RoleAssigner(run_config, effective_pool, agents, capabilities, last_builder or get_last_builder(runs))

    assigner = assign_roles(config)
    if profile == "adversarial" and _has_build_step(config) and assigner.is_tester_missing:
        reason = f"adversarial ({reason}) needs a second agent as tester, and there is none"
        if len(assigner.builder_aliases) > 1:
            reason += f": {' and '.join(assigner.builder_aliases)} have the same command, so they count as one"
        profile = "verified"
        config, reason = _apply_profile(repo, config, profile, reason)
        assigner = assign_roles(config)
    dispatch = Dispatch(profile, reason, assigner.filled_assignments, timeout_ms, pool.resume_conversation)
    return Route(
        apply_fallback_workers(apply_role_assignments(config, dispatch, pool)),
        replace(dispatch, cast=assigner.assignments),
        assigner.unavailable,
    )


def list_assigned_agents(dispatch: Dispatch | None) -> set[str]:
    """Return the agents of a Run. Each counts once against its capacity, regardless of its number of roles."""
    return {assignment.agent for assignment in dispatch.cast.values()} if dispatch else set()


def is_waiting_for_agent(state: RunState) -> bool:
    """Return whether the Run stopped because its agent was unavailable, which is not a failure of the Work."""
    return _get_awaited_agent(state) is not None


def is_agent_available(repo: Repo, state: RunState) -> bool:
    """Return whether the suspension of the agent that the Run waits for has ended."""
    agents = probe_agent_statuses(repo, load_pool(repo.root), list_runs(repo), {})
    agent = agents.get(_get_awaited_agent(state) or "")
    return agent is None or agent.suspension is None


def filter_at_capacity(repo: Repo, agent_names: Iterable[str], busy: Mapping[str, int]) -> list[str]:
    """Return those of `agent_names` that cannot take another Run."""
    agents = probe_agent_statuses(repo, load_pool(repo.root), list_runs(repo), busy) if busy else {}
    return sorted(name for name in agent_names if name in agents and agents[name].is_at_capacity)


def _get_awaited_agent(state: RunState) -> str | None:
    if not (state.request and state.request.kind == "infra" and state.attempts):
        return None
    role = state.attempts[-1].started.worker
    participations = (entry for entry in list_participations(build_run_record(state)) if entry.role == role)
    latest = max(participations, key=lambda entry: entry.ended_at, default=None)
    return latest.agent if latest and latest.fault else None


def _has_build_step(config: RunConfig) -> bool:
    """Return False for a review of existing commits, whose workflow no profile rule may replace."""
    return any(step.worker == "builder" for step in config.rules.list_steps_from(config.rules.entry))


def _load_work_settings(config: RunConfig) -> Settings:
    """Return only the settings in the Work's own config file, which override the pool."""
    if config.path and config.path.resolve() != (config.repo / PROJECT_FILE).resolve():
        return load_document(config.path, Settings)
    return Settings()


def _remove_overridden_roles(pool: Pool, config: RunConfig, work_settings: Settings) -> Pool:
    overridden_roles = work_settings.workers.keys() | (() if pool.has_project_file else config.workers.keys())
    return replace(pool, roles={role: binding for role, binding in pool.roles.items() if role not in overridden_roles})


def _apply_profile(repo: Repo, config: RunConfig, profile: str, reason: str) -> tuple[RunConfig, str]:
    """Return the config for `profile`, and `reason` with any addition.

    This resets `entry`, because the entry of another workflow would skip the profile's first steps.
    """
    entry = {"designed": "spec", "adversarial": "tests"}.get(profile, "build")
    if entry == "spec" and config.work and repo.get_artifact_path(config.work, "spec").exists():
        entry = "build"
        reason += "; spec.md already exists"
    overrides: dict[str, object] = {"workflow": profile, "entry": "plan" if config.rules.entry == "plan" else entry}
    return reload_config(repo, config, overrides), reason

"""Prepares and executes the Run of a selected card."""

from collections.abc import Collection, Mapping

from anyio.to_thread import run_sync
from msgspec import Struct
from msgspec.structs import replace

from buildbeat.backlog.card_plans import write_plan
from buildbeat.backlog.circuit_breakers import CardRun
from buildbeat.common.errors import BuildbeatError
from buildbeat.config.model import Requirement, RunConfig
from buildbeat.kernel.run.state import RunState
from buildbeat.kernel.scope import format_list
from buildbeat.pool import dispatch
from buildbeat.pool.roles import Unavailable
from buildbeat.runner.decisions.approval import create_approval_handler
from buildbeat.runner.hooks import RunHooks
from buildbeat.runner.requirements import RequirementResult, probe_requirements
from buildbeat.runner.start import allocate_run_id, resume_run, start_run
from buildbeat.runner.user import identify_user
from buildbeat.scheduler.eligibility import SelectedCard
from buildbeat.scheduler.options import LoopOptions
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.run_ledger import read_ledger
from buildbeat.store.runs import scheduled_runs
from buildbeat.store.runs.history import list_runs

_RECOVERY_TIMEOUT_MS = 5 * 60 * 1000

#: What `execute_scheduled_run` returned or raised.
ExecutionOutcome = RunState | BuildbeatError | OSError


class ScheduledRun(Struct, frozen=True, kw_only=True):
    id: str
    selected_card: SelectedCard
    agents: set[str]
    #: The config of a new Run. None resumes an existing Run.
    config: RunConfig | None = None
    #: The transition to approve, for a Run whose agent is available again.
    pending_transition: str | None = None

    @property
    def card_id(self) -> str:
        return self.selected_card.card.id

    def to_card_run(self) -> CardRun:
        return CardRun(self.id, self.card_id, "RUNNING", created_at="", updated_at="")


def schedule_run(
    repo: Repo,
    options: LoopOptions,
    selected_card: SelectedCard,
    *,
    busy: Mapping[str, int],
    last_builder: str | None,
    met_requirements: Collection[Requirement],
) -> ScheduledRun | Unavailable:
    """Assign agents, write the plan and allocate the id. The Run does not probe `met_requirements` again."""
    if selected_card.resumed_run_id:
        state = read_ledger(repo, selected_card.resumed_run_id).require_valid_state()
        return schedule_resume(repo, selected_card, state, busy)
    card = selected_card.card
    timeout_ms = options.config.settings.step_timeout_ms
    config = dispatch.dispatch_card(
        repo, options.config.path, card.id, card.tags, busy=busy, timeout_ms=timeout_ms, last_builder=last_builder
    )
    if isinstance(config, Unavailable):
        return config
    write_plan(repo, options.config.backlog, card, is_controlled=selected_card.is_controlled, by=options.by)
    run_id = allocate_run_id(repo, replace(config, run=f"RUN-{card.id}"), list_runs(repo), attempt_new=True)
    requires = tuple(requirement for requirement in config.requires if requirement not in met_requirements)
    base = selected_card.start_point.commit if selected_card.start_point else config.base
    config = replace(config, run=run_id, base=base, requires=requires, supersede=False)
    agents = dispatch.list_assigned_agents(config.dispatch)
    return ScheduledRun(id=run_id, selected_card=selected_card, agents=agents, config=config)


def schedule_resume(
    repo: Repo, selected_card: SelectedCard, state: RunState, busy: Mapping[str, int]
) -> ScheduledRun | Unavailable:
    agents = dispatch.list_assigned_agents(state.dispatch)
    if full_agents := dispatch.filter_at_capacity(repo, agents, busy):
        return Unavailable(f"{state.id} resumes when {format_list(full_agents)} has free capacity")
    transition = state.request.transition if state.request and not selected_card.resumed_run_id else None
    return ScheduledRun(id=state.id, selected_card=selected_card, agents=agents, pending_transition=transition)


async def execute_scheduled_run(
    repo: Repo, scheduled_run: ScheduledRun, run_hooks: RunHooks, *, is_parallel: bool, by: str | None
) -> RunState:
    if scheduled_run.config is None:
        handler = None
        if scheduled_run.pending_transition:
            user = await run_sync(identify_user, repo, by)
            handler = create_approval_handler(user, transition=scheduled_run.pending_transition)
        return await resume_run(
            repo, scheduled_run.id, decision_handler=handler, parallel=is_parallel, run_hooks=run_hooks
        )
    config = replace(scheduled_run.config, parallel=is_parallel or scheduled_run.config.parallel)
    start_point = scheduled_run.selected_card.start_point
    with scheduled_runs.mark_scheduled(repo, scheduled_run.id):
        return await start_run(config, target=start_point.target_branch if start_point else None, run_hooks=run_hooks)


async def remove_stale_markers(repo: Repo) -> None:
    """Recover from a kill, which can leave a marker without a Run, or an ended Run without its run-record."""
    runs = {run.id: run for run in await run_sync(list_runs, repo)}
    for run_id in scheduled_runs.list_scheduled_runs(repo):
        run = runs.get(run_id)
        if run and (run.is_open or run.status == "DAMAGED"):
            continue
        if run and not run.compacted:
            await resume_run(repo, run_id)
        scheduled_runs.remove_marker(repo, run_id)


async def list_unmet_requirements(config: RunConfig) -> list[RequirementResult]:
    """Return the requirements that are still unmet after running the `recover:` command of each failed one once."""
    results = await probe_requirements(config)
    failed = (requirement for requirement, result in zip(config.requires, results, strict=True) if not result.is_met)
    if recovery_commands := dict.fromkeys(requirement.recover for requirement in failed if requirement.recover):
        for command in recovery_commands:
            recovery = Requirement(probe=command, timeout_ms=_RECOVERY_TIMEOUT_MS)
            await probe_requirements(replace(config, requires=(recovery,)))
        results = await probe_requirements(config)
    return [result for result in results if not result.is_met]

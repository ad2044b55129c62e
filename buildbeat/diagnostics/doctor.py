"""Predicts the result of `start` by calling the same code that `start` runs."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from buildbeat.common.errors import BuildbeatError, create_hint
from buildbeat.config.model import RunConfig
from buildbeat.config.toolchains.test_collection import list_collection_warnings
from buildbeat.diagnostics import enforcement
from buildbeat.diagnostics.baseline import run_baseline
from buildbeat.diagnostics.check import Diagnostic, convert_error
from buildbeat.diagnostics.dry_run import create_simulated_state, simulate_run
from buildbeat.diagnostics.filters import check_filters
from buildbeat.diagnostics.programs import check_programs
from buildbeat.kernel.run.facts import Facts
from buildbeat.kernel.run.state import Attempt, RunState
from buildbeat.runner import start
from buildbeat.runner.admission import acquire_run_locks
from buildbeat.runner.assembly import load_resources
from buildbeat.runner.attempt.criteria import list_empty_section_warnings
from buildbeat.runner.requirements import probe_requirements
from buildbeat.runner.work_config import require_buildable_plan
from buildbeat.store.layout import Repo, validate_id
from buildbeat.store.runs.facts import aggregate_budget_usage, read_stored_facts
from buildbeat.store.runs.history import list_runs
from buildbeat.store.runs.summary import RunSummary
from buildbeat.store.works.work import require_work

__all__ = ["Diagnostic", "convert_error", "run_diagnostics"]

#: A placeholder id for the Work that `start "a goal"` would create.
_NEW_WORK = "WORK-_new"


async def run_diagnostics(
    repo: Repo, config: RunConfig, *, attempt_new: bool = False, baseline: bool = False
) -> list[Diagnostic]:
    """Return the diagnostics for a Run with `config`. With `baseline`, also run its checks on the base commit."""
    config = replace(config, repo=repo.root)
    work = validate_id(config.work or _NEW_WORK, "Work")
    runs = list_runs(repo)
    if config.work and not config.path:
        require_work(repo, work)
    diagnostics = [
        Diagnostic("requires", "ok" if result.is_met else "fail", f"{result.name}: {result.detail}")
        for result in await probe_requirements(config)
    ]
    diagnostics.append(await _check_locks(repo, config, work))
    try:
        require_buildable_plan(repo, work)
        resources = await load_resources(replace(config, requires=()))
        created_event = start.create_run_event(repo, resources, work, None, None)
        run_id = start.allocate_run_id(repo, replace(config, work=work), runs, attempt_new)
        state = create_simulated_state(run_id, work, created_event)
        facts = _read_facts(repo, config, state, runs)
    except BuildbeatError as error:
        return [*diagnostics, convert_error("start", error)]
    diagnostics += check_programs(config, state.base)
    diagnostics += enforcement.check_policies(config)
    diagnostics += enforcement.check_isolation(config)
    diagnostics += enforcement.check_budgets(config, facts)
    diagnostics += [Diagnostic("tests", "warn", text) for text in list_collection_warnings(repo.root)]
    if config.work:
        diagnostics += _check_artifacts(facts)
    diagnostics += check_filters(repo.root, state.base)
    diagnostics += [Diagnostic("artifacts", "warn", text) for text in list_empty_section_warnings(repo, work)]
    if baseline:
        attempts = await run_baseline(repo, resources, work, created_event)
        diagnostics += map(_check_baseline_attempt, attempts)
        if not attempts:
            diagnostics.append(Diagnostic("baseline", "fail", "no check is configured"))
    diagnostics += _describe_start(config, state, runs)
    diagnostics += _describe_first_stop(state, facts)
    return diagnostics


def _read_facts(repo: Repo, config: RunConfig, state: RunState, runs: Sequence[RunSummary]) -> Facts:
    """Return the facts of the simulated Run. Without a Work, assume a goal, which counts as an accepted plan."""
    earlier_usage = aggregate_budget_usage(run for run in runs if run.work == state.work)
    facts = replace(read_stored_facts(repo, state), workers=frozenset(config.workers), other_runs_usage=earlier_usage)
    if config.work:
        return facts
    placeholder_digests = {"plan": "goal"}
    return replace(facts, artifacts=placeholder_digests, accepted=placeholder_digests)


async def _check_locks(repo: Repo, config: RunConfig, work: str) -> Diagnostic:
    try:
        async with acquire_run_locks(repo, work, parallel=config.parallel, on_queued=None):
            return Diagnostic("locks", "ok", "no other Run holds a required lock")
    except BuildbeatError as error:
        return convert_error("locks", error)


def _check_artifacts(facts: Facts) -> Iterator[Diagnostic]:
    if not facts.artifacts:
        yield Diagnostic("artifacts", "warn", "the Work has no plan.md and no intent.md")
    for name in facts.artifacts:
        if name in facts.accepted and not facts.is_accepted(name):
            yield Diagnostic("artifacts", "warn", f"{name}.md is stale: it changed after it was accepted")
        else:
            yield Diagnostic("artifacts", "ok", f"{name}.md is {'accepted' if name in facts.accepted else 'a draft'}")


def _check_baseline_attempt(attempt: Attempt) -> Diagnostic:
    result = attempt.result
    assert result is not None
    if not attempt.succeeded:
        text = f"{attempt.step} does not pass on the base commit: {result.problem}\n{result.excerpt or ''}"
        return Diagnostic("baseline", "fail", text.rstrip())
    text = f"{attempt.step} passes on the base commit, in {attempt.duration_ms / 1000:.1f} s"
    return Diagnostic("baseline", "warn" if result.flags else "ok", "\n".join([text, *result.flags]))


def _describe_start(config: RunConfig, state: RunState, runs: list[RunSummary]) -> Iterator[Diagnostic]:
    if not config.work:
        yield Diagnostic("start", "ok", f"a goal would create a Work and start its Run at {state.base[:12]}")
        return
    yield Diagnostic("start", "ok", f"{state.id} would start at {state.base[:12]}")
    for open_run in (run.id for run in runs if config.supersede and run.work == state.work and run.is_open):
        yield Diagnostic(
            "start",
            "warn",
            f"it would supersede {open_run}",
            (create_hint("status", "--run", open_run, why="check its status first"),),
        )


def _describe_first_stop(state: RunState, facts: Facts) -> Iterator[Diagnostic]:
    simulation = simulate_run(state, facts)
    position = f"if every step passes, after {', '.join(simulation.steps)}" if simulation.steps else "before any step"
    if simulation.termination:
        yield Diagnostic(
            "start",
            "fail",
            f"{position} the Run ends as {simulation.termination.status}: {simulation.termination.reason}",
        )
    elif simulation.request and simulation.request.is_final:
        yield Diagnostic(
            "start", "ok", f"{position} the Run stops at the final decision, {simulation.request.transition}"
        )
        yield from (
            Diagnostic("start", "warn", f"approval would be refused: {reason}", simulation.hints)
            for reason in simulation.refusal_reasons
        )
    elif simulation.request:
        reason = "; ".join(simulation.request.reasons)
        yield Diagnostic(
            "start", "warn", f"{position} the Run stops at {simulation.request.transition}: {reason}", simulation.hints
        )

"""Compares agents and profiles. The figures are advisory and never affect routing."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from buildbeat.kernel.usage import Spend
from buildbeat.kernel.workflow import get_profile_name
from buildbeat.store.runs.participation import Participation
from buildbeat.store.runs.summary import RunSummary

_FAILURE_STOPS = frozenset(("repeated-failure", "scope-violation", "empty-build", "commit-refused", "finding-triage"))


class Cohort(Struct, frozen=True, rename="camel", kw_only=True):
    """Time and cost are totals, which include failed attempts and reverted edits."""

    name: str
    #: None for a profile.
    role: str | None = None
    runs: int
    #: Among the Runs whose build was evaluated, the fraction that reached the final decision without a fix.
    first_pass_rate: float | None
    fix_rounds: int
    review_rounds: int
    reverts: int
    worker_ms: int
    spend: Spend


def group_by_profile(runs: Sequence[RunSummary]) -> list[Cohort]:
    groups = defaultdict(list)
    for run in runs:
        groups[get_run_profile(run)].append(run)
    return [_build_profile_cohort(name, groups[name]) for name in sorted(groups)]


def group_by_agent(runs: Sequence[RunSummary]) -> list[Cohort]:
    """Time and cost are the agent's own. The round counts are those of the Runs in which it participated."""
    groups = defaultdict(list)
    for run in runs:
        for participation in run.participations:
            if participation.attempts:
                groups[participation.role, participation.agent].append((run, participation))
    return [_build_agent_cohort(*key, groups[key]) for key in sorted(groups)]


def get_run_profile(run: RunSummary) -> str:
    return run.profile or get_profile_name(run.workflow or "?")


def count_fix_attempts(run: RunSummary) -> int:
    """Return the number of attempts of the Run's fix step, whatever that step is named."""
    if run.fix_step is None:
        return 0
    return run.attempts.get(run.fix_step, 0) - _is_built_by_fix_step(run)


def count_fix_rounds(run: RunSummary) -> int:
    """Like `count_fix_attempts`, but exclude attempts that failed with an infrastructure error."""
    if run.fix_step is None:
        return 0
    return max(0, len(run.durations.get(run.fix_step, ())) - _is_built_by_fix_step(run))


def _is_built_by_fix_step(run: RunSummary) -> bool:
    """A workflow may route failures back to its build step, whose first attempt is then not a fix."""
    roles = (participation.role for participation in run.participations if participation.attempts)
    return next(iter(run.attempts), None) == run.fix_step and next(roles, None) == "builder"


def _build_profile_cohort(name: str, runs: list[RunSummary]) -> Cohort:
    return Cohort(
        name=name,
        runs=len(runs),
        first_pass_rate=_compute_first_pass_rate(runs),
        fix_rounds=sum(map(count_fix_rounds, runs)),
        review_rounds=sum(run.cost.review_rounds for run in runs),
        reverts=sum(participation.reverts for run in runs for participation in run.participations),
        worker_ms=sum(run.cost.worker_ms for run in runs),
        spend=sum((run.cost.spend for run in runs), Spend()),
    )


def _build_agent_cohort(role: str, name: str, assignments: list[tuple[RunSummary, Participation]]) -> Cohort:
    runs = [run for run, _ in assignments]
    participations = [participation for _, participation in assignments]
    return Cohort(
        name=name,
        role=role,
        runs=len(runs),
        first_pass_rate=_compute_first_pass_rate(runs) if role == "builder" else None,
        fix_rounds=sum(map(count_fix_rounds, runs)),
        review_rounds=sum(run.cost.review_rounds for run in runs),
        reverts=sum(participation.reverts for participation in participations),
        worker_ms=sum(participation.ms for participation in participations),
        spend=sum((participation.spend for participation in participations), Spend()),
    )


def _compute_first_pass_rate(runs: list[RunSummary]) -> float | None:
    results = [result for result in map(_is_first_pass, runs) if result is not None]
    return sum(results) / len(results) if results else None


def _is_first_pass(run: RunSummary) -> bool | None:
    """Return None if no step has evaluated the build, for example after an infrastructure failure."""
    is_waiting_for_fix = run.waiting is not None and run.waiting[0] == f"enter-{run.fix_step}"
    needs_fix = count_fix_attempts(run) > 0 or (is_waiting_for_fix and not _is_built_by_fix_step(run))
    if needs_fix or _FAILURE_STOPS.intersection(run.request_kinds):
        return False
    return True if "final-decision" in run.request_kinds else None

"""Aggregates outcomes, wait times and cost over every Run of a repository."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from buildbeat.kernel.usage import Spend
from buildbeat.queries.steps import collect_samples, compute_median
from buildbeat.reporting.cohorts import Cohort, count_fix_attempts, group_by_agent, group_by_profile
from buildbeat.store.runs.summary import RunSummary

#: An approval within this time is too fast to include reading the diff.
INSTANT_APPROVAL_MS = 10_000
_BUDGET_STOPS = ("budget", "work-review-cap")


class StepDuration(Struct, frozen=True, rename="camel"):
    median_ms: int
    samples: int


class Metrics(Struct, frozen=True, rename="camel", kw_only=True):
    runs: int
    corrupted: int
    terminal: dict[str, int]
    waiting_human: int
    running: int
    auto_reached_human_rate: float | None
    #: The number of Runs, by their number of fix attempts.
    fix_attempts: dict[int, int]
    approval_wait_ms: list[int]
    evidence_completeness: float | None
    finished_steps: int
    stale_approvals: int
    budget_stops: int
    step_durations: dict[str, StepDuration]
    median_approval_wait_ms: int | None
    instant_approval_rate: float | None
    review_rounds: int
    infra_failures: int
    worker_ms: int
    spend: Spend
    profiles: list[Cohort]
    agents: list[Cohort]


def compute_metrics(all_runs: Sequence[RunSummary]) -> Metrics:
    runs = [run for run in all_runs if run.status != "DAMAGED"]
    wait_times_ms = [wait_ms for run in runs for wait_ms in run.approval_waits_ms]
    approval_times_ms = [wait_ms for run in runs for wait_ms in run.approved_after_ms]
    step_count = sum(run.finished_steps for run in runs)
    return Metrics(
        runs=len(all_runs),
        corrupted=len(all_runs) - len(runs),
        terminal=dict(Counter(run.status for run in runs if not run.is_open)),
        waiting_human=sum(run.status == "WAITING_HUMAN" for run in runs),
        running=sum(run.status in ("CREATED", "RUNNING") for run in runs),
        auto_reached_human_rate=_compute_ratio(sum(run.cost.human_waits > 0 for run in runs), len(runs)),
        fix_attempts=dict(sorted(Counter(map(count_fix_attempts, runs)).items())),
        approval_wait_ms=wait_times_ms,
        evidence_completeness=_compute_ratio(sum(run.evidenced_steps for run in runs), step_count),
        finished_steps=step_count,
        stale_approvals=sum(run.stale_approvals for run in runs),
        budget_stops=sum(kind in _BUDGET_STOPS for run in runs for kind in run.request_kinds),
        step_durations={
            step: StepDuration(compute_median(durations), len(durations))
            for step, durations in collect_samples(runs).items()
        },
        median_approval_wait_ms=compute_median(wait_times_ms) if wait_times_ms else None,
        instant_approval_rate=_compute_ratio(
            sum(wait_ms < INSTANT_APPROVAL_MS for wait_ms in approval_times_ms), len(approval_times_ms)
        ),
        review_rounds=sum(run.cost.review_rounds for run in runs),
        infra_failures=sum(run.cost.infra_failures for run in runs),
        worker_ms=sum(run.cost.worker_ms for run in runs),
        spend=sum((run.cost.spend for run in runs), Spend()),
        profiles=group_by_profile(runs),
        agents=group_by_agent(runs),
    )


def _compute_ratio(numerator: int, denominator: int) -> float | None:
    return numerator / denominator if denominator else None

"""A Run's attempts and steps, with their actual and typical durations."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from buildbeat.kernel.events import TestReport
from buildbeat.kernel.findings import Finding
from buildbeat.kernel.run.state import Attempt, RunState
from buildbeat.kernel.usage import Usage
from buildbeat.store.runs.run_record import AttemptRow, RunRecord
from buildbeat.store.runs.summary import RunSummary

#: The duration in milliseconds of every completed attempt, by step.
Samples = dict[str, list[int]]


class Typical(Struct, frozen=True):
    ms: int
    samples: int

    def is_late(self, elapsed_ms: int) -> bool:
        return elapsed_ms > 2 * self.ms + 1000


class AttemptView(Struct, frozen=True, rename="camel", kw_only=True):
    step: str
    attempt: int
    #: `passed`, `running`, `interrupted`, `findings` for a review that blocked, or the kind of failure.
    result: str
    ms: int
    #: Computed from the earlier attempts.
    typical: Typical | None
    agent: str | None
    model: str | None
    usage: Usage | None
    problem: str | None = None
    tests: TestReport | None = None
    findings: tuple[Finding, ...] | None = None
    #: The Run whose cached pass on the same tree replaced this attempt.
    reused: str | None = None


class StepView(Struct, frozen=True, rename="camel"):
    step: str
    #: The result of its last attempt, or `pending`.
    result: str
    attempts: int
    last_ms: int | None
    total_ms: int | None
    typical: Typical | None
    reused: str | None = None
    agent: str | None = None
    model: str | None = None


def collect_samples(runs: Iterable[RunSummary], *, excluded_run: str | None = None) -> Samples:
    samples: Samples = defaultdict(list)
    for run in runs:
        if run.id != excluded_run:
            for step, durations in run.durations.items():
                samples[step] += durations
    return dict(samples)


def get_typical_duration(step: str, samples: Samples, rows: Sequence[AttemptRow]) -> Typical | None:
    durations = [
        *samples.get(step, ()),
        *(row.duration_ms for row in rows if row.step == step and row.has_valid_duration),
    ]
    return Typical(compute_median(durations), len(durations)) if durations else None


def compute_median(values: Iterable[int]) -> int:
    sorted_values = sorted(values)
    middle = len(sorted_values) // 2
    return round((sorted_values[middle] + sorted_values[~middle]) / 2)


def build_attempt_views(record: RunRecord, state: RunState | None, samples: Samples) -> list[AttemptView]:
    """Without `state`, the views lack the details that only the ledger holds."""
    views = []
    assignments = record.dispatch.cast if record.dispatch else {}
    for index, row in enumerate(record.steps):
        attempt = state.attempts[index] if state else None
        log = attempt.log if attempt else None
        views.append(
            AttemptView(
                step=row.step,
                attempt=row.attempt,
                result=_derive_result(row, attempt),
                ms=row.duration_ms,
                typical=get_typical_duration(row.step, samples, record.steps[:index]),
                agent=assignments[row.worker].agent if row.worker in assignments and not row.attendant else row.agent,
                model=row.model,
                usage=row.usage,
                problem=_describe_failure(attempt) if attempt else None,
                tests=log.tests if log else None,
                findings=attempt.findings if attempt else None,
                reused=log.reused.run if log and log.reused else None,
            )
        )
    return views


def build_step_views(
    record: RunRecord, attempts: Sequence[AttemptView], remaining_steps: Sequence[str], samples: Samples
) -> list[StepView]:
    views = []
    for step in dict.fromkeys((*record.attempts, *remaining_steps)):
        typical = get_typical_duration(step, samples, record.steps)
        step_attempts = [attempt for attempt in attempts if attempt.step == step]
        if not step_attempts:  # the npm tool's run-record only counts attempts
            attempt_count = record.attempts.get(step, 0)
            views.append(StepView(step, "unknown" if attempt_count else "pending", attempt_count, None, None, typical))
            continue
        last = step_attempts[-1]
        durations = [attempt.ms for attempt in step_attempts if attempt.result not in ("running", "interrupted")]
        last_ms = durations[-1] if durations else None
        total_ms = sum(durations) if durations else None
        views.append(
            StepView(
                step, last.result, len(step_attempts), last_ms, total_ms, typical, last.reused, last.agent, last.model
            )
        )
    return views


def list_remaining_steps(state: RunState) -> list[str]:
    """Return the steps from the Run's position onward, assuming that each passes."""
    if state.terminal or not state.frozen:
        return []
    return [step.id for step in state.rules.list_steps_from(state.position)]


def _derive_result(row: AttemptRow, attempt: Attempt | None) -> str:
    if attempt and attempt.result and attempt.result.interrupted:
        return "interrupted"
    if attempt and any(
        item.kind == "review" and item.findings and item.status != "passed" for item in attempt.evidence
    ):
        return "findings"
    return row.fault or ("passed" if row.status == "succeeded" else row.status)


def _describe_failure(attempt: Attempt) -> str | None:
    result = attempt.result
    if result is None or attempt.succeeded:
        return None
    return result.problem or (f"exit status {result.exit_code}" if result.exit_code else None)

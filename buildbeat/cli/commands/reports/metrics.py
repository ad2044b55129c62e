"""The `metrics` command."""

from collections.abc import Iterator

from buildbeat.cli.options import ContextOption, JsonOption
from buildbeat.cli.output import print_json, print_lines
from buildbeat.cli.rendering.cohorts import render_cohorts
from buildbeat.cli.rendering.table import align_rows
from buildbeat.common.styled_text import make_dim
from buildbeat.queries.formatting import format_duration, format_spend, pluralize
from buildbeat.reporting.metrics import INSTANT_APPROVAL_MS, Metrics
from buildbeat.services.reports import get_metrics


def show_metrics(*, context: ContextOption, json: JsonOption = False) -> None:
    """Summarize every Run of this repository. No data leaves the machine."""
    result = get_metrics(context)
    if json:
        print_json(result)
    else:
        print_lines(*align_rows((make_dim(name), value or "none") for name, value in _iter_rows(result)))
        print_lines(*render_cohorts(result.profiles, result.agents))


def _iter_rows(result: Metrics) -> Iterator[tuple[str, str]]:
    states = {
        "waiting": result.waiting_human,
        "running": result.running,
        **result.terminal,
        "damaged": result.corrupted,
    }
    counts = ", ".join(f"{count} {state.lower()}" for state, count in states.items() if count)
    yield "Runs", counts and f"{result.runs}: {counts}"
    yield "reached a user", _format_percentage(result.auto_reached_human_rate)
    yield "steps with evidence", f"{_format_percentage(result.evidence_completeness)} of {result.finished_steps}"
    yield (
        "fix attempts",
        ", ".join(
            f"{pluralize(run_count, 'Run')} with {fix_count} {'fix' if fix_count == 1 else 'fixes'}"
            for fix_count, run_count in result.fix_attempts.items()
        ),
    )
    yield "review rounds", str(result.review_rounds)
    waits = result.approval_wait_ms
    median = format_duration(result.median_approval_wait_ms or 0)
    yield "approval waits", f"{len(waits)}, median {median}, longest {format_duration(max(waits))}" if waits else ""
    yield (
        "instant approvals",
        f"{_format_percentage(result.instant_approval_rate)} (in under {format_duration(INSTANT_APPROVAL_MS)})",
    )
    yield "stale approvals", str(result.stale_approvals)
    yield "budget stops", str(result.budget_stops)
    yield "infra failures", str(result.infra_failures)
    medians = (
        f"{step} {format_duration(row.median_ms)} (of {row.samples})" for step, row in result.step_durations.items()
    )
    yield "median step", ", ".join(medians)
    yield (
        "cost",
        f"worker {format_duration(result.worker_ms)} · {format_spend(result.spend, ' · ')}",
    )


def _format_percentage(ratio: float | None) -> str:
    return "?" if ratio is None else f"{ratio:.0%}"

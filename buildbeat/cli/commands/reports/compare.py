"""The `compare` command."""

from collections.abc import Iterator
from typing import Annotated

from buildbeat.cli.options import ContextOption, JsonOption
from buildbeat.cli.output import print_json, print_lines, render_hints
from buildbeat.cli.rendering.table import render_table
from buildbeat.common.styled_text import Line, Span, make_dim
from buildbeat.queries.candidate import CandidateView
from buildbeat.queries.descriptions import format_change_size, get_result_style
from buildbeat.queries.formatting import format_duration, format_money, format_tokens, pluralize
from buildbeat.queries.steps import StepView
from buildbeat.reporting.comparison import ComparedRun, Comparison
from buildbeat.services.reports import compare_runs

Cells = dict[str, str | Span]


def show_comparison(
    first: Annotated[str, "a Run", "RUN"],
    second: Annotated[str, "another Run of the same Work", "RUN"],
    *,
    context: ContextOption,
    json: JsonOption = False,
) -> None:
    """Compare two Runs of one Work: agents, steps, candidates and cost."""
    comparison = compare_runs(context, first, second)
    if json:
        print_json(comparison)
    else:
        print_lines(*_render_comparison(comparison))


def _render_comparison(comparison: Comparison) -> Iterator[Line]:
    rows: list[list[str | Span]] = []
    for format_section in (_format_setup, _format_steps, _format_outcome):
        first_cells, second_cells = map(format_section, comparison.runs)
        rows += [
            [make_dim(name), first_cells.get(name, "-"), second_cells.get(name, "-")]
            for name in first_cells | second_cells
        ]
    yield from render_table((comparison.work, *(run.view.run for run in comparison.runs)), rows)
    if comparison.next:
        yield from ("", *render_hints(comparison.next))


def _format_setup(run: ComparedRun) -> Cells:
    view = run.view
    state = f"waiting ({view.request.kind})" if view.request else view.status if view.phase == "ended" else view.phase
    return {"state": state, "profile": run.profile, **{role: ", ".join(agents) for role, agents in run.agents.items()}}


def _format_steps(run: ComparedRun) -> Cells:
    return {step.step: _format_step(step) for step in run.view.steps if step.attempts}


def _format_step(step: StepView) -> Span:
    duration = "?" if step.total_ms is None else format_duration(step.total_ms)
    return Span(f"{step.result}, {pluralize(step.attempts, 'attempt')}, {duration}", get_result_style(step.result))


def _format_outcome(run: ComparedRun) -> Cells:
    cost = run.view.cost
    candidate = run.view.candidate
    cells = {**(_format_candidate(candidate) if candidate else {}), "reverts": str(run.reverts)}
    if cost:
        cells |= {
            "worker time": format_duration(cost.worker_ms),
            "cost": f"{format_money(cost.spend)}, {format_tokens(cost.spend)}",
        }
    return cells


def _format_candidate(candidate: CandidateView) -> Cells:
    changes = candidate.changes
    findings = candidate.findings
    severities = " ".join(finding.severity for finding in findings or ())
    return {
        "candidate": f"{candidate.commit[:12]} on {candidate.base[:12]}",
        "changes": "?" if changes is None else format_change_size(changes),
        "open findings": "not reviewed" if findings is None else severities or "none",
        "flags": str(len(candidate.flags)),
    }

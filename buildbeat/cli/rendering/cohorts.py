"""Renders the tables in which `metrics` compares profiles and agents."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from buildbeat.cli.rendering.table import render_table
from buildbeat.common.styled_text import Line, make_dim
from buildbeat.queries.formatting import format_duration, format_money, format_tokens
from buildbeat.reporting.cohorts import Cohort

_COLUMNS = ("Runs", "first pass", "fixes", "reviews", "reverts", "time", "cost")


def render_cohorts(profiles: Sequence[Cohort], agents: Sequence[Cohort]) -> Iterator[Line]:
    for title, cohorts in (("profile", profiles), ("agent", agents)):
        if cohorts:
            yield from ("", *render_table((title, *_COLUMNS), [_format_cells(cohort) for cohort in cohorts]))
    if profiles:
        yield [make_dim("The last five columns are means per Run and include failed attempts and reverts.")]


def _format_cells(cohort: Cohort) -> list[str]:
    run_count = cohort.runs
    spend = cohort.spend
    mean_spend = replace(spend, tokens=spend.tokens // run_count, micro_dollars=spend.micro_dollars // run_count)
    return [
        f"{cohort.name} as {cohort.role}" if cohort.role else cohort.name,
        str(run_count),
        _format_first_pass_rate(cohort),
        *(f"{count / run_count:.1f}" for count in (cohort.fix_rounds, cohort.review_rounds, cohort.reverts)),
        format_duration(cohort.worker_ms // run_count),
        format_money(mean_spend) + (f", {format_tokens(mean_spend)}" if mean_spend.tokens else ""),
    ]


def _format_first_pass_rate(cohort: Cohort) -> str:
    if cohort.first_pass_rate is not None:
        return f"{cohort.first_pass_rate:.0%}"
    return "?" if cohort.role in (None, "builder") else ""

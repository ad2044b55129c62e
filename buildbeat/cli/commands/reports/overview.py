"""The `overview` command."""

from collections.abc import Iterator

import msgspec

from buildbeat.cli.options import ContextOption, JsonOption, WorkOption
from buildbeat.cli.output import print_json, print_lines, render_hints
from buildbeat.cli.rendering.run import render_flags
from buildbeat.common.errors import create_hint
from buildbeat.common.styled_text import Line, Span, Style, make_bold, make_dim
from buildbeat.queries.formatting import format_duration, format_spend, pluralize
from buildbeat.queries.shell_commands import format_command_line
from buildbeat.reporting.overview import WorkCost, WorkView
from buildbeat.reporting.stages import Artifact
from buildbeat.services.context import RequestContext
from buildbeat.services.reports import get_overview

_FINAL_STAGES = ("MERGED", "RELEASED", "CLOSED", "CANCELLED")
_STAGE_STYLES: dict[str, Style] = {"RUNNING": "cyan", "DAMAGED": "red", "RUNNER_GONE": "red"}


def show_overview(*, context: ContextOption, work: WorkOption = None, json: JsonOption = False) -> None:
    """Show each Work's stage, its cost so far, and the next commands."""
    works = get_overview(context, work)
    if json:
        print_json([msgspec.to_builtins(view) | {"next": _format_next_command(context, view)} for view in works])
    elif works:
        print_lines(*[line for view in works for line in (*_render_work(view), "")][:-1])
    else:
        print_lines("there is no Work yet", *render_hints([create_hint("start", "--help", why="see how to start one")]))


def _format_next_command(context: RequestContext, view: WorkView) -> str:
    """Return a single command for scripts. Dismissing a finding qualifies only if it blocks the final approval."""
    hints = [hint for hint in view.hints if "adjudicate" not in hint.argv or view.stage == "MERGE_DECISION"]
    return format_command_line(hints[0], context.repository, None) if hints else view.advice


def _render_work(view: WorkView) -> Iterator[Line]:
    is_finished = view.stage in _FINAL_STAGES
    stage = Span(view.stage, "green" if is_finished else _STAGE_STYLES.get(view.stage, "yellow"))
    flag_count = Span(f", with {pluralize(len(view.flags), 'flag')}" if view.flags else "", "red")
    yield [make_bold(view.work or "(unknown Work)"), "  ", stage, flag_count]
    facts = [
        f"{name} {_format_artifact_state(artifact)}"
        for name, artifact in (("intent", view.intent), ("plan", view.plan))
        if artifact.exists
    ]
    if view.env_facts:
        facts.append("env-facts")
    facts.append(pluralize(view.runs, "Run"))
    if view.open_findings and not is_finished:
        facts.append(pluralize(view.open_findings, "open P0/P1 finding"))
    yield f"  {' · '.join(facts)}"
    if view.cost:
        yield [make_dim("  cost: "), " · ".join(_format_cost_parts(view.cost))]
    if run := view.latest:
        candidate = f", candidate {run.candidate[:7]}" if run.candidate else ""
        reason = run.waiting or (run.terminal_reason or "").partition("\n")[0][:120]
        yield [
            make_dim("  latest: "),
            f"{run.id} {run.status}{candidate}{f' ({reason})' if reason else ''}",
            make_dim(f"  {run.at}"),
        ]
    if pull_request := view.pull_request:
        yield [make_dim("  pull request: "), pull_request.description]
    yield from ([Span(f"  {problem}", "red")] for problem in view.problems)
    yield f"  {view.advice}"
    yield from render_flags(view.flags)
    yield from render_hints(view.hints)


def _format_artifact_state(artifact: Artifact) -> str:
    return "stale" if artifact.stale else "accepted" if artifact.accepted else "draft"


def _format_cost_parts(cost: WorkCost) -> Iterator[str]:
    yield pluralize(cost.review_rounds, "review round")
    yield pluralize(cost.findings, "finding")
    yield pluralize(cost.human_waits, "human wait")
    if cost.infra_failures:
        yield pluralize(cost.infra_failures, "infrastructure failure")
    yield from (f"worker {format_duration(cost.worker_ms)}", format_spend(cost.spend, " · "))

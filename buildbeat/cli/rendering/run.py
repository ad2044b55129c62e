"""Renders a RunView as lines of text."""

import os
import sys
from collections.abc import Iterator, Sequence

from buildbeat.cli.output import print_json, print_lines
from buildbeat.cli.rendering.layout import (
    Section,
    add_label,
    create_block,
    create_hint_sections,
    create_section,
    get_terminal_size,
    render_sections,
)
from buildbeat.cli.rendering.table import render_table
from buildbeat.common.styled_text import Line, Span, make_bold, make_dim
from buildbeat.kernel.criteria import Criterion
from buildbeat.kernel.events import Change
from buildbeat.kernel.findings import format_location
from buildbeat.queries.candidate import CandidateView, CheckView, FindingView
from buildbeat.queries.deliveries import DeliveryView
from buildbeat.queries.descriptions import (
    format_agent,
    format_attempt_name,
    format_change_size,
    format_check_result,
    format_merge_status,
    format_phase,
    format_retry,
    format_stall,
    format_test_counts,
    get_result_style,
    normalize_whitespace,
)
from buildbeat.queries.formatting import format_cost, format_duration
from buildbeat.queries.in_flight import InFlight
from buildbeat.queries.run_view import RunView
from buildbeat.queries.steps import StepView

#: A longer list ends with a count of the omitted items. `--json` has all of them.
_MAX_LIST_ITEMS = 20
_MAX_TEXT_LENGTH = 300
_MAX_PATH_WIDTH = 50
_HEADING_COLUMNS = 80
#: The order in which a decision is shortened to fit the terminal: what matters least for the decision goes first.
_SHORTENING_STAGES = (
    ("steps", 0),
    ("details", 0),
    ("files", 3),
    ("criteria", 3),
    ("commands", 1),
    ("findings", 3),
    ("spacing", 0),
    ("sandbox", 0),
    ("reasons", 6),
    ("files", 1),
    ("criteria", 1),
    ("advice", 1),
    ("findings", 1),
    ("reasons", 2),
    ("optional commands", 0),
    ("cost", 0),
    ("files", 0),
    ("checks", 2),
    ("flags", 3),
    ("reasons", 1),
    ("checks", 1),
    ("flags", 1),
    ("pull request", 0),
    ("sandbox off", 0),
    ("advice", 0),
    ("criteria", 0),
)


def print_run(view: RunView, *, json: bool, has_step_table: bool = True, footer: Sequence[Line] = ()) -> None:
    """Print `view`. `steps` includes the step table, and `footer` is appended to the text form."""
    if json:
        print_json(view)
        return
    size = get_terminal_size(sys.stdout) if view.request else None
    print_lines(*render_run(view, has_step_table=has_step_table, footer=footer, size=size))


def render_run(
    view: RunView, *, has_step_table: bool = True, footer: Sequence[Line] = (), size: os.terminal_size | None = None
) -> list[Line]:
    """Return the lines of `view`, shortened to fit a terminal of `size` if that is given."""
    sections = list(_iter_summary_sections(view))
    if has_step_table and view.steps:
        sections.append(create_block("steps", ["", *_render_step_table(view.steps)]))
    if view.in_flight:
        sections.append(create_block("activity", ["", *_render_in_flight(view.in_flight)]))
    if view.retry:
        sections.append(create_block("activity", ["", ["  ", format_retry(view.retry)]]))
    fact_sections = list(_iter_candidate_sections(view, view.candidate)) if view.candidate else []
    fact_sections += _iter_detail_sections(view)
    for group in (fact_sections, create_hint_sections(view.next)):
        if any(section.item_count for section in group):
            sections += [create_block("spacing", [""]), *group]
    sections.append(create_block("details", footer))
    notice = f"  More: buildbeat status --run {view.run} | less"
    return render_sections(sections, _SHORTENING_STAGES, size, notice)


def render_heading(subject: Sequence[Span], state: Sequence[Span]) -> list[Line]:
    """Return two lines if a single line would wrap on an 80-column terminal."""
    if sum(len(span.text) for span in (*subject, *state)) < _HEADING_COLUMNS:
        return [[*subject, " ", *state]]
    return [[*subject], ["  ", *state]]


def render_reasons(reasons: Sequence[str]) -> Iterator[Line]:
    """The lines after a reason's first are worker output. They are quoted, so none looks like a suggested command."""
    for reason in filter(None, reasons):
        first_line, *output_lines = reason.splitlines()
        yield f"  {first_line}"
        yield from map(quote_line, output_lines)


def render_flags(flags: Sequence[str]) -> list[Line]:
    return [[Span("  flag: ", "red"), Span(normalize_whitespace(flag), "yellow")] for flag in flags]


def render_pull_request(pull_request: DeliveryView | None) -> list[Line]:
    if pull_request is None:
        return []
    return [f"  pull request: {pull_request.description}", [make_dim(f"  {pull_request.url}")]]


def quote_line(line: str) -> Line:
    return [make_dim("    │ "), line]


def _iter_summary_sections(view: RunView) -> Iterator[Section]:
    flags = view.candidate.flags if view.candidate else ()
    subject = [make_bold(view.run), make_dim(f" of {view.work}" if view.work else "")]
    state = format_phase(view.phase, view.request, view.status, view.position, flag_count=len(flags))
    yield create_block("heading", render_heading(subject, [state]))
    reasons = view.request.reasons if view.request else [view.reason or ""]
    reason_lines = render_reasons([reason for reason in reasons if reason not in flags])
    yield create_section("reasons", list(reason_lines), rows_per_line=2)
    yield create_section("flags", render_flags(flags), rows_per_line=2)
    yield create_block("pull request", render_pull_request(view.pull_request))
    if not view.has_ledger:
        yield create_block("details", [[make_dim("  read from the run-record; the ledger and logs no longer exist")]])


def _render_step_table(steps: Sequence[StepView]) -> list[Line]:
    header = ("step", "result", "attempts", "last", "total", "typical", "")
    return render_table(header, map(_format_step_cells, steps), "  ")


def _format_step_cells(step: StepView) -> list[str | Span]:
    durations = ("-" if ms is None else format_duration(ms) for ms in (step.last_ms, step.total_ms))
    typical = f"{format_duration(step.typical.ms)} (n={step.typical.samples})" if step.typical else "-"
    note = f"reused from {step.reused}" if step.reused else format_agent(step.agent, step.model)
    result = Span(step.result, get_result_style(step.result))
    return [step.step, result, str(step.attempts or "-"), *durations, typical, note]


def _render_in_flight(step: InFlight) -> Iterator[Line]:
    if step.since_output_ms is None:
        activity = "no output yet"
    else:
        activity = f"last output {format_duration(step.since_output_ms)} ago"
    name = make_bold(format_attempt_name(step.step, step.attempt))
    yield ["  ", name, f" has run for {format_duration(step.elapsed_ms)}; {activity}"]
    if step.stalled:
        yield ["  ", format_stall(step.idle_ms)]
    yield from map(quote_line, step.tail)


def _iter_detail_sections(view: RunView) -> Iterator[Section]:
    warnings = [[Span(f"advisory {normalize_whitespace(text)}", "yellow")] for text in view.advice]
    yield create_section("advice", warnings, label="warning")
    if view.dispatch and view.dispatch.profile:
        profile: Line = [view.dispatch.profile, make_dim(f" ({view.dispatch.why})")]
        yield create_section("details", [profile], label="profile")
    if view.cost and view.attempts:
        yield create_section("cost", [format_cost(view.cost.worker_ms, view.cost.spend)], label="cost")
    if view.worktree:
        yield create_block("details", [add_label("worktree", view.worktree)])


def _iter_candidate_sections(view: RunView, candidate: CandidateView) -> Iterator[Section]:
    changes = candidate.changes or []
    size = "no longer in Git" if candidate.changes is None else format_change_size(changes)
    yield create_section("candidate", [[make_bold(candidate.commit[:12]), f"  {size}"]], label="candidate")
    yield _create_file_section(changes)
    yield create_section("checks", _render_checks(view, candidate))
    # Unmet criteria come first, because shortening removes lines from the end.
    criteria = sorted(candidate.criteria, key=lambda criterion: criterion.status == "met")
    yield _create_list_section("criteria", "criteria", [_format_criterion(criterion) for criterion in criteria])
    if candidate.findings is not None:
        findings = [_format_finding(finding) for finding in candidate.findings]
        yield _create_list_section("findings", "findings", findings or ["none open"])
    if changes:
        yield create_section("merge", [[format_merge_status(candidate)]], label="merge", rows_per_line=2)
    if candidate.merge.failure and candidate.merge.failure.evidence_ref:
        yield create_block("merge", [add_label("", [make_dim(f"log: {candidate.merge.failure.evidence_ref}")])])
    if candidate.sandbox:
        levels = " for some steps, ".join(candidate.sandbox)
        text = f"{levels} for the others" if len(candidate.sandbox) > 1 else levels
        yield create_section("sandbox off" if "off" in candidate.sandbox else "sandbox", [text], label="sandbox")


def _create_file_section(changes: Sequence[Change]) -> Section:
    """Return one line per file. Shortened to a single line, the section lists only the paths."""
    path_width = min(max((len(change.path) for change in changes[:_MAX_LIST_ITEMS]), default=0), _MAX_PATH_WIDTH)
    table = _create_list_section("files", "", [_format_change(change, path_width) for change in changes])
    paths = ", ".join(normalize_whitespace(change.path) for change in changes[:_MAX_LIST_ITEMS])
    path_list = create_section("files", [paths + (", …" if len(changes) > _MAX_LIST_ITEMS else "")], label="")

    def render_lines(count: int, columns: int | None) -> Sequence[Line]:
        section = path_list if count == 1 < len(changes) else table
        return section.render(count, columns)

    return Section("files", table.item_count, render_lines)


def _create_list_section(kind: str, label: str, lines: list[Line]) -> Section:
    section = create_section(kind, lines, label=label)
    return Section(kind, min(section.item_count, _MAX_LIST_ITEMS), section.render)


def _render_checks(view: RunView, candidate: CandidateView) -> list[Line]:
    if candidate.checks is None:
        return []
    lines = []
    if all(check.kind == "review" for check in candidate.checks):
        lines.append(add_label("verify", [Span("nothing was verified", "yellow")]))
    return [*lines, *(add_label(check.step, _format_check(check, view)) for check in candidate.checks)]


def _format_change(change: Change, path_width: int) -> Line:
    path = f"{normalize_whitespace(change.path):{path_width}}  "
    if change.added is None:
        return [path, make_dim("binary")]
    return [path, Span(f"+{change.added}", "green"), " ", Span(f"-{change.removed}", "red")]


def _format_check(check: CheckView, view: RunView) -> Line:
    result = format_check_result(check, view.attempts)
    line: list[str | Span] = [Span(result, get_result_style(result))]
    if result != check.result and view.request and view.request.kind == "infra":
        line.append(" (infrastructure failure)")
    if check.tests:
        line.append(f", {format_test_counts(check.tests)}")
    if check.reused:
        line.append(f", reused from {check.reused}")
    return line


def _format_criterion(criterion: Criterion) -> Line:
    references = [*map(str, criterion.evidence), *(f"not found: {reference}" for reference in criterion.unfounded)]
    status = Span(criterion.status, get_result_style(criterion.status))
    citation = f" ({_shorten_text(', '.join(references))})" if references else ""
    return [f"{criterion.id} ", status, f": {_shorten_text(criterion.text)}", make_dim(citation)]


def _format_finding(finding: FindingView) -> Line:
    location = normalize_whitespace(format_location(finding.file, finding.line))
    return [
        Span(finding.severity, "red" if finding.severity < "P2" else "yellow"),
        make_dim(f" {finding.fingerprint} "),
        _shorten_text(finding.summary),
        make_dim(f" {location}" if location else ""),
    ]


def _shorten_text(text: str) -> str:
    return normalize_whitespace(text)[:_MAX_TEXT_LENGTH]

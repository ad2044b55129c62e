"""Renders progress events as permanent lines, for a terminal or a pipe."""

from collections.abc import Iterator

from buildbeat.common.styled_text import Line, Span, make_dim
from buildbeat.kernel.usage import aggregate_usage
from buildbeat.queries.descriptions import (
    format_agent,
    format_attempt_label,
    format_attempt_name,
    format_retry,
    format_stall,
    format_test_counts,
    get_result_style,
    normalize_whitespace,
)
from buildbeat.queries.formatting import format_duration, format_spend
from buildbeat.queries.in_flight import Retry
from buildbeat.queries.monitor import ProgressEvent
from buildbeat.queries.steps import AttemptView, Typical


def render_plain_lines(event: ProgressEvent) -> Iterator[Line]:
    name = format_attempt_name(event.step, event.attempt)
    match event:
        case ProgressEvent("output"):
            yield "\n".join(f"{name} | {line}" for line in event.lines)
        case ProgressEvent("started", detail=AttemptView() as attempt):
            notes = (format_agent(attempt.agent, attempt.model), format_typical_duration(attempt.typical))
            yield ", ".join([f"{name} started", *filter(None, notes)])
        case ProgressEvent("finished", detail=AttemptView() as attempt):
            duration = "" if attempt.result == "interrupted" else f" in {format_duration(attempt.ms)}"
            yield [f"{name} ", _format_result(attempt), duration, _format_notes(attempt)]
        case ProgressEvent("stalled"):
            yield [f"{name} ", format_stall(event.ms or 0)]
        case ProgressEvent("resumed"):
            yield f"{name} resumed"
        case ProgressEvent("retry"):
            yield [format_retry(Retry(event.step, event.lines[0], event.ms or 0))]


def render_finished_row(attempt: AttemptView, label_width: int) -> Line:
    style = get_result_style(attempt.result)
    symbol = {"green": "✓", "red": "✗"}.get(style, "!")
    duration = "" if attempt.result == "interrupted" else format_duration(attempt.ms)
    return [
        Span(f"  {symbol} ", style),
        f"{format_attempt_label(attempt.step, attempt.attempt):{label_width}} {duration:>6}  ",
        _format_result(attempt),
        _format_notes(attempt),
        make_dim(f"  {format_typical_duration(attempt.typical)}" if attempt.typical else ""),
    ]


def format_typical_duration(typical: Typical | None) -> str:
    return f"typical {format_duration(typical.ms)}" if typical else ""


def _format_result(attempt: AttemptView) -> Span:
    return Span("blocked" if attempt.result == "findings" else attempt.result, get_result_style(attempt.result))


def _format_notes(attempt: AttemptView) -> str:
    notes = []
    if attempt.reused:
        notes.append(f"reused from {attempt.reused}")
    if attempt.tests:
        notes.append(format_test_counts(attempt.tests))
    if attempt.findings:
        most_severe = min(attempt.findings, key=lambda finding: finding.severity)
        remainder = f" (+{len(attempt.findings) - 1} more)" if len(attempt.findings) > 1 else ""
        notes.append(f"{most_severe.severity} {normalize_whitespace(most_severe.summary)}{remainder}")
    elif attempt.problem and not (attempt.tests and attempt.tests.failed) and attempt.result != "interrupted":
        notes.append(normalize_whitespace(attempt.problem).removeprefix("it "))
    if attempt.usage:
        notes.append(format_spend(aggregate_usage([attempt.usage])))
    return "".join(f", {note}" for note in notes)

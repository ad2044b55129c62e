"""Renders probes, their results and drafts."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from time import time
from typing import TYPE_CHECKING

from buildbeat.cli.output import render_hints
from buildbeat.common.styled_text import Line, Span, Style, make_bold, make_dim
from buildbeat.kernel.events import EvidenceStatus
from buildbeat.observe.drafts.model import CAUSE_DESCRIPTIONS, list_triage_hints
from buildbeat.observe.drafts.view import DraftView
from buildbeat.queries.formatting import format_duration, pluralize

if TYPE_CHECKING:
    from buildbeat.observe.cycle import ProbeResult
    from buildbeat.observe.status import ObserveView, ProbeView

_STATUS_STYLES: dict[EvidenceStatus, Style] = {"passed": "green", "failed": "red", "unverified": "yellow"}
_STATUS_SYMBOLS = {"passed": ".", "failed": "X", "unverified": "?"}
_OUTCOME_LABELS = CAUSE_DESCRIPTIONS | {"already-queued": "known", "suppressed": "dismissed", "recovered": "recovered"}


def render_probe_result(result: "ProbeResult") -> Iterator[Line]:
    evidence = result.evidence
    notes = [evidence.ending, result.severity and f"severity {result.severity}"]
    if 0 < result.streak < result.failure_threshold:
        notes.append(f"{result.streak} of {result.failure_threshold} in a row")
    status = Span(evidence.status, _STATUS_STYLES[evidence.status])
    yield [make_bold(evidence.provider), ": ", status, "".join(f", {note}" for note in notes if note)]
    if result.severity:
        yield [make_dim(f"  log: {evidence.evidence_ref}")]
    if result.diagnosis:
        yield [make_dim(f"  diagnosis: {result.diagnosis.evidence_ref}")]
        if changed_paths := result.diagnosis.changed:
            yield [Span(f"  files changed during the read-only diagnosis: {', '.join(changed_paths)}", "yellow")]
    for change in result.drafts:
        yield f"  {_OUTCOME_LABELS[change.outcome]}: {change.intent_ref}"
        yield from render_hints(list_triage_hints(change.header) if change.outcome in CAUSE_DESCRIPTIONS else ())


def render_drafts(drafts: Iterable[DraftView], problems: Iterable[str]) -> Iterator[Line]:
    for draft in drafts:
        header = draft.header
        notes = [f"severity {header.severity}", header.triage and f"by {header.triage.by}", header.work]
        notes.append(f"recovered {_format_age(header.recovered)} ago" if header.recovered else None)
        status = Span(header.status, "yellow" if header.is_open else "")
        yield ["  ", make_bold(header.provider), " ", status, "".join(f", {note}" for note in notes if note)]
        yield [make_dim(f"  {draft.file}")]
        yield from render_hints(draft.next)
    yield from ([Span(problem, "red")] for problem in problems)


def render_observe_status(view: "ObserveView") -> Iterator[Line]:
    last_cycle = f", the last started {_format_age(view.last_cycle_at)} ago" if view.last_cycle_at else ""
    yield f"{pluralize(view.cycles, 'cycle')}{last_cycle}{' and is running' if view.running else ''}"
    id_width = max((len(probe.id) for probe in view.probes), default=0)
    history_width = max((len(probe.recent) for probe in view.probes), default=0)
    for probe in view.probes:
        yield from _render_probe(probe, id_width, history_width)
    if overdue_ids := [probe.id for probe in view.probes if probe.overdue]:
        yield [Span(f"overdue: {', '.join(overdue_ids)}; check that cron is running", "red")]
    if view.drafts:
        yield from ("", [make_bold("Drafts")])
    yield from render_drafts(view.drafts, view.problems)
    if view.next:
        yield from ("", *render_hints(view.next))


def _render_probe(probe: "ProbeView", id_width: int, history_width: int) -> Iterator[Line]:
    status = (
        Span(f"{probe.last.status:10}", _STATUS_STYLES[probe.last.status]) if probe.last else make_dim("never run ")
    )
    history = [
        Span(" " * (history_width - len(probe.recent))),
        *(Span(_STATUS_SYMBOLS[result], _STATUS_STYLES[result]) for result in probe.recent),
    ]
    age = f"{_format_age(probe.last_at)} ago" if probe.last_at else ""
    yield [
        "  ",
        make_bold(f"{probe.id:{id_width}}"),
        "  ",
        status,
        f" {age:>10}  ",
        *history,
        "  ",
        _format_schedule(probe),
    ]
    if probe.running:
        yield from ([make_dim(f"    | {line}")] for line in probe.running.tail)
    elif probe.last and probe.last.status != "passed":
        yield [make_dim(f"    {probe.last.ending or 'log'}: {probe.last.evidence_ref}")]


def _format_schedule(probe: "ProbeView") -> Span:
    if probe.running:
        activity = "diagnosing" if probe.running.diagnosing else "running"
        return Span(f"{activity} for {_format_age(probe.running.started_at)}", "cyan")
    if not probe.due_at:
        return make_dim(probe.schedule or "")
    if probe.overdue:
        return Span(f"overdue by {_format_age(probe.due_at)}", "red")
    remaining_ms = _compute_remaining_ms(probe.due_at)
    due_time = f"in {format_duration(remaining_ms, whole_seconds=True)}" if remaining_ms >= 1000 else "now"
    return make_dim(f"due {due_time} ({probe.schedule})")


def _format_age(timestamp: str) -> str:
    try:
        return format_duration(max(0, -_compute_remaining_ms(timestamp)), whole_seconds=True)
    except ValueError:  # a draft's header may have been edited manually
        return "?"


def _compute_remaining_ms(timestamp: str) -> int:
    return round((datetime.fromisoformat(timestamp).timestamp() - time()) * 1000)

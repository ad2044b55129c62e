"""The live terminal view. Finished attempts scroll up, and the running step is redrawn below them."""

import re
import sys
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.live import Live
from rich.segment import Segment, Segments
from rich.style import Style

from buildbeat.cli.output import has_colour
from buildbeat.cli.rendering.progress_events import format_typical_duration, render_finished_row
from buildbeat.cli.rendering.run import quote_line
from buildbeat.common.styled_text import Line, Span, make_bold, make_dim, split_spans
from buildbeat.common.text import strip_control_sequences
from buildbeat.queries.descriptions import (
    format_agent,
    format_attempt_label,
    format_retry,
    format_stall,
    normalize_whitespace,
)
from buildbeat.queries.formatting import format_cost, format_duration
from buildbeat.queries.in_flight import InFlight
from buildbeat.queries.monitor import ProgressEvent
from buildbeat.queries.run_view import RunView
from buildbeat.queries.steps import AttemptView, StepView, Typical

TAIL_LINES = 20
_BAR_WIDTH = 16
_IDLE_NOTICE_MS = 5000


class LiveView:
    def __init__(self, view: RunView, key_help: str) -> None:
        """`key_help` describes the effect of Ctrl-C."""
        self._console = Console(color_system="standard" if has_colour(sys.stdout) else None)
        self._live = Live(
            Segments([]),
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._key_help = key_help
        self._label_width = max((len(step.step) for step in view.steps), default=6) + 3
        self._previous_frame: list[list[Segment]] = []
        self._live.start()
        self._print_permanent_lines([[make_bold(view.run), make_dim(f" of {view.work}")], ""])
        self._print_attempts([attempt for attempt in view.attempts if attempt.result != "running"])

    def update(self, view: RunView, events: Sequence[ProgressEvent]) -> None:
        columns, rows = self._console.size
        frame = [fit_line(line, columns) for line in _render_frame(view, self._label_width, rows - 1, self._key_help)]
        finished_attempts = [event.detail for event in events if event.type == "finished" and event.detail]
        if frame != self._previous_frame or finished_attempts:
            self._previous_frame = frame
            self._live.update(join_lines(frame), refresh=not finished_attempts)
            self._print_attempts(finished_attempts)

    def close(self) -> None:
        self._live.update(Segments([]))
        self._live.stop()

    def _print_attempts(self, attempts: Sequence[AttemptView]) -> None:
        self._print_permanent_lines([render_finished_row(attempt, self._label_width) for attempt in attempts])

    def _print_permanent_lines(self, lines: Sequence[Line]) -> None:
        if lines:
            self._console.print(join_lines([fit_line(line, self._console.width) for line in lines]), end="")


def _render_frame(view: RunView, label_width: int, max_rows: int, key_help: str) -> list[Line]:
    """To fit `max_rows`, the output tail is dropped first, then the footer, then the pending steps."""
    if view.phase != "running":
        return []
    step = view.in_flight
    top_lines = list(_render_running_step(step, view.attempts[-1], label_width)) if step else []
    if view.retry:
        top_lines.append([Span("  ! ", "yellow"), format_retry(view.retry)])
    current_step_id = step.step.partition(".")[0] if step else None
    pending_steps = (row for row in view.steps if row.step in view.ahead and row.step != current_step_id)
    cost = f"{format_cost(view.cost.worker_ms, view.cost.spend)} · " if view.cost and view.cost.spend.tokens else ""
    bottom_lines = [_render_pending_step(row, label_width) for row in pending_steps]
    bottom_lines += ["", [make_dim(f"  {cost}{key_help}")]]
    tail_rows = min(max(max_rows // 2 - 2, 3), max_rows - len(top_lines) - len(bottom_lines))
    tail = [quote_line(line.expandtabs(4)) for line in step.tail[-tail_rows:]] if step and tail_rows > 0 else []
    return [*top_lines, *tail, *bottom_lines][: max(max_rows, 1)]


def _render_running_step(step: InFlight, attempt: AttemptView, label_width: int) -> Iterator[Line]:
    prefix: list[str | Span] = [
        Span("  ▶ ", "yellow" if step.stalled else "cyan"),
        make_bold(f"{format_attempt_label(step.step, step.attempt):{label_width}}"),
        f" {format_duration(step.elapsed_ms, whole_seconds=True):>6}  ",
    ]
    if step.stalled:
        yield [*prefix, format_stall(step.idle_ms)]
        return
    idle = f"idle for {format_duration(step.idle_ms, whole_seconds=True)}" if step.idle_ms >= _IDLE_NOTICE_MS else ""
    agent = format_agent(attempt.agent, attempt.model) if step.step == attempt.step else ""
    notes = filter(None, (format_typical_duration(attempt.typical), idle, agent or _shorten_command(step.command)))
    yield [*prefix, *_render_progress_bar(step.elapsed_ms, attempt.typical), make_dim(" · ".join(notes))]


def _shorten_command(command: str) -> str:
    """Return `command` on one line, without the directory of its executable."""
    return re.sub(r"^/\S*/", "", normalize_whitespace(command))


def _render_progress_bar(elapsed_ms: int, typical: Typical | None) -> list[Span]:
    if typical is None:
        return []
    filled_width = min(_BAR_WIDTH, _BAR_WIDTH * elapsed_ms // max(typical.ms, 1))
    return [
        Span("━" * filled_width, "yellow" if typical.is_late(elapsed_ms) else "cyan"),
        make_dim("─" * (_BAR_WIDTH - filled_width) + " "),
    ]


def _render_pending_step(step: StepView, label_width: int) -> Line:
    return [make_dim(f"  · {step.step:{label_width}} {'':6}  {format_typical_duration(step.typical)}".rstrip())]


def fit_line(line: Line, columns: int) -> list[Segment]:
    """Truncate `line` to leave the last column empty, because terminals differ in when a full line wraps."""
    segments = [Segment(strip_control_sequences(span.text), Style.parse(span.style)) for span in split_spans(line)]
    if Segment.get_line_length(segments) < columns:
        return segments
    return [*Segment.adjust_line_length(segments, max(columns - 2, 0)), Segment("…")]


def join_lines(lines: Sequence[list[Segment]]) -> Segments:
    return Segments([segment for line in lines for segment in (*line, Segment.line())])

"""Shows all active Runs: a redrawn table on a terminal, otherwise plain lines or JSON lines."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

from buildbeat.cli.output import has_colour, is_terminal, print_json, print_lines
from buildbeat.cli.rendering.progress_events import render_plain_lines
from buildbeat.cli.rendering.table import render_table
from buildbeat.common.debug import log_debug
from buildbeat.common.styled_text import Line, Span, make_bold, make_dim, split_spans
from buildbeat.queries.active_runs import ActiveRun, ActiveRunMonitor
from buildbeat.queries.descriptions import format_attempt_label, format_phase, format_retry, normalize_whitespace
from buildbeat.queries.formatting import format_duration
from buildbeat.queries.monitor import ProgressEvent
from buildbeat.queries.run_view import RunView
from buildbeat.services.context import RequestContext
from buildbeat.services.monitoring import create_active_run_monitor

_POLL_INTERVAL_SECONDS = 0.25
_HEADER = ("card", "step", "agent", "elapsed", "typical", "last activity")

TableRenderer = Callable[[list[ActiveRun]], None]


def watch_all_runs(monitor: ActiveRunMonitor, interval_seconds: float, *, once: bool, json: bool) -> None:
    """Show progress until no Run is active, or print a single frame if `once` is set."""
    if once:
        list(monitor.poll_runs(time.time()))
        if json:
            print_json({"active": monitor.rows})
        else:
            print_lines(*render_frame(monitor.rows))
        return
    with _open_live_table("Ctrl-C exits; the Runs continue", json=json) as draw_table:
        while True:
            _show_changes(monitor, draw_table, json=json, should_print_stops=True)
            time.sleep(max(interval_seconds, _POLL_INTERVAL_SECONDS))
            if not monitor.rows:
                return
            monitor.discover_runs()


@contextmanager
def show_active_runs(context: RequestContext) -> Iterator[Callable[[str], None]]:
    """Show the active Runs from a thread, while this process executes them.

    Yield a function that prints a message above the table, after all earlier progress events.
    """
    monitor = create_active_run_monitor(context)
    messages = SimpleQueue[str | None]()

    def run_display(draw_table: TableRenderer | None) -> None:
        while True:
            try:
                message = messages.get(timeout=_POLL_INTERVAL_SECONDS)
            except Empty:
                message = ""
            try:
                _show_changes(monitor, draw_table, json=False, should_print_stops=False)
                monitor.discover_runs()
            except Exception as error:  # a display error must not fail a Run
                log_debug("cannot show the active Runs: %s", type(error).__name__)
            if message is None:
                return
            if message:
                with suppress(OSError):
                    print_lines(message)

    with _open_live_table("Ctrl-C interrupts; loop go resumes", json=False) as draw_table:
        thread = threading.Thread(target=run_display, args=(draw_table,), daemon=True)
        thread.start()
        try:
            yield messages.put
        finally:
            messages.put(None)
            thread.join()


def render_frame(runs: Sequence[ActiveRun], max_rows: int | None = None) -> list[Line]:
    """If `runs` exceeds `max_rows`, stalled Runs have priority."""
    visible_runs = list(runs)
    if max_rows is not None and len(runs) > max_rows:
        visible_runs.sort(key=lambda run: not (run.in_flight and run.in_flight.stalled))
        del visible_runs[max(max_rows - 1, 1) :]
    lines = render_table(_HEADER, [_format_cells(run) for run in visible_runs])
    if len(visible_runs) < len(runs):
        lines.append([make_dim(f"and {len(runs) - len(visible_runs)} more")])
    return lines


def _show_changes(
    monitor: ActiveRunMonitor, draw_table: TableRenderer | None, *, json: bool, should_print_stops: bool
) -> None:
    for view, event in monitor.poll_runs(time.time()):
        if json:
            print_json({"run": view.run, **({"news": event} if event else {"stopped": view})}, indent=0)
        elif (event and not draw_table) or (not event and should_print_stops):
            print_lines(*_render_event(view, event, monitor))
    if draw_table:
        draw_table(monitor.rows)


def _render_event(view: RunView, event: ProgressEvent | None, monitor: ActiveRunMonitor) -> list[Line]:
    """An `event` of None means that the Run has stopped."""
    if event:
        lines = list(render_plain_lines(event))
    else:
        flag_count = len(monitor.list_flags(view.run))
        lines = [[format_phase(view.phase, view.request, view.status, view.position, flag_count=flag_count)]]
    return [[make_bold(view.run), " ", *split_spans(line)] for line in lines]


def _format_cells(run: ActiveRun) -> list[str | Span]:
    step = run.in_flight
    agent = run.agent or ""
    if step is None:
        return [make_bold(run.work), run.step or "", agent, "", "", format_retry(run.retry) if run.retry else ""]
    is_late = run.typical is not None and run.typical.is_late(step.elapsed_ms)
    idle_time = format_duration(step.idle_ms, whole_seconds=True)
    last_output = "".join(f": {normalize_whitespace(line)}" for line in step.tail)
    return [
        make_bold(run.work),
        format_attempt_label(step.step, step.attempt),
        agent,
        Span(format_duration(step.elapsed_ms, whole_seconds=True), "yellow" if is_late else ""),
        make_dim(format_duration(run.typical.ms) if run.typical else "?"),
        Span(f"STALLED for {idle_time}", "yellow") if step.stalled else make_dim(f"{idle_time} ago{last_output}"),
    ]


@contextmanager
def _open_live_table(key_help: str, *, json: bool) -> Iterator[TableRenderer | None]:
    """Yield a function that redraws the table, or None if the output is JSON or not a terminal."""
    if json or not is_terminal(sys.stdout):
        yield None
        return
    from rich.console import Console
    from rich.live import Live

    from buildbeat.cli.rendering.live_view import fit_line, join_lines

    console = Console(color_system="standard" if has_colour(sys.stdout) else None, soft_wrap=True)
    live = Live(
        join_lines([]), console=console, auto_refresh=False, transient=True, redirect_stderr=sys.stderr.isatty()
    )
    previous_frame = None

    def update_table(runs: list[ActiveRun]) -> None:
        nonlocal previous_frame
        lines: list[Line] = ["", *render_frame(runs, console.height - 5), [make_dim(key_help)]] if runs else []
        frame = [fit_line(line, console.width) for line in lines]
        if frame != previous_frame:
            previous_frame = frame
            live.update(join_lines(frame), refresh=True)

    with live:
        yield update_table

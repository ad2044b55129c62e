"""Shows a Run's progress: the live view on a terminal, otherwise plain lines or JSON lines."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing

from buildbeat.cli.output import is_terminal, print_json, print_lines
from buildbeat.cli.rendering.progress_events import render_plain_lines
from buildbeat.queries.monitor import RunMonitor

#: Blocks between two polls, and returns whether polling should continue.
PollWaiter = Callable[[], bool]


def show_progress(monitor: RunMonitor, wait_for_poll: PollWaiter, *, key_help: str, json: bool = False) -> None:
    """Return when the Run stops. `keys` is the footer text that describes the effect of Ctrl-C."""
    if is_terminal(sys.stdout) and not json:
        from buildbeat.cli.rendering.live_view import TAIL_LINES, LiveView

        with closing(LiveView(monitor.view, key_help)) as live_view:
            for now in _iter_change_times(monitor, wait_for_poll):
                events = list(monitor.poll_events(now, TAIL_LINES))
                live_view.update(monitor.view, events)
        return
    if not json:
        print_lines(f"{monitor.view.run} of {monitor.view.work}")
    for now in _iter_change_times(monitor, wait_for_poll):
        for event in monitor.poll_events(now):
            if json:
                print_json(event, indent=0)
            else:
                print_lines(*render_plain_lines(event))


def _iter_change_times(monitor: RunMonitor, wait_for_poll: PollWaiter) -> Iterator[float]:
    """Yield the current time whenever the Run changed, and once more after `wait_for_poll` returns False."""
    is_last_poll = False
    while True:
        now = time.time()
        if monitor.has_changed(now) or is_last_poll:
            yield now
        if is_last_poll or monitor.view.phase != "running":
            return
        is_last_poll = not wait_for_poll()

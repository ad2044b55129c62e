"""The `watch` command."""

import sys
import time
from typing import Annotated

from buildbeat.cli.options import (
    ContextOption,
    RunOption,
    StallOption,
    WorkOption,
    convert_stall_minutes,
    require_positive,
)
from buildbeat.cli.output import is_terminal, print_json, print_lines
from buildbeat.cli.rendering.active_runs import watch_all_runs
from buildbeat.cli.rendering.progress import show_progress
from buildbeat.cli.rendering.run import print_run
from buildbeat.services.monitoring import WatchedRun, get_run_view, watch_runs


def watch_run(
    *,
    context: ContextOption,
    run: RunOption = None,
    work: WorkOption = None,
    once: Annotated[bool, "print one frame and exit"] = False,
    interval: Annotated[float, "seconds between polls", "SECONDS"] = 0.04,
    stall_after: StallOption = None,
    json: Annotated[bool, "print one line of JSON for each event"] = False,
) -> int:
    """Follow a Run until it stops. If several Runs are active and none is named, show a table of all of them.

    Watching never changes a Run; Ctrl-C only exits this command.
    """
    stall_after_ms = convert_stall_minutes(stall_after)
    require_positive(interval, "--interval")
    include_output = json or not is_terminal(sys.stdout)
    target = watch_runs(context, run, work=work, stall_after_ms=stall_after_ms, include_output=include_output)
    if not isinstance(target, WatchedRun):
        watch_all_runs(target, interval, once=once, json=json)
        return 0

    def wait_for_poll() -> bool:
        time.sleep(interval)
        return True

    view = target.view
    monitor = None if once else target.monitor
    if monitor:
        show_progress(monitor, wait_for_poll, key_help="Ctrl-C exits; the Run continues", json=json)
        view = get_run_view(context, view.run, stall_after_ms=stall_after_ms)
    if json and not once:
        print_json({"type": "stopped", "view": view}, indent=0)
    else:
        if monitor:
            print_lines("")
        print_run(view, json=json, has_step_table=monitor is None)
    return int(view.phase == "damaged")

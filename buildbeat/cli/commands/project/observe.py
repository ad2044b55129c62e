"""`observe run`, `status`, `triage` and `cron`.

These commands also work outside a Git repository, so they create their own context instead of using `ContextOption`.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

from msgspec.structs import replace

from buildbeat.cli.options import ByOption, DirectoryOption, JsonOption, NoteOption
from buildbeat.cli.output import (
    has_colour,
    is_terminal,
    print_hints,
    print_json,
    print_lines,
    print_warning,
    render_text,
)
from buildbeat.cli.rendering.observe import render_observe_status, render_probe_result
from buildbeat.cli.request import attach_terminal
from buildbeat.observe.config import OBSERVE_FILE
from buildbeat.observe.events import Action
from buildbeat.observe.status import ObserveView
from buildbeat.services import observe

if TYPE_CHECKING:
    from buildbeat.observe.cycle import ProbeResult

ObserveConfigOption = Annotated[Path | None, f"the file that defines the probes (default: {OBSERVE_FILE})", "FILE"]

_REFRESH_INTERVAL_SECONDS = 0.5


def run_probes(
    *,
    repo: DirectoryOption = None,
    config: ObserveConfigOption = None,
    due: Annotated[bool, "run only the probes that are due"] = False,
    quiet: Annotated[bool, "print only the results that changed"] = False,
    json: JsonOption = False,
) -> int:
    """Run the probes once. A failure is logged, diagnosed and written as a draft, which never runs automatically."""
    from buildbeat.services.hooks import run_with_signal_handling

    def print_result(probe_result: "ProbeResult") -> None:
        if probe_result.changed or not quiet:
            print_lines(*render_probe_result(probe_result))

    context = attach_terminal(observe.create_observe_context(repo, config))
    service = partial(observe.run_probes, config_path=config, due_only=due, on_result=None if json else print_result)
    result = run_with_signal_handling(context, service)
    print_warning(*result.report.problems)
    if json:
        print_json(result.report)
    elif not quiet:
        print_lines(_summarize_cycle(result))
    return 0 if all(probe_result.evidence.status == "passed" for probe_result in result.report.results) else 3


def show_observe_status(
    *,
    repo: DirectoryOption = None,
    config: ObserveConfigOption = None,
    watch: Annotated[bool, "refresh until Ctrl-C"] = False,
    json: JsonOption = False,
) -> int:
    """Show the recent results and the due time of each probe, and every draft."""
    context = attach_terminal(observe.create_observe_context(repo, config))
    read_view = partial(observe.get_observe_status, context, config_path=config)
    if watch and is_terminal(sys.stdout) and not json:
        _watch_on_terminal(read_view)
    if watch:
        _stream_changes(read_view, json)
    view = read_view()
    if json:
        print_json(view)
    else:
        print_lines(*render_observe_status(view))
    return 1 if view.problems else 0


def triage_draft(
    *,
    repo: DirectoryOption = None,
    intent: Annotated[str, "the file of the draft, or a prefix of its fingerprint", "DRAFT"],
    action: Annotated[Action, "fix_now creates a Work; dismiss applies until the severity increases"],
    by: ByOption = None,
    note: NoteOption = None,
    json: JsonOption = False,
) -> None:
    """Fix, schedule or dismiss a draft."""
    import anyio

    context = attach_terminal(replace(observe.create_observe_context(repo), user=by))
    result = anyio.run(partial(observe.triage_draft, context, intent, action, note=note))
    if json:
        print_json(result)
        return
    suffix = f", as the Work {result.work}" if result.work else ""
    print_lines(f"{result.intent_ref} is {result.status}{suffix}")
    print_hints(result.next)


def print_crontab_line(
    *, repo: DirectoryOption = None, config: ObserveConfigOption = None, json: JsonOption = False
) -> None:
    """Print one crontab line that runs every scheduled probe. Installs nothing."""
    context = attach_terminal(observe.create_observe_context(repo, config))
    entry = observe.build_crontab_entry(context, config_path=config)
    if json:
        print_json({"line": entry.line})
    else:
        print_lines(entry.line)
    if not entry.has_scheduled_probe:
        print_warning("no probe has a schedule, so this line would run none; add `schedule: 5m` to a probe")
    print_lines("Nothing was installed. Add that line with `crontab -e`.", err=True)
    if entry.variable_names:
        names = ", ".join(entry.variable_names)
        print_lines(f"cron does not inherit your environment: to be notified, set {names} above it.", err=True)


def _summarize_cycle(result: observe.CycleResult) -> str:
    if result.skip_reason:
        return f"{result.skip_reason}; the next call runs the due probes"
    return f"cycle {result.report.cycle} finished" if result.report.cycle else "no probe is due"


def _stream_changes(read_view: Callable[[], ObserveView], json: bool) -> NoReturn:
    previous_key = None
    while True:
        view = read_view()
        key = _get_change_key(view)
        if key != previous_key:
            if json:
                print_json(view, indent=0)
            else:
                print_lines(*render_observe_status(view), "")
        previous_key = key
        time.sleep(_REFRESH_INTERVAL_SECONDS)


def _get_change_key(view: ObserveView) -> object:
    """Return the parts of `view` that do not depend on the current time alone."""
    probes = [(probe.id, probe.last, probe.overdue, bool(probe.running)) for probe in view.probes]
    return view.cycles, probes, view.drafts, view.problems


def _watch_on_terminal(read_view: Callable[[], ObserveView]) -> NoReturn:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    with Live(console=Console(), auto_refresh=False) as live:
        while True:
            text = render_text(render_observe_status(read_view()), colour=has_colour(sys.stdout))
            live.update(Text.from_ansi(text), refresh=True)
            time.sleep(_REFRESH_INTERVAL_SECONDS)

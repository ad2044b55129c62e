"""The `status` command."""

from buildbeat.cli.options import ContextOption, JsonOption, RunOption, StallOption, WorkOption, convert_stall_minutes
from buildbeat.cli.output import print_json, print_lines, render_hints
from buildbeat.cli.rendering.run import print_run
from buildbeat.services.monitoring import EmptyStatus, get_status


def show_status(
    *,
    context: ContextOption,
    run: RunOption = None,
    work: WorkOption = None,
    stall_after: StallOption = None,
    json: JsonOption = False,
) -> int:
    """Show a Run's steps and their durations, its pending request, and the next commands."""
    result = get_status(context, run, work=work, stall_after_ms=convert_stall_minutes(stall_after))
    if isinstance(result, EmptyStatus):
        if json:
            print_json({"run": None, "next": result.hints})
        else:
            print_lines(result.message, *render_hints(result.hints))
        return 0
    footer = []
    if run is None and result.other_open_run_count:
        footer = ["", f"Other open Runs: {result.other_open_run_count}. `buildbeat inbox` lists them."]
    print_run(result.view, json=json, footer=footer)
    return int(result.view.phase == "damaged")

"""The `report` command."""

from pathlib import Path
from typing import Annotated

from buildbeat.cli.options import ContextOption, JsonOption
from buildbeat.cli.output import print_json, print_lines
from buildbeat.queries.formatting import pluralize
from buildbeat.services.reports import write_report


def export_report(
    *,
    context: ContextOption,
    output: Annotated[Path, "the file to write, or without --run the archive directory", "PATH"],
    run: Annotated[str | None, "the Run (default: all Runs, as an archive)", "RUN"] = None,
    json: JsonOption = False,
) -> int:
    """Write a Run's decision page as one HTML file, or an archive of all Works. Neither needs a network or a server."""
    result = write_report(context, output, run)
    if json:
        print_json(result)
    elif run is not None:
        print_lines(f"Wrote {result.output}")
    else:
        print_lines(*(f"{run_id} has no page: {error}" for run_id, error in result.problems.items()), err=True)
        pages = pluralize(result.written_count, "page")
        print_lines(f"Wrote {result.output} and {pages}; {result.unchanged_count:,} unchanged.")
    return int(bool(result.problems))

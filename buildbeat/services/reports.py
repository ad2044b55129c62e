"""Use cases that summarize many Runs.

Each function imports its own `reporting` module, so that a command loads only what it uses.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from buildbeat.common.errors import BadInput, create_hint
from buildbeat.queries.selection import select_run
from buildbeat.services.context import RequestContext
from buildbeat.store.runs.history import list_runs

if TYPE_CHECKING:
    from buildbeat.reporting.audit import Audit
    from buildbeat.reporting.comparison import Comparison
    from buildbeat.reporting.html.archive import ReportResult
    from buildbeat.reporting.inbox import Inbox
    from buildbeat.reporting.metrics import Metrics
    from buildbeat.reporting.overview import WorkView


def get_inbox(context: RequestContext) -> Inbox:
    """Return the Runs and drafts that are blocked on a user."""
    from buildbeat.reporting.inbox import build_inbox

    return build_inbox(context.repository)


def get_overview(context: RequestContext, work: str | None = None) -> list[WorkView]:
    """Return the stage, cost and next commands of `work`, or of every Work."""
    from buildbeat.reporting.overview import build_overview

    return build_overview(context.repository, work)


def get_metrics(context: RequestContext) -> Metrics:
    from buildbeat.reporting.metrics import compute_metrics

    return compute_metrics(list_runs(context.repository))


def run_audit(context: RequestContext, since: str | None = None) -> Audit:
    """Compare the records with Git. `since` is a tag or commit; Works that it already contains are skipped."""
    from buildbeat.reporting.audit import audit_repository

    return audit_repository(context.repository, since)


def compare_runs(context: RequestContext, first: str, second: str) -> Comparison:
    """Raise Refused unless the Runs `first` and `second` belong to the same Work."""
    from buildbeat.reporting import comparison

    return comparison.compare_runs(context.repository, first, second)


def write_report(context: RequestContext, output: Path, run: str | None = None) -> ReportResult:
    """Write the page of `run` to the file `output`, or without `run` the archive to the directory `output`."""
    from buildbeat.reporting.html.archive import write_archive, write_run_page

    repository = context.repository
    if run is None:
        if output.suffix == ".html" or output.is_file():
            default_run = select_run(repository, None, is_decision=False)
            hint = create_hint("report", "--run", default_run, "--output", str(output), why="write a single page")
            raise BadInput(f"without --run, --output must be a directory, but {output} is a file name", hint)
        return write_archive(repository, output)
    run = select_run(repository, run, is_decision=False)
    if output.is_dir():
        page_path = output / f"{run}.html"
        hint = create_hint("report", "--run", run, "--output", str(page_path), why="write the page in that directory")
        raise BadInput(f"with --run, --output must be a file, but {output} is a directory", hint)
    return write_run_page(repository, run, output)

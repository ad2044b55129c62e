"""Writes a single Run's page, or the archive: `index.html` and a page for each Run under `runs/`."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, field

from buildbeat.common.errors import BuildbeatError
from buildbeat.common.record import compute_json_digest
from buildbeat.queries.redaction import read_secret_patterns
from buildbeat.reporting.html.files import read_page_stamp, require_overwritable, write_page
from buildbeat.reporting.html.pages import compute_templates_digest, render_index_page, render_run_page
from buildbeat.reporting.report.archive import compute_page_stamps, list_entries
from buildbeat.reporting.report.prefetch import PrefetchedData, prefetch_git_data
from buildbeat.reporting.report.run_report import build_report
from buildbeat.store.layout import Repo, validate_id
from buildbeat.store.runs.history import list_runs
from buildbeat.store.runs.summary import RunSummary

#: The number of Runs whose Git data is read together.
_BATCH_SIZE = 50


class ReportResult(Struct, frozen=True):
    output: Path
    written_count: int = field(name="written")
    unchanged_count: int = field(name="kept")
    #: The error of each Run that has no page, by Run id.
    problems: dict[str, str]


def write_run_page(repo: Repo, run: str, path: Path) -> ReportResult:
    require_overwritable(path)
    report = build_report(repo, run, list_runs(repo), PrefetchedData(), read_secret_patterns(repo))
    write_page(path, render_run_page(repo, report))
    return ReportResult(path, 1, 0, {})


def write_archive(repo: Repo, output_directory: Path) -> ReportResult:
    """An error in one Run is recorded in the result, and the other pages are still written."""
    index_path = output_directory / "index.html"
    require_overwritable(index_path)
    secret_patterns = read_secret_patterns(repo)
    runs = list_runs(repo)
    entries = list_entries(repo, runs, secret_patterns)
    runs_by_work = {entry.work.work: entry.runs for entry in entries}
    renderer_digest = compute_json_digest(
        [compute_templates_digest(), os.fsencode(repo.root), os.fsencode(Path.home())]
    )
    stamps = compute_page_stamps(repo, entries, renderer_digest)
    stale_runs = [
        run
        for run in runs
        if run.id not in stamps or stamps[run.id] != read_page_stamp(f"{output_directory}/runs/{run.id}.html")
    ]
    problems = {}
    for run, prefetched in _iter_prefetched_runs(repo, stale_runs):
        try:
            path = output_directory / "runs" / f"{validate_id(run.id, 'Run')}.html"
            require_overwritable(path)
            report = build_report(repo, run.id, runs_by_work[run.work], prefetched, secret_patterns)
            write_page(path, render_run_page(repo, report, index="../index.html"), stamps.get(run.id))
        except BuildbeatError as error:
            problems[run.id] = str(error)
    index_stamp = None
    with suppress(UnicodeEncodeError):  # JSON cannot encode a directory name that is not UTF-8
        index_stamp = compute_json_digest([renderer_digest, entries, problems])
    if index_stamp is None or index_stamp != read_page_stamp(str(index_path)):
        write_page(index_path, render_index_page(repo, entries, problems), index_stamp)
    written_count = len(stale_runs) - len(problems)
    return ReportResult(index_path, written_count, len(runs) - len(stale_runs), dict(sorted(problems.items())))


def _iter_prefetched_runs(repo: Repo, runs: Sequence[RunSummary]) -> Iterator[tuple[RunSummary, PrefetchedData]]:
    """A thread reads the next batch from Git while the caller writes the pages of the current batch."""
    with ThreadPoolExecutor(1) as pool:
        next_batch = pool.submit(prefetch_git_data, repo, runs[:_BATCH_SIZE])
        for start in range(0, len(runs), _BATCH_SIZE):
            prefetched = next_batch.result()
            end = start + _BATCH_SIZE
            next_batch = pool.submit(prefetch_git_data, repo, runs[end : end + _BATCH_SIZE])
            yield from ((run, prefetched) for run in runs[start:end])

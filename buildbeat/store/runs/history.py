"""Lists all Runs through an index that is validated against each file's size and change time."""

import os
from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from pathlib import Path

from msgspec.structs import replace

from buildbeat.common.errors import BuildbeatError
from buildbeat.kernel.run.evidence import list_current_evidence
from buildbeat.store.cache import MISSING_STAMP, Stamp, compute_stamp, get_cached
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.run_ledger import read_ledger
from buildbeat.store.runs.run_record import build_run_record, read_record
from buildbeat.store.runs.summary import RunSummary, summarize_run

_CACHE_NAME = "runs-8"


def list_runs(repo: Repo) -> list[RunSummary]:
    """Return all Runs, oldest first. A Run without a ledger is read from its run-record."""
    runs = get_cached(
        repo,
        _CACHE_NAME,
        RunSummary,
        dict(_iter_source_stamps(repo)),
        partial(_read_summary, repo),
        lambda run: not run.unfinished,
    )
    return sorted(runs.values(), key=attrgetter("created_at", "id"))


def list_directory(directory: Path | str) -> list[str]:
    try:
        return os.listdir(directory)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []


def _iter_source_stamps(repo: Repo) -> Iterator[tuple[str, Stamp]]:
    """Yield the stamp of each ledger, keyed `RUN`, and of each run-record without a ledger, keyed `WORK/RUN`.

    Paths are strings because `Path` objects are slow for thousands of Runs.
    """
    runs_directory = str(repo.runs)
    works_directory = str(repo.works)
    runs_with_ledger = set()
    for run in list_directory(runs_directory):
        if (stamp := compute_stamp([f"{runs_directory}/{run}/events.jsonl"])) != MISSING_STAMP:
            runs_with_ledger.add(run)
            yield run, stamp
    for work in list_directory(works_directory):
        for run in list_directory(f"{works_directory}/{work}/runs"):
            if run in runs_with_ledger:
                continue
            if (stamp := compute_stamp([f"{works_directory}/{work}/runs/{run}/run-record.json"])) != MISSING_STAMP:
                yield f"{work}/{run}", stamp


def _read_summary(repo: Repo, key: str) -> RunSummary:
    work, _, run = key.rpartition("/")
    try:
        if not work:
            return _summarize_ledger(repo, run)
        record = read_record(repo, repo.get_run_record_path(work, run))
    except BuildbeatError as error:
        return RunSummary(id=run, work=work, status="DAMAGED", has_ledger=not work, reason=str(error))
    return summarize_run(
        record, record.terminal.status if record.terminal else "DAMAGED", has_ledger=False, waiting=None
    )


def _summarize_ledger(repo: Repo, run: str) -> RunSummary:
    ledger = read_ledger(repo, run)
    state = ledger.state or ledger.require_valid_state()
    pending_request = (state.request.transition, state.request.kind) if state.request else None
    summary = summarize_run(build_run_record(state), state.status, has_ledger=True, waiting=pending_request)
    evidence_refs = tuple(item.evidence_ref for item in list_current_evidence(state) if item.status == "passed")
    is_unfinished = not ledger.damage and ledger.size < repo.get_ledger_path(run).stat().st_size
    summary = replace(
        summary, compacted=state.compacted is not None, evidence_refs=evidence_refs, unfinished=is_unfinished
    )
    return replace(summary, status="DAMAGED", reason=ledger.damage, passes={}) if ledger.damage else summary

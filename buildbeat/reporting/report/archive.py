"""Lists every Work with its Runs, and computes the stamps that show whether a Run's page is out of date."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from buildbeat.common.errors import BuildbeatError
from buildbeat.common.record import compute_json_digest
from buildbeat.common.text import Redactor
from buildbeat.git.refs import read_branches
from buildbeat.kernel.title import extract_title
from buildbeat.queries.redaction import get_redact_patterns
from buildbeat.reporting.overview import WorkView, build_overview
from buildbeat.store.cache import Stamp, compute_stamp, get_cached
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.run_ledger import read_ledger
from buildbeat.store.runs.history import list_directory
from buildbeat.store.runs.run_record import build_run_record, read_record
from buildbeat.store.runs.summary import RunSummary
from buildbeat.store.works.work import ARTIFACTS, read_artifacts

_HEADINGS_CACHE = "headings-2"
_SOURCES_CACHE = "sources-1"


class Heading(Struct, frozen=True, array_like=True):
    title: str = ""
    #: The redaction patterns of the latest Run and of every Run's config.
    patterns: tuple[str, ...] = ()
    #: False if the patterns cannot be read, in which case no user or worker text may be shown.
    is_valid: bool = False


class _Sources(Struct, frozen=True, array_like=True, gc=False):
    """The files whose digests a Run's page verifies. The log of a reused check is in another Run's directory."""

    refs: tuple[str, ...] = ()
    is_valid: bool = False


class Entry(Struct, frozen=True):
    work: WorkView
    #: Newest first.
    runs: Sequence[RunSummary]
    heading: Heading
    #: The stamp of the files in the Work's directory.
    files_stamp: Stamp


def list_entries(repo: Repo, runs: Sequence[RunSummary], secret_patterns: Sequence[str]) -> list[Entry]:
    """Return the Works with an open Run first, then the most recently updated."""
    runs_by_work = defaultdict(list)
    for run in reversed(runs):
        runs_by_work[run.work].append(run)
    views = build_overview(repo, None, runs)
    works_directory = str(repo.works)
    project_file = str(repo.project_file)
    file_stamps = {}
    heading_stamps = {}
    for work in (view.work for view in views):
        names = sorted(set(list_directory(f"{works_directory}/{work}")) - {"runs"}) if work else ()
        configs = sorted(str(repo.root / config) for config in {run.config for run in runs_by_work[work]} if config)
        latest_digests = (run.digest for run in runs_by_work[work][:1])
        file_stamps[work] = compute_stamp(f"{works_directory}/{work}/{name}" for name in names)
        heading_stamps[work] = (*latest_digests, *file_stamps[work], *compute_stamp([project_file, *configs]))
    headings = get_cached(
        repo,
        _HEADINGS_CACHE,
        Heading,
        heading_stamps,
        lambda work: _read_heading(repo, work, runs_by_work[work]),
        lambda heading: heading.is_valid,
    )
    # `secret_patterns` must not be stored, so they are added after `get_cached`.
    headings = {
        work: replace(heading, patterns=(*heading.patterns, *secret_patterns)) for work, heading in headings.items()
    }
    entries = [Entry(view, runs_by_work[view.work], headings[view.work], file_stamps[view.work]) for view in views]
    return sorted(entries, key=_rank_entry)[::-1]


def _rank_entry(entry: Entry) -> tuple[bool, str]:
    return any(run.is_open for run in entry.runs), entry.runs[0].updated_at if entry.runs else ""


def compute_page_stamps(repo: Repo, entries: Sequence[Entry], renderer_digest: str) -> dict[str, str]:
    """Return a stamp for each ended Run, by id. `renderer_digest` covers the templates and the redacted paths."""
    root = str(repo.root)
    works_directory = str(repo.works)
    work_digests = {}
    ended_runs: dict[str, RunSummary] = {}
    for entry in entries:
        if entry.heading.is_valid and entry.runs:
            inputs = [renderer_digest, entry.heading, entry.files_stamp, entry.work.merged_candidate, entry.runs[0].id]
            work_digests[entry.work.work] = compute_json_digest(inputs)
            ended_runs |= {run.id: run for run in entry.runs if not run.is_open and run.status != "DAMAGED"}
    # `list_runs` has verified each ledger, so its last digest identifies the whole ledger.
    record_stamps = {
        run.id: (run.digest,)
        if run.has_ledger
        else compute_stamp([f"{works_directory}/{run.work}/runs/{run.id}/run-record.json"])
        for run in ended_runs.values()
    }
    sources = get_cached(
        repo,
        _SOURCES_CACHE,
        _Sources,
        record_stamps,
        lambda run_id: _read_sources(repo, ended_runs[run_id]),
        lambda run_sources: run_sources.is_valid,
    )
    target_tips = _read_target_tips(repo, entries)
    stamps = {}
    for run in ended_runs.values():
        if sources[run.id].is_valid:
            files_stamp = compute_stamp([ref if ref[:1] == "/" else f"{root}/{ref}" for ref in sources[run.id].refs])
            stamps[run.id] = compute_json_digest(
                [work_digests[run.work], run, record_stamps[run.id], files_stamp, target_tips.get(run.id)]
            )
    return stamps


def _read_target_tips(repo: Repo, entries: Sequence[Entry]) -> dict[str, tuple[str, ...]]:
    """Return the target tips of each approved, unmerged Run, because its page shows the trial merge's result."""
    unmerged_runs = (run for entry in entries if not entry.work.merged_candidate for run in entry.runs)
    targets = {run.id: run.target for run in unmerged_runs if run.status == "SUCCEEDED" and run.target}
    branches = read_branches(repo.root, targets.values())
    return {run: branches.get_tips(target) for run, target in targets.items()}


def _read_heading(repo: Repo, work: str, runs: Sequence[RunSummary]) -> Heading:
    try:
        state = read_ledger(repo, runs[0].id).state if runs and runs[0].has_ledger else None
        configs = dict.fromkeys(run.config for run in runs) or [None]
        patterns = tuple(
            dict.fromkeys(pattern for config in configs for pattern in get_redact_patterns(repo, work, config, state))
        )
        texts = read_artifacts(repo, work).values() if work else ()
    except (BuildbeatError, OSError):
        return Heading()
    redact = Redactor(patterns).redact_text
    title = extract_title(*(redact(text.decode("utf-8-sig", "replace")) for text in texts))
    return Heading(title, patterns, is_valid=True)


def _read_sources(repo: Repo, run: RunSummary) -> _Sources:
    try:
        state = read_ledger(repo, run.id).require_valid_state() if run.has_ledger else None
        record = build_run_record(state) if state else read_record(repo, repo.get_run_record_path(run.work, run.id))
        artifact_refs = [
            repo.get_relative_path(repo.get_bound_artifact_path(run.id, name))
            for name in ARTIFACTS
            if name in record.artifacts
        ]
    except BuildbeatError:
        return _Sources()
    refs = [row.ref for row in record.evidence] + [row.reused.evidence_ref for row in record.evidence if row.reused]
    return _Sources(tuple(dict.fromkeys([*refs, *artifact_refs])), is_valid=True)

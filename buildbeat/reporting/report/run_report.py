"""The data for a decision on a Run: the view that `status` shows, with the diff and the evidence."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from buildbeat.common.text import Redactor
from buildbeat.git.contents import read_diff_contents
from buildbeat.kernel.run.evidence import list_current_evidence
from buildbeat.kernel.run.state import RunState
from buildbeat.queries.candidate import CandidateView, build_candidate_view
from buildbeat.queries.documents import read_bound_documents
from buildbeat.queries.redaction import get_redact_patterns, read_configured_patterns
from buildbeat.queries.run_view import RunView, build_run_view
from buildbeat.reporting.report import evidence
from buildbeat.reporting.report.diff import Diff, build_diff
from buildbeat.reporting.report.evidence import EvidenceItem, Screenshot
from buildbeat.reporting.report.prefetch import PrefetchedData
from buildbeat.reporting.report.unverified import iter_unverified_claims
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.run_ledger import read_ledger
from buildbeat.store.runs.run_record import RunRecord, build_run_record, read_record
from buildbeat.store.runs.summary import RunSummary
from buildbeat.store.works.findings_log import read_findings_log


class Report(Struct, frozen=True, kw_only=True):
    run: RunView
    #: The redaction patterns. The diff is already redacted; the renderer must apply them to all other text.
    patterns: tuple[str, ...]
    unverified: Sequence[str]
    record: RunRecord | None = None
    documents: dict[str, str | None] = field(default_factory=dict)
    diff: Diff = Diff()
    commits: Sequence[tuple[str, str]] = ()
    evidence: Sequence[EvidenceItem] = ()
    screenshots: Sequence[Screenshot] = ()
    passed_tests: Sequence[str] = ()
    log_excerpts: dict[str, str] = field(default_factory=dict)


def build_report(
    repo: Repo, run: str, runs: Sequence[RunSummary], prefetched: PrefetchedData, secret_patterns: Sequence[str]
) -> Report:
    view = build_run_view(repo, run, runs=runs, outlines=prefetched.outlines)
    state = read_ledger(repo, run).state if view.has_ledger else None
    if state is None and (view.has_ledger or view.phase == "damaged"):
        patterns = (*read_configured_patterns(repo, view.work, None), *secret_patterns)
        return Report(run=view, patterns=patterns, unverified=[*iter_unverified_claims(view, ())])
    record = build_run_record(state) if state else read_record(repo, repo.get_run_record_path(view.work, run))
    patterns = (*get_redact_patterns(repo, view.work, record.config, state), *secret_patterns)
    items = evidence.list_evidence_items(
        repo.root, record, () if view.phase == "damaged" else _list_current_refs(record, state)
    )
    view = replace(view, candidate=_resolve_candidate(repo, view, state, record, items))
    documents = read_bound_documents(repo, view.work, run, record.artifacts)
    missing_inputs = [
        f"{name}.md has changed or was deleted since the Run used it."
        for name, text in documents.items()
        if text is None
    ]
    if state is None and record.config and not (repo.root / record.config).is_file():
        missing_inputs.append("The Run's config does not exist, so its redact patterns were not applied to this page.")
    report = Report(
        run=view,
        patterns=patterns,
        unverified=[*iter_unverified_claims(view, items), *missing_inputs],
        record=record,
        documents=documents,
        evidence=items,
        screenshots=list(evidence.iter_screenshots(repo.root, items)),
        passed_tests=evidence.list_passed_tests(repo.root, items),
        log_excerpts=evidence.read_log_excerpts(repo.root, items),
    )
    return _add_diff(repo, report, view.candidate, prefetched) if view.candidate and view.candidate.changes else report


def normalize_cited_path(file: str, run: str) -> str:
    """A reviewer may prefix `file` with `./` or with the absolute path of the worktree."""
    return posixpath.normpath(file.rpartition(f"/.buildbeat/worktrees/{run}/")[2])


def _list_current_refs(record: RunRecord, state: RunState | None) -> set[str]:
    if state:
        return {item.evidence_ref for item in list_current_evidence(state)}
    candidates = {workspace.candidate for workspace in record.workspaces.values()}
    return {row.ref for row in record.evidence if row.subject in candidates}


def _resolve_candidate(
    repo: Repo, view: RunView, state: RunState | None, record: RunRecord, items: Sequence[EvidenceItem]
) -> CandidateView | None:
    if state and state.candidate and view.phase == "running":
        return build_candidate_view(repo, state, read_findings_log(repo, view.work).dismissed, {})
    if view.candidate and view.candidate.checks is None:
        return replace(view.candidate, checks=evidence.list_recorded_checks(record, items))
    return view.candidate


def _add_diff(repo: Repo, report: Report, candidate: CandidateView, prefetched: PrefetchedData) -> Report:
    locations = [(finding.file, finding.line) for finding in candidate.findings or ()]
    locations += [
        (reference.file, reference.line) for criterion in candidate.criteria for reference in criterion.evidence
    ]
    cited_lines = defaultdict(set)
    for file, line in locations:
        path = normalize_cited_path(file or "", report.run.run)
        if line and line > 0 and len(path) < 4096 and "\0" not in path and not path.startswith(("/", "..")):
            cited_lines[path].add(line)
    commit_range = candidate.base, candidate.commit
    diff_contents = prefetched.contents.get(commit_range) or read_diff_contents(repo.root, [commit_range])[commit_range]
    diff = build_diff(repo.root, commit_range, diff_contents, cited_lines, Redactor(report.patterns))
    return replace(report, diff=diff, commits=diff_contents.subjects)

"""The facts about a candidate that a user needs for a decision."""

from collections.abc import Collection, Mapping

from msgspec import Struct
from msgspec.structs import replace

from buildbeat.common.errors import BadInput
from buildbeat.common.text import REDACTED, Redactor
from buildbeat.git.command import GitFailed
from buildbeat.git.repository import list_changes_by_range
from buildbeat.kernel.criteria import Criterion, extract_criteria
from buildbeat.kernel.events import Change, FrozenConfig, TestReport
from buildbeat.kernel.findings import Finding
from buildbeat.kernel.run import evidence
from buildbeat.kernel.run.state import RunState
from buildbeat.kernel.workflow import Kind, Step
from buildbeat.queries.documents import read_bound_documents
from buildbeat.queries.merge import MergeQuery, MergeReader, MergeView, create_merge_query, create_record_merge_query
from buildbeat.queries.redaction import read_configured_patterns
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.delivery_ledger import is_published, read_delivery_state
from buildbeat.store.runs.run_record import RunRecord, build_run_record

_UNKNOWN_MERGE = MergeView("unknown")


class CheckView(Struct, frozen=True):
    step: str
    kind: Kind
    #: `passed`, `failed` or `not run`, for this candidate.
    result: str
    tests: TestReport | None = None
    reused: str | None = None


class FindingView(Struct, frozen=True):
    fingerprint: str
    severity: str
    summary: str
    file: str | None
    line: int | None


class CandidateView(Struct, frozen=True, kw_only=True):
    commit: str
    base: str
    target: str | None
    #: None if Git no longer has the commits.
    changes: list[Change] | None
    merge: MergeView
    #: None if only the run-record exists.
    checks: list[CheckView] | None = None
    #: The findings that are not dismissed; None if the candidate has not been reviewed.
    findings: list[FindingView] | None = None
    #: As evaluated by the review of this candidate. Without a review, all are unverified.
    criteria: tuple[Criterion, ...] = ()
    flags: tuple[str, ...] = ()
    #: The sandbox levels that the workers used.
    sandbox: tuple[str, ...] = ()


class Outline(Struct, frozen=True):
    changes: list[Change]
    #: Shared by all outlines of a batch.
    merge_reader: MergeReader


#: Git's results for a batch of candidates, by base and candidate. A missing one is read on demand.
Outlines = Mapping[tuple[str, str], Outline]


def read_outlines(repo: Repo, keys: Collection[tuple[str, str, str | None]]) -> Outlines:
    """Each key is a base, a candidate and a target. Raise GitFailed if any of the commits does not exist."""
    changes = list_changes_by_range(repo.root, {key[:2] for key in keys})
    merge_reader = MergeReader(repo)
    merge_reader.prefetch([MergeQuery(*key) for key in keys if changes[key[:2]]])
    return {commit_range: Outline(range_changes, merge_reader) for commit_range, range_changes in changes.items()}


def build_candidate_view(repo: Repo, state: RunState, dismissed: frozenset[str], outlines: Outlines) -> CandidateView:
    findings = evidence.list_current_findings(state)
    return replace(
        _read_git_view(repo, state.work, create_merge_query(state), outlines),
        checks=[_build_check_view(state, step, dismissed) for step in _list_evaluation_steps(state)],
        findings=None if findings is None else _list_open_findings(findings, dismissed),
        criteria=evidence.list_current_criteria(state)
        or _read_unreviewed_criteria(repo, build_run_record(state), state.frozen),
        flags=tuple(evidence.list_flags(state)) if state.frozen else (),
        sandbox=tuple(dict.fromkeys(attempt.started.sandbox or "off" for attempt in state.attempts)),
    )


def build_recorded_candidate_view(
    repo: Repo, record: RunRecord, dismissed: frozenset[str], outlines: Outlines
) -> CandidateView | None:
    workspace = record.workspaces.get(record.run)
    if not workspace or not workspace.candidate:
        return None
    reviews = [
        row
        for row in record.evidence
        if row.kind == "review" and row.subject == workspace.candidate and not row.is_void
    ]
    query = create_record_merge_query(record, workspace.base, workspace.candidate)
    return replace(
        _read_git_view(repo, record.work, query, outlines),
        findings=_list_open_findings(list(reviews[-1].findings or ()), dismissed) if reviews else None,
        criteria=next((row.criteria for row in reversed(reviews) if row.criteria), ())
        or _read_unreviewed_criteria(repo, record, None),
        flags=tuple(dict.fromkeys(flag for row in record.steps for flag in row.flags)),
    )


def _read_unreviewed_criteria(repo: Repo, record: RunRecord, frozen: FrozenConfig | None) -> tuple[Criterion, ...]:
    documents = read_bound_documents(repo, record.work, record.run, record.artifacts)
    texts = [documents.get(name) or "" for name in ("plan", "spec")]
    if not (criteria := extract_criteria(texts)):
        return ()
    try:
        redactor = Redactor(frozen.redact if frozen else read_configured_patterns(repo, record.work, record.config))
    except BadInput:
        return tuple(replace(criterion, text=REDACTED) for criterion in criteria)
    return tuple(extract_criteria(map(redactor.redact_text, texts)))


def _read_git_view(repo: Repo, work: str, query: MergeQuery, outlines: Outlines) -> CandidateView:
    view = CandidateView(
        commit=query.candidate, base=query.base, target=query.target, changes=None, merge=_UNKNOWN_MERGE
    )
    commit_range = query.base, query.candidate
    if query.is_mergeable and is_published(repo, work):
        query = replace(query, checks=(*query.checks, *read_delivery_state(repo, work).merge_checks))
    try:
        outline = outlines.get(commit_range) or read_outlines(repo, [(*commit_range, query.target)])[commit_range]
        merge = outline.merge_reader.get_view(query) if outline.changes else _UNKNOWN_MERGE
    except GitFailed:
        return view
    return replace(view, changes=outline.changes, merge=merge)


def _list_evaluation_steps(state: RunState) -> list[Step]:
    """The npm tool records no workflow, so for its Runs the evaluation steps are derived from the attempts."""
    if state.frozen:
        return state.rules.list_required_steps()
    steps = dict.fromkeys(Step(attempt.step, attempt.started.worker) for attempt in state.attempts)
    return [step for step in steps if step.kind != "write"]


def _build_check_view(state: RunState, step: Step, dismissed: frozenset[str]) -> CheckView:
    if not (attempt := evidence.get_latest_result(state, step)):
        return CheckView(step.id, step.kind, "not run")
    result = "passed" if evidence.has_passed(state, step, dismissed) else "failed"
    log = attempt.log
    return CheckView(
        step.id, step.kind, result, log.tests if log else None, log.reused.run if log and log.reused else None
    )


def _list_open_findings(findings: list[Finding], dismissed: frozenset[str]) -> list[FindingView]:
    return [
        FindingView(finding.fingerprint, finding.severity, finding.summary, finding.file, finding.line)
        for finding in sorted(findings, key=lambda finding: finding.severity)
        if finding.normalized_summary not in dismissed
    ]

"""`BUILDBEAT_INPUT`: the JSON that describes a step to its worker."""

import msgspec
from msgspec import field
from msgspec.structs import replace

from buildbeat.common.files import replace_file
from buildbeat.common.record import Record
from buildbeat.kernel.findings import Finding
from buildbeat.kernel.run.evidence import get_latest_result, list_current_findings, list_flags
from buildbeat.kernel.run.state import Attempt, RunState
from buildbeat.runner.attempt.context import AttemptContext
from buildbeat.store.output.logs import read_excerpt
from buildbeat.store.works.findings_log import FindingsLog, get_findings_path, read_findings_log

#: Linux refuses a variable over 128 KiB.
INLINE_LIMIT = 64 * 1024
_MAX_ANCHOR_FINDINGS = 50
_MAX_ANCHOR_SUMMARY_LENGTH = 300
_EXCERPT_LINE_COUNT = 80


class FailureDetails(Record, frozen=True):
    step: str
    attempt: int
    command: str
    exit_code: int | None
    problem: str | None
    excerpt: str
    #: Absolute, since the worker does not run in the main checkout.
    log: str | None
    failing_tests: tuple[str, ...] = ()


class AdjudicatedFinding(Record, frozen=True):
    fingerprint: str
    severity: str
    summary: str
    adjudication: str
    file: str | None = None
    line: int | None = None


class Anchor(Record, frozen=True):
    findings_log_ref: str = field(name="account")
    findings: tuple[AdjudicatedFinding, ...]


class LastReviewed(Record, frozen=True):
    candidate: str
    run: str
    evidence_ref: str
    range: str


class EnvelopeRef(Record, frozen=True):
    prompt_ref: str
    file: str
    digest: str
    vars: dict[str, str]


class WorkerInput(Record, frozen=True):
    work_id: str
    run_id: str
    step: str
    attempt: int
    base: str
    candidate: str | None = None
    allowed_paths: tuple[str, ...] | None = None
    protected_paths: tuple[str, ...] = ()
    denied_actions: tuple[str, ...] = ()
    #: One line for each advisory policy that did not pass.
    advice: tuple[str, ...] = ()
    failure: FailureDetails | None = None
    findings: tuple[AdjudicatedFinding, ...] = ()
    #: The changes that the user requested, oldest first.
    revisions: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    anchor: Anchor | None = None
    last_reviewed: LastReviewed | None = None
    envelope: EnvelopeRef | None = None
    #: The file with the full input, if this copy is shortened.
    input_file: str | None = None


def build_worker_input(context: AttemptContext) -> WorkerInput:
    state = context.state
    findings_log = read_findings_log(context.session.repo, state.work)
    worker_input = WorkerInput(
        work_id=state.work,
        run_id=state.id,
        step=context.step.id,
        attempt=context.number,
        base=state.base,
        candidate=state.candidate,
        allowed_paths=state.rules.allowed_paths,
        protected_paths=state.rules.protected_paths,
        denied_actions=context.denied_actions,
        advice=context.advice,
        revisions=tuple(decision.record.revision for decision in state.decisions if decision.record.revision),
    )
    if context.step.kind == "write":
        failed_attempt = _find_failed_attempt(state)
        failure = _describe_failed_attempt(context, failed_attempt) if failed_attempt else _find_delivery_failure(state)
        findings = tuple(_add_adjudication(finding, findings_log) for finding in list_current_findings(state) or ())
        return replace(worker_input, failure=failure, findings=findings)
    if context.step.kind in ("review", "readback"):
        anchor = _build_anchor(context, findings_log)
        flags = tuple(list_flags(state))
        return replace(worker_input, flags=flags, anchor=anchor, last_reviewed=_find_last_review(context))
    return worker_input


def serialize_worker_input(context: AttemptContext, worker_input: WorkerInput) -> str:
    """Return JSON of at most `INLINE_LIMIT` bytes. A shortened copy names the file with the full input."""
    full_json = msgspec.json.encode(worker_input)
    if len(full_json) <= INLINE_LIMIT:
        return full_json.decode()
    path = context.get_path("inputs", ".json")
    replace_file(path, full_json, durable=False)
    shortened = replace(worker_input, input_file=str(path), anchor=None, revisions=())
    while len(msgspec.json.encode(shortened)) > INLINE_LIMIT and shortened.findings:
        shortened = replace(shortened, findings=shortened.findings[: len(shortened.findings) // 2])
    if len(msgspec.json.encode(shortened)) > INLINE_LIMIT:
        shortened = WorkerInput(
            shortened.work_id, shortened.run_id, shortened.step, shortened.attempt, shortened.base, input_file=str(path)
        )
    return msgspec.json.encode(shortened).decode()


def _build_anchor(context: AttemptContext, findings_log: FindingsLog) -> Anchor | None:
    rows = list(findings_log.findings.values())[-_MAX_ANCHOR_FINDINGS:]
    if not rows:
        return None
    repo = context.session.repo
    findings = tuple(_add_adjudication(row.finding, findings_log, _MAX_ANCHOR_SUMMARY_LENGTH) for row in rows)
    return Anchor(repo.get_relative_path(get_findings_path(repo, context.state.work)), findings)


def _add_adjudication(finding: Finding, findings_log: FindingsLog, max_length: int | None = None) -> AdjudicatedFinding:
    summary = finding.summary[:max_length]
    adjudication = findings_log.get_adjudication(finding)
    return AdjudicatedFinding(finding.fingerprint, finding.severity, summary, adjudication, finding.file, finding.line)


def _find_failed_attempt(state: RunState) -> Attempt | None:
    """Return the last completed attempt if it has a violation, or else the check that the candidate fails."""
    last_attempt = next((attempt for attempt in reversed(state.attempts) if attempt.is_completed), None)
    if last_attempt and last_attempt.result and last_attempt.result.violation not in (None, "empty"):
        return last_attempt
    attempts = (get_latest_result(state, step) for step in state.rules.workflow.steps if step.kind != "write")
    return next((attempt for attempt in attempts if attempt and not attempt.succeeded and not attempt.findings), None)


def _find_delivery_failure(state: RunState) -> FailureDetails | None:
    """Return the failure that the Run was started for, or that merging its target caused, until a step succeeds."""
    decision = next((decision for decision in reversed(state.decisions) if decision.record.cause), None)
    cause = decision.record.cause if decision else state.created.cause
    later_attempts = state.attempts[decision.prior_attempt_count :] if decision else state.attempts
    if cause is None or any(attempt.succeeded for attempt in later_attempts):
        return None
    return FailureDetails("delivery", 1, cause.command, None, cause.problem, cause.excerpt, None)


def _describe_failed_attempt(context: AttemptContext, attempt: Attempt) -> FailureDetails:
    result = attempt.result
    assert result is not None
    evidence = attempt.log
    log_path = context.session.repo.root / evidence.evidence_ref if evidence else None
    return FailureDetails(
        step=attempt.step,
        attempt=attempt.number,
        command="git commit" if result.violation == "hook" else attempt.started.command,
        exit_code=result.exit_code,
        problem=result.problem,
        excerpt=read_excerpt(log_path, _EXCERPT_LINE_COUNT) if log_path else "",
        log=str(log_path) if log_path else None,
        failing_tests=evidence.tests.failing if evidence and evidence.tests else (),
    )


def _find_last_review(context: AttemptContext) -> LastReviewed | None:
    """Return the Work's last review if its commit is a proper ancestor of the candidate."""
    state = context.state
    reviews = [
        (run.id, run.last_review.candidate, run.last_review.evidence_ref)
        for run in context.session.earlier_runs
        if run.last_review
    ]
    reviews += [
        (state.id, evidence.subject, evidence.evidence_ref)
        for attempt in state.reviews
        for evidence in attempt.evidence
        if evidence.kind == "review"
    ]
    if not reviews:
        return None
    run_id, commit, evidence_ref = reviews[-1]
    if commit == state.head or not context.worktree.is_ancestor(commit, state.head):
        return None
    return LastReviewed(commit, run_id, evidence_ref, f"{commit}..{state.head}")

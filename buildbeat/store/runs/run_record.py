"""`run-record.json`: the summary of a finished Run. It is committed to Git, so it remains without the ledger."""

from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from buildbeat.common.errors import Damaged
from buildbeat.common.files import replace_file
from buildbeat.common.record import Record, compute_json_digest
from buildbeat.kernel import events as ev
from buildbeat.kernel.criteria import Criterion
from buildbeat.kernel.findings import Finding
from buildbeat.kernel.run.evidence import get_tree_flags
from buildbeat.kernel.run.state import Attempt, Decision, RunState, compute_elapsed_ms
from buildbeat.kernel.usage import Spend, Usage, aggregate_usage
from buildbeat.store.json_lines import decode_json
from buildbeat.store.layout import Repo


class Cost(Struct, frozen=True, rename="camel"):
    review_rounds: int = 0
    human_waits: int = 0
    infra_failures: int = 0
    worker_ms: int = 0
    spend: Spend = Spend(without_tokens=1, without_money=1)


class Workspace(Record, frozen=True):
    repo: str
    branch: str
    worktree_path: str
    base: str
    candidate: str | None


class EvidenceRow(Record, frozen=True):
    ref: str
    kind: str
    subject: str
    digest: str
    status: str
    grade: str
    findings: tuple[Finding, ...] | None = None
    suppressed_fingerprints: tuple[str, ...] = ()
    cache_key: str | None = None
    reused: ev.Reuse | None = None
    tests: ev.TestReport | None = None
    criteria: tuple[Criterion, ...] = ()
    #: The attempt was interrupted, or its files were modified afterwards.
    is_void: bool = field(default=False, name="void")


class AttemptRow(Record, frozen=True):
    step: str
    attempt: int
    worker: str
    status: str
    started_at: str
    duration_ms: int = field(name="ms")
    #: The worker ran to completion, so `duration_ms` is a valid duration for this step.
    has_valid_duration: bool = field(name="timed")
    has_evidence: bool = field(name="evidenced")
    agent: str | None = None
    model: str | None = None
    usage: Usage | None = None
    fault: str | None = None
    flags: tuple[str, ...] = ()
    attendant: ev.Attendant | None = None
    commits: int = 0
    reverts: int = 0
    exit_code: int | None = None
    retry_after_ms: int | None = None


class DecisionEntry(Record, frozen=True):
    decision: str
    transition: str
    subject: ev.Subject
    decision_ref: str
    by: str | None = None
    waited_ms: int | None = None


class Approval(Record, frozen=True):
    decision_ref: str
    transition: str
    subject: ev.Subject
    is_stale: bool = field(name="stale")
    resume_at: str | None = None
    #: The approval submitted a manually performed step, so its wait time is that step's duration.
    is_submission: bool = field(default=False, name="submitted")


class RunRecord(Record, frozen=True, kw_only=True):
    run: str
    work: str
    workflow: str | None
    terminal: ev.RunTerminal | None
    events: dict[str, Any]
    started_at: str
    finished_at: str
    attempts: dict[str, int]
    budgets: dict[str, dict[str, int | None]]
    cost: Cost | None = None
    workspaces: dict[str, Workspace]
    evidence: tuple[EvidenceRow, ...]
    decisions: tuple[DecisionEntry, ...]
    approvals: tuple[Approval, ...]
    unverified: tuple[str, ...]
    target: str | None = None
    config: str | None = None
    dispatch: ev.Dispatch | None = None
    artifacts: dict[str, str] = field(default_factory=dict)
    steps: tuple[AttemptRow, ...] = ()
    #: The kind of each request for a user decision, in order.
    request_kinds: tuple[str, ...] = field(default=(), name="stops")
    #: The time of the last request.
    requested_at: str = field(default="", name="askedAt")
    backlog: str = ev.BACKLOG_FILE
    merge_checks: tuple[ev.MergeChecked, ...] = ()
    #: The id of the step that fixes failures, or None if the workflow has none. Older records omit this key.
    fix_step: str | None = "fix"


def build_run_record(state: RunState) -> RunRecord:
    evidence = tuple(_build_evidence_row(attempt, item) for attempt in state.attempts for item in attempt.evidence)
    infrastructure_failure_count = sum(
        bool(attempt.result and attempt.result.infra and not attempt.result.interrupted) for attempt in state.attempts
    )
    # The usage of a running worker is not known yet.
    spend = state.spend + aggregate_usage(
        [None] if state.running_attempt and state.running_attempt.started.worker != "verifier" else []
    )
    worker_ms = sum(attempt.duration_ms for attempt in state.attempts)
    budgets: dict[str, dict[str, int | None]] = {}
    for consumption in state.consumed:
        previous_amount = budgets.get(consumption.kind, {}).get("consumed") or 0
        budgets[consumption.kind] = {
            "consumed": previous_amount + consumption.amount,
            "remaining": consumption.remaining,
        }
    workspaces = [state.workspace] if state.workspace else []
    return RunRecord(
        run=state.id,
        work=state.work,
        workflow=state.created.workflow_ref,
        terminal=state.terminal,
        events={"from": 1, "to": state.seq, "lastDigest": state.digest},
        started_at=state.created_at,
        finished_at=state.updated_at,
        attempts=dict(Counter(attempt.step for attempt in state.attempts)),
        budgets=budgets,
        cost=Cost(len(state.reviews), len(state.requests), infrastructure_failure_count, worker_ms, spend),
        workspaces={
            workspace.workspace_id: Workspace(
                workspace.repo, workspace.branch, workspace.worktree_path, state.base, state.candidate
            )
            for workspace in workspaces
        },
        evidence=evidence,
        decisions=tuple(map(_build_decision_entry, state.decisions)),
        approvals=tuple(
            _build_approval(state, decision) for decision in state.decisions if decision.record.decision == "approved"
        ),
        unverified=tuple(item.ref for item in evidence if item.status == "unverified"),
        target=state.target,
        config=state.config,
        dispatch=state.dispatch,
        artifacts=state.artifacts,
        steps=tuple(_build_attempt_row(state, attempt) for attempt in state.attempts),
        request_kinds=tuple(request.kind for request in state.requests),
        requested_at=state.requested_at or "",
        backlog=state.backlog,
        merge_checks=state.merge_checks,
        fix_step=state.rules.get_fix_step() if state.frozen else "fix",
    )


def write_record(repo: Repo, state: RunState) -> ev.RunCompacted:
    record = build_run_record(state)
    path = repo.get_run_record_path(state.work, state.id)
    replace_file(path, msgspec.json.format(msgspec.json.encode(record)) + b"\n")
    return ev.RunCompacted(repo.get_relative_path(path), compute_json_digest(record))


def read_record(repo: Repo, path: Path) -> RunRecord:
    try:
        return decode_json(path.read_bytes(), RunRecord)
    except (ValueError, RecursionError) as error:
        line_number = getattr(error, "lineno", 1)
        raise Damaged(
            f"{repo.get_relative_path(path)}:{line_number}: damaged run-record ({error}); restore it from Git"
        ) from None


def _build_evidence_row(attempt: Attempt, item: ev.EvidenceRecorded) -> EvidenceRow:
    return EvidenceRow(
        ref=item.evidence_ref,
        kind=item.kind,
        subject=item.subject,
        digest=item.digest,
        status=item.status,
        grade=item.grade,
        findings=item.findings,
        suppressed_fingerprints=item.suppressed_fingerprints,
        cache_key=item.cache_key,
        reused=item.reused,
        tests=item.tests,
        criteria=item.criteria,
        is_void=attempt.is_void or not attempt.is_completed,
    )


def _build_attempt_row(state: RunState, attempt: Attempt) -> AttemptRow:
    started = attempt.started
    result = attempt.result
    return AttemptRow(
        step=attempt.step,
        attempt=attempt.number,
        worker=started.worker,
        status=result.status if result else "running",
        started_at=attempt.started_at,
        duration_ms=attempt.duration_ms,
        has_valid_duration=attempt.is_completed and not (attempt.log and attempt.log.reused),
        has_evidence=bool(attempt.evidence),
        agent=started.agent,
        model=started.model,
        usage=result.usage if result else None,
        fault=result.fault if result else None,
        flags=(*result.flags, *get_tree_flags(state, attempt)) if result else (),
        attendant=started.attendant,
        commits=result.commits if result else 0,
        reverts=result.reverts if result else 0,
        exit_code=result.exit_code if result else None,
        retry_after_ms=result.retry_after_ms if result else None,
    )


def _build_decision_entry(decision: Decision) -> DecisionEntry:
    record = decision.record
    waited_ms = compute_elapsed_ms(decision.requested_at, decision.at)
    return DecisionEntry(
        record.decision, record.transition, record.subject, record.decision_ref, decision.by, waited_ms
    )


def _build_approval(state: RunState, decision: Decision) -> Approval:
    record = decision.record
    later_attempts = state.attempts[decision.prior_attempt_count :]
    last_decision = [entry for entry in state.decisions if entry.prior_attempt_count == decision.prior_attempt_count][
        -1
    ]
    is_submitted = decision is last_decision and bool(later_attempts and later_attempts[0].started.attendant)
    return Approval(
        record.decision_ref, record.transition, record.subject, decision.is_stale, record.resume_at, is_submitted
    )

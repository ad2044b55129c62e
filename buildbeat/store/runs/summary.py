"""The per-Run summary that queries over many Runs use."""

from collections import defaultdict

from msgspec import Struct, field

from buildbeat.kernel.events import TestReport
from buildbeat.kernel.policy import BudgetKind
from buildbeat.kernel.run.state import OPEN_STATUSES
from buildbeat.store.runs.participation import Participation, list_participations
from buildbeat.store.runs.run_record import Cost, RunRecord


class ReviewSummary(Struct, frozen=True, array_like=True, gc=False):
    candidate: str
    evidence_ref: str
    fingerprints: tuple[str, ...]


class CachedPass(Struct, frozen=True, array_like=True):
    """A passing check that may be reused."""

    evidence_ref: str
    digest: str
    tests: TestReport | None


class RunSummary(Struct, frozen=True, array_like=True, kw_only=True, gc=False):
    id: str
    #: Empty if even the first line of the ledger is damaged.
    work: str
    #: A RunState's status, or DAMAGED.
    status: str
    #: True if this summary comes from a ledger, False if only the run-record exists.
    has_ledger: bool
    #: Why the Run ended, or where its ledger or record is damaged.
    reason: str | None = None
    created_at: str = ""
    updated_at: str = ""
    workflow: str | None = None
    config: str | None = None
    target: str | None = None
    base: str | None = None
    candidate: str | None = None
    #: The pending request's transition and kind.
    waiting: tuple[str, str] | None = None
    cost: Cost = Cost()
    attempts: dict[str, int] = field(default_factory=dict)
    #: The duration in milliseconds of each completed attempt, by step.
    durations: dict[str, list[int]] = field(default_factory=dict)
    request_kinds: tuple[str, ...] = ()
    requested_at: str = ""
    approval_waits_ms: tuple[int, ...] = ()
    stale_approvals: int = 0
    finished_steps: int = 0
    evidenced_steps: int = 0
    last_review: ReviewSummary | None = None
    passes: dict[str, CachedPass] = field(default_factory=dict)
    #: The fingerprints in each review step's last verdict.
    last_fingerprints: dict[str, tuple[str, ...]] = field(default_factory=dict)
    #: The waits that ended in a plain approval, excluding revisions, adopted commits and submitted steps.
    approved_after_ms: tuple[int, ...] = ()
    #: The digest of its last event.
    digest: str = ""
    #: Whether its run-record has been written.
    compacted: bool = True
    profile: str | None = None
    participations: tuple[Participation, ...] = ()
    #: The files of the passing evidence for its last tree, if it has a ledger.
    evidence_refs: tuple[str, ...] = ()
    #: The ledger has an incomplete last line, which becomes damage without a file change if the runner dies.
    unfinished: bool = False
    fix_step: str | None = "fix"

    @property
    def is_open(self) -> bool:
        return self.status in OPEN_STATUSES

    @property
    def budget_usage(self) -> dict[BudgetKind, int]:
        cost = self.cost
        spend = cost.spend
        return {
            "attempts": cost.review_rounds,
            "time": cost.worker_ms,
            "tokens": spend.tokens,
            "cost": spend.micro_dollars,
        }


def summarize_run(record: RunRecord, status: str, *, has_ledger: bool, waiting: tuple[str, str] | None) -> RunSummary:
    workspace = record.workspaces.get(record.run)
    valid_evidence = [item for item in record.evidence if not item.is_void]
    review = next((item for item in reversed(valid_evidence) if item.kind == "review"), None)
    finished_rows = [row for row in record.steps if row.status != "running"]
    plain_approval_refs = {
        approval.decision_ref for approval in record.approvals if not (approval.resume_at or approval.is_submission)
    }
    durations = defaultdict(list)
    for row in finished_rows:
        if row.has_valid_duration:
            durations[row.step].append(row.duration_ms)
    return RunSummary(
        id=record.run,
        work=record.work,
        status=status,
        has_ledger=has_ledger,
        reason=record.terminal.reason if record.terminal else None,
        created_at=record.started_at,
        updated_at=record.finished_at,
        workflow=record.workflow,
        config=record.config,
        target=record.target,
        base=workspace.base if workspace else None,
        candidate=workspace.candidate if workspace else None,
        waiting=waiting,
        cost=record.cost or Cost(record.attempts.get("review", 0), len(record.decisions)),
        attempts=record.attempts,
        durations=dict(durations),
        request_kinds=record.request_kinds,
        requested_at=record.requested_at,
        fix_step=record.fix_step,
        profile=record.dispatch.profile if record.dispatch else None,
        participations=list_participations(record),
        approval_waits_ms=tuple(decision.waited_ms for decision in record.decisions if decision.waited_ms is not None),
        stale_approvals=sum(approval.is_stale for approval in record.approvals),
        finished_steps=len(finished_rows),
        evidenced_steps=sum(row.has_evidence for row in finished_rows),
        last_review=ReviewSummary(
            review.subject, review.ref, tuple(finding.fingerprint for finding in review.findings or ())
        )
        if review
        else None,
        passes={
            item.cache_key: CachedPass(item.ref, item.digest, item.tests)
            for item in valid_evidence
            if item.cache_key and item.status == "passed" and not item.reused
        },
        last_fingerprints={
            item.ref.rpartition("/")[2].rpartition("-")[0]: tuple(
                finding.fingerprint for finding in item.findings or ()
            )
            for item in valid_evidence
            if item.kind == "review" and (item.findings or item.status == "passed")
        },
        approved_after_ms=tuple(
            decision.waited_ms
            for decision in record.decisions
            if decision.waited_ms is not None and decision.decision_ref in plain_approval_refs
        ),
        digest=str(record.events.get("lastDigest")),
    )

"""The state derived from a Run's events. Only `kernel.run.reducer` constructs it."""

from datetime import datetime
from typing import Literal

from msgspec import Struct, field

from buildbeat.common.record import UNVERIFIED
from buildbeat.kernel import events as ev
from buildbeat.kernel.findings import Finding
from buildbeat.kernel.rules import Rules
from buildbeat.kernel.usage import Spend, aggregate_usage

Status = Literal["CREATED", "RUNNING", "WAITING_HUMAN", "SUCCEEDED", "FAILED", "CANCELLED", "SUPERSEDED"]
OPEN_STATUSES = ("CREATED", "RUNNING", "WAITING_HUMAN")


def compute_elapsed_ms(start: str, end: str) -> int:
    """Return the milliseconds from `start` to `end`, or 0 if the clock was set back."""
    return max(0, round((datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds() * 1000))


class Attempt(Struct, frozen=True):
    started: ev.StepStarted
    started_at: str
    #: The candidate's tree when the attempt started.
    tree: str
    result: ev.StepFinished | None = None
    finished_at: str | None = None
    evidence: tuple[ev.EvidenceRecorded, ...] = ()
    is_void: bool = False

    @property
    def step(self) -> str:
        return self.started.step

    @property
    def number(self) -> int:
        return self.started.attempt

    @property
    def is_completed(self) -> bool:
        """Whether the attempt finished without a crash or infrastructure error, so that its result is meaningful."""
        return self.result is not None and not self.result.infra and self.result.status != "crashed"

    @property
    def succeeded(self) -> bool:
        return self.result is not None and self.result.status == "succeeded"

    @property
    def findings(self) -> tuple[Finding, ...] | None:
        """The verdict's findings; None if the attempt produced no verdict."""
        return next((item.findings or () for item in self.evidence if item.kind == "review"), None)

    @property
    def log(self) -> ev.EvidenceRecorded | None:
        return next((item for item in reversed(self.evidence) if item.kind == "command"), None)

    @property
    def duration_ms(self) -> int:
        """The attempt's duration. It is unknown, and therefore 0, if a later runner closed the attempt."""
        if not self.finished_at or not self.result or self.result.interrupted:
            return 0
        return compute_elapsed_ms(self.started_at, self.finished_at)


class Decision(Struct, frozen=True):
    request: ev.HumanRequested
    requested_at: str
    record: ev.DecisionRecorded
    at: str
    by: str
    #: The number of attempts that preceded the decision.
    prior_attempt_count: int
    is_stale: bool = False

    @property
    def is_plain_approval(self) -> bool:
        """Whether this approves the request as it is, as opposed to a rejection, an adoption or a revision."""
        return self.record.decision == "approved" and not self.record.resume_at and not self.is_stale

    @property
    def step(self) -> str:
        return self.record.resume_at or self.request.step


class RunState(Struct, frozen=True):
    id: str
    work: str
    created: ev.RunCreated
    created_at: str
    updated_at: str
    base: str
    #: The step that the Run is at, or is about to enter.
    position: str
    artifacts: dict[str, str]
    frozen: ev.FrozenConfig | None
    seq: int = 1
    digest: str = ""
    status: Status = "CREATED"
    workspace: ev.WorkspaceBound | None = None
    candidate: str | None = None
    #: The tree of each commit that was ever the candidate.
    trees: dict[str, str] = field(default_factory=dict)
    attempts: tuple[Attempt, ...] = ()
    #: The last attempt has finished and has not been routed yet.
    needs_routing: bool = False
    #: The transition that led to `position`, until an attempt starts there.
    arrival: ev.Transition | None = None
    #: The approval that clears the stops before `position`, until an attempt starts there.
    active_approval: Decision | None = None
    #: The steps that the Run has left since its last attempt or decision.
    visited: tuple[str, ...] = ()
    retry: ev.RetryScheduled | None = None
    request: ev.HumanRequested | None = None
    requested_at: str | None = None
    requests: tuple[ev.HumanRequested, ...] = ()
    decisions: tuple[Decision, ...] = ()
    extensions: tuple[ev.BudgetExtended, ...] = ()
    consumed: tuple[ev.BudgetConsumed, ...] = ()
    merge_checks: tuple[ev.MergeChecked, ...] = ()
    interruption: str | None = None
    #: A ledger repair dropped events, so the state may be incomplete.
    is_repaired: bool = False
    terminal: ev.RunTerminal | None = None
    compacted: ev.RunCompacted | None = None

    @property
    def rules(self) -> Rules:
        assert self.frozen, "the runner must freeze a Run's rules before executing it"
        return self.frozen.rules

    @property
    def config(self) -> str | None:
        return self.frozen.config if self.frozen else None

    @property
    def target(self) -> str | None:
        return self.frozen.target if self.frozen else None

    @property
    def dispatch(self) -> ev.Dispatch | None:
        return self.frozen.dispatch if self.frozen else None

    @property
    def redact(self) -> tuple[str, ...]:
        return self.frozen.redact if self.frozen else ()

    @property
    def backlog(self) -> str:
        return self.frozen.backlog if self.frozen else ev.BACKLOG_FILE

    @property
    def head(self) -> str:
        """The candidate, or the base if there is no candidate yet."""
        return self.candidate or self.base

    @property
    def tree(self) -> str:
        """The tree id of `head`."""
        return self.get_tree_id(self.head)

    @property
    def running_attempt(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts and self.attempts[-1].result is None else None

    @property
    def pending_decision(self) -> Decision | None:
        """The recorded decision that no runner has applied yet."""
        return self.decisions[-1] if self.status == "WAITING_HUMAN" and not self.request else None

    @property
    def has_arrived_with_blocking_findings(self) -> bool:
        """Whether a review's blocking findings routed the Run to `position`."""
        return self.arrival is not None and self.arrival.cause == "outcome:findings-blocking"

    @property
    def evidence(self) -> list[ev.EvidenceRecorded]:
        return [item for attempt in self.attempts for item in attempt.evidence]

    @property
    def spend(self) -> Spend:
        """The total usage. Checks and readbacks are free; any other worker that reports none makes it a lower bound."""
        return aggregate_usage(
            attempt.result.usage
            for attempt in self.attempts
            if attempt.result and (attempt.result.usage or self._is_billable(attempt))
        )

    @property
    def reviews(self) -> list[Attempt]:
        """The review rounds: attempts that produced a verdict."""
        return [attempt for attempt in self.attempts if attempt.is_completed and attempt.findings is not None]

    def get_tree_id(self, commit: str) -> str:
        """Return the tree of `commit`. The npm tool records no trees, so for its Runs the commit id is used."""
        return self.trees.get(commit, commit)

    def list_attempts(self, step: str) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.step == step]

    def create_subject(self, head: str) -> ev.Subject:
        evidence = self.evidence
        plan_digest = ev.get_artifact_digest(self.artifacts, "plan")
        return ev.Subject(head, plan_digest, evidence[-1].digest if evidence else UNVERIFIED)

    def _is_billable(self, attempt: Attempt) -> bool:
        if self.frozen is None:
            return attempt.started.worker != "verifier"
        return self.rules.get_step(attempt.step).kind in ("write", "review")

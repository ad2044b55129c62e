"""The payload struct of each event type in a Run's ledger. Fields may be added, but never removed or renamed."""

from typing import Literal

from msgspec import Struct, field

from buildbeat.common.record import UNVERIFIED, Grade, Record
from buildbeat.kernel.criteria import Criterion
from buildbeat.kernel.findings import Finding
from buildbeat.kernel.policy import BudgetKind, Enforcement, Phase
from buildbeat.kernel.rules import Rules
from buildbeat.kernel.usage import Fault, Usage

StepStatus = Literal["succeeded", "failed", "blocked", "invalid-output", "timeout", "crashed"]
EvidenceStatus = Literal["passed", "failed", "unverified"]
GateResult = Literal["PASS", "RETRY", "ROUTE", "WAIT_HUMAN", "BLOCK", "UNVERIFIED"]
TerminalStatus = Literal["SUCCEEDED", "FAILED", "CANCELLED", "SUPERSEDED"]
#: Why the runner rejected a step's changes, regardless of the worker's exit status.
Violation = Literal["empty", "scope", "readonly", "rewrite", "hook", "strayed"]
Via = Literal["terminal", "script", "pull-request"]

BACKLOG_FILE = "delivery/backlog.md"


class Actor(Record, frozen=True):
    kind: Literal["kernel", "worker", "human", "adapter", "provider"]
    id: str


KERNEL = Actor("kernel", "orchestrator")


class Subject(Record, frozen=True):
    """The candidate, plan and evidence that a decision applies to. It is valid for no others."""

    candidate: str
    plan_digest: str
    evidence_digest: str


class Change(Record, frozen=True):
    """One changed file. A binary file has no line counts."""

    path: str
    added: int | None
    removed: int | None


class TestReport(Record, frozen=True):
    total: int
    failed: int
    skipped: int
    failing: tuple[str, ...] = ()


class Grant(Record, frozen=True):
    """A budget that an approval extends by one round."""

    step: str
    scope: Literal["run", "work"]
    kind: BudgetKind = "attempts"


class Reuse(Record, frozen=True):
    run: str
    evidence_ref: str
    digest: str


class RoleAssignment(Record, frozen=True):
    """The pool agent that was assigned to a role, and how it was selected."""

    agent: str
    strategy: str
    source: str
    trace: tuple[str, ...] = ()


class Dispatch(Record, frozen=True):
    """The profile and agents selected for a Run. They apply on every resume, so no agent is replaced silently."""

    profile: str | None = None
    why: str | None = None
    cast: dict[str, RoleAssignment] = field(default_factory=dict)
    #: For workers that have no timeout of their own.
    timeout_ms: int | None = None
    #: A writing agent resumes its conversation from earlier in the Run.
    converse: bool = False


class Attendant(Record, frozen=True):
    """The user or interactive agent that performed a step manually. The fields are self-reported, not verified."""

    by: str
    host: str | None = None
    model: str | None = None
    session: str | None = None

    def matches_identity(self, other: "Attendant") -> bool:
        """Compare by `session` if it is set. Otherwise another field must differ; an omitted field matches anything."""
        if self.session:
            return self.session == other.session
        pairs = ((self.by, other.by), (self.host, other.host), (self.model, other.model))
        return all(value is None or value.casefold() == (other_value or "").casefold() for value, other_value in pairs)


class Cause(Record, frozen=True):
    """A failure outside a Run's own steps, such as failed CI or a merge conflict, that is passed to its fixer."""

    command: str
    problem: str
    excerpt: str = ""
    #: The flags of the unapproved candidate that a fix-forward Run starts from.
    flags: tuple[str, ...] = ()


class FrozenConfig(Record, frozen=True):
    """The rules, the config file that names the workers (relative to the repository), and the target branch."""

    rules: Rules
    config: str | None = None
    target: str | None = None
    redact: tuple[str, ...] = ()
    dispatch: Dispatch | None = None
    backlog: str = BACKLOG_FILE


class RunCreated(Record, frozen=True):
    workflow_ref: str
    workflow_digest: str
    base: str
    risk_preset: str
    entry: str | None
    plan_digest: str
    intent_digest: str
    #: The digest of every artifact that exists, by name.
    artifacts: dict[str, str] = field(default_factory=dict)
    frozen: FrozenConfig | None = None
    #: An existing commit that is the Run's first candidate.
    head: str | None = None
    cause: Cause | None = None
    supersedes: tuple[str, ...] = ()
    envelope_digest: str | None = None


class RulesFrozen(Record, frozen=True):
    """Freezes the rules of a Run that the npm tool started."""

    frozen: FrozenConfig


class ArtifactsBound(Record, frozen=True):
    """The intent, spec or plan changed before a worker started to implement it."""

    artifacts: dict[str, str]


class RunStarted(Record, frozen=True):
    pass


class WorkspaceBound(Record, frozen=True):
    workspace_id: str
    repo: str
    branch: str
    worktree_path: str
    base: str


class StepStarted(Record, frozen=True):
    step: str
    attempt: int
    worker: str
    adapter: str
    workspace_id: str
    command: str = ""
    command_digest: str | None = None
    agent: str | None = None
    model: str | None = None
    sandbox: str | None = None
    attendant: Attendant | None = None


class StepFinished(Record, frozen=True):
    """Closes an attempt. The attempt's earlier events take effect only once this is written."""

    step: str
    attempt: int
    status: StepStatus
    exit_code: int | None = None
    infra: bool = False
    free: bool = False
    #: The runner exited during the attempt, so the step is repeated without a decision.
    interrupted: bool = False
    #: The tree that a check or review evaluated, or that a write step produced.
    tree: str | None = None
    violation: Violation | None = field(default=None, name="objection")
    problem: str | None = None
    excerpt: str | None = None
    flags: tuple[str, ...] = ()
    #: A passing check rewrote tracked files, which created a new candidate.
    rewrote: bool = False
    usage: Usage | None = None
    fault: Fault | None = None
    retry_after_ms: int | None = None
    #: A command that fixes the cause, such as the agent's login.
    remedy: tuple[str, ...] = ()
    #: The agent's own id for its conversation.
    conversation: str | None = None
    #: The numbers of `tcr` cycles that committed and that reverted.
    commits: int = 0
    reverts: int = 0
    #: Flags that apply only while `tree` is the candidate's tree.
    tree_flags: tuple[str, ...] = ()
    #: Setup failed while it ran without the user's credentials.
    needs_credentials: bool = False


class CandidatePinned(Record, frozen=True):
    workspace_id: str
    base: str
    candidate: str
    tree: str | None = None
    adopted: bool = False


class EvidenceRecorded(Record, frozen=True):
    evidence_ref: str
    kind: str
    subject: str
    digest: str
    status: EvidenceStatus
    grade: Grade
    findings: tuple[Finding, ...] | None = None
    suppressed_fingerprints: tuple[str, ...] = ()
    cache_key: str | None = None
    reused: Reuse | None = None
    tests: TestReport | None = None
    criteria: tuple[Criterion, ...] = ()


class MergeChecked(Record, frozen=True):
    """The result of one check step on the trial merge of `candidate` and `tip`, the commit that `target` pointed to."""

    target: str
    tip: str
    candidate: str
    tree: str
    step: str
    command_digest: str
    status: EvidenceStatus
    problem: str | None = None
    evidence_ref: str | None = None
    digest: str | None = None
    needs_credentials: bool = False
    #: The same step's result on `tip` alone. It is run only if the merge fails.
    target_status: EvidenceStatus | None = None


class PolicyEvaluated(Record, frozen=True):
    policy: str
    phase: Phase
    result: GateResult
    enforcement: Enforcement
    reason: str


class Transition(Record, frozen=True):
    source: str = field(name="from")
    to: str
    cause: str


class FailureFingerprint(Record, frozen=True):
    step: str
    command: str
    exit_code: int
    error_digest: str
    diff_digest: str


class BudgetConsumed(Record, frozen=True):
    kind: BudgetKind
    amount: int
    remaining: int


class BudgetExtended(Record, frozen=True):
    step: str
    amount: int
    max_attempts: int
    approval_ref: str | None = None
    scope: Literal["run", "work"] = "run"
    kind: BudgetKind = "attempts"
    grants: tuple[Grant, ...] = ()


class RetryScheduled(Record, frozen=True):
    step: str
    wait_ms: int


class HumanRequested(Record, frozen=True):
    transition: str
    subject: Subject
    reasons: tuple[str, ...]
    kind: str
    grants: tuple[Grant, ...] = ()
    #: The step at which an approval resumes the Run, if not the one that `transition` names.
    resume_at: str | None = None

    @property
    def is_final(self) -> bool:
        return self.kind == "final-decision"

    @property
    def step(self) -> str:
        return self.resume_at or self.transition.partition("-")[2]


class DecisionRecorded(Record, frozen=True):
    decision: Literal["approved", "rejected"]
    transition: str
    subject: Subject
    decision_ref: str
    via: Via | None = None
    reason: str | None = None
    adopted: str | None = None
    resume_at: str | None = None
    #: The user's instructions for the fixer.
    revision: str | None = None
    #: Evidence that no longer matches its digest. The attempts that produced it no longer count.
    void: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    #: The next attempt may run setup on the candidate with the user's credentials.
    with_credentials: bool = False
    #: The conflict or failure for the fixer, if `adopted` is a merge of the target.
    cause: Cause | None = None


class ApprovalStale(Record, frozen=True):
    approval_ref: str
    changed: tuple[str, ...]


class ResumePoint(Record, frozen=True):
    step: str
    attempt: int


class WorkspaceState(Record, frozen=True):
    workspace_id: str
    head: str
    dirty: bool


class Checkpoint(Record, frozen=True):
    resume_point: ResumePoint
    workspace_states: tuple[WorkspaceState, ...]


class RunInterrupted(Record, frozen=True):
    cause: str


class LedgerRepaired(Record, frozen=True):
    damaged_ref: str
    problem: str
    via: Via


class RunTerminal(Record, frozen=True):
    status: TerminalStatus
    reason: str


class RunCompacted(Record, frozen=True):
    run_record_ref: str
    run_record_digest: str


RUN_EVENTS: dict[str, type[Record]] = {
    "RUN_CREATED": RunCreated,
    "RULES_FROZEN": RulesFrozen,
    "ARTIFACTS_BOUND": ArtifactsBound,
    "RUN_STARTED": RunStarted,
    "WORKSPACE_BOUND": WorkspaceBound,
    "STEP_STARTED": StepStarted,
    "STEP_FINISHED": StepFinished,
    "CANDIDATE_PINNED": CandidatePinned,
    "EVIDENCE_RECORDED": EvidenceRecorded,
    "MERGE_CHECKED": MergeChecked,
    "POLICY_EVALUATED": PolicyEvaluated,
    "TRANSITION": Transition,
    "FAILURE_FINGERPRINT": FailureFingerprint,
    "BUDGET_CONSUMED": BudgetConsumed,
    "BUDGET_EXTENDED": BudgetExtended,
    "RETRY_SCHEDULED": RetryScheduled,
    "HUMAN_REQUESTED": HumanRequested,
    "DECISION_RECORDED": DecisionRecorded,
    "APPROVAL_STALE": ApprovalStale,
    "CHECKPOINT": Checkpoint,
    "RUN_INTERRUPTED": RunInterrupted,
    "LEDGER_REPAIRED": LedgerRepaired,
    "RUN_TERMINAL": RunTerminal,
    "RUN_COMPACTED": RunCompacted,
}


class Event(Struct, frozen=True):
    """One verified line of a ledger. `data` is None for an event type that is unknown to this version."""

    seq: int
    ts: str
    run: str
    work: str
    type: str
    actor: Actor
    data: Record | None
    digest: str


def get_artifact_digest(artifacts: dict[str, str], name: str) -> str:
    return artifacts.get(name, UNVERIFIED)

"""Converts the result of an attempt into the events that close it."""

from msgspec import Struct

from buildbeat.common.record import UNVERIFIED, Record, compute_digest
from buildbeat.kernel import events as ev
from buildbeat.kernel.run import budgets
from buildbeat.kernel.run.state import RunState
from buildbeat.kernel.usage import Fault, Usage

_BUILT_IN_POLICIES = {"scope": "workspace.scope", "readonly": "step.readonly"}


class AttemptResult(Struct, frozen=True, kw_only=True):
    """The outcome of one attempt. `StepFinished` documents the fields that it shares with this class."""

    status: ev.StepStatus = "succeeded"
    infra: bool = False
    violation: ev.Violation | None = None
    problem: str | None = None
    exit_code: int | None = None
    excerpt: str | None = None
    tree: str | None = None
    #: The new candidate, if the attempt created one.
    pin: ev.CandidatePinned | None = None
    rewrote: bool = False
    flags: tuple[str, ...] = ()
    evidence: tuple[ev.EvidenceRecorded, ...] = ()
    usage: Usage | None = None
    fault: Fault | None = None
    retry_after_ms: int | None = None
    remedy: tuple[str, ...] = ()
    conversation: str | None = None
    commits: int = 0
    reverts: int = 0
    tree_flags: tuple[str, ...] = ()
    needs_credentials: bool = False

    @property
    def is_passing(self) -> bool:
        return self.status == "succeeded"


def create_completion_events(state: RunState, result: AttemptResult) -> list[Record]:
    """Return the events that close the running attempt of `state` with `result`."""
    attempt = state.running_attempt
    assert attempt is not None
    step = state.rules.get_step(attempt.step)
    tree = result.tree or attempt.tree
    is_free = result.is_passing and step.may_write
    events: list[Record] = list(result.evidence)
    if result.pin:
        events.append(result.pin)
    if policy := _BUILT_IN_POLICIES.get(result.violation or ""):
        events.append(ev.PolicyEvaluated(policy, "action", "BLOCK", "LOCAL_ENFORCED", result.problem or ""))
    if result.status == "failed" and not result.infra:
        error_digest = compute_digest(result.excerpt.encode()) if result.excerpt else UNVERIFIED
        exit_code = -1 if result.exit_code is None else result.exit_code
        tree_digest = compute_digest(tree.encode())
        events.append(ev.FailureFingerprint(step.id, attempt.started.command, exit_code, error_digest, tree_digest))
    finished = ev.StepFinished(
        step=step.id,
        attempt=attempt.number,
        status=result.status,
        exit_code=result.exit_code,
        infra=result.infra,
        free=is_free,
        tree=tree,
        violation=result.violation,
        problem=result.problem,
        excerpt=None if result.is_passing else result.excerpt,
        flags=result.flags,
        rewrote=result.rewrote,
        usage=result.usage,
        fault=result.fault,
        retry_after_ms=result.retry_after_ms,
        remedy=result.remedy,
        conversation=result.conversation,
        commits=result.commits,
        reverts=result.reverts,
        tree_flags=result.tree_flags,
        needs_credentials=result.needs_credentials,
    )
    cost = 0 if is_free or result.infra else 1
    remaining_count = budgets.get_attempt_limit(state, step.id) - budgets.count_charged_attempts(state, step.id) - cost
    return [*events, finished, ev.BudgetConsumed("attempts", cost, remaining_count)]

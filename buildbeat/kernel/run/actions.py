"""The actions that the kernel returns to the runner, and constructors for the common ones."""

from collections.abc import Sequence

from msgspec import Struct

from buildbeat.common.record import Record
from buildbeat.kernel import events as ev
from buildbeat.kernel.run import budgets, gates
from buildbeat.kernel.run.facts import Facts
from buildbeat.kernel.run.state import Attempt, RunState
from buildbeat.kernel.workflow import Step


class Append(Struct, frozen=True):
    """Append `events` to the ledger, then decide again."""

    events: tuple[Record, ...]


class Perform(Struct, frozen=True):
    """Run a step's worker, after appending `events` and waiting `wait_ms` for a rate limit to reset."""

    step: Step
    attempt: int
    events: tuple[Record, ...] = ()
    denied: tuple[str, ...] = ()
    wait_ms: int = 0


class Recover(Struct, frozen=True):
    """Close an attempt whose runner exited without finishing it."""

    attempt: Attempt


class Compact(Struct, frozen=True):
    """Write the run-record of a Run that has ended."""


class Halt(Struct, frozen=True):
    """Stop executing: the Run is waiting for a decision or has ended."""


Action = Append | Perform | Recover | Compact | Halt


def request_decision(
    state: RunState,
    facts: Facts,
    transition: str,
    kind: str,
    reasons: Sequence[str],
    resume_at: str | None = None,
) -> Append:
    """Stop the Run for a decision. One approval covers the next round, so the request lists every limit in it."""
    limits = budgets.list_round_limits(state, facts, resume_at or transition.partition("-")[2])
    all_reasons = [*reasons, *(limit.reason for limit in limits if limit.reason not in reasons)]
    if limits:
        all_reasons.append("approving extends every budget by one round")
    grants = tuple(limit.grant for limit in limits)
    subject = state.create_subject(facts.head)
    return Append((ev.HumanRequested(transition, subject, tuple(all_reasons), kind, grants, resume_at),))


def move_to_step(state: RunState, facts: Facts, step_id: str, cause: str) -> Append:
    resume_point = ev.ResumePoint(step_id, len(state.list_attempts(step_id)) + 1)
    workspace_state = ev.WorkspaceState(state.id, facts.head, facts.is_dirty)
    return Append((ev.Transition(state.position, step_id, cause), ev.Checkpoint(resume_point, (workspace_state,))))


def enforce_policies(
    state: RunState, facts: Facts, results: Sequence[ev.PolicyEvaluated], transition: str
) -> Append | None:
    """Return the termination or the request that `results` require, or None if none of them is a refusal."""
    refusals = gates.filter_refusals(results)
    if not refusals:
        return None
    if blocking_refusals := [refusal for refusal in refusals if refusal.result == "BLOCK"]:
        return Append((ev.RunTerminal("FAILED", "; ".join(gates.format_refusals(blocking_refusals))),))
    return request_decision(state, facts, transition, "boundary", gates.format_refusals(refusals))


def prepend_events(events: Sequence[Record], action: Append) -> Append:
    return Append((*events, *action.events))

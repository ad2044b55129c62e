"""Folds events into a Run's state, and rejects an event that is invalid in the current state.

Invariants:
- RUN_CREATED comes first and once. Only RUN_COMPACTED follows RUN_TERMINAL.
- One attempt runs at a time, and a step's attempts are numbered without gaps.
- A decision answers the pending request, and no step starts until it has been applied.
- An event of an unknown type changes nothing.
"""

from msgspec.structs import replace

from buildbeat.common.errors import Damaged
from buildbeat.common.record import UNVERIFIED
from buildbeat.kernel import events as ev
from buildbeat.kernel.run.state import Attempt, Decision, RunState


class IllegalEvent(Damaged):
    def __init__(self, event: ev.Event, reason: str) -> None:
        super().__init__(f"{event.type} cannot be event {event.seq}: {reason}")


def apply_event(state: RunState | None, event: ev.Event) -> RunState:
    if state is None:
        return _create_state(event)
    _require_condition(event, event.seq == state.seq + 1, f"the previous event is {state.seq}")
    _require_condition(event, not state.terminal or isinstance(event.data, ev.RunCompacted), "the Run has ended")
    return replace(_apply_event_data(state, event), seq=event.seq, digest=event.digest, updated_at=event.ts)


def _require_condition(event: ev.Event, condition: object, reason: str) -> None:
    if not condition:
        raise IllegalEvent(event, reason)


def _create_state(event: ev.Event) -> RunState:
    data = event.data
    if not isinstance(data, ev.RunCreated) or event.seq != 1:
        raise IllegalEvent(event, "a ledger must start with RUN_CREATED")
    digests = {"plan": data.plan_digest, "intent": data.intent_digest}
    return RunState(
        id=event.run,
        work=event.work,
        created=data,
        created_at=event.ts,
        updated_at=event.ts,
        base=data.base,
        position=data.entry or "",
        artifacts={name: digest for name, digest in digests.items() if digest != UNVERIFIED} | data.artifacts,
        frozen=data.frozen,
        digest=event.digest,
    )


def _apply_event_data(state: RunState, event: ev.Event) -> RunState:
    match data := event.data:
        case ev.Checkpoint() | ev.PolicyEvaluated() | None:  # frequent and without effect, so matched first
            return state
        case ev.RunCreated():
            raise IllegalEvent(event, "the Run already exists")
        case ev.RulesFrozen():
            _require_condition(event, not state.frozen, "the rules are already frozen")
            return replace(state, frozen=data.frozen)
        case ev.ArtifactsBound():
            return replace(state, artifacts=data.artifacts)
        case ev.RunStarted():
            return _apply_run_started(state, event)
        case ev.WorkspaceBound():
            _require_condition(event, not state.workspace, "the Run already has a workspace")
            return replace(state, workspace=data)
        case ev.StepStarted():
            return _apply_step_started(state, event, data)
        case ev.StepFinished():
            attempt = state.running_attempt
            is_running = attempt and attempt.step == data.step and attempt.number == data.attempt
            _require_condition(event, is_running, f"attempt {data.attempt} of {data.step} is not running")
            return replace(_update_last_attempt(state, result=data, finished_at=event.ts), needs_routing=True)
        case ev.EvidenceRecorded():
            _require_condition(event, state.attempts, "no step has run")
            return _update_last_attempt(state, evidence=(*state.attempts[-1].evidence, data))
        case ev.CandidatePinned():
            _require_condition(event, state.workspace, "the Run has no workspace")
            trees = state.trees | {data.candidate: data.tree or data.candidate}
            return replace(state, candidate=data.candidate, base=data.base, trees=trees)
        case ev.MergeChecked():
            return replace(state, merge_checks=(*state.merge_checks, data))
        case ev.Transition():
            visited = (*state.visited, data.source)
            return replace(
                state, position=data.to, arrival=data, visited=visited, needs_routing=False, active_approval=None
            )
        case ev.RetryScheduled():
            return replace(state, retry=data, needs_routing=False)
        case ev.BudgetConsumed():
            return replace(state, consumed=(*state.consumed, data))
        case ev.BudgetExtended():
            return replace(state, extensions=(*state.extensions, data))
        case ev.HumanRequested():
            return replace(_set_pending_request(state, event, data), requests=(*state.requests, data))
        case ev.DecisionRecorded():
            return _apply_decision(state, event, data)
        case ev.ApprovalStale():
            return _apply_approval_stale(state, event, data)
        case ev.RunInterrupted():
            return replace(state, interruption=data.cause)
        case ev.LedgerRepaired():
            return replace(state, is_repaired=True)
        case ev.RunTerminal():
            return replace(state, terminal=data, status=data.status, request=None)
        case ev.RunCompacted():
            _require_condition(event, state.terminal, "the Run has not ended")
            return replace(state, compacted=data)
    return state


def _update_last_attempt(state: RunState, **changes: object) -> RunState:
    return replace(state, attempts=(*state.attempts[:-1], replace(state.attempts[-1], **changes)))


def _apply_run_started(state: RunState, event: ev.Event) -> RunState:
    if state.status == "CREATED":
        return replace(state, status="RUNNING")
    decision = state.pending_decision
    if decision is None or decision.record.decision != "approved":
        raise IllegalEvent(event, f"the Run is {state.status}, with no approval to apply")
    arrival = state.arrival if decision.step == state.position and not decision.record.resume_at else None
    return replace(
        state,
        status="RUNNING",
        position=decision.step,
        arrival=arrival,
        active_approval=decision,
        visited=(),
        needs_routing=False,
    )


def _apply_step_started(state: RunState, event: ev.Event, data: ev.StepStarted) -> RunState:
    _require_condition(event, state.status == "RUNNING", f"the Run is {state.status}")
    _require_condition(event, state.workspace, "the Run has no workspace")
    _require_condition(event, not state.running_attempt, "another attempt is running")
    expected_number = len(state.list_attempts(data.step)) + 1
    _require_condition(event, data.attempt == expected_number, f"expected attempt {expected_number} of {data.step}")
    return replace(
        state,
        attempts=(*state.attempts, Attempt(data, event.ts, state.tree)),
        position=data.step,
        needs_routing=False,
        arrival=None,
        active_approval=None,
        visited=(),
        retry=None,
        interruption=None,
    )


def _set_pending_request(state: RunState, event: ev.Event, request: ev.HumanRequested) -> RunState:
    if request.step == "run":  # the npm tool's `resume-run` means the current position
        request = replace(request, resume_at=state.position)
    return replace(state, status="WAITING_HUMAN", request=request, requested_at=event.ts, interruption=None)


def _apply_decision(state: RunState, event: ev.Event, data: ev.DecisionRecorded) -> RunState:
    request = state.request
    if request is None or request.transition != data.transition:
        raise IllegalEvent(event, f"there is no pending request for {data.transition}")
    requested_at = state.requested_at or event.ts
    decision = Decision(request, requested_at, data, event.ts, event.actor.id, len(state.attempts))
    attempts = tuple(
        replace(attempt, is_void=True) if any(item.evidence_ref in data.void for item in attempt.evidence) else attempt
        for attempt in state.attempts
    )
    return replace(state, request=None, decisions=(*state.decisions, decision), attempts=attempts)


def _apply_approval_stale(state: RunState, event: ev.Event, data: ev.ApprovalStale) -> RunState:
    approvals = (
        decision for decision in state.decisions if decision.record.decision == "approved" and not decision.is_stale
    )
    approval = next((decision for decision in approvals if decision.record.decision_ref == data.approval_ref), None)
    if approval is None:
        raise IllegalEvent(event, f"{data.approval_ref} is not an active approval")
    reason = f"the {' and the '.join(data.changed)} changed after approval {data.approval_ref}"
    request = ev.HumanRequested(
        approval.record.transition, approval.record.subject, (reason,), "stale", resume_at=approval.step
    )
    decisions = tuple(
        replace(decision, is_stale=True) if decision is approval else decision for decision in state.decisions
    )
    return replace(_set_pending_request(state, event, request), decisions=decisions)

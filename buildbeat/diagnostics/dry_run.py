"""Predicts where a Run would stop if every worker succeeded, by running the kernel on an in-memory Run."""

from msgspec import Struct
from msgspec.structs import replace

from buildbeat.common.errors import Hint
from buildbeat.common.record import Record
from buildbeat.kernel import events as ev
from buildbeat.kernel.run import gates, reducer
from buildbeat.kernel.run.actions import Append, Perform
from buildbeat.kernel.run.completion import AttemptResult, create_completion_events
from buildbeat.kernel.run.decide import decide_next_action
from buildbeat.kernel.run.facts import Facts
from buildbeat.kernel.run.hints import list_prerequisites
from buildbeat.kernel.run.state import RunState
from buildbeat.store.ledger.chain import get_current_timestamp

_EXTRA_EVIDENCE_KINDS = {"check": ("screenshot", "test"), "review": ("review",)}


class DryRunResult(Struct, frozen=True):
    #: The steps that would run before the stop.
    steps: tuple[str, ...]
    request: ev.HumanRequested | None
    termination: ev.RunTerminal | None
    #: Why policies would refuse the final approval.
    refusal_reasons: tuple[str, ...]
    #: The commands that can prevent the stop before the Run starts.
    hints: tuple[Hint, ...]


def create_simulated_state(run: str, work: str, created: ev.RunCreated) -> RunState:
    state = reducer.apply_event(
        None, ev.Event(1, get_current_timestamp(), run, work, "RUN_CREATED", ev.KERNEL, created, "")
    )
    return _apply_events(state, ev.WorkspaceBound(run, ".", "", "", created.base))


def simulate_run(state: RunState, facts: Facts) -> DryRunResult:
    while True:
        facts = replace(facts, head=state.head)
        match decide_next_action(state, facts):
            case Append(events):
                state = _apply_events(state, *events)
            case Perform(step, number, events):
                started = ev.StepStarted(step.id, number, step.worker or "", "shell", state.id)
                state = _apply_events(state, *events, started)
                state = _apply_events(state, *create_completion_events(state, _create_passing_result(state)))
                if step.writes_artifact:
                    facts = replace(facts, artifacts={step.id: "a draft"} | facts.artifacts)
            case _:
                break
    request = state.request
    refusal_reasons: tuple[str, ...] = ()
    if request and request.is_final:
        evaluations = gates.evaluate_policies(state, facts, "transition", request.transition)
        refusal_reasons = tuple(gates.format_refusals(gates.filter_refusals(evaluations)))
    steps = tuple(attempt.step for attempt in state.attempts)
    has_draft = any(state.rules.get_step(step).writes_artifact for step in steps)
    hints = list_prerequisites(state, facts, request) if request and not has_draft else []
    return DryRunResult(steps, request, state.terminal, refusal_reasons, tuple(hints))


def _create_passing_result(state: RunState) -> AttemptResult:
    step = state.rules.get_step(state.position)
    is_committing = step.kind == "write" and not step.writes_artifact
    commit = f"commit-{len(state.attempts)}" if is_committing else state.head
    evidence = tuple(
        ev.EvidenceRecorded("", kind, commit, "", "passed", step.grade, () if kind == "review" else None)
        for kind in ("command", *_EXTRA_EVIDENCE_KINDS.get(step.kind, ()))
    )
    if not is_committing:
        return AttemptResult(evidence=evidence)
    return AttemptResult(evidence=evidence, tree=commit, pin=ev.CandidatePinned(state.id, state.base, commit, commit))


def _apply_events(state: RunState, *payloads: Record) -> RunState:
    for payload in payloads:
        event = ev.Event(state.seq + 1, state.created_at, state.id, state.work, "", ev.KERNEL, payload, "")
        state = reducer.apply_event(state, event)
    return state

"""Checks whether an approval is still valid, and returns the events that follow a decision."""

from buildbeat.kernel import events as ev
from buildbeat.kernel.run import budgets
from buildbeat.kernel.run.actions import Append
from buildbeat.kernel.run.facts import Facts
from buildbeat.kernel.run.state import Decision, RunState


def has_implementation_started(state: RunState) -> bool:
    """Return whether a worker has started to implement the plan. Until then the artifacts may still change."""
    return any(not state.rules.get_step(attempt.step).writes_artifact for attempt in state.attempts)


def list_changed_artifacts(state: RunState, facts: Facts) -> list[str]:
    """Return the artifacts that differ from the Run's. Before the first build, an accepted edit is not a change."""
    names = {"plan", "intent", *state.artifacts}
    changed_names = sorted(name for name in names if state.artifacts.get(name) != facts.artifacts.get(name))
    return (
        changed_names
        if has_implementation_started(state)
        else [name for name in changed_names if not facts.is_accepted(name)]
    )


def get_termination(decision: Decision) -> ev.RunTerminal | None:
    """Return the terminal event if `decision` ends its Run. Other modules parse the prefix of the stored reason."""
    answer = decision.record
    if answer.decision == "rejected":
        suffix = f": {answer.reason}" if answer.reason else ""
        return ev.RunTerminal("CANCELLED", f"rejected by {decision.by}{suffix}")
    if decision.request.is_final and decision.is_plain_approval:
        return ev.RunTerminal("SUCCEEDED", f"approved by {decision.by}")
    return None


def apply_decision(state: RunState, facts: Facts, decision: Decision) -> Append:
    answer = decision.record
    if termination := get_termination(decision):
        return Append((termination,))
    changed_inputs = []
    if facts.head != answer.subject.candidate:
        changed_inputs.append("candidate")
    if list_changed_artifacts(state, facts):
        changed_inputs.append("plan")
    if changed_inputs:
        return Append((ev.ApprovalStale(answer.decision_ref, tuple(changed_inputs)),))
    # An extended limit is no longer reached, so a crash between two extensions repeats neither.
    limits = budgets.list_round_limits(state, facts, decision.step)
    return Append((*budgets.create_extensions(limits, answer.decision_ref), ev.RunStarted()))

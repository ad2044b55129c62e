"""Decides a Run's next action from its state and the facts that the runner read.

Starting, resuming and crash recovery all call `decide_next_action`. It returns a valid action after any event,
because a ledger may end in the middle of a batch.
"""

from buildbeat.kernel import events as ev
from buildbeat.kernel.run import approval, budgets, evidence, gates, rounds
from buildbeat.kernel.run.actions import (
    Action,
    Append,
    Compact,
    Halt,
    Perform,
    Recover,
    enforce_policies,
    move_to_step,
    prepend_events,
    request_decision,
)
from buildbeat.kernel.run.convergence import check_before_fixing
from buildbeat.kernel.run.facts import Facts
from buildbeat.kernel.run.routing import describe_failure, route_attempt
from buildbeat.kernel.run.state import RunState
from buildbeat.kernel.workflow import Step

#: Skipping a step spends no budget, so a cycle of skipped steps needs its own limit.
MAX_VISITS_WITHOUT_ATTEMPT = 8


def decide_next_action(state: RunState, facts: Facts) -> Action:
    if state.terminal:
        return Halt() if state.compacted else Compact()
    if state.request:
        return Halt()
    if state.pending_decision:
        return approval.apply_decision(state, facts, state.pending_decision)
    if state.status == "CREATED":
        return Append((ev.RunStarted(),))
    if state.running_attempt:
        return Recover(state.running_attempt)
    if state.artifacts != facts.artifacts and not approval.has_implementation_started(state):
        return Append((ev.ArtifactsBound(facts.artifacts),))
    if state.needs_routing:
        return route_attempt(state, facts, state.attempts[-1])
    if state.visited.count(state.position) > MAX_VISITS_WITHOUT_ATTEMPT:
        reason = f"the workflow keeps returning to {state.position} without running a step"
        return request_decision(state, facts, f"resume-{state.position}", "budget", [reason])
    if state.position in state.rules.workflow.terminal:
        return _handle_terminal_step(state, facts)
    step = state.rules.get_step(state.position)
    return _skip_step(state, facts, step) or _stop_before_step(state, facts, step) or _start_step(state, facts, step)


def list_repeated_refusals(state: RunState, facts: Facts, request: ev.HumanRequested) -> list[ev.PolicyEvaluated]:
    """Return the failing `pre` policies that would repeat `request` as soon as it is approved.

    An approval that extends a budget may make them pass, so a request with grants has none.
    """
    if request.transition != f"resume-{state.position}" or request.resume_at or request.grants or state.needs_routing:
        return []
    step = state.rules.get_step(state.position)
    if step.worker is None or _skip_step(state, facts, step):
        return []
    refusals = gates.filter_refusals(gates.evaluate_policies(state, facts, "pre", step.id))
    return [refusal for refusal in refusals if refusal.result != "BLOCK"]


def _handle_terminal_step(state: RunState, facts: Facts) -> Append:
    """Request the final decision, unless the candidate has not passed a required step."""
    if unverified_steps := evidence.list_unverified_steps(state, facts.dismissed):
        step = unverified_steps[0]
        attempt = evidence.get_latest_result(state, step)
        if attempt is None:
            return move_to_step(state, facts, step.id, "unproven")
        reasons = [f"the candidate has not passed {step.id}", *describe_failure(attempt)]
        return request_decision(state, facts, f"resume-{step.id}", "boundary", reasons)
    passed_steps = ", ".join(step.id for step in state.rules.list_required_steps())
    summary = "the workflow has no check: nothing was verified"
    if passed_steps:
        summary = f"the candidate passed {passed_steps}"
    transition = f"enter-{state.position}"
    reasons = [summary, *evidence.list_flags(state), *gates.list_refusal_reasons(state, facts, transition)]
    return Append((ev.HumanRequested(transition, state.create_subject(state.head), tuple(reasons), "final-decision"),))


def _skip_step(state: RunState, facts: Facts, step: Step) -> Append | None:
    """Return the transition past `step` if it does not need to run."""
    next_step = state.rules.workflow.get_next_step(step.id, "succeeded")
    if next_step and state.rules.is_skipped(step):
        return move_to_step(state, facts, next_step, "optional")
    completion_reason = rounds.get_completion_reason(state, step, step.rounds) if step.rounds else None
    if next_step and completion_reason:
        return move_to_step(state, facts, next_step, f"rounds:{completion_reason}")
    if step_after_dismissal := evidence.get_step_after_dismissal(state, facts.dismissed):
        return move_to_step(state, facts, step_after_dismissal, "dismissed")
    previous_attempt = evidence.get_latest_result(state, step)
    if not previous_attempt or evidence.get_outcome(previous_attempt, facts.dismissed) == "failed":
        return None
    if step.kind == "review" or (step.kind == "check" and not state.active_approval):
        return route_attempt(state, facts, previous_attempt)
    return None


def _stop_before_step(state: RunState, facts: Facts, step: Step) -> Append | None:
    """Return the request that precedes `step`, if there is one. A single approval clears it."""
    arrival = state.arrival
    if state.active_approval or state.retry or (arrival and arrival.source == step.id):
        return None
    if arrival and state.has_arrived_with_blocking_findings:
        review = evidence.get_latest_result(state, state.rules.get_step(arrival.source))
        request = check_before_fixing(state, facts, review) if review else None
        if request:
            return request
    if step.id in state.rules.stop_at:
        reason = f"the Run is configured to stop before {step.id}"
        return request_decision(state, facts, f"enter-{step.id}", "boundary", [reason])
    return None


def _start_step(state: RunState, facts: Facts, step: Step) -> Append | Perform:
    """Perform `step`, unless a missing worker, a policy or a budget blocks it. Those block until they are resolved."""
    enter_transition = f"enter-{step.id}"
    resume_transition = f"resume-{step.id}"
    if step.worker is None:
        return _handle_manual_step(state, facts, step)
    if step.worker not in facts.workers:
        return request_decision(state, facts, enter_transition, "no-worker", _describe_missing_worker(state, step))

    transition_results = []
    if not _is_transition_approved(state, enter_transition):
        transition_results = gates.evaluate_policies(state, facts, "transition", enter_transition)
    pre_results = gates.evaluate_policies(state, facts, "pre", step.id)
    for results, transition in ((transition_results, enter_transition), (pre_results, resume_transition)):
        if stop_action := enforce_policies(state, facts, results, transition):
            return prepend_events([*transition_results, *pre_results], stop_action)

    if limits := budgets.list_reached_limits(state, facts, step):
        reasons = [limit.reason for limit in limits]
        if any(limit.grant == ev.Grant(step.id, "work") for limit in limits):
            return request_decision(state, facts, enter_transition, "work-review-cap", reasons)
        return request_decision(state, facts, resume_transition, "budget", reasons)

    action_results, denied_actions = gates.evaluate_action_policies(state, facts)
    return Perform(
        step,
        attempt=len(state.list_attempts(step.id)) + 1,
        events=(*transition_results, *pre_results, *action_results),
        denied=denied_actions,
        wait_ms=state.retry.wait_ms if state.retry else 0,
    )


def _is_transition_approved(state: RunState, transition: str) -> bool:
    """Return whether the active approval is a plain one of `transition`, which already evaluated its policies."""
    decision = state.active_approval
    if decision is None or not decision.is_plain_approval:
        return False
    return decision.record.transition == transition and not decision.request.resume_at


def _handle_manual_step(state: RunState, facts: Facts, step: Step) -> Append:
    """The user performs a step that has no worker, and their approval completes it."""
    next_step = state.rules.workflow.get_next_step(step.id, "succeeded")
    if state.active_approval and state.active_approval.is_plain_approval and next_step:
        return move_to_step(state, facts, next_step, "approved")
    reason = f"{step.id} has no worker: approve when the step is complete"
    return request_decision(state, facts, f"enter-{step.id}", "boundary", [reason])


def _describe_missing_worker(state: RunState, step: Step) -> list[str]:
    if step.worker in state.rules.idle_workers:
        reasons = [f"this Run was started without a {step.worker}"]
    else:
        reasons = [f"no {step.worker} is configured; add workers.{step.worker} to the config, then approve"]
    if state.arrival:
        previous_attempt = evidence.get_latest_result(state, state.rules.get_step(state.arrival.source))
        if previous_attempt:
            reasons += describe_failure(previous_attempt)
    return reasons

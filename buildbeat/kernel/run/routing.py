"""Routes a finished attempt to the next step, to the fixer, to a retry or to a decision."""

from buildbeat.kernel import events as ev
from buildbeat.kernel.run import budgets, evidence, gates
from buildbeat.kernel.run.actions import Append, enforce_policies, move_to_step, prepend_events, request_decision
from buildbeat.kernel.run.facts import Facts
from buildbeat.kernel.run.state import Attempt, RunState

#: Limits on consecutive automatic retries after a rate limit.
MAX_RETRIES = 5
MAX_RETRY_DELAY_MS = 6 * 3600 * 1000
INITIAL_RETRY_DELAY_MS = 30_000

_MAX_LISTED_FINDINGS = 10
_REQUEST_KIND_BY_VIOLATION = {"empty": "empty-build", "scope": "scope-violation", "hook": "commit-refused"}


def route_attempt(state: RunState, facts: Facts, attempt: Attempt) -> Append:
    result = attempt.result
    assert result is not None
    transition = f"resume-{attempt.step}"
    if result.interrupted or (result.status == "crashed" and not result.infra):
        return move_to_step(state, facts, attempt.step, "interrupted")
    if result.infra:
        reasons = [*describe_failure(attempt), "the worker or its environment failed, so no budget was spent"]
        return _schedule_retry(state, result) or request_decision(state, facts, transition, "infra", reasons)
    if result.violation == "hook":
        fix_step = state.rules.get_fix_step()
        return _route_failure(state, facts, attempt, fix_step if _has_worker(state, facts, fix_step) else None)
    if result.status == "blocked":
        return request_decision(state, facts, transition, _get_request_kind(attempt), describe_failure(attempt))
    if result.rewrote:
        return move_to_step(state, facts, attempt.step, "rewrote")

    outcome = evidence.get_outcome(attempt, facts.dismissed)
    next_step = state.rules.workflow.get_next_step(attempt.step, outcome)
    if outcome == "failed":
        return _route_failure(state, facts, attempt, next_step)
    if rounds := state.rules.get_step(attempt.step).rounds:
        next_step = rounds.checked_by
    post_results = gates.evaluate_policies(state, facts, "post", attempt.step)
    if stop_action := enforce_policies(state, facts, post_results, transition):
        return prepend_events(post_results, stop_action)
    if next_step is None:
        reasons = [*describe_failure(attempt), f"the workflow has no transition from {attempt.step} on {outcome}"]
        return prepend_events(post_results, request_decision(state, facts, transition, "boundary", reasons))
    return prepend_events(post_results, move_to_step(state, facts, next_step, f"outcome:{outcome}"))


def describe_failure(attempt: Attempt) -> list[str]:
    """Return the findings of `attempt`, or else the cause of its failure and an excerpt of its log."""
    result = attempt.result
    assert result is not None
    if attempt.succeeded or attempt.findings:
        reasons = [f"{attempt.step} found: {finding}" for finding in (attempt.findings or ())[:_MAX_LISTED_FINDINGS]]
        return [result.problem, *reasons] if result.problem else reasons
    cause = result.problem or f"it exited with status {result.exit_code}"
    reasons = [f"{attempt.step} (attempt {attempt.number}) did not pass: {cause}", *result.flags]
    if result.excerpt and attempt.log:
        reasons.append(f"excerpt of {attempt.log.evidence_ref}:\n{result.excerpt}")
    return reasons


def _has_worker(state: RunState, facts: Facts, step_id: str | None) -> bool:
    return step_id is not None and state.rules.get_step(step_id).worker in facts.workers


def _get_request_kind(attempt: Attempt) -> str:
    violation = attempt.result.violation if attempt.result else None
    return _REQUEST_KIND_BY_VIOLATION.get(violation or "", "boundary")


def _list_attempts_since_decision(state: RunState) -> tuple[Attempt, ...]:
    start_index = state.decisions[-1].prior_attempt_count if state.decisions else 0
    return state.attempts[start_index:]


def _schedule_retry(state: RunState, result: ev.StepFinished) -> Append | None:
    """Return a retry for a rate limit, with exponential backoff unless the service specified a delay."""
    failure_count = 0
    for attempt in _list_attempts_since_decision(state):
        failure_count = 0 if attempt.is_completed else failure_count + 1
    delay_ms = result.retry_after_ms
    if delay_ms is None:
        delay_ms = INITIAL_RETRY_DELAY_MS * 2 ** (failure_count - 1)
    if result.fault != "rate-limit" or failure_count > MAX_RETRIES or delay_ms > MAX_RETRY_DELAY_MS:
        return None
    return Append((ev.RetryScheduled(result.step, delay_ms),))


def _route_failure(state: RunState, facts: Facts, attempt: Attempt, next_step: str | None) -> Append:
    transition = f"resume-{attempt.step}"
    reasons = describe_failure(attempt)
    if sum(_is_same_failure(attempt, recent_attempt) for recent_attempt in _list_attempts_since_decision(state)) > 1:
        reasons.insert(0, f"the same failure twice: {attempt.step} failed again on an unchanged tree")
        return request_decision(state, facts, transition, "repeated-failure", reasons)
    if budgets.count_charged_attempts(state, attempt.step) >= budgets.get_attempt_limit(state, attempt.step):
        # Resume at the fixer: checking the same tree again would spend the extra attempt on a known result.
        fix_step = next_step if _has_worker(state, facts, next_step) else None
        return request_decision(state, facts, transition, "budget", reasons, resume_at=fix_step)
    if next_step is None:
        return request_decision(state, facts, transition, _get_request_kind(attempt), reasons)
    return move_to_step(state, facts, next_step, "outcome:failed")


def _is_same_failure(failure: Attempt, attempt: Attempt) -> bool:
    """Return whether `attempt` failed the same check or commit hook as `failure`, on the same tree."""
    if not (failure.result and attempt.result and attempt.is_completed) or attempt.succeeded:
        return False
    is_same_check = failure.step == attempt.step or failure.result.violation == attempt.result.violation == "hook"
    return is_same_check and (failure.result.tree or failure.tree) == (attempt.result.tree or attempt.tree)

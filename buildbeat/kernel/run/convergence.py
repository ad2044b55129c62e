"""Decides whether the fixer may start on a review's findings without a decision from the user."""

from buildbeat.kernel.findings import Finding, filter_blocking, is_similar
from buildbeat.kernel.run import budgets
from buildbeat.kernel.run.actions import Append, request_decision
from buildbeat.kernel.run.facts import Facts
from buildbeat.kernel.run.state import Attempt, RunState

_MAX_LISTED_FINDINGS = 10
#: Bounds the quadratic comparison of current and earlier findings.
_MAX_COMPARED_FINDINGS = 100


def check_before_fixing(state: RunState, facts: Facts, review: Attempt) -> Append | None:
    """Return the request that must be approved before the fixer starts, if there is one."""
    blockers = filter_blocking(review.findings or (), facts.dismissed)
    divergence_reasons = _list_divergence_reasons(state, facts, review, blockers)
    if state.rules.review_triage:
        kind = "finding-triage"
    elif budgets.list_round_limits(state, facts, state.position):
        kind = "budget"
    elif divergence_reasons:
        kind = "review-not-converging"
    else:
        return None
    summary = f"{review.step} found {len(blockers)} blocking finding(s)"
    reasons = [summary, *map(str, blockers[:_MAX_LISTED_FINDINGS]), *divergence_reasons]
    return request_decision(state, facts, f"enter-{state.position}", kind, reasons)


def _list_divergence_reasons(state: RunState, facts: Facts, review: Attempt, blockers: list[Finding]) -> list[str]:
    later_attempts = state.attempts[state.attempts.index(review) + 1 :]
    if any(attempt.step == state.position and attempt.is_completed for attempt in later_attempts):
        return [f"the review is not converging: {state.position} changed nothing, so the same findings apply"]
    previous_blockers: list[Finding] = []
    previous_count = 0
    for attempt in state.reviews:
        if attempt.step == review.step and attempt.number < review.number:
            round_blockers = filter_blocking(attempt.findings or (), facts.dismissed)
            previous_blockers += round_blockers
            previous_count = len(round_blockers) or previous_count
    reasons = [
        f"the review is not converging: this finding recurred after a fix: {finding}"
        for finding in blockers[:_MAX_COMPARED_FINDINGS]
        if any(is_similar(finding, previous) for previous in previous_blockers[-_MAX_COMPARED_FINDINGS:])
    ]
    if previous_count and len(blockers) > previous_count:
        reasons.append(f"the review is not converging: {len(blockers)} blockers, up from {previous_count}")
    return reasons[:_MAX_LISTED_FINDINGS]

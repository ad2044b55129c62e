"""Evaluates policies in three-valued logic. A rule that cannot be evaluated is UNVERIFIED, which never passes."""

from collections.abc import Sequence
from typing import NamedTuple

from buildbeat.kernel.events import EvidenceRecorded, GateResult, PolicyEvaluated
from buildbeat.kernel.findings import filter_above_severity, filter_blocking
from buildbeat.kernel.policy import (
    ArtifactAccepted,
    AttemptsBelow,
    BudgetKind,
    BudgetRemaining,
    EvidenceExists,
    HumanApproved,
    MaxSeverity,
    Phase,
    Policy,
    Rule,
)
from buildbeat.kernel.run import budgets, evidence
from buildbeat.kernel.run.facts import Facts
from buildbeat.kernel.run.state import RunState

#: Denied to every worker, regardless of the policies.
PROTECTED_ACTIONS = ("push", "merge", "publish", "deploy")

_MAX_LISTED_FINDINGS = 10


class RuleResult(NamedTuple):
    #: None if the rule cannot be evaluated.
    is_satisfied: bool | None
    reason: str


def evaluate_policies(state: RunState, facts: Facts, phase: Phase, subject: str) -> list[PolicyEvaluated]:
    return [_evaluate_policy(policy, state, facts) for policy in state.rules.list_policies(phase, subject)]


def filter_refusals(results: Sequence[PolicyEvaluated]) -> list[PolicyEvaluated]:
    return [result for result in results if result.result != "PASS" and result.enforcement != "ADVISORY"]


def list_refusal_reasons(state: RunState, facts: Facts, transition: str) -> list[str]:
    """Return why approving `transition` would be refused, except for policies that require an approval themselves."""
    approval_policies = {
        policy.name for policy in state.rules.policies if any(leaf.human_approved for leaf in policy.rule.list_leaves())
    }
    refusals = filter_refusals(evaluate_policies(state, facts, "transition", transition))
    return format_refusals([refusal for refusal in refusals if refusal.policy not in approval_policies])


def format_refusals(refusals: Sequence[PolicyEvaluated]) -> list[str]:
    """The `policy NAME: ` prefix is part of the stored format: `queries.phase` reads it to re-evaluate the policy."""
    return [f"policy {refusal.policy}: {refusal.reason}" for refusal in refusals]


def evaluate_action_policies(state: RunState, facts: Facts) -> tuple[list[PolicyEvaluated], tuple[str, ...]]:
    """Return the results of the action policies, and the actions that are denied to the next worker."""
    all_results = []
    denied_actions = list(PROTECTED_ACTIONS)
    for action in dict.fromkeys(policy.applies_to for policy in state.rules.policies if policy.type == "action"):
        results = evaluate_policies(state, facts, "action", action)
        all_results += results
        if filter_refusals(results) and action not in denied_actions:
            denied_actions.append(action)
    return all_results, tuple(denied_actions)


def evaluate_rule(rule: Rule, state: RunState, facts: Facts) -> RuleResult:
    match rule:
        case Rule(all=tuple() as children):
            return _combine_results([evaluate_rule(child, state, facts) for child in children], dominant_value=False)
        case Rule(any=tuple() as children):
            return _combine_results([evaluate_rule(child, state, facts) for child in children], dominant_value=True)
        case Rule(negated=Rule() as child):
            is_satisfied, reason = evaluate_rule(child, state, facts)
            return RuleResult(None if is_satisfied is None else not is_satisfied, reason)
        case Rule(evidence_exists=EvidenceExists() as requirement):
            return _evaluate_evidence_exists(requirement, state, facts)
        case Rule(artifact_accepted=ArtifactAccepted(name)):
            return _evaluate_artifact_accepted(name, facts)
        case Rule(attempts_below=AttemptsBelow(step, limit)):
            attempt_count = sum(attempt.is_completed for attempt in state.list_attempts(step))
            return RuleResult(attempt_count < limit, f"{step} has made {attempt_count} of {limit} attempts")
        case Rule(budget_remaining=BudgetRemaining(kind)):
            return _evaluate_budget_remaining(kind, state, facts)
        case Rule(human_approved=HumanApproved(transition)):
            return _evaluate_human_approved(transition, state)
        case Rule(max_severity=MaxSeverity() as severity_limit):
            return _evaluate_max_severity(severity_limit, state, facts)
    return _evaluate_candidate_clean(rule.candidate_clean is not False, state, facts)


def _evaluate_policy(policy: Policy, state: RunState, facts: Facts) -> PolicyEvaluated:
    is_satisfied, reason = evaluate_rule(policy.rule, state, facts)
    result: GateResult = "UNVERIFIED"
    if is_satisfied is not None:
        result = "PASS" if is_satisfied else policy.on_fail
    return PolicyEvaluated(policy.name, policy.type, result, policy.enforcement, reason)


def _combine_results(results: list[RuleResult], *, dominant_value: bool) -> RuleResult:
    """One result equal to `dominant_value` determines the value. Otherwise one unknown result makes it unknown."""
    values = {result.is_satisfied for result in results}
    combined_value = next(value for value in (dominant_value, None, not dominant_value) if value in values)
    reason = "; ".join(result.reason for result in results if result.is_satisfied is combined_value)
    return RuleResult(combined_value, reason)


def _evaluate_evidence_exists(requirement: EvidenceExists, state: RunState, facts: Facts) -> RuleResult:
    has_evidence = any(
        item.kind == requirement.kind and item.grade >= requirement.min_grade and _is_passing(item, facts)
        for item in evidence.list_current_evidence(state)
    )
    description = f"passing {requirement.kind} evidence of grade {requirement.min_grade} or higher"
    return RuleResult(has_evidence, f"the candidate has {'' if has_evidence else 'no '}{description}")


def _is_passing(item: EvidenceRecorded, facts: Facts) -> bool:
    return item.status == "passed" if item.findings is None else not filter_blocking(item.findings, facts.dismissed)


def _evaluate_artifact_accepted(name: str, facts: Facts) -> RuleResult:
    if name not in facts.artifacts:
        return RuleResult(None, f"{name}.md does not exist")
    if facts.is_accepted(name):
        return RuleResult(True, f"{name}.md is accepted")
    if name in facts.accepted:
        return RuleResult(False, f"{name}.md changed after it was accepted")
    return RuleResult(False, f"{name}.md is not accepted")


def _evaluate_budget_remaining(kind: BudgetKind, state: RunState, facts: Facts) -> RuleResult:
    if kind == "attempts":
        step_id = state.position
        has_budget = budgets.count_charged_attempts(state, step_id) < budgets.get_attempt_limit(state, step_id)
    else:
        has_budget = not budgets.list_exhausted_budgets(state, facts, kind)
    unreported_count = {"tokens": state.spend.without_tokens, "cost": state.spend.without_money}.get(kind)
    if has_budget and unreported_count and (kind in state.rules.run_caps or kind in state.rules.work_caps):
        return RuleResult(None, f"a worker did not report its {kind}")
    return RuleResult(has_budget, f"the {kind} budget is {'not ' if has_budget else ''}exhausted")


def _evaluate_human_approved(transition: str, state: RunState) -> RuleResult:
    is_approved = any(
        decision.is_plain_approval and decision.record.transition == transition for decision in state.decisions
    )
    return RuleResult(is_approved, f"{transition} is {'' if is_approved else 'not '}approved")


def _evaluate_max_severity(limit: MaxSeverity, state: RunState, facts: Facts) -> RuleResult:
    if not any(step.kind == "review" and step.worker for step in state.rules.workflow.steps):
        return RuleResult(True, "the workflow has no review step")
    findings = evidence.list_current_findings(state)
    if findings is None:
        return RuleResult(None, "the candidate has not been reviewed")
    severe_findings = filter_above_severity(limit.at_most, findings, facts.dismissed)
    details = "".join(f"\n  {finding}" for finding in severe_findings[:_MAX_LISTED_FINDINGS])
    summary = f"{len(severe_findings) or 'no'} open finding(s) above {limit.at_most}"
    return RuleResult(not severe_findings, summary + details)


def _evaluate_candidate_clean(expected: bool, state: RunState, facts: Facts) -> RuleResult:
    if state.candidate is None:
        return RuleResult(None, "there is no candidate yet")
    is_clean = not facts.is_dirty and facts.head == state.candidate
    return RuleResult(is_clean == expected, f"the worktree {'matches' if is_clean else 'differs from'} the candidate")

"""Limits on attempts, review rounds, time, tokens and cost, and the extensions that an approval grants."""

from msgspec import Struct

from buildbeat.kernel.events import BudgetExtended, Grant
from buildbeat.kernel.policy import BudgetKind
from buildbeat.kernel.run.facts import Facts
from buildbeat.kernel.run.state import RunState
from buildbeat.kernel.workflow import Step

#: Successful attempts are not charged, so a cycle of successes stops only at this multiple of a step's attempt limit.
TOTAL_ATTEMPTS_FACTOR = 3


class BudgetLimit(Struct, frozen=True):
    """A limit that the step's next attempt would exceed."""

    grant: Grant
    reason: str
    maximum: int
    #: The amount that an approval adds to `maximum`.
    extension: int = 1


def compute_budget_usage(state: RunState) -> dict[BudgetKind, int]:
    """Return what this Run adds to its Work's totals. "attempts" counts review rounds."""
    spend = state.spend
    time_ms = sum(attempt.duration_ms for attempt in state.attempts)
    return {"attempts": len(state.reviews), "time": time_ms, "tokens": spend.tokens, "cost": spend.micro_dollars}


def get_attempt_limit(state: RunState, step: str) -> int:
    extensions = (extension for extension in state.extensions if extension.step == step and extension.scope == "run")
    return state.rules.max_attempts[step] + sum(extension.amount for extension in extensions)


def count_charged_attempts(state: RunState, step: str) -> int:
    results = (attempt.result for attempt in state.list_attempts(step) if attempt.is_completed)
    return sum(not result.free for result in results if result)


def list_reached_limits(state: RunState, facts: Facts, step: Step) -> list[BudgetLimit]:
    count_limits = [_check_attempt_limit(state, step), _check_review_round_limit(state, facts, step)]
    return [limit for limit in count_limits if limit] + _list_usage_limits(state, facts, step)


def list_round_limits(state: RunState, facts: Facts, start: str) -> list[BudgetLimit]:
    """Return the limits that one more round, from step `start` to the final decision, would exceed."""
    limits: dict[object, BudgetLimit] = {}
    for step in state.rules.list_steps_from(start):
        for limit in list_reached_limits(state, facts, step):
            grant = limit.grant
            # An attempt limit belongs to one step; the other limits are shared by all steps.
            limits.setdefault(grant if grant.kind == "attempts" else (grant.scope, grant.kind), limit)
    return list(limits.values())


def create_extensions(limits: list[BudgetLimit], approval_ref: str) -> list[BudgetExtended]:
    grants = tuple(limit.grant for limit in limits)
    return [
        BudgetExtended(
            step=limit.grant.step,
            amount=limit.extension,
            max_attempts=limit.maximum + limit.extension,
            approval_ref=approval_ref,
            scope=limit.grant.scope,
            kind=limit.grant.kind,
            grants=grants,
        )
        for limit in limits
    ]


def list_exhausted_budgets(state: RunState, facts: Facts, kind: BudgetKind) -> list[tuple[Grant, int]]:
    """Return the grant and the maximum of each exhausted budget of `kind`: the Run's, the Work's or both."""
    run_usage = compute_budget_usage(state)[kind]
    run_limit = state.rules.run_caps.get(kind)
    work_limit = state.rules.work_caps.get(kind)
    exhausted_budgets = []
    if run_limit and run_usage >= run_limit:
        exhausted_budgets.append((Grant(state.position, "run", kind), run_limit))
    if work_limit and run_usage + facts.other_runs_usage.get(kind, 0) >= work_limit:
        exhausted_budgets.append((Grant(state.position, "work", kind), work_limit))
    return exhausted_budgets


def _check_attempt_limit(state: RunState, step: Step) -> BudgetLimit | None:
    maximum = get_attempt_limit(state, step.id)
    charged_count = count_charged_attempts(state, step.id)
    grant = Grant(step.id, "run")
    if charged_count >= maximum:
        reason = f"{step.id} has used its budget of {maximum} attempt(s)"
        return BudgetLimit(grant, reason, maximum, extension=charged_count + 1 - maximum)
    completed_count = sum(attempt.is_completed for attempt in state.list_attempts(step.id))
    if completed_count >= TOTAL_ATTEMPTS_FACTOR * maximum:
        reason = f"{step.id} has run {completed_count} times, {TOTAL_ATTEMPTS_FACTOR} times its budget"
        return BudgetLimit(grant, reason, maximum)
    return None


def _check_review_round_limit(state: RunState, facts: Facts, step: Step) -> BudgetLimit | None:
    round_count = facts.other_runs_usage.get("attempts", 0) + len(state.reviews)
    granted_rounds = sum(extension.amount for extension in state.extensions if extension.scope == "work")
    maximum = state.rules.review_rounds_per_work + granted_rounds
    if step.kind != "review" or round_count < maximum:
        return None
    reason = f"{state.work} has had {round_count} review round(s), and its budget is {maximum}"
    return BudgetLimit(Grant(step.id, "work"), reason, maximum, extension=round_count + 1 - maximum)


def _list_usage_limits(state: RunState, facts: Facts, step: Step) -> list[BudgetLimit]:
    """A round's usage is unknown in advance, so an approval adds no amount: it lets each step run once more."""
    kinds: list[BudgetKind] = ["time"] if step.kind in ("check", "readback") else ["time", "tokens", "cost"]
    limits = []
    for kind in kinds:
        for grant, maximum in list_exhausted_budgets(state, facts, kind):
            if not _is_waived(state, grant, step):
                reason = f"the {grant.scope.title()} has used its budget of {_format_amount(kind, maximum)}"
                limits.append(BudgetLimit(grant, reason, maximum, extension=0))
    return limits


def _is_waived(state: RunState, grant: Grant, step: Step) -> bool:
    """Return whether an approval extended the budget of `grant`, and `step` has not completed since."""
    approval_refs = {
        extension.approval_ref
        for extension in state.extensions
        if extension.kind == grant.kind and extension.scope == grant.scope
    }
    approvals = [decision for decision in state.decisions if decision.record.decision_ref in approval_refs]
    if not approvals:
        return False
    later_attempts = state.attempts[approvals[-1].prior_attempt_count :]
    return not any(attempt.step == step.id and attempt.is_completed for attempt in later_attempts)


def _format_amount(kind: BudgetKind, value: int) -> str:
    if kind == "time":
        return f"{value / 1000:g} s of worker time"
    return f"${value / 1e6:g}" if kind == "cost" else f"{value} tokens"

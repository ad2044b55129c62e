"""Reports the policies, isolation and budgets of a Run: what the config declares and what is enforced."""

from collections.abc import Iterator

from buildbeat.config.model import RunConfig
from buildbeat.diagnostics.check import Diagnostic
from buildbeat.execution.local import sandbox
from buildbeat.git.command import run_git
from buildbeat.kernel.policy import BudgetKind, Policy
from buildbeat.kernel.run.facts import Facts
from buildbeat.kernel.usage import Spend
from buildbeat.queries import formatting


def check_policies(config: RunConfig) -> Iterator[Diagnostic]:
    yield Diagnostic("policies", "ok", "the runner cannot merge, push, publish or deploy")
    for policy in config.rules.policies:
        effective_level, caveat = _get_effective_enforcement(policy)
        levels = f"declared {policy.enforcement}, effective {effective_level}"
        text = f"{policy.name} ({policy.type} {policy.applies_to}): {levels}"
        yield Diagnostic("policies", "warn" if caveat else "ok", f"{text}; {caveat}" if caveat else text)


def _get_effective_enforcement(policy: Policy) -> tuple[str, str | None]:
    """Return the effective enforcement level of `policy`, and a caveat if that is weaker than declared."""
    if policy.enforcement == "ADVISORY":
        return "ADVISORY", None
    if policy.type == "action":
        return (
            "ADVISORY",
            "it is enforced only for agents that support deny rules; other workers receive it as an instruction",
        )
    if policy.enforcement == "SERVER_ENFORCED":
        return "LOCAL_ENFORCED", "server-side enforcement cannot be verified locally"
    return "LOCAL_ENFORCED", None


def check_isolation(config: RunConfig) -> Iterator[Diagnostic]:
    for role, worker in config.workers.items():
        if worker.inherit_env:
            yield Diagnostic("isolation", "warn", f"{role} inherits your whole environment, credentials included")
        else:
            variables = ["the allowlisted variables", *worker.env]
            if worker.agent:
                variables.append(f"the key, URL and proxy variables of {worker.agent}")
            yield Diagnostic("isolation", "ok", f"{role} receives only {', '.join(variables)}")
    remotes = ", ".join(run_git(config.repo, "remote").split()) or "there is no remote"
    yield Diagnostic("isolation", "ok", f"`git push` is blocked in a Run's worktree ({remotes})")
    reason = "the config sets `sandbox: off`" if config.sandbox == "off" else sandbox.get_blocking_reason()
    if reason:
        risk = "Workers have your write access, so the blocks on pushing and on decisions prevent only accidents"
        yield Diagnostic("isolation", "warn", f"no sandbox: {reason}. {risk}")
    else:
        yield Diagnostic("isolation", "ok", "sandbox: bubblewrap confines workers to their worktree")


def check_budgets(config: RunConfig, facts: Facts) -> Iterator[Diagnostic]:
    rules = config.rules
    for step in (step.id for step in rules.workflow.steps if step.worker in config.workers):
        yield Diagnostic(
            "budgets",
            "ok",
            f"{step}: {formatting.pluralize(rules.max_attempts[step], 'attempt')} ({config.budget_sources[step]})",
        )
    for kind, limit in rules.run_caps.items():
        yield Diagnostic("budgets", "ok", f"a Run may use {_format_amount(kind, limit)}")
    work_limits: dict[BudgetKind, int] = {"attempts": rules.review_rounds_per_work, **rules.work_caps}
    for kind, limit in work_limits.items():
        usage = facts.other_runs_usage.get(kind, 0)
        text = f"the Work may use {_format_amount(kind, limit)}, and has used {_format_amount(kind, usage)}"
        yield Diagnostic("budgets", "warn" if usage >= limit else "ok", text)
    yield Diagnostic(
        "budgets",
        "ok",
        f"a step is marked STALLED after {formatting.format_duration(config.stall_after_ms)} without activity",
    )


def _format_amount(kind: BudgetKind, value: int) -> str:
    if kind == "attempts":
        return formatting.pluralize(value, "review round")
    if kind == "time":
        return f"{formatting.format_duration(value)} of worker time"
    if kind == "tokens":
        return formatting.format_tokens(Spend(tokens=value))
    return formatting.format_money(Spend(micro_dollars=value))

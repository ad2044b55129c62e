"""Suggests the next commands for a Run. Every display and error message takes its commands from here."""

from buildbeat.common.errors import Hint, create_hint
from buildbeat.kernel.events import HumanRequested
from buildbeat.kernel.findings import Finding, Severity, filter_above_severity
from buildbeat.kernel.policy import Rule
from buildbeat.kernel.run import approval, evidence, gates
from buildbeat.kernel.run.facts import Facts
from buildbeat.kernel.run.state import RunState

WITH_CREDENTIALS_CAPTION = "or read the change, then run setup with your credentials, outside the sandbox"

_MAX_DISMISS_HINTS = 10


def list_next_commands(state: RunState, facts: Facts, *, is_runner_active: bool) -> list[Hint]:
    """Return the commands that apply to `state`. A Run with an active runner can be watched or stopped."""
    if state.terminal and state.compacted:
        return []
    if state.terminal:
        return [create_hint("resume", "--run", state.id, why="write the missing run-record")]
    if state.request:
        return [
            *list_prerequisites(state, facts, state.request),
            *_list_continue_commands(state, facts, state.request),
            suggest_reject(state.id),
        ]
    if is_runner_active:
        return list_active_run_commands(state.id)
    return [create_hint("resume", "--run", state.id, why="continue the Run"), _suggest_stop(state.id)]


def list_active_run_commands(run: str) -> list[Hint]:
    return [create_hint("watch", "--run", run, why="watch the Run"), _suggest_stop(run)]


def list_prerequisites(state: RunState, facts: Facts, request: HumanRequested) -> list[Hint]:
    """Return the acceptances and dismissals without which approving `request` would have no effect."""
    if not state.frozen:
        return []
    leaf_rules = _list_enforced_rules(state, request)
    required_artifacts = [rule.artifact_accepted.artifact for rule in leaf_rules if rule.artifact_accepted]
    required_artifacts += approval.list_changed_artifacts(state, facts)
    unaccepted_artifacts = [
        name for name in dict.fromkeys(required_artifacts) if name in facts.artifacts and not facts.is_accepted(name)
    ]
    commands = []
    if unaccepted_artifacts:
        files = " and ".join(f"delivery/work/{state.work}/{name}.md" for name in unaccepted_artifacts)
        commands.append(suggest_accept(state.work, unaccepted_artifacts, files))
    severity_limits: list[Severity] = [rule.max_severity.at_most for rule in leaf_rules if rule.max_severity]
    if request.is_final or severity_limits or state.has_arrived_with_blocking_findings:
        findings = evidence.list_current_findings(state) or ()
        blocking_findings = filter_above_severity(max(["P2", *severity_limits]), findings, facts.dismissed)
        commands += [suggest_dismiss(state.work, finding) for finding in blocking_findings[:_MAX_DISMISS_HINTS]]
    return commands


def suggest_accept(work: str, artifacts: list[str], files: str = "it") -> Hint:
    return create_hint("accept", "--work", work, "--artifact", ",".join(artifacts), why=f"once you have read {files}")


def suggest_dismiss(work: str, finding: Finding) -> Hint:
    options = ("--work", work, "--fingerprint", finding.fingerprint, "--action", "dismiss")
    return create_hint("findings", "adjudicate", *options, why="if this finding is wrong")


def suggest_reject(run: str) -> Hint:
    return create_hint("reject", "--run", run, why="or reject it, which ends the Run")


def suggest_adopt(run: str, reason: str = "check what you committed in the worktree") -> Hint:
    return create_hint("resume", "--run", run, "--adopt", "HEAD", why=reason)


def suggest_new_start(work: str, config: str | None) -> Hint:
    config_option = ("--config", config) if config else ()
    return create_hint("start", *config_option, "--work", work, "--attempt", "new", why="start a new Run")


def suggest_new_run(state: RunState) -> Hint:
    """Return the command that repeats the Run. One that `review` started has nothing to build, so it is reviewed."""
    if not state.created.head or state.created.cause:
        return suggest_new_start(state.work, state.config)
    review_command = suggest_new_review(state, "review it again")
    if state.rules.idle_workers:
        return Hint(review_command.argv[:-1], review_command.why)  # without `--fix`, like the original Run
    return review_command


def suggest_review_with_fixer(revision: str, work: str, base: str | None, config: str | None, reason: str) -> Hint:
    config_option = ("--config", config) if config else ()
    base_option = ("--base", base) if base else ()
    return create_hint("review", revision, *config_option, *base_option, "--work", work, "--fix", why=reason)


def suggest_new_review(state: RunState, reason: str) -> Hint:
    """Return `review --fix` for a Run that plain `review` started, which therefore has no fixer."""
    return suggest_review_with_fixer(state.head[:12], state.work, state.base[:12], state.config, reason)


def _suggest_stop(run: str) -> Hint:
    return create_hint("stop", "--run", run, why="end the Run")


def _suggest_approve(state: RunState, request: HumanRequested, *options: str, reason: str) -> Hint:
    return create_hint("approve", "--run", state.id, "--transition", request.transition, *options, why=reason)


def _list_enforced_rules(state: RunState, request: HumanRequested) -> list[Rule]:
    """Return the leaf rules of the non-advisory policies that are evaluated once `request` is approved."""
    rules = state.rules
    policies = [*rules.list_policies("transition", request.transition), *rules.list_policies("pre", request.step)]
    if state.needs_routing:
        policies += rules.list_policies("post", request.step)
    return [leaf for policy in policies if policy.enforcement != "ADVISORY" for leaf in policy.rule.list_leaves()]


def _list_continue_commands(state: RunState, facts: Facts, request: HumanRequested) -> list[Hint]:
    """Return the responses to `request` other than rejection."""
    if state.frozen and approval.has_implementation_started(state) and approval.list_changed_artifacts(state, facts):
        return [suggest_new_run(state)]
    if request.is_final:
        reason = _describe_final_approval(state, facts, request)
        return [_suggest_approve(state, request, "--candidate", request.subject.candidate[:12], reason=reason)]
    if evidence.get_step_after_dismissal(state, facts.dismissed):
        approve_command = _suggest_approve(state, request, "--resume", reason="continue without the fixer")
        return [approve_command, suggest_adopt(state.id)]
    if state.frozen and request.kind == "no-worker":
        return _list_missing_worker_commands(state, facts, request)
    return _list_resume_commands(state, request)


def _describe_final_approval(state: RunState, facts: Facts, request: HumanRequested) -> str:
    is_refused = state.frozen and gates.list_refusal_reasons(state, facts, request.transition)
    description = "once the policies above pass" if is_refused else "approve"
    if state.frozen and evidence.list_flags(state):
        return f"{description} (flagged candidate: read the flags first)"
    return description


def _list_missing_worker_commands(state: RunState, facts: Facts, request: HumanRequested) -> list[Hint]:
    step = state.rules.get_step(request.step)
    if step.worker in state.rules.idle_workers and evidence.list_unverified_steps(state, facts.dismissed):
        return [suggest_new_review(state, "review it again with the fixer")]
    commands = []
    if step.kind in ("write", "review"):
        reason = f"do {request.step} yourself, or with an interactive agent"
        commands.append(create_hint("step", "show", "--run", state.id, why=reason))
    commands.append(_suggest_approve(state, request, "--resume", reason=f"once a {step.worker} is configured"))
    return [*commands, suggest_adopt(state.id)]


def _list_resume_commands(state: RunState, request: HumanRequested) -> list[Hint]:
    last_result = state.attempts[-1].result if state.attempts else None
    infra_result = last_result if request.kind == "infra" else None
    commands = []
    if infra_result and infra_result.remedy:
        commands.append(Hint(infra_result.remedy, "fix the cause"))
    commands.append(_suggest_approve(state, request, "--resume", reason=f"continue with {request.step}"))
    if infra_result and infra_result.needs_credentials:
        options = ("--candidate", state.head[:12], "--with-credentials", "--resume")
        commands.append(_suggest_approve(state, request, *options, reason=WITH_CREDENTIALS_CAPTION))
    has_changes = state.candidate or (last_result and last_result.violation not in (None, "empty"))
    if has_changes or request.kind in ("no-worker", "stale"):
        commands.append(suggest_adopt(state.id))
    return commands

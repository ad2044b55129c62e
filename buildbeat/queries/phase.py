"""The phase of a Run, its pending request, and the commands that a user can run next."""

from typing import Literal

from msgspec import Struct

from buildbeat.common.errors import Damaged, Hint, create_hint
from buildbeat.kernel.policy import Policy
from buildbeat.kernel.run import evidence, gates, hints
from buildbeat.kernel.run.facts import Facts
from buildbeat.kernel.run.state import RunState
from buildbeat.queries.in_flight import compute_age_ms
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.run_ledger import Ledger, read_ledger
from buildbeat.store.locks import has_active_runner

#: `answered` is approved but not yet resumed.
Phase = Literal["running", "runner-gone", "waiting", "answered", "ended", "damaged"]


class RequestView(Struct, frozen=True, rename="camel"):
    transition: str
    kind: str
    final: bool
    candidate: str
    reasons: tuple[str, ...]
    waited_ms: int


def read_phase(repo: Repo, run: str, cached_ledger: Ledger | None = None) -> tuple[Ledger, Phase]:
    """The lock is tested before and after the read. Otherwise a runner that just started or ended would seem dead."""
    had_runner = repo.get_ledger_path(run).exists() and has_active_runner(repo, run)
    ledger = read_ledger(repo, run, cached_ledger)
    state = ledger.state
    if ledger.damage:
        return ledger, "damaged"
    if state and (state.terminal or state.request):
        return ledger, "ended" if state.terminal else "waiting"
    if had_runner or has_active_runner(repo, run):
        return ledger, "running"
    return ledger, "damaged" if state is None else "answered" if state.pending_decision else "runner-gone"


def list_current_reasons(state: RunState, facts: Facts | None) -> tuple[str, ...]:
    """Return the reasons of the pending request, updated for later acceptances and adjudications."""
    if not (request := state.request):
        return ()
    if not (facts and state.frozen):
        return request.reasons
    if request.kind != "stale" and evidence.get_step_after_dismissal(state, facts.dismissed):
        grant_reasons = request.reasons[-1:] if request.grants else ()
        return ("every blocking finding is dismissed, so approval continues without the fixer", *grant_reasons)
    policies = [policy for policy in state.rules.policies if policy.applies_to in (request.transition, request.step)]
    return tuple(_reevaluate_reason(reason, policies, state, facts) for reason in request.reasons)


def _reevaluate_reason(reason: str, policies: list[Policy], state: RunState, facts: Facts) -> str:
    """Evaluate a policy again if `facts` suffice: they do not cover the worktree or the Work's other Runs.

    A stored request has only the text of its reasons, so the policy is identified by the `policy <name>: ` prefix.
    """
    for policy in policies:
        can_evaluate = all(
            leaf.artifact_accepted or leaf.max_severity or leaf.evidence_exists for leaf in policy.rule.list_leaves()
        )
        if can_evaluate and reason.startswith(f"policy {policy.name}: "):
            is_satisfied, explanation = gates.evaluate_rule(policy.rule, state, facts)
            return f"policy {policy.name}{' now holds' if is_satisfied else ''}: {explanation}"
    return reason


def build_request_view(state: RunState, facts: Facts | None = None) -> RequestView | None:
    if not (request := state.request):
        return None
    waited_ms = compute_age_ms(state.requested_at or state.updated_at)
    reasons = list_current_reasons(state, facts)
    return RequestView(
        request.transition, request.kind, request.is_final, request.subject.candidate, reasons, waited_ms
    )


def list_pending_flags(state: RunState) -> tuple[str, ...]:
    """Return the flags of the candidate that waits for a decision, if there is one."""
    has_subject = state.request is not None and (state.candidate is not None or state.request.is_final)
    return tuple(evidence.list_flags(state)) if has_subject and state.frozen else ()


def get_damage(ledger: Ledger) -> Damaged | None:
    try:
        ledger.require_valid_state()
    except Damaged as damage:
        return damage
    return None


def list_open_run_commands(state: RunState, facts: Facts, phase: Phase) -> list[Hint]:
    """Return the kernel's commands, plus those that help a user decide."""
    commands = hints.list_next_commands(state, facts, is_runner_active=phase == "running")
    if not state.request:
        return commands
    if _can_revise(state) and any("approve" in command.argv for command in commands):
        revise = create_hint("revise", "--run", state.id, "what to change", why="or send instructions to the fixer")
        commands = [*commands[:-1], revise, commands[-1]]
    if not state.request.is_final:
        return [*suggest_failure_log(state), *commands]
    diff = Hint(("git", "diff", f"{state.base[:12]}..{state.head[:12]}"), "read the change")
    return [diff, *commands] if state.candidate else commands


def _can_revise(state: RunState) -> bool:
    fix_step = state.rules.get_fix_step() if state.frozen and state.candidate else None
    return fix_step is not None and state.rules.get_step(fix_step).worker not in state.rules.idle_workers


def suggest_failure_log(state: RunState) -> list[Hint]:
    attempt = state.attempts[-1] if state.attempts else None
    if attempt and attempt.log and not attempt.succeeded:
        return [create_hint("logs", "--run", state.id, why=f"read the output of {attempt.step}")]
    return []

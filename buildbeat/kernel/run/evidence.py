"""Queries the evidence about the current candidate. Evidence about any other tree is ignored."""

from collections.abc import Iterator

from buildbeat.kernel.criteria import Criterion
from buildbeat.kernel.events import EvidenceRecorded
from buildbeat.kernel.findings import Finding, filter_blocking
from buildbeat.kernel.run.state import Attempt, RunState
from buildbeat.kernel.workflow import Outcome, Step


def get_latest_result(state: RunState, step: Step) -> Attempt | None:
    """Return the latest completed attempt of `step` on the current tree. A successful review needs a verdict."""
    for attempt in reversed(state.list_attempts(step.id)):
        if attempt.is_completed and not attempt.is_void and _is_about_candidate(state, attempt):
            is_missing_verdict = step.kind == "review" and attempt.findings is None
            return None if is_missing_verdict and attempt.succeeded else attempt
    return None


def _is_about_candidate(state: RunState, attempt: Attempt) -> bool:
    if attempt.result and attempt.result.rewrote:
        return False  # it passed on files that differ from its input tree
    evidence_trees = {state.get_tree_id(item.subject) for item in attempt.evidence}
    return attempt.tree == state.tree and evidence_trees <= {state.tree}


def get_outcome(attempt: Attempt, dismissed: frozenset[str]) -> Outcome:
    """Return the outcome under the current `dismissed` findings, which may have changed since `attempt` ran."""
    if filter_blocking(attempt.findings or (), dismissed):
        return "findings-blocking"
    return "succeeded" if attempt.succeeded else "failed"


def has_passed(state: RunState, step: Step, dismissed: frozenset[str]) -> bool:
    attempt = get_latest_result(state, step)
    return attempt is not None and get_outcome(attempt, dismissed) == "succeeded"


def get_step_after_dismissal(state: RunState, dismissed: frozenset[str]) -> str | None:
    """Return the step after the review, if the findings that routed the Run to the fixer no longer block."""
    arrival = state.arrival
    if not (state.frozen and arrival and state.has_arrived_with_blocking_findings):
        return None
    if not has_passed(state, state.rules.get_step(arrival.source), dismissed):
        return None
    return state.rules.workflow.get_next_step(arrival.source, "succeeded")


def list_unverified_steps(state: RunState, dismissed: frozenset[str]) -> list[Step]:
    """Return the steps that the candidate must still pass before a final approval. No policy can waive one."""
    return [step for step in state.rules.list_required_steps() if not has_passed(state, step, dismissed)]


def list_current_evidence(state: RunState) -> list[EvidenceRecorded]:
    valid_attempts = (attempt for attempt in state.attempts if attempt.is_completed and not attempt.is_void)
    items = (item for attempt in valid_attempts for item in attempt.evidence)
    return [item for item in items if state.get_tree_id(item.subject) == state.tree]


def list_current_findings(state: RunState) -> list[Finding] | None:
    """Return the findings of each review step on the current tree, or None if it has not been reviewed."""
    latest_reviews = {
        review.step: review for review in state.reviews if review.tree == state.tree and not review.is_void
    }
    if not latest_reviews:
        return None
    return [finding for review in latest_reviews.values() for finding in review.findings or ()]


def list_current_criteria(state: RunState) -> tuple[Criterion, ...]:
    return next((item.criteria for item in reversed(list_current_evidence(state)) if item.criteria), ())


def get_tree_flags(state: RunState, attempt: Attempt) -> tuple[str, ...]:
    """Return the tree flags of `attempt` if it is its step's latest result on the current tree."""
    if not (attempt.result and attempt.result.tree_flags):
        return ()
    return attempt.result.tree_flags if get_latest_result(state, state.rules.get_step(attempt.step)) is attempt else ()


def list_flags(state: RunState) -> list[str]:
    """Return the warnings that the user should read at the final decision, even though every check passed."""
    flags = [flag for attempt in state.attempts if attempt.result for flag in attempt.result.flags]
    flags += [flag for attempt in state.attempts for flag in get_tree_flags(state, attempt)]
    flags += [flag for decision in state.decisions for flag in decision.record.flags]
    if state.created.cause:
        flags += state.created.cause.flags
    unverified_ids = [criterion.id for criterion in list_current_criteria(state) if criterion.status == "unverified"]
    if unverified_ids:
        flags.append(
            f"acceptance criteria that no review mapped to evidence are UNVERIFIED: {', '.join(unverified_ids)}"
        )
    if _is_revision_ignored(state):
        flags.append("the fixer changed nothing in answer to the revision")
    for step in state.rules.list_required_steps():
        if step.kind == "check":
            flags += _iter_check_flags(state, step)
    return list(dict.fromkeys(flags))


def _is_revision_ignored(state: RunState) -> bool:
    """Return whether the fixer completed after the latest `revise` and left the tree unchanged."""
    revision = next((decision for decision in reversed(state.decisions) if decision.record.revision), None)
    if revision is None or state.trees.get(revision.record.subject.candidate) != state.tree:
        return False
    later_attempts = state.attempts[revision.prior_attempt_count :]
    return any(attempt.step == revision.step and attempt.is_completed for attempt in later_attempts)


def _iter_check_flags(state: RunState, step: Step) -> Iterator[str]:
    latest_attempt = get_latest_result(state, step)
    if latest_attempt is None or not latest_attempt.succeeded:
        return
    command_digest = latest_attempt.started.command_digest
    if command_digest and command_digest != state.rules.checks.get(step.id, command_digest):
        yield f"the command of {step.id} was changed during the Run; it is now: {latest_attempt.started.command}"
    identical_attempts = (
        attempt
        for attempt in state.list_attempts(step.id)
        if attempt.tree == latest_attempt.tree and attempt.started.command_digest == command_digest
    )
    if any(attempt.is_completed and not attempt.succeeded for attempt in identical_attempts):
        yield f"{step.id} is flaky: it failed and then passed on this same tree"

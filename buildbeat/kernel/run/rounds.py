"""Decides when a repeating step, such as `attack`, has completed its rounds."""

from buildbeat.kernel.run.state import RunState, compute_elapsed_ms
from buildbeat.kernel.workflow import Rounds, Step


def get_completion_reason(state: RunState, step: Step, rounds: Rounds) -> str | None:
    """Return the limit of `rounds` that `step` has reached. A round is dry if the following check did not fail."""
    attempts = [attempt for attempt in state.list_attempts(step.id) if attempt.succeeded]
    elapsed_ms = compute_elapsed_ms(attempts[0].started_at, state.updated_at) if attempts else 0
    if rounds.within_ms and elapsed_ms >= rounds.within_ms:
        return "time"
    if len(attempts) >= rounds.max_rounds:
        return "most"
    dry_round_count = 0
    for attempt in attempts:
        later_attempts = state.attempts[state.attempts.index(attempt) + 1 :]
        check = next((later_attempt for later_attempt in later_attempts if later_attempt.is_completed), None)
        has_check_failed = check and check.step == rounds.checked_by and not check.succeeded
        dry_round_count = 0 if has_check_failed else dry_round_count + 1
    return "dry" if dry_round_count >= rounds.max_dry_rounds else None

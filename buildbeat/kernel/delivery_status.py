"""Derives a Work's delivery status, and the next action, from `DeliveryFacts`.

A Work is delivered only if `DeliveryFacts.merged` is set. While an input is unknown, no action is taken.
"""

from itertools import takewhile
from typing import Literal

from msgspec import Struct

from buildbeat.kernel.delivery_events import DeliveryState, Published, PullRequestState
from buildbeat.kernel.run.state import OPEN_STATUSES, compute_elapsed_ms
from buildbeat.kernel.scope import format_list

State = Literal[
    "awaiting-merge",
    "ci-failed",
    "degraded",
    "delivered",
    "delivered-externally",
    "superseded",
    "merged-differently",
    "closed-unmerged",
    "reverted",
]
ReconcileAction = Literal["publish", "merge", "fix", "conclude"]

_CI_STUCK_AFTER_MS = 24 * 60 * 60 * 1000


class DeliveryRun(Struct, frozen=True):
    id: str
    status: str
    candidate: str | None
    #: Whether the Run is waiting for the final decision.
    is_waiting: bool
    updated_at: str
    #: The run config that its delivery settings are read from.
    config: str | None = None

    @property
    def is_mergeable(self) -> bool:
        return self.candidate is not None and (self.is_waiting or self.status == "SUCCEEDED")

    @property
    def is_open(self) -> bool:
        return self.status in OPEN_STATUSES


class MergedCandidate(Struct, frozen=True):
    run: str
    candidate: str
    target: str
    commit: str


class DeliveryFacts(Struct, frozen=True):
    now: str
    #: The Work's Runs, by id and oldest first.
    runs: dict[str, DeliveryRun]
    delivery_state: DeliveryState
    merged: MergedCandidate | None
    #: Set instead of `merged` once the merge is reverted. Its `commit` is the revert.
    reverted: MergedCandidate | None = None

    @property
    def is_reverted(self) -> bool:
        """Whether the merge is reverted, and no later Run has a candidate that could replace it."""
        if (reverted := self.reverted) is None:
            return False
        later_runs = takewhile(lambda run: run.id != reverted.run, reversed(self.runs.values()))
        return not any(run.is_mergeable for run in later_runs)

    @property
    def published_run(self) -> DeliveryRun | None:
        """The published Run, if it exists in this clone."""
        return self.runs.get(self.delivery_state.published.request.run) if self.delivery_state.published else None

    @property
    def mergeable_run(self) -> DeliveryRun | None:
        """The latest Run whose candidate could be merged."""
        return next((run for run in reversed(self.runs.values()) if run.is_mergeable), None)

    @property
    def has_newer_run(self) -> bool:
        """Whether the pull request was merged, and the Work has a newer candidate since."""
        published = self.delivery_state.published
        if published is None or published.request.candidate not in self.delivery_state.merged:
            return False
        return self.mergeable_run is not None and self.mergeable_run.candidate != published.request.candidate

    @property
    def fixes(self) -> list[DeliveryRun]:
        """The fix-forward Runs of the pull request."""
        run_ids = dict.fromkeys(fix.run for fix in self.delivery_state.fixes)
        return [self.runs[run_id] for run_id in run_ids if run_id in self.runs]

    @property
    def latest_fix_run(self) -> DeliveryRun | None:
        """The latest fix-forward Run that started from the published candidate."""
        published = self.delivery_state.published
        if published is None:
            return None
        run_ids = [fix.run for fix in self.delivery_state.fixes if fix.candidate == published.request.candidate]
        return next((self.runs[run_id] for run_id in reversed(run_ids) if run_id in self.runs), None)


class DeliveryStatus(Struct, frozen=True):
    state: State
    reason: str
    since: str | None = None
    #: Why it is degraded: draft, conflict, ci-stuck, no-permission, other-commits, other-target, outdated,
    #: not-on-target, or the cause of a `MergeHold`.
    cause: str | None = None


def derive_delivery_status(facts: DeliveryFacts) -> DeliveryStatus | None:
    """Return None for a Work that has nothing to deliver yet."""
    state = facts.delivery_state
    published = state.published
    if facts.merged:
        return _get_merged_status(state, facts.merged)
    if facts.reverted and facts.is_reverted:
        return DeliveryStatus("reverted", f"it is reverted on {facts.reverted.target} by {facts.reverted.commit[:12]}")
    if published is None or facts.has_newer_run:
        return _get_unpublished_status(facts)
    if commit := state.merged.get(published.request.candidate):
        remote_branch = f"{published.request.remote}/{published.request.remote_target}"
        reason = f"GitHub merged it as {commit[:12]}, which {remote_branch} does not contain in this clone"
        return DeliveryStatus("degraded", reason, state.since.get("ended"), "not-on-target")
    if state.state == "MERGED":
        return DeliveryStatus("merged-differently", _describe_merge_difference(state), state.since["ended"])
    if state.state == "CLOSED":
        return DeliveryStatus("closed-unmerged", "the pull request was closed without a merge", state.since["ended"])
    return (
        _get_degraded_status(facts, published)
        or _get_ci_failure_status(facts)
        or _get_hold_status(facts)
        or _get_waiting_status(state, published)
    )


def needs_refresh(facts: DeliveryFacts) -> bool:
    """Return whether the pull request can still change on GitHub. A closed pull request can be reopened."""
    pull_state = facts.delivery_state.state
    has_open_run = facts.published_run is not None and facts.published_run.is_open
    return pull_state == "OPEN" or (pull_state == "CLOSED" and has_open_run)


def select_next_action(facts: DeliveryFacts) -> ReconcileAction | None:
    """Return the action that `facts` allow. The caller checks whether the config allows a merge or a fix."""
    state = facts.delivery_state
    pull = state.pull_request
    if pull and pull.exact and not state.concluded:
        return "conclude"
    if facts.is_reverted:
        return None
    if find_run_to_publish(facts):
        return "publish"
    status = derive_delivery_status(facts)
    if not (status and state.published and pull) or pull.state != "OPEN" or facts.merged:
        return None
    if not _is_current(facts, state.published) or state.denied or pull.head != state.published.request.candidate:
        return None
    if any(run and _is_open_successor(facts, run) for run in (facts.latest_fix_run, facts.mergeable_run)):
        return None
    if status.state == "ci-failed" or status.cause == "ci-stuck":
        return "fix"
    if status.cause == "conflict":
        return "fix" if pull.mergeable == "CONFLICTING" else None
    return "merge" if state.since.keys() <= {"no-permission"} and not _get_blocking_reason(pull) else None


def find_run_to_publish(facts: DeliveryFacts) -> DeliveryRun | None:
    """Return the Run whose publication was interrupted, or the fix-forward Run that is ready for the pull request."""
    run = facts.mergeable_run
    if run is None:
        return None
    request = facts.delivery_state.pending_request
    if request and request.run == run.id and request.candidate == run.candidate:
        return None if facts.merged and facts.merged.run == run.id else run
    is_unpublished_fix = run is facts.latest_fix_run and run is not facts.published_run
    return run if is_unpublished_fix and facts.delivery_state.state == "OPEN" else None


def _get_unpublished_status(facts: DeliveryFacts) -> DeliveryStatus | None:
    run = facts.mergeable_run
    if run is None:
        return None
    description = "is ready for your merge decision" if run.is_waiting else "is approved and not merged"
    return DeliveryStatus("awaiting-merge", f"{run.id} {description}", run.updated_at)


def _get_merged_status(state: DeliveryState, merged: MergedCandidate) -> DeliveryStatus:
    location = f"on {merged.target} as {merged.commit[:12]}"
    ended_at = state.since.get("ended")
    if state.published and state.published.request.candidate != merged.candidate:
        if state.state == "OPEN":
            reason = f"the candidate of {merged.run} is {location}; the pull request has a different candidate"
            return DeliveryStatus("superseded", reason)
        return DeliveryStatus("delivered-externally", location)
    if state.pull_request and state.pull_request.exact and state.merge and not state.merge.refusal:
        return DeliveryStatus("delivered", location, ended_at)
    if state.state == "MERGED" and state.pull_request and not state.pull_request.exact:
        return DeliveryStatus("delivered-externally", f"{location}; {_describe_merge_difference(state)}", ended_at)
    return DeliveryStatus("delivered-externally", location, ended_at)


def _describe_merge_difference(state: DeliveryState) -> str:
    assert state.pull_request and state.published
    expected_base = state.published.request.remote_target
    if state.pull_request.base != expected_base:
        return f"the pull request was merged into {state.pull_request.base}, not into {expected_base}"
    return f"the pull request was merged at {state.pull_request.head[:12]}, with other content than the candidate"


def _is_current(facts: DeliveryFacts, published: Published) -> bool:
    """Return whether the published candidate is still the Work's latest mergeable one."""
    run = facts.published_run
    return run is not None and run is facts.mergeable_run and run.candidate == published.request.candidate


def _is_open_successor(facts: DeliveryFacts, run: DeliveryRun) -> bool:
    return run.is_open and run is not facts.published_run


def _get_degraded_status(facts: DeliveryFacts, published: Published) -> DeliveryStatus | None:
    state = facts.delivery_state
    run = facts.published_run
    has_open_fix = facts.latest_fix_run is not None and facts.latest_fix_run.is_open
    if run and not _is_current(facts, published) and not has_open_fix:
        if facts.mergeable_run:
            detail = f"{facts.mergeable_run.id} has a newer candidate"
        else:
            detail = f"the candidate of {run.id} is no longer mergeable"
        return DeliveryStatus("degraded", f"the pull request is out of date: {detail}", run.updated_at, "outdated")
    permission_error = state.denied or (state.merge and state.merge.refusal)
    reasons = {
        "no-permission": f"no permission: {permission_error}",
        "other-commits": f"{published.request.branch} has commits that were not verified",
        "other-target": f"the pull request no longer targets {published.request.remote_target}",
        "draft": "the pull request is a draft",
        "conflict": f"it conflicts with {published.request.remote_target}{_format_fix_suffix(facts)}",
    }
    cause = next((cause for cause in reasons if cause in state.since), None)
    return DeliveryStatus("degraded", reasons[cause], state.since[cause], cause) if cause else None


def _get_ci_failure_status(facts: DeliveryFacts) -> DeliveryStatus | None:
    pull = facts.delivery_state.pull_request
    if pull is None or pull.checks.result != "red":
        return None
    failed_at = pull.checks.red_since or facts.delivery_state.published_at
    detail = f"{format_list(pull.checks.names, 5)}{_format_fix_suffix(facts)}"
    if compute_elapsed_ms(failed_at, facts.now) >= _CI_STUCK_AFTER_MS:
        return DeliveryStatus("degraded", f"CI has been red for over a day: {detail}", failed_at, "ci-stuck")
    return DeliveryStatus("ci-failed", f"red: {detail}", failed_at)


def _get_hold_status(facts: DeliveryFacts) -> DeliveryStatus | None:
    hold = facts.delivery_state.hold
    is_approved = facts.published_run is not None and facts.published_run.status == "SUCCEEDED"
    if hold.cause is None or (hold.cause == "flagged" and is_approved):
        return None
    return DeliveryStatus("degraded", f"{hold.reason}{_format_fix_suffix(facts)}", cause=hold.cause)


def _format_fix_suffix(facts: DeliveryFacts) -> str:
    run = facts.latest_fix_run
    return f"; {run.id} is fixing it" if run and _is_open_successor(facts, run) else ""


def _get_waiting_status(state: DeliveryState, published: Published) -> DeliveryStatus:
    if state.pull_request is None or state.pull_request.head != published.request.candidate:
        reason = "its checks have not been read yet"
    elif state.merge and state.merge.refusal:
        reason = f"GitHub refused the merge: {state.merge.refusal}"
    else:
        reason = _get_blocking_reason(state.pull_request) or "every check is green"
    return DeliveryStatus("awaiting-merge", reason, state.published_at)


def _get_blocking_reason(pull: PullRequestState) -> str | None:
    if pull.checks.result == "none":
        return "no check has passed on the candidate"
    if pull.checks.result != "green":
        return f"waiting for {format_list(pull.checks.names, 5)}"
    if pull.mergeable != "MERGEABLE":
        return "GitHub has not yet determined whether it is mergeable"
    if pull.changes_requested:
        return "a reviewer has requested changes"
    if pull.merge_state not in ("CLEAN", "HAS_HOOKS"):
        return f"every check is green, but GitHub's merge state is {pull.merge_state}"
    return None

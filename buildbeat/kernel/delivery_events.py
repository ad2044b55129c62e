"""The events of a Work's delivery ledger, and the state derived from them."""

from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from buildbeat.common.record import Record
from buildbeat.kernel.events import Event, MergeChecked

#: The transition of a decision that was made by merging, when the Run no longer waited for one.
MERGE_TRANSITION = "merge-pull-request"


class PublishRequest(Record, frozen=True):
    """The commit and destination of a push. It is recorded before the push, so that crash recovery can identify it."""

    run: str
    candidate: str
    base: str
    #: The Run's target, and that branch's name on the remote.
    target: str
    remote_target: str = field(name="into")
    remote: str
    branch: str
    #: HOST/OWNER/NAME
    repository: str


class CommitInherited(Record, frozen=True):
    """A commit by another author that was on the branch when a candidate was built on it."""

    commit: str


class Published(Record, frozen=True):
    request: PublishRequest = field(name="offer")
    number: int
    url: str


class Checks(Record, frozen=True):
    """The check runs and commit statuses of one commit."""

    result: Literal["none", "pending", "red", "green"] = "none"
    #: The names of the failed checks, or else of the pending checks.
    names: tuple[str, ...] = ()
    red_since: str | None = None


class PullRequestState(Record, frozen=True):
    """The pull request as GitHub reported it, with GitHub's enum values."""

    state: str
    head: str
    base: str
    draft: bool = False
    mergeable: str = "UNKNOWN"
    merge_state: str = "UNKNOWN"
    changes_requested: bool = False
    #: The checks of the candidate, even if `head` is another commit.
    checks: Checks = Checks()
    merge_commit: str | None = None
    merged_by: str | None = None
    #: The merge brought the candidate's change to the target, and nothing else.
    exact: bool = False


class AccessDenied(Record, frozen=True):
    """GitHub denied the request because a login or a permission is missing."""

    message: str


class MergeRequested(Record, frozen=True):
    refusal: str | None = None
    denied: bool = False


class MergeHold(Record, frozen=True):
    """Why `autoMerge` does not merge the pull request. A `cause` of None releases the hold."""

    #: With `target-failed`, the target fails the check without the candidate too.
    cause: Literal["flagged", "merge-failed", "target-failed", "merge-unverified", "no-ledger"] | None = None
    reason: str = ""


class FixStarted(Record, frozen=True):
    run: str
    #: The published candidate that the Run fixes.
    candidate: str


class DeliveryConcluded(Record, frozen=True):
    """The merge has been recorded as the decision, or needs none."""


DELIVERY_EVENTS: dict[str, type[Record]] = {
    "PUSH_BEGUN": PublishRequest,
    "COMMIT_INHERITED": CommitInherited,
    "PUBLISHED": Published,
    "PULL_REQUEST_SEEN": PullRequestState,
    "ACCESS_DENIED": AccessDenied,
    "MERGE_CHECKED": MergeChecked,
    "MERGE_HELD": MergeHold,
    "MERGE_ASKED": MergeRequested,
    "FIX_BEGUN": FixStarted,
    "CONCLUDED": DeliveryConcluded,
}


class DeliveryState(Struct, frozen=True):
    #: Every commit that was ever sent to the Work's branch.
    pushed: tuple[str, ...] = ()
    #: Commits by other authors in the history of `pushed`. No push may drop one.
    inherited: tuple[str, ...] = ()
    #: A push that has no pull request yet.
    pending_request: PublishRequest | None = None
    published: Published | None = None
    published_at: str = ""
    pull_request: PullRequestState | None = None
    #: The timestamp since which each current condition of the pull request has been true.
    since: dict[str, str] = field(default_factory=dict)
    denied: str | None = None
    merge: MergeRequested | None = None
    #: The checks of the published candidate's merge that its Run's ledger cannot take, because the Run has ended.
    merge_checks: tuple[MergeChecked, ...] = ()
    hold: MergeHold = MergeHold()
    concluded: bool = False
    #: The fix-forward Runs of the current pull request.
    fixes: tuple[FixStarted, ...] = ()
    #: The commit that merged each candidate, for all of the Work's pull requests.
    merged: dict[str, str] = field(default_factory=dict)
    ledger_error: str | None = None

    @property
    def state(self) -> str | None:
        """The last known state of the pull request."""
        return self.pull_request.state if self.pull_request else "OPEN" if self.published else None


def apply_delivery_event(state: DeliveryState, event: Event) -> DeliveryState:
    state = _apply_event_data(state, event)
    return replace(state, since={name: state.since.get(name, event.ts) for name in _list_conditions(state)})


def _apply_event_data(state: DeliveryState, event: Event) -> DeliveryState:
    match data := event.data:
        case PublishRequest():
            return replace(state, pending_request=data, pushed=(*state.pushed, data.candidate))
        case CommitInherited():
            return replace(state, inherited=(*state.inherited, data.commit))
        case Published():
            return _apply_published(state, data, event.ts)
        case PullRequestState(exact=True, merge_commit=str(commit)) if state.published:
            merged = state.merged | {state.published.request.candidate: commit}
            return replace(state, pull_request=data, denied=None, merged=merged)
        case PullRequestState():
            return replace(state, pull_request=data, denied=None)
        case AccessDenied():
            return replace(state, denied=data.message)
        case MergeRequested():
            return replace(state, merge=data)
        case MergeChecked():
            return replace(state, merge_checks=(*state.merge_checks, data))
        case MergeHold():
            return replace(state, hold=data)
        case FixStarted():
            return replace(state, fixes=(*state.fixes, data))
        case DeliveryConcluded():
            return replace(state, concluded=True)
    return state


def _apply_published(state: DeliveryState, published: Published, timestamp: str) -> DeliveryState:
    """Reset the fields that describe the previously published candidate."""
    is_same_pull_request = state.published is not None and state.published.url == published.url
    merged = {
        candidate: commit for candidate, commit in state.merged.items() if candidate != published.request.candidate
    }
    return DeliveryState(
        pushed=state.pushed,
        inherited=state.inherited,
        published=published,
        published_at=timestamp,
        fixes=state.fixes if is_same_pull_request else (),
        merged=merged,
    )


def _list_conditions(state: DeliveryState) -> list[str]:
    """Return the names of the conditions that are currently true."""
    conditions = {"no-permission": bool(state.denied or (state.merge and state.merge.denied))}
    pull = state.pull_request
    if pull and state.published:
        # GitHub resets `mergeable` to UNKNOWN whenever the target moves.
        is_conflict_unresolved = pull.mergeable == "UNKNOWN" and "conflict" in state.since
        conditions |= {
            "ended": pull.state != "OPEN",
            "other-commits": pull.head not in state.pushed,
            "other-target": pull.base != state.published.request.remote_target,
            "draft": pull.draft,
            "conflict": pull.mergeable == "CONFLICTING" or is_conflict_unresolved,
        }
    return [name for name, is_true in conditions.items() if is_true]

"""Fetches a pull request's state, merges it under `autoMerge`, and records a merge as the final decision."""

from contextlib import suppress
from pathlib import Path

from anyio.to_thread import run_sync
from msgspec.structs import replace

from buildbeat.backlog.storage import read_backlog
from buildbeat.common.errors import Refused
from buildbeat.config.loop import LoopConfig
from buildbeat.delivery import remote
from buildbeat.delivery.authorization import authorize_publishing
from buildbeat.delivery.github import ci, description
from buildbeat.delivery.github.client import GitHub, PermissionDenied, PullRequestDetails
from buildbeat.delivery.merge_hold import find_check_hold, find_flag_hold
from buildbeat.delivery.network import RemoteFailed
from buildbeat.delivery.options import ReconcileOptions
from buildbeat.git.merge.patches import compute_patch_ids, filter_same_location
from buildbeat.git.repository import list_changed_paths, resolve_commit
from buildbeat.kernel.delivery_events import (
    MERGE_TRANSITION,
    AccessDenied,
    DeliveryConcluded,
    MergeHold,
    MergeRequested,
    Published,
    PublishRequest,
    PullRequestState,
)
from buildbeat.kernel.delivery_status import DeliveryRun
from buildbeat.kernel.run.approval import get_termination
from buildbeat.kernel.scope import format_list, matches_path
from buildbeat.runner.decisions import approval
from buildbeat.runner.hooks import RunHooks
from buildbeat.runner.session import Session, open_run
from buildbeat.runner.termination import terminate_run
from buildbeat.runner.user import User
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.delivery_ledger import DeliveryLedger
from buildbeat.store.runs.scheduled_runs import list_scheduled_runs
from buildbeat.store.works.work import read_decisions, record_decision

#: A change to these paths could be the reason why the checks pass.
_ALWAYS_MANUAL_PATHS = (".github",)
_MANUAL_MERGE_TAG = "manual-merge"


def refresh_pull_request(ledger: DeliveryLedger, published: Published) -> None:
    """Fetch the pull request's state, and record it if it has changed."""
    try:
        pull = _fetch_pull_state(ledger.repo, published)
    except PermissionDenied as error:
        if not ledger.delivery_state.denied:
            ledger.append_event(published.request.run, AccessDenied(str(error)))
        raise
    if pull != ledger.delivery_state.pull_request or ledger.delivery_state.denied:
        ledger.append_event(published.request.run, pull)


def get_manual_merge_reason(repo: Repo, work: str, request: PublishRequest, config: LoopConfig) -> str | None:
    if reason := _check_manual_merge_tag(repo, work, request.run, config.backlog):
        return reason
    patterns = (*_ALWAYS_MANUAL_PATHS, *config.delivery.manual_paths)
    changed_paths = list_changed_paths(repo.root, request.base, request.candidate)
    manual_paths = [path for path in changed_paths if matches_path(patterns, path)]
    return f"it changes {format_list(manual_paths, 5)}" if manual_paths else None


async def merge_pull_request(
    ledger: DeliveryLedger,
    published: Published,
    options: ReconcileOptions,
    run_hooks: RunHooks | None,
    *,
    is_allowed: bool,
) -> None:
    """Merge if `is_allowed` and there is no hold. Otherwise check the merge only if `options` request it."""
    request = published.request
    async with authorize_publishing(ledger.repo, ledger.work, request.run, run_hooks) as authorization:
        if authorization.candidate != request.candidate:
            raise Refused(f"the candidate of {request.run} differs from that of the pull request")
        session = authorization.session
        hold = find_flag_hold(session) if is_allowed else None
        if options.requests_check or (is_allowed and not hold):
            hold = await find_check_hold(ledger, request, session, retry_failures=options.recheck) or hold
        hold_event = hold or MergeHold()
        if hold_event != ledger.delivery_state.hold:
            await run_sync(ledger.append_event, request.run, hold_event)
        if hold or not is_allowed:
            return
        await run_sync(_request_squash_merge, ledger, published)
    await run_sync(refresh_pull_request, ledger, published)


async def record_merge_decision(ledger: DeliveryLedger, published: Published, run: DeliveryRun | None) -> None:
    """Record a merge of exactly the candidate as the approval. A Run that has already ended is not changed."""
    repo = ledger.repo
    request = published.request
    pull = ledger.delivery_state.pull_request
    assert pull and pull.exact
    user = User(pull.merged_by or "unknown", "pull-request")
    is_decided = run is not None and run.status in ("SUCCEEDED", "CANCELLED", "FAILED")
    if run and run.status == "WAITING_HUMAN":
        merge = ledger.delivery_state.merge
        is_auto_merge = merge is not None and not merge.refusal
        reason = f"merged {published.url} by autoMerge" if is_auto_merge else f"merged {published.url}"
        async with open_run(repo, run.id) as session:
            is_decided = await _approve_run(session, request, user, reason)
    if not is_decided:
        subject: dict[str, object] = {"candidate": request.candidate, "url": published.url}
        if all(decision.subject != subject for decision in read_decisions(repo, ledger.work)):
            record_decision(repo, ledger.work, "approved", MERGE_TRANSITION, subject, user.name, user.via)
    ledger.append_event(request.run, DeliveryConcluded())


def _check_manual_merge_tag(repo: Repo, work: str, run_id: str, backlog_path: Path) -> str | None:
    """Return a reason if the card has the tag or cannot be read: its row is invalid, or is on another branch."""
    cards = read_backlog(repo, backlog_path).cards if backlog_path.exists() else []
    if work_cards := [card for card in cards if card.id.upper() == work.upper()]:
        is_tagged = any(tag.partition(":")[0] == _MANUAL_MERGE_TAG for card in work_cards for tag in card.tags)
        return f"its card is tagged {_MANUAL_MERGE_TAG}" if is_tagged else None
    lines = backlog_path.read_text("utf-8").lower().splitlines() if backlog_path.exists() else []
    if run_id in list_scheduled_runs(repo) or any(_MANUAL_MERGE_TAG in line and work.lower() in line for line in lines):
        relative_path = repo.get_relative_path(backlog_path)
        return f"its card cannot be read in {relative_path}, and may be tagged {_MANUAL_MERGE_TAG}"
    return None


async def _approve_run(session: Session, request: PublishRequest, user: User, reason: str) -> bool:
    """Approve the final request if it is for the merged candidate. Return whether the Run has ended."""
    state = session.state
    # A decision is still pending if a process was killed between recording and applying it.
    termination = get_termination(state.pending_decision) if state.pending_decision else None
    if termination:
        await terminate_run(session, termination.status, termination.reason)
    elif state.request and state.request.is_final and state.request.subject.candidate == request.candidate:
        decision = approval.create_decision(state, state.request, user)
        await approval.record_decision(session, user, replace(decision, reason=reason))
    return session.state.terminal is not None


def _request_squash_merge(ledger: DeliveryLedger, published: Published) -> None:
    """Pass an explicit commit message, because GitHub's default would repeat the workers' commit messages."""
    request = published.request
    event = MergeRequested()
    if ledger.delivery_state.merge is None:
        ledger.append_event(request.run, event)
    subject = f"{description.format_title(ledger.repo, ledger.work, request.run)} (#{published.number})"
    body = f"Work: {ledger.work}\nRun: {request.run}\nCandidate: {request.candidate}"
    github = GitHub(ledger.repo.root, request.repository)
    try:
        github.merge_with_squash(published.number, request.candidate, subject, body)
    except RemoteFailed as error:
        event = MergeRequested(str(error), isinstance(error, PermissionDenied))
    if event != ledger.delivery_state.merge:
        ledger.append_event(request.run, event)


def _fetch_pull_state(repo: Repo, published: Published) -> PullRequestState:
    request = published.request
    github = GitHub(repo.root, request.repository)
    details = github.fetch_pull_request(published.number)
    pull = PullRequestState(details.state, details.head_ref_oid, details.base_ref_name)
    if details.state == "MERGED":
        return _add_merge_details(repo, request, details, pull)
    if details.state != "OPEN":
        return pull
    return replace(
        pull,
        draft=details.is_draft,
        mergeable=details.mergeable,
        merge_state=details.merge_state_status,
        changes_requested=details.review_decision == "CHANGES_REQUESTED",
        checks=ci.summarize_checks(ci.fetch_checks(github, request.candidate)),
    )


def _add_merge_details(
    repo: Repo, request: PublishRequest, details: PullRequestDetails, pull: PullRequestState
) -> PullRequestState:
    if details.merge_commit is None:
        raise RemoteFailed("GitHub has not reported the merge commit yet")
    merge_commit = details.merge_commit.oid
    is_exact = pull.base == request.remote_target
    if pull.head == request.candidate:
        with suppress(RemoteFailed):  # the merge is the decision even if this clone cannot fetch it yet
            remote.fetch_branch(repo.root, request.remote, request.remote_target)
    elif is_exact:
        remote.fetch_branch(repo.root, request.remote, request.remote_target)
        is_exact = _has_candidate_patch(repo, request, merge_commit)
    merged_by = details.merged_by.login if details.merged_by else None
    return replace(pull, merge_commit=merge_commit, merged_by=merged_by, exact=is_exact)


def _has_candidate_patch(repo: Repo, request: PublishRequest, merge_commit: str) -> bool:
    """Return whether `merge_commit` applies only the candidate's patch, as it does after GitHub's "Update branch"."""
    parent = resolve_commit(repo.root, f"{merge_commit}^")
    if not parent or not resolve_commit(repo.root, request.candidate):
        return False
    ranges = ((request.base, request.candidate), (parent, merge_commit))
    has_same_patch_id = len(set(compute_patch_ids(repo.root, ranges).values())) == 1
    return has_same_patch_id and ranges in filter_same_location(repo.root, [ranges])

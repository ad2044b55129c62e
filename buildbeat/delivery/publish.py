"""Pushes a verified candidate, and creates or updates its Work's pull request. Every step is idempotent."""

import re

from anyio.to_thread import run_sync

from buildbeat.common.errors import Hint, Refused, create_hint
from buildbeat.delivery import merging, remote
from buildbeat.delivery.authorization import PublishAuthorization, authorize_publishing, lock_delivery_ledger
from buildbeat.delivery.github import description
from buildbeat.delivery.github.client import GitHub
from buildbeat.git.repository import get_default_branch, is_ancestor, read_patch
from buildbeat.kernel.delivery_events import CommitInherited, Published, PublishRequest
from buildbeat.kernel.run import hints
from buildbeat.queries.deliveries import suggest_verification
from buildbeat.runner.session import open_run
from buildbeat.runner.termination import terminate_run
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.delivery_ledger import DeliveryLedger
from buildbeat.store.runs.history import list_runs
from buildbeat.store.runs.merges import MergeClaim, find_merges

#: A fix-forward merge labels both sides with a commit id, which distinguishes its markers from intended content.
_CONFLICT_MARKER = rb"(?m)^\+(?:<{7,}|>{7,}) [0-9a-f]{40}"


async def deliver_run(repo: Repo, work: str, run_id: str) -> Published:
    with lock_delivery_ledger(repo, work) as ledger:
        return await publish_candidate(ledger, run_id)


async def publish_candidate(ledger: DeliveryLedger, run_id: str) -> Published:
    async with authorize_publishing(ledger.repo, ledger.work, run_id) as authorization:
        published = await run_sync(_publish_authorized, ledger, run_id, authorization)
    await supersede_fixed_runs(ledger)
    return published


async def supersede_fixed_runs(ledger: DeliveryLedger) -> None:
    """End the Runs that a published fix-forward Run replaces. They stay open until then, since they can be merged."""
    delivery_state = ledger.delivery_state
    if not delivery_state.published:
        return
    published_id = delivery_state.published.request.run
    if all(fix.run != published_id for fix in delivery_state.fixes):
        return
    runs = [run for run in await run_sync(list_runs, ledger.repo) if run.work == ledger.work]
    published_index = next((index for index, run in enumerate(runs) if run.id == published_id), 0)
    for run in runs[:published_index]:
        if run.waiting and run.candidate in delivery_state.pushed:
            async with open_run(ledger.repo, run.id) as session:
                await terminate_run(session, "SUPERSEDED", f"superseded by {published_id}")


def _publish_authorized(ledger: DeliveryLedger, run_id: str, authorization: PublishAuthorization) -> Published:
    repo = ledger.repo
    request = _create_request(ledger, run_id, authorization)
    github = GitHub(repo.root, request.repository)
    open_pull = github.find_pull_request(request.branch)
    if not open_pull:
        _require_previous_merge_recorded(ledger, request)
    _require_publishable(ledger, request, authorization)
    if open_pull and open_pull.base_ref_name != request.remote_target:
        raise Refused(
            f"the open pull request {open_pull.url} targets {open_pull.base_ref_name}, not {request.remote_target}",
            Hint(("gh", "pr", "close", open_pull.url), "close it, then deliver again"),
        )
    tip = _fetch_replaceable_tip(ledger, request, authorization)
    published = Published(request, open_pull.number, open_pull.url) if open_pull else None
    is_recorded = ledger.delivery_state.published == published and ledger.delivery_state.state == "OPEN"
    if published and is_recorded and tip == request.candidate:
        return published
    if ledger.delivery_state.pending_request != request:
        ledger.append_event(run_id, request)
    if tip != request.candidate:
        remote.push_candidate(repo.root, request, tip)
    body = description.format_body(repo, run_id)
    if published:
        github.update_body(published.number, body)
    else:
        number, url = github.create_pull_request(request, description.format_title(repo, ledger.work, run_id), body)
        published = Published(request, number, url)
    ledger.append_event(run_id, published)
    return published


def _create_request(ledger: DeliveryLedger, run_id: str, authorization: PublishAuthorization) -> PublishRequest:
    root = ledger.repo.root
    target = authorization.target or get_default_branch(root)
    if not target:
        raise Refused(f"cannot create a pull request: {run_id} has no target branch")
    remote_name, remote_target = remote.resolve_destination(root, authorization.settings, target)
    return PublishRequest(
        run=run_id,
        candidate=authorization.candidate,
        base=authorization.base,
        target=target,
        remote_target=remote_target,
        remote=remote_name,
        branch=f"buildbeat/{ledger.work}",
        repository=remote.resolve_repository(root, authorization.settings, remote_name),
    )


def _require_previous_merge_recorded(ledger: DeliveryLedger, request: PublishRequest) -> None:
    """A new pull request replaces the previous one in the delivery state, so its merge must be recorded first."""
    previous = ledger.delivery_state.published
    if not previous or previous.request.repository != request.repository:
        return
    if ledger.delivery_state.state != "MERGED":
        merging.refresh_pull_request(ledger, previous)
    pull = ledger.delivery_state.pull_request
    if pull and pull.exact and not ledger.delivery_state.concluded:
        raise Refused(f"{previous.url} has been merged", create_hint("reconcile", why="record the merge"))


def _fetch_replaceable_tip(ledger: DeliveryLedger, request: PublishRequest, authorization: PublishAuthorization) -> str:
    """Return the tip of the remote branch. Raise `Refused` if a push would discard another user's commits."""
    root = ledger.repo.root
    tip = remote.fetch_branch_tip(root, request)
    if not tip:
        return tip
    is_external_tip = tip not in ledger.delivery_state.pushed
    if is_external_tip:
        external_commits = [tip]
    else:
        external_commits = [commit for commit in ledger.delivery_state.inherited if is_ancestor(root, commit, tip)]
    if not all(is_ancestor(root, commit, request.candidate) for commit in external_commits):
        raise Refused(
            f"cannot overwrite {request.branch} on {request.remote}: it has commits that buildbeat did not push",
            *suggest_verification(
                ledger.work, request, request.branch, tip, authorization.is_waiting, authorization.config_path
            ),
            Hint(("git", "push", request.remote, "--delete", request.branch), "or delete the branch to discard them"),
        )
    if is_external_tip:
        ledger.append_event(request.run, CommitInherited(tip))
    return tip


def _require_publishable(ledger: DeliveryLedger, request: PublishRequest, authorization: PublishAuthorization) -> None:
    repo = ledger.repo
    remote_target = f"{request.remote}/{request.remote_target}"
    if re.search(_CONFLICT_MARKER, read_patch(repo.root, request.base, request.candidate)):
        if authorization.is_waiting:
            instruction = "Resolve the remaining conflict markers."
            hint = create_hint("revise", "--run", request.run, instruction, why="have the fixer resolve them")
        else:
            hint = hints.suggest_new_start(ledger.work, authorization.config_path)
        raise Refused(f"the candidate of {request.run} contains conflict markers", hint)
    target_tip = remote.fetch_branch(repo.root, request.remote, request.remote_target)
    merge_commit = ledger.delivery_state.merged.get(request.candidate, "")
    claims = (MergeClaim(remote_target, request.base, commit) for commit in (request.candidate, merge_commit))
    if find_merges(repo, claims):
        hint = create_hint("reconcile", why="record the merge")
        raise Refused(f"the candidate of {request.run} is already merged into {remote_target}", hint)
    if not is_ancestor(repo.root, request.base, target_tip):
        refspec = f"{request.base[:12]}:refs/heads/{request.remote_target}"
        raise Refused(
            f"{request.run} is based on commits that are not on {remote_target}; the pull request would include them",
            Hint(("git", "push", request.remote, refspec), "push those commits first"),
        )

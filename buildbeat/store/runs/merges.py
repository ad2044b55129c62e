"""Determines which Works are delivered. Results are cached until a change to the target branch could affect them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from buildbeat.git.merge.detection import (
    MergePoint,
    MergeSearch,
    filter_existing_commits,
    filter_valid_results,
    read_first_parents,
    search_merges,
)
from buildbeat.git.merge.patches import CommitRange
from buildbeat.git.merge.target_branches import MergeTargets
from buildbeat.kernel.delivery_events import DeliveryState
from buildbeat.store.cache import load_cache, save_cache
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.delivery_ledger import read_delivery_states
from buildbeat.store.runs.summary import RunSummary

_CACHE_NAME = "merges-2"


class MergeClaim(Struct, frozen=True, cache_hash=True, gc=False):
    """A claim that the change from `base` to `commit` is on `target`. `MergeTargets` resolves a target of None."""

    target: str | None
    base: str
    commit: str


class Merge(Struct, frozen=True):
    target: str
    merge_point: MergePoint


class Delivery(Struct, frozen=True):
    run: str
    candidate: str
    merge: Merge

    @property
    def reverts(self) -> tuple[str, ...]:
        return self.merge.merge_point.reverts


class _BranchSearches(Struct, array_like=True):
    tips: tuple[str, ...]
    searches: dict[CommitRange, MergeSearch]


class _DeliveryCandidate(Struct, frozen=True, gc=False):
    created_at: str
    work: str
    run: str
    claim: MergeClaim
    #: The candidate is approved or in a pull request, so an earlier candidate's merge no longer delivers the Work.
    is_authoritative: bool


def exclude_reverted(deliveries: Mapping[str, Delivery]) -> dict[str, Delivery]:
    return {work: delivery for work, delivery in deliveries.items() if not delivery.reverts}


def find_deliveries(repo: Repo, runs: Sequence[RunSummary]) -> dict[str, Delivery]:
    """Return the delivered and the reverted Works among those of `runs` and those that only a pull request records.

    A Work is delivered once a candidate of any of its Runs is merged, until a later, unmerged candidate is approved
    or published. A candidate is merged if the target has its content, or the commit that GitHub created from it.
    """
    states = read_delivery_states(repo)
    candidates = sorted(_iter_candidates(repo, runs, states), key=attrgetter("created_at"))
    merges = _find_merges(repo, (candidate.claim for candidate in candidates), follow_target=True)
    unmatched = [candidate for candidate in candidates if candidate.work in states and candidate.claim not in merges]
    merges |= _find_pull_request_merges(repo, unmatched, states)
    deliveries = {}
    for candidate in candidates:
        if merge := merges.get(candidate.claim):
            deliveries[candidate.work] = Delivery(candidate.run, candidate.claim.commit, merge)
        elif candidate.is_authoritative:
            deliveries.pop(candidate.work, None)
    return deliveries


def _iter_candidates(
    repo: Repo, runs: Sequence[RunSummary], states: Mapping[str, DeliveryState]
) -> Iterator[_DeliveryCandidate]:
    requests = {
        work: state.published.request for work, state in states.items() if state.published and state.state != "CLOSED"
    }
    for run in runs:
        if run.base and run.candidate and run.status != "DAMAGED":
            is_published = run.work in requests and requests[run.work].candidate == run.candidate
            if is_published:
                del requests[run.work]
            is_authoritative = run.status == "SUCCEEDED" or (is_published and run.status != "SUPERSEDED")
            claim = MergeClaim(run.target, run.base, run.candidate)
            yield _DeliveryCandidate(run.created_at, run.work, run.id, claim, is_authoritative)
    # The Run of a remaining request has a newer candidate, or exists only in another clone.
    creation_times = {run.id: run.created_at for run in runs}
    for work, request in requests.items():
        if request.run in creation_times or not (
            repo.get_ledger_path(request.run).exists() or repo.get_run_record_path(work, request.run).exists()
        ):
            created_at = creation_times.get(request.run, states[work].published_at)
            claim = MergeClaim(request.target, request.base, request.candidate)
            yield _DeliveryCandidate(created_at, work, request.run, claim, is_authoritative=False)


def _find_pull_request_merges(
    repo: Repo, candidates: Sequence[_DeliveryCandidate], states: Mapping[str, DeliveryState]
) -> dict[MergeClaim, Merge]:
    """Return the merges whose commit GitHub reported and the target contains, even if it differs in content."""
    merge_commits = {
        candidate: commit
        for candidate in candidates
        if (commit := states[candidate.work].merged.get(candidate.claim.commit))
    }
    # Since the Run's base the target has also gained other commits, whose reverts are irrelevant.
    parents = read_first_parents(repo.root, merge_commits.values()) if merge_commits else {}
    queries = []
    for candidate, commit in merge_commits.items():
        published = states[candidate.work].published
        if published and commit in parents:
            request = published.request
            target = candidate.claim.target or request.target
            for branch in (f"{request.remote}/{request.remote_target}", target):
                queries.append((MergeClaim(branch, parents[commit], commit), candidate.claim, target))
    merges = _find_merges(repo, (claim for claim, _, _ in queries))
    return {
        original_claim: Merge(target, replace(merges[claim].merge_point, how="pull-request"))
        for claim, original_claim, target in queries
        if claim in merges
    }


def find_merges(repo: Repo, claims: Iterable[MergeClaim]) -> dict[MergeClaim, Merge]:
    """Return the merge of each of `claims` that is true, not reverted, and about commits and a branch in this clone."""
    return {claim: merge for claim, merge in _find_merges(repo, claims).items() if not merge.merge_point.reverts}


def _find_merges(repo: Repo, claims: Iterable[MergeClaim], *, follow_target: bool = False) -> dict[MergeClaim, Merge]:
    """Return the merges of `claims`, even reverted ones. `follow_target` also searches equivalent branches."""
    unique_claims = set(claims)
    if not unique_claims:
        return {}
    targets = {claim.target for claim in unique_claims}
    merge_targets = MergeTargets(repo.root, targets)
    branches_by_target = {
        target: [target] if target and not follow_target else merge_targets.list_branches(target) for target in targets
    }
    claims_by_branch = defaultdict(list)
    for claim in unique_claims:
        for branch in branches_by_target[claim.target]:
            claims_by_branch[branch].append(claim)
    cache = load_cache(repo, _CACHE_NAME, dict[str, _BranchSearches]) or {}
    merge_points: dict[str, dict[MergeClaim, MergePoint]] = {}
    updated_cache = {}
    for branch, branch_claims in claims_by_branch.items():
        if tips := merge_targets.get_tips(branch):
            searches = _refresh_searches(repo, cache.get(branch), tips)
            updated_cache[branch], merge_points[branch] = _find_merge_points(repo, searches, branch_claims)
    if any(searches is not cache.get(branch) for branch, searches in updated_cache.items()):
        save_cache(repo, _CACHE_NAME, cache | updated_cache)
    return {
        claim: Merge(branch, merge_points[branch][claim])
        for claim in unique_claims
        for branch in reversed(branches_by_target[claim.target])
        if claim in merge_points.get(branch, ())
    }


def _refresh_searches(repo: Repo, cached: _BranchSearches | None, tips: tuple[str, ...]) -> _BranchSearches:
    """Return the searches in `cached` that are valid for `tips`."""
    if cached and cached.tips == tips:
        return cached
    return _BranchSearches(tips, filter_valid_results(repo.root, cached.tips, tips, cached.searches) if cached else {})


def _find_merge_points(
    repo: Repo, cached: _BranchSearches, claims: Sequence[MergeClaim]
) -> tuple[_BranchSearches, dict[MergeClaim, MergePoint]]:
    """Return `cached` extended with any new searches, and the merge point of each of `claims` that has one."""
    ranges = {}
    for claim in claims:
        search = cached.searches.get((claim.base, claim.commit))
        # A cached negative result is valid whether or not the commits still exist.
        if search is None or search.merge_point:
            ranges[claim] = claim.base, claim.commit
    existing_commits = filter_existing_commits(repo.root, {commit for key in ranges.values() for commit in key})
    ranges = {claim: key for claim, key in ranges.items() if existing_commits.issuperset(key)}
    if new_ranges := {key for key in ranges.values() if key not in cached.searches}:
        cached = _BranchSearches(cached.tips, cached.searches | search_merges(repo.root, cached.tips, new_ranges))
    return cached, {claim: point for claim, key in ranges.items() if (point := cached.searches[key].merge_point)}

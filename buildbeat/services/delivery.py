"""Publishes candidates as pull requests, and reconciles them with GitHub."""

from collections.abc import Mapping

from msgspec import Struct

from buildbeat.common.errors import Refused, create_hint
from buildbeat.delivery.options import ReconcileOptions
from buildbeat.delivery.pending import ReconcileResult, list_pending_works
from buildbeat.queries.deliveries import DeliveryView, build_delivery_view, read_delivery_facts
from buildbeat.queries.selection import select_run
from buildbeat.services.context import RequestContext
from buildbeat.store.layout import Repo
from buildbeat.store.runs.history import list_runs
from buildbeat.store.runs.summary import RunSummary
from buildbeat.store.works.work import require_work

_MAX_SUGGESTED_RUNS = 10


class PublishedCandidate(Struct, frozen=True, kw_only=True, rename="camel"):
    work: str
    run: str
    candidate: str
    branch: str
    pull_request: int
    url: str


class DeliveryReport(Struct, frozen=True, kw_only=True):
    deliveries: list[DeliveryView]
    #: Whether a delivery has an open pull request that `reconcile_deliveries` would query.
    has_pending: bool
    #: What `reconcile_deliveries` did, by Work id.
    results: Mapping[str, ReconcileResult] = {}


async def deliver_run(context: RequestContext, run_id: str | None, *, work_id: str | None = None) -> PublishedCandidate:
    """Push the candidate, and open or update its pull request. None selects the only mergeable, unmerged Run."""
    from anyio.to_thread import run_sync

    from buildbeat.delivery import publish

    run = await run_sync(_select_deliverable_run, context.repository, run_id, work_id)
    published = await publish.deliver_run(context.repository, run.work, run.id)
    request = published.request
    return PublishedCandidate(
        work=run.work,
        run=request.run,
        candidate=request.candidate,
        branch=request.branch,
        pull_request=published.number,
        url=published.url,
    )


def list_deliveries(context: RequestContext, *, work_id: str | None = None) -> DeliveryReport:
    """Return the recorded status of each delivery, without querying GitHub."""
    repository = context.repository
    facts_by_work = read_delivery_facts(repository)
    if work_id is not None and work_id not in facts_by_work:
        require_work(repository, work_id)
    views = (
        build_delivery_view(repository, work, facts) for work, facts in facts_by_work.items() if work_id in (None, work)
    )
    return DeliveryReport(
        deliveries=[view for view in views if view], has_pending=bool(list_pending_works(facts_by_work, work_id))
    )


async def reconcile_deliveries(
    context: RequestContext, *, work_id: str | None = None, fix: bool = False, recheck: bool = False
) -> DeliveryReport:
    """Query GitHub for each open pull request, act on its state, and return the new status of each delivery."""
    from anyio.to_thread import run_sync
    from msgspec.structs import replace

    from buildbeat.delivery.reconcile import reconcile_works
    from buildbeat.services.hooks import create_run_hooks

    report = await run_sync(lambda: list_deliveries(context, work_id=work_id))
    if not report.has_pending:
        return report
    run_hooks = create_run_hooks(context, is_decision=True)
    results = await reconcile_works(context.repository, run_hooks, work=work_id, options=ReconcileOptions(fix, recheck))
    report = await run_sync(lambda: list_deliveries(context, work_id=work_id))
    return replace(report, results=results)


def _select_deliverable_run(repository: Repo, run_id: str | None, work_id: str | None) -> RunSummary:
    if run_id is None:
        ready_ids = _list_deliverable_run_ids(repository, work_id)
        if len(ready_ids) > 1:
            hints = [create_hint("deliver", "--run", ready_id) for ready_id in ready_ids[-_MAX_SUGGESTED_RUNS:]]
            raise Refused(f"{len(ready_ids)} Runs are ready; select one with --run", *hints)
        run_id = ready_ids[0] if ready_ids else select_run(repository, None, is_decision=False, work=work_id)
    for run in list_runs(repository):
        if run.id == run_id and work_id in (None, run.work):
            return run
    scope = f" of {work_id}" if work_id else ""
    raise Refused(f"there is no Run {run_id}{scope}", create_hint("overview", why="list the Works and their Runs"))


def _list_deliverable_run_ids(repository: Repo, work_id: str | None) -> list[str]:
    run_ids = []
    for work, facts in read_delivery_facts(repository).items():
        run = facts.mergeable_run
        if run is None or work_id not in (None, work) or facts.is_reverted:
            continue
        if not (facts.merged and facts.merged.run == run.id):
            run_ids.append(run.id)
    return run_ids

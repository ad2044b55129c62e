"""The Python API, for asyncio and trio. Each function calls the same service as its command. See docs/api.md.

A refused request raises BuildbeatError. A Run that fails or waits for a decision is a result, not an error.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from anyio.to_thread import run_sync
from msgspec.structs import replace

from buildbeat.common.errors import BadInput, BuildbeatError
from buildbeat.queries.run_view import RunView
from buildbeat.services import (
    backlog,
    cleanup,
    delivery,
    diagnostics,
    ledgers,
    loop,
    monitoring,
    observe,
    pool,
    reports,
    runs,
    works,
)
from buildbeat.services.context import RequestContext, create_context
from buildbeat.services.review import review_commits
from buildbeat.services.start import start_run

if TYPE_CHECKING:
    from buildbeat.backlog.snapshot import CardView
    from buildbeat.cleanup.plan import CleanupItem
    from buildbeat.config.profiles import Profile
    from buildbeat.diagnostics.check import Diagnostic
    from buildbeat.kernel.findings import Adjudication
    from buildbeat.observe.cycle import CycleReport
    from buildbeat.observe.drafts.triage import TriageResult
    from buildbeat.observe.events import Action
    from buildbeat.observe.status import ObserveView
    from buildbeat.pool.dispatch import Route
    from buildbeat.queries.findings import FindingStatus
    from buildbeat.reporting.audit import Audit
    from buildbeat.reporting.comparison import Comparison
    from buildbeat.reporting.inbox import Inbox
    from buildbeat.reporting.metrics import Metrics
    from buildbeat.reporting.overview import WorkView
    from buildbeat.scheduler.options import LoopSummary
    from buildbeat.scheduler.status import LoopView

__all__ = [
    "BuildbeatError",
    "RunView",
    "accept",
    "add_card",
    "adjudicate_finding",
    "approve",
    "close_work",
    "collect_garbage",
    "compare_runs",
    "deliver_run",
    "diagnose_project",
    "get_inbox",
    "get_loop_status",
    "get_metrics",
    "get_observe_status",
    "get_overview",
    "get_pool_status",
    "get_step_assignment",
    "hold_card",
    "list_cards",
    "list_events",
    "list_findings",
    "pause_loop",
    "preview_route",
    "preview_selection",
    "read",
    "reconcile_deliveries",
    "reject",
    "release_card",
    "repair_ledger",
    "resume",
    "resume_loop",
    "review",
    "revise",
    "run_audit",
    "run_loop",
    "run_probes",
    "start",
    "stop",
    "submit_step",
    "triage_draft",
    "write_report",
]

AnyPath = str | PathLike[str]
P = ParamSpec("P")
T = TypeVar("T")


async def start(
    repo: AnyPath,
    goal: str | None = None,
    *,
    work: str | None = None,
    config: AnyPath | None = None,
    plan_first: bool = False,
    profile: Profile | None = None,
    attempt_new: bool = False,
    wait: bool = False,
    by: str | None = None,
) -> RunView:
    """Execute a new Run until it stops. Cancellation terminates its workers and leaves it for `resume`."""
    context = await _create_context(repo, by)
    result = await start_run(
        context,
        goal,
        work_id=work,
        config_path=_to_path(config),
        plan_first=plan_first,
        profile=profile,
        attempt_new=attempt_new,
        wait=wait,
    )
    return result.view


async def review(
    repo: AnyPath,
    revision: str | None = None,
    *,
    base: str | None = None,
    fix: bool = False,
    work: str | None = None,
    config: AnyPath | None = None,
    wait: bool = False,
    by: str | None = None,
) -> RunView:
    """Verify and review the existing commits from `base` to `revision`."""
    context = await _create_context(repo, by)
    result = await review_commits(
        context, revision, base=base, fix=fix, work_id=work, config_path=_to_path(config), wait=wait
    )
    return result.view


async def resume(
    repo: AnyPath,
    run: str,
    *,
    adopt: str | None = None,
    merge_target: bool = False,
    config: AnyPath | None = None,
    wait: bool = False,
    by: str | None = None,
) -> RunView:
    """Continue an approved or interrupted Run. `adopt` names your own commit to use as its candidate.

    `merge_target` merges the target into the Run instead, and passes a conflict or a failed check to the fixer.
    """
    context = await _create_context(repo, by)
    result = await runs.resume_run(
        context,
        _require_id(run),
        config_path=_to_path(config),
        adopted_revision=adopt,
        merge_target=merge_target,
        wait=wait,
    )
    return result.view


async def read(repo: AnyPath, run: str) -> RunView:
    """Return the Run as `buildbeat status` shows it."""
    return await _call_in_thread(repo, None, monitoring.get_run_view, _require_id(run))


async def accept(repo: AnyPath, work: str, *artifacts: str, by: str | None = None) -> None:
    """Accept the current content of `artifacts`, which defaults to the plan."""
    await _call_in_thread(repo, by, works.accept_artifacts, _require_id(work), artifacts or ("plan",))


async def approve(
    repo: AnyPath,
    run: str,
    *,
    transition: str | None = None,
    candidate: str | None = None,
    with_credentials: bool = False,
    config: AnyPath | None = None,
    by: str | None = None,
) -> RunView:
    """Approve the pending request. A final approval ends the Run; after any other, call `resume`."""
    context = await _create_context(repo, by)
    result = await runs.approve_run(
        context,
        _require_id(run),
        config_path=_to_path(config),
        transition=transition,
        candidate=candidate,
        with_credentials=with_credentials,
    )
    return result.view


async def revise(
    repo: AnyPath,
    run: str,
    instructions: str,
    *,
    config: AnyPath | None = None,
    wait: bool = False,
    by: str | None = None,
) -> RunView:
    """Send `instructions` to the fixer, and continue the Run."""
    context = await _create_context(repo, by)
    result = await runs.revise_run(context, _require_id(run), instructions, config_path=_to_path(config), wait=wait)
    return result.view


async def reject(
    repo: AnyPath, run: str, *, transition: str | None = None, reason: str | None = None, by: str | None = None
) -> RunView:
    """Reject the pending request, which ends the Run."""
    result = await runs.reject_run(
        await _create_context(repo, by), _require_id(run), transition=transition, reason=reason
    )
    return result.view


async def stop(repo: AnyPath, run: str, *, reason: str | None = None, by: str | None = None) -> RunView:
    """End the Run, even while another task or process executes it."""
    result = await runs.stop_run(await _create_context(repo, by), _require_id(run), reason=reason)
    return result.view


async def list_findings(repo: AnyPath, work: str) -> list[FindingStatus]:
    listing = await _call_in_thread(repo, None, works.list_findings, _require_id(work))
    return listing.findings


async def adjudicate_finding(
    repo: AnyPath, work: str, fingerprint: str, action: Adjudication, *, note: str | None = None, by: str | None = None
) -> None:
    await _call_in_thread(repo, by, works.adjudicate_finding, _require_id(work), fingerprint, action, note=note)


async def close_work(
    repo: AnyPath, work: str, *, result: str = "", cancelled: bool = False, by: str | None = None
) -> None:
    await _call_in_thread(repo, by, works.close_work, _require_id(work), result, is_cancelled=cancelled)


async def get_inbox(repo: AnyPath) -> Inbox:
    return await _call_in_thread(repo, None, reports.get_inbox)


async def get_overview(repo: AnyPath, *, work: str | None = None) -> list[WorkView]:
    return await _call_in_thread(repo, None, reports.get_overview, work)


async def get_metrics(repo: AnyPath) -> Metrics:
    return await _call_in_thread(repo, None, reports.get_metrics)


async def compare_runs(repo: AnyPath, first: str, second: str) -> Comparison:
    return await _call_in_thread(repo, None, reports.compare_runs, first, second)


async def run_audit(repo: AnyPath, *, since: str | None = None) -> Audit:
    return await _call_in_thread(repo, None, reports.run_audit, since)


async def list_cards(repo: AnyPath, *, epic: str | None = None, config: AnyPath | None = None) -> list[CardView]:
    listing = await _call_in_thread(repo, None, backlog.list_cards, epic=epic, config_path=_to_path(config))
    return listing.cards


async def add_card(
    repo: AnyPath,
    title: str,
    *,
    kind: str = "US",
    card: str | None = None,
    epic: str | None = None,
    depends_on: Sequence[str] = (),
    config: AnyPath | None = None,
) -> str:
    """Return the id of the new card, which is `card` if that is given."""
    update = await _call_in_thread(
        repo,
        None,
        backlog.add_card,
        title,
        kind=kind,
        card_id=card,
        epic=epic,
        depends_on=_to_sequence(depends_on),
        config_path=_to_path(config),
    )
    return update.card_id


async def hold_card(repo: AnyPath, card: str, *, reason: str | None = None, config: AnyPath | None = None) -> None:
    await _call_in_thread(repo, None, backlog.hold_card, card, reason=reason, config_path=_to_path(config))


async def release_card(repo: AnyPath, card: str, *, config: AnyPath | None = None, by: str | None = None) -> None:
    await _call_in_thread(repo, by, backlog.release_card, card, config_path=_to_path(config))


async def run_loop(
    repo: AnyPath,
    *,
    cards: Sequence[str] | None = None,
    epic: str | None = None,
    jobs: int | None = None,
    max_cycles: int | None = None,
    duration_seconds: float | None = None,
    config: AnyPath | None = None,
    by: str | None = None,
) -> LoopSummary:
    """Run each ready card up to its merge decision. No Run starts after `duration_seconds`."""
    context = await _create_context(repo, by)
    return await loop.run_loop(
        context,
        card_ids=None if cards is None else _to_sequence(cards),
        epic=epic,
        jobs=jobs,
        max_cycles=max_cycles,
        duration_seconds=duration_seconds,
        config_path=_to_path(config),
    )


async def pause_loop(
    repo: AnyPath, *, reason: str | None = None, config: AnyPath | None = None, by: str | None = None
) -> LoopView:
    return await _call_in_thread(repo, by, loop.pause_loop, reason=reason, config_path=_to_path(config))


async def resume_loop(repo: AnyPath, *, config: AnyPath | None = None, by: str | None = None) -> LoopView:
    return await _call_in_thread(repo, by, loop.resume_loop, config_path=_to_path(config))


async def get_loop_status(repo: AnyPath, *, config: AnyPath | None = None) -> LoopView:
    return await _call_in_thread(repo, None, loop.get_loop_status, config_path=_to_path(config))


async def deliver_run(repo: AnyPath, run: str) -> delivery.PublishedCandidate:
    """Push the verified candidate, and open or update the pull request of its Work."""
    return await delivery.deliver_run(await _create_context(repo), _require_id(run))


async def reconcile_deliveries(
    repo: AnyPath, *, work: str | None = None, fix: bool = False, recheck: bool = False, offline: bool = False
) -> delivery.DeliveryReport:
    """Return the status of each delivery. Unless `offline`, first query GitHub for the open pull requests."""
    if offline:
        return await _call_in_thread(repo, None, delivery.list_deliveries, work_id=work)
    return await delivery.reconcile_deliveries(await _create_context(repo), work_id=work, fix=fix, recheck=recheck)


async def diagnose_project(
    repo: AnyPath,
    *,
    work: str | None = None,
    config: AnyPath | None = None,
    attempt_new: bool = False,
    baseline: bool = False,
) -> list[Diagnostic]:
    """Return the checks of `buildbeat doctor`."""
    context = await _create_context(repo)
    return await diagnostics.diagnose_project(
        context, work_id=work, config_path=_to_path(config), attempt_new=attempt_new, baseline=baseline
    )


async def collect_garbage(repo: AnyPath, *, apply: bool = False, force: bool = False) -> list[CleanupItem]:
    """Return the plan of `buildbeat gc`. With `apply`, apply it and return what was done."""
    if apply:
        return await cleanup.apply_cleanup(await _create_context(repo), force=force)
    return await _call_in_thread(repo, None, cleanup.plan_cleanup, force=force)


async def run_probes(repo: AnyPath, *, due: bool = False, config: AnyPath | None = None) -> CycleReport:
    context = await run_sync(observe.create_observe_context, Path(repo))
    result = await observe.run_probes(context, config_path=_to_path(config), due_only=due)
    return result.report


async def get_observe_status(repo: AnyPath, *, config: AnyPath | None = None) -> ObserveView:
    context = await run_sync(observe.create_observe_context, Path(repo))
    return await run_sync(partial(observe.get_observe_status, context, config_path=_to_path(config)))


async def triage_draft(
    repo: AnyPath, draft: str, action: Action, *, note: str | None = None, by: str | None = None
) -> TriageResult:
    context = await run_sync(observe.create_observe_context, Path(repo))
    return await observe.triage_draft(replace(context, user=by), draft, action, note=note)


async def get_step_assignment(repo: AnyPath, run: str, *, config: AnyPath | None = None) -> runs.Assignment:
    """Return the prompt and the input of the step that the Run is waiting for."""
    context = await _create_context(repo)
    return await runs.get_step_assignment(context, _require_id(run), config_path=_to_path(config))


async def submit_step(
    repo: AnyPath,
    run: str,
    *,
    verdict: str | None = None,
    config: AnyPath | None = None,
    wait: bool = False,
    by: str | None = None,
) -> RunView:
    """Submit a manually performed step, and continue the Run. `verdict` is a review's JSON text."""
    context = await _create_context(repo, by)
    content = None if verdict is None else verdict.encode()
    result = await runs.submit_step(context, _require_id(run), config_path=_to_path(config), verdict=content, wait=wait)
    return result.view


async def write_report(repo: AnyPath, output: AnyPath, *, run: str | None = None) -> None:
    """Write the page of `run` to the file `output`, or without `run` the archive to the directory `output`."""
    await _call_in_thread(repo, None, reports.write_report, Path(output), run)


async def preview_selection(
    repo: AnyPath, *, epic: str | None = None, jobs: int | None = None, config: AnyPath | None = None
) -> loop.SelectionPreview:
    return await _call_in_thread(repo, None, loop.preview_selection, epic=epic, jobs=jobs, config_path=_to_path(config))


async def get_pool_status(repo: AnyPath) -> pool.PoolStatus:
    return await _call_in_thread(repo, None, pool.get_pool_status)


async def preview_route(repo: AnyPath, *, work: str | None = None, config: AnyPath | None = None) -> Route:
    return await _call_in_thread(repo, None, pool.preview_route, work_id=work, config_path=_to_path(config))


async def list_events(repo: AnyPath, run: str) -> ledgers.EventListing:
    return await _call_in_thread(repo, None, ledgers.list_events, _require_id(run))


async def repair_ledger(repo: AnyPath, run: str, *, by: str | None = None) -> ledgers.LedgerRepair:
    """Back up a damaged ledger and truncate it to its valid events."""
    return await ledgers.repair_ledger(await _create_context(repo, by), _require_id(run))


async def _create_context(directory: AnyPath, user: str | None = None) -> RequestContext:
    return await run_sync(partial(create_context, Path(directory), user=user))


async def _call_in_thread(
    directory: AnyPath,
    user: str | None,
    service: Callable[Concatenate[RequestContext, P], T],
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> T:
    context = await _create_context(directory, user)
    return await run_sync(lambda: service(context, *args, **kwargs))


def _require_id(identifier: object) -> str:
    """A service reads None as the only open Run. An unset variable must not select that Run."""
    if not isinstance(identifier, str):
        raise BadInput(f"the id of a Run or Work must be a string, not {identifier!r}")
    return identifier


def _to_path(path: AnyPath | None) -> Path | None:
    return None if path is None else Path(path)


def _to_sequence(ids: Sequence[str]) -> Sequence[str]:
    """A single string is one id, not a sequence of characters."""
    return [ids] if isinstance(ids, str) else ids

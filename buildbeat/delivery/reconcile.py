"""Reconciles published Works with GitHub. Each action is selected from stored state, so a kill loses nothing."""

from anyio.to_thread import run_sync
from msgspec.structs import replace

from buildbeat.common.errors import BuildbeatError, Busy, Refused, create_hint
from buildbeat.config.loop import LoopConfig
from buildbeat.delivery import merging
from buildbeat.delivery.authorization import load_delivery_config, lock_delivery_ledger
from buildbeat.delivery.fix_forward import start_fix_forward
from buildbeat.delivery.network import RemoteFailed
from buildbeat.delivery.options import ReconcileOptions
from buildbeat.delivery.pending import ReconcileResult, list_pending_works
from buildbeat.delivery.publish import publish_candidate, supersede_fixed_runs
from buildbeat.kernel.delivery_events import Published
from buildbeat.kernel.delivery_status import (
    DeliveryFacts,
    ReconcileAction,
    find_run_to_publish,
    needs_refresh,
    select_next_action,
)
from buildbeat.queries.deliveries import build_delivery_facts, read_delivery_facts
from buildbeat.runner.hooks import RunHooks
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.delivery_ledger import DeliveryLedger
from buildbeat.store.ledger.run_ledger import read_ledger
from buildbeat.store.runs.history import list_runs
from buildbeat.store.runs.merges import find_deliveries


async def reconcile_works(
    repo: Repo,
    run_hooks: RunHooks | None = None,
    *,
    work: str | None = None,
    options: ReconcileOptions | None = None,
) -> dict[str, ReconcileResult]:
    """Return the result of each pending Work, by id. An error in one Work does not affect the others."""
    results = {}
    for work_id in list_pending_works(await run_sync(read_delivery_facts, repo), work):
        messages: list[str] = []
        try:
            with lock_delivery_ledger(repo, work_id) as ledger:
                await _reconcile_work(ledger, messages, run_hooks, options or ReconcileOptions())
            results[work_id] = ReconcileResult(messages)
        except RemoteFailed as error:
            results[work_id] = ReconcileResult(messages, waiting=str(error))
        except Busy as error:
            results[work_id] = ReconcileResult(messages, waiting=str(error), next=error.hints)
        except BuildbeatError as error:
            results[work_id] = ReconcileResult(messages, error=str(error), next=error.hints)
    return results


async def _reconcile_work(
    ledger: DeliveryLedger, messages: list[str], run_hooks: RunHooks | None, options: ReconcileOptions
) -> None:
    """Perform each kind of action at most once, appending to `messages` so that they survive a later error.

    No action is based on stale state: if the request to GitHub fails, this raises before the first one.
    """
    await supersede_fixed_runs(ledger)
    facts = await run_sync(_read_facts, ledger)
    if ledger.delivery_state.published and needs_refresh(facts):
        await run_sync(merging.refresh_pull_request, ledger, ledger.delivery_state.published)
    performed_actions: set[ReconcileAction] = set()
    while True:
        facts = await run_sync(_read_facts, ledger)
        action = select_next_action(facts)
        if not action or action in performed_actions:
            return
        performed_actions.add(action)
        published = ledger.delivery_state.published
        if action == "publish":
            messages.append(await _publish_run(ledger, facts))
        elif published and action == "conclude":
            await merging.record_merge_decision(ledger, published, facts.published_run)
        elif published and action == "merge":
            messages.extend(await _try_merge(ledger, published, facts, run_hooks, options))
        elif published:
            messages.extend(await _try_fix_forward(ledger, published, facts, run_hooks, options))


def _read_facts(ledger: DeliveryLedger) -> DeliveryFacts:
    runs = [run for run in list_runs(ledger.repo) if run.work == ledger.work]
    facts_by_work = build_delivery_facts(ledger.repo, runs, find_deliveries(ledger.repo, runs))
    return replace(facts_by_work[ledger.work], delivery_state=ledger.delivery_state)


def _load_config(ledger: DeliveryLedger, facts: DeliveryFacts) -> LoopConfig:
    assert facts.published_run
    return load_delivery_config(ledger.repo, facts.published_run.config)


async def _publish_run(ledger: DeliveryLedger, facts: DeliveryFacts) -> str:
    run = find_run_to_publish(facts)
    assert run
    pending_request = facts.delivery_state.pending_request
    is_requested = pending_request is not None and pending_request.run == run.id
    # The id of a fix-forward Run that never started may since have been allocated to a Run that a user started.
    if not is_requested and not read_ledger(ledger.repo, run.id).require_valid_state().created.cause:
        hint = create_hint("deliver", "--run", run.id, why="publish it")
        raise Refused(f"{run.id} is newer than the pull request", hint)
    await publish_candidate(ledger, run.id)
    return f"published the candidate of {run.id}"


async def _try_merge(
    ledger: DeliveryLedger,
    published: Published,
    facts: DeliveryFacts,
    run_hooks: RunHooks | None,
    options: ReconcileOptions,
) -> list[str]:
    config = await run_sync(_load_config, ledger, facts)
    is_allowed = config.delivery.auto_merge
    messages = []
    if is_allowed:
        reason = await run_sync(merging.get_manual_merge_reason, ledger.repo, ledger.work, published.request, config)
        if reason:
            is_allowed = False
            messages.append(f"requires a manual merge: {reason}")
    if not (is_allowed or options.requests_check):
        return messages
    await merging.merge_pull_request(ledger, published, options, run_hooks, is_allowed=is_allowed)
    hold_cause = ledger.delivery_state.hold.cause
    # A target that fails without the candidate would send every open pull request to the fixer, so that needs --fix.
    if hold_cause == "merge-failed" or (hold_cause == "target-failed" and options.fix):
        return [*messages, *await _try_fix_forward(ledger, published, facts, run_hooks, options)]
    return ["merged the pull request"] if ledger.delivery_state.state == "MERGED" else messages


async def _try_fix_forward(
    ledger: DeliveryLedger,
    published: Published,
    facts: DeliveryFacts,
    run_hooks: RunHooks | None,
    options: ReconcileOptions,
) -> list[str]:
    if not options.fix:
        limit = (await run_sync(_load_config, ledger, facts)).delivery.fix_forward
        if not limit:
            return []
        # A candidate gets one fix-forward Run, so that a fixer that changes nothing is not run repeatedly.
        if facts.latest_fix_run:
            return [f"skipped fix-forward: {facts.latest_fix_run.id} has already run for this candidate"]
        if len(facts.fixes) >= limit:
            return [f"skipped fix-forward: the delivery.fixForward limit of {limit} was reached"]
    await start_fix_forward(ledger, published, run_hooks)
    return [f"executed the fix-forward Run {ledger.delivery_state.fixes[-1].run}"]

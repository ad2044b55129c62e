"""Publishes scheduled Runs at their merge decision, and reconciles pull requests. Errors here never end the loop."""

import time
from collections.abc import Callable
from functools import cache

from anyio.to_thread import run_sync

from buildbeat.common.errors import BuildbeatError
from buildbeat.delivery.authorization import load_delivery_config
from buildbeat.delivery.publish import deliver_run
from buildbeat.delivery.reconcile import reconcile_works
from buildbeat.kernel.delivery_status import DeliveryFacts, derive_delivery_status
from buildbeat.queries.deliveries import build_delivery_view, read_delivery_facts
from buildbeat.runner.hooks import RunHooks
from buildbeat.store.layout import Repo
from buildbeat.store.runs.scheduled_runs import list_scheduled_runs

#: The interval between requests to GitHub while no Run completes.
POLL_INTERVAL_SECONDS = 60


class DeliveryPoller:
    def __init__(self, repo: Repo, run_hooks: RunHooks, log: Callable[[str], None]) -> None:
        self._repo = repo
        self._run_hooks = run_hooks
        self._log = log
        self._log_once = cache(log)
        #: Cached by config path for the duration of one poll.
        self._load_settings = cache(lambda config_path: load_delivery_config(repo, config_path).delivery)
        self._next_poll_time = 0.0
        #: Whether checks are running that could lead to an automatic merge.
        self.has_pending_merge = False

    def request_poll(self) -> None:
        self._next_poll_time = 0.0

    async def poll_deliveries(self, *, is_terminating: bool) -> bool:
        """Poll if it is due, and return whether a delivery may have changed. If `is_terminating`, only publish."""
        if time.monotonic() < self._next_poll_time:
            return False
        has_changed = False
        self._load_settings.cache_clear()
        try:
            await self._publish_runs()
            if not is_terminating:
                has_changed = await self._reconcile_works()
        except (BuildbeatError, OSError) as error:
            self._log_once(f"delivery failed and will be retried: {error}")
        self._next_poll_time = time.monotonic() + POLL_INTERVAL_SECONDS
        return has_changed

    async def _publish_runs(self) -> None:
        """Select the Runs from stored state, so that a publication is retried after a kill or a failed push."""
        scheduled_ids = await run_sync(list_scheduled_runs, self._repo)
        for work, facts in (await run_sync(read_delivery_facts, self._repo)).items():
            run = facts.mergeable_run
            if run is None or facts.merged or facts.is_reverted or run in facts.fixes:
                continue
            if run.id not in scheduled_ids or run.candidate in facts.delivery_state.pushed:
                continue
            try:
                settings = await run_sync(self._load_settings, run.config)
                if settings.mode == "pr":
                    published = await deliver_run(self._repo, work, run.id)
                    self._log(f"{run.id} is published at {published.url}")
            except BuildbeatError as error:
                self._log_once(f"{run.id} is not published yet: {error}")

    async def _reconcile_works(self) -> bool:
        results = await reconcile_works(self._repo, self._run_hooks)
        facts = await run_sync(read_delivery_facts, self._repo) if results else {}
        for work, result in results.items():
            view = build_delivery_view(self._repo, work, facts[work])
            status_text = view and f"{view.state.replace('-', ' ')}: {view.reason}"
            for message in filter(None, (*result.actions, result.waiting, result.error, status_text)):
                self._log_once(f"{work}: {message}")
        pending_runs = (facts[work].published_run for work in results if _has_pending_checks(facts[work]))
        self.has_pending_merge = any(run and self._load_settings(run.config).auto_merge for run in pending_runs)
        return bool(results)


def _has_pending_checks(facts: DeliveryFacts) -> bool:
    status = derive_delivery_status(facts)
    pull = facts.delivery_state.pull_request
    is_undecided = pull is None or pull.checks.result != "green" or pull.mergeable == "UNKNOWN"
    return status is not None and status.state == "awaiting-merge" and is_undecided

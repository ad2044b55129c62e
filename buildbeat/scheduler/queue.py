"""The run queue. Its order is: Runs whose agent is available again, interrupted Runs, then new Runs by priority."""

import shlex
import time
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from anyio.to_thread import run_sync

from buildbeat.backlog.card_plans import write_plan
from buildbeat.backlog.card_status import SkipReason, can_overlap
from buildbeat.backlog.snapshot import BacklogSnapshot
from buildbeat.common.errors import BuildbeatError, Busy, Refused
from buildbeat.kernel.run.state import RunState
from buildbeat.pool import dispatch
from buildbeat.pool.roles import Unavailable
from buildbeat.runner.admission import acquire_run_locks
from buildbeat.runner.work_config import load_work_config
from buildbeat.scheduler.eligibility import CardSelection, CardSelector, SelectedCard, SkippedCard, list_skipped_cards
from buildbeat.scheduler.options import LoopOptions
from buildbeat.scheduler.scheduled_run import (
    ExecutionOutcome,
    ScheduledRun,
    list_unmet_requirements,
    schedule_resume,
    schedule_run,
)
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.run_ledger import read_ledger

#: The delay before retrying a card whose lock another Run held.
_BUSY_RETRY_SECONDS = 2.0
#: The maximum number of cards per selection whose artifacts are written for a user to accept.
_MAX_UNACCEPTED_PLANS = 20
#: The maximum number of cards tried per iteration, so that a pause is detected even if no card can start.
_MAX_SCHEDULING_ATTEMPTS = 8


class RequirementsNotMet(Refused):
    """The machine does not meet the project's `requires:`."""


class _Deferral(NamedTuple):
    reason: SkipReason
    #: In seconds since the epoch. None defers the card until a Run completes.
    retry_at: float | None


class RunQueue:
    def __init__(self, repo: Repo, options: LoopOptions, log: Callable[[str], None]) -> None:
        self._repo = repo
        self._options = options
        self._log = log
        self._log_once = cache(log)
        self._default_config = load_work_config(repo, options.config.path, None, {})
        #: By card id.
        self.active_runs: dict[str, ScheduledRun] = {}
        #: Whether a Run that cannot start now will become eligible without user action.
        self.has_deferred_runs = False
        #: The card id of each Run that this loop has executed, by Run id.
        self._executed_runs: dict[str, str] = {}
        self._selection = CardSelection()
        #: The cards that are skipped until the loop exits.
        self._exclusions: dict[str, SkipReason] = {}
        #: The cards that are skipped temporarily.
        self._deferrals: dict[str, _Deferral] = {}
        self._last_builder: str | None = None

    @property
    def has_reached_max_cycles(self) -> bool:
        return self._options.max_cycles is not None and len(self._executed_runs) >= self._options.max_cycles

    async def schedule_next_run(self, snapshot: BacklogSnapshot) -> ScheduledRun | None:
        """Return the next Run to execute, and mark it active."""
        if len(self.active_runs) >= self._options.jobs:
            return None
        self.has_deferred_runs = False
        scheduled_run = await run_sync(self._find_resumable_run, snapshot)
        selected_cards = [] if scheduled_run else await run_sync(self.select_cards, snapshot, 1)
        if scheduled_run or selected_cards:
            card_id = scheduled_run.card_id if scheduled_run else selected_cards[0].card.id
            if not await self._can_start_run(card_id):
                return None
        for _ in range(_MAX_SCHEDULING_ATTEMPTS):
            if not selected_cards:
                break
            scheduled_run = await run_sync(self._schedule_card, selected_cards[0])
            if scheduled_run:
                break
            selected_cards = await run_sync(self.select_cards, snapshot, 1)
        has_untried_cards = selected_cards and not scheduled_run
        if has_untried_cards or any(deferral.retry_at is not None for deferral in self._deferrals.values()):
            self.has_deferred_runs = True
        if scheduled_run:
            self.active_runs[scheduled_run.card_id] = scheduled_run
            self._executed_runs[scheduled_run.id] = scheduled_run.card_id
        return scheduled_run

    def select_cards(self, snapshot: BacklogSnapshot, count: int) -> list[SelectedCard]:
        """Select up to `count` cards, and write the artifacts of the cards that wait for acceptance."""
        exclusions = self._exclusions | {card_id: deferral.reason for card_id, deferral in self._deferrals.items()}
        active_cards = {card_id: run.selected_card for card_id, run in self.active_runs.items()}
        selector = CardSelector(self._repo, snapshot, self._options.scope)
        self._selection = selector.select_cards(count, active_cards, exclusions)
        unaccepted_ids = [card_id for card_id, skip in self._selection.skip_reasons.items() if skip.kind == "accept"]
        for card_id in unaccepted_ids[:_MAX_UNACCEPTED_PLANS]:
            write_plan(self._repo, snapshot.config.backlog, snapshot.find_card(card_id).card, is_controlled=True)
        return self._selection.selected_cards

    def handle_completion(self, scheduled_run: ScheduledRun, result: ExecutionOutcome) -> None:
        card_id = scheduled_run.card_id
        del self.active_runs[card_id]
        self._deferrals = {key: deferral for key, deferral in self._deferrals.items() if deferral.retry_at is not None}
        if not isinstance(result, RunState):
            self._executed_runs.pop(scheduled_run.id, None)
            self._handle_error(card_id, result)
        elif result.terminal:  # selecting the card again would undo a user's `stop`
            self._exclusions[card_id] = SkipReason("ended", f"{result.id} has just ended: {result.terminal.reason}")

    def list_remaining_cards(self) -> list[SkippedCard]:
        executed_ids = set(self._executed_runs.values())
        skipped_cards = list_skipped_cards(self._selection)
        return [card for card in skipped_cards if card.kind not in ("done", "cut") and card.id not in executed_ids]

    def _count_runs_by_agent(self) -> Counter[str]:
        return Counter(agent for run in self.active_runs.values() for agent in run.agents)

    async def _can_start_run(self, card_id: str) -> bool:
        """Return False if another Run holds a required lock. Raise `RequirementsNotMet` if a requirement fails."""
        is_parallel = self._options.jobs > 1 or self._default_config.parallel
        try:
            async with acquire_run_locks(self._repo, card_id, parallel=is_parallel, on_queued=None):
                pass
        except Busy as error:
            self.has_deferred_runs = True
            self._log_once(f"waiting: {_format_busy_error(error)}")
            return False
        if unmet_requirements := await list_unmet_requirements(self._default_config):
            details = "".join(f"\n  {result.name}: {result.detail}" for result in unmet_requirements)
            hint = self._options.suggest_restart("restart the loop once the requirements are met")
            raise RequirementsNotMet(f"this machine does not meet `requires:`{details}", hint)
        return True

    def _find_resumable_run(self, snapshot: BacklogSnapshot) -> ScheduledRun | None:
        """Return a scheduled Run that stopped because its agent was unavailable, if that agent is available again."""
        selector = CardSelector(self._repo, snapshot, self._options.scope)
        self._remove_expired_deferrals()
        for card_status in selector.list_scheduled_open_cards():
            card = card_status.card
            if not card_status.run or card_status.run.request_kind != "infra":
                continue
            if card.id in self._exclusions or card.id in self._deferrals:
                continue
            state = read_ledger(self._repo, card_status.run.id).require_valid_state()
            if not dispatch.is_waiting_for_agent(state):
                continue
            self.has_deferred_runs = True
            paths = selector.list_card_paths(card)
            if not dispatch.is_agent_available(self._repo, state):
                self._log_once(f"{state.id} is waiting for its agent to become available")
            elif not any(can_overlap(paths, run.selected_card.paths) for run in self.active_runs.values()):
                result = schedule_resume(self._repo, SelectedCard(card, paths), state, self._count_runs_by_agent())
                if isinstance(result, ScheduledRun):
                    return result
        return None

    def _remove_expired_deferrals(self) -> None:
        self._deferrals = {
            card_id: deferral
            for card_id, deferral in self._deferrals.items()
            if not deferral.retry_at or deferral.retry_at > time.time()
        }

    def _schedule_card(self, selected_card: SelectedCard) -> ScheduledRun | None:
        """Return the Run for `selected_card`. Otherwise defer or exclude the card, and return None."""
        card_id = selected_card.card.id
        try:
            result = schedule_run(
                self._repo,
                self._options,
                selected_card,
                busy=self._count_runs_by_agent(),
                last_builder=self._last_builder if self.active_runs else None,
                met_requirements=self._default_config.requires,
            )
        except (BuildbeatError, OSError) as error:
            self._handle_error(card_id, error)
            return None
        if isinstance(result, Unavailable):
            self._deferrals[card_id] = _Deferral(SkipReason("agent", result.reason), result.retry_at)
            self._log_once(f"waiting: {result.reason}")
            return None
        if result.config and result.config.dispatch and "builder" in result.config.dispatch.cast:
            self._last_builder = result.config.dispatch.cast["builder"].agent
        return result

    def _handle_error(self, card_id: str, error: BuildbeatError | OSError) -> None:
        if isinstance(error, Busy):
            reason = SkipReason("busy", _format_busy_error(error), error.hints)
            self._deferrals[card_id] = _Deferral(reason, time.time() + _BUSY_RETRY_SECONDS)
            self._log_once(f"waiting: {reason.message}")
        else:
            self._exclusions[card_id] = SkipReason("refused", str(error), getattr(error, "hints", ()))
            self._log(f"{card_id} is skipped: {error}")


def _format_busy_error(error: Busy) -> str:
    """Include the hints: the loop retries automatically, but only a user can act on one, such as removing a lock."""
    suggestions = (f"{hint.why}: {shlex.join(hint.argv)}" for hint in error.hints)
    return "; ".join((str(error), *suggestions))

"""Selects the next eligible cards, and gives the reason for skipping each other card."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct, field

from buildbeat.backlog.card_artifacts import build_card_artifacts, is_generated
from buildbeat.backlog.card_status import (
    CardFilter,
    CardStatus,
    SkipKind,
    SkipReason,
    can_overlap,
    get_skip_reason,
    sort_by_priority,
)
from buildbeat.backlog.model import Card
from buildbeat.backlog.snapshot import BacklogSnapshot
from buildbeat.common.errors import BuildbeatError, Hint, Refused, create_hint
from buildbeat.common.tags import get_tag_values
from buildbeat.config.model import RunConfig
from buildbeat.config.profiles import get_requested_profile
from buildbeat.config.run import list_work_configs
from buildbeat.config.settings import Settings
from buildbeat.config.yaml.document import load_document
from buildbeat.git.merge.target_tips import find_target_tips, has_advanced
from buildbeat.git.repository import is_ancestor, resolve_branch, resolve_commit
from buildbeat.kernel.run import hints
from buildbeat.kernel.scope import format_list
from buildbeat.runner.work_config import load_work_config
from buildbeat.store.layout import Repo
from buildbeat.store.locks import has_active_runner
from buildbeat.store.runs.scheduled_runs import list_scheduled_runs
from buildbeat.store.works.work import compute_artifact_digests, get_accepted_digests, read_decisions


class StartPoint(NamedTuple):
    commit: str
    target_branch: str


class SelectedCard(Struct, frozen=True):
    card: Card
    #: The path patterns that the card declares.
    paths: tuple[str, ...] = ()
    #: The id of an interrupted scheduled Run to resume, instead of starting a new one.
    resumed_run_id: str | None = None
    #: Replaces the config's base if that is out of date.
    start_point: StartPoint | None = None
    is_controlled: bool = False


class CardSelection(Struct):
    selected_cards: list[SelectedCard] = field(default_factory=list)
    #: By card id, in file order.
    skip_reasons: dict[str, SkipReason] = field(default_factory=dict)


class SkippedCard(Struct, frozen=True, gc=False, omit_defaults=True):
    id: str
    kind: SkipKind
    reason: str
    next: tuple[Hint, ...] = ()


class CardSelector:
    """Evaluates cards in priority order, so that checks which read a file or run Git apply only to the first few."""

    def __init__(self, repo: Repo, snapshot: BacklogSnapshot, scope: CardFilter) -> None:
        self._repo = repo
        self._snapshot = snapshot
        self._card_statuses = [status for status in snapshot.card_statuses if scope.matches_card(status.card)]
        self._open_run_count = sum(run.is_open for run in snapshot.card_runs)

    def select_cards(
        self, count: int, active_cards: Mapping[str, SelectedCard] = {}, exclusions: Mapping[str, SkipReason] = {}
    ) -> CardSelection:
        """Select up to `count` cards that can run concurrently with `active_cards` and are not in `exclusions`."""
        reasons = self._get_skip_reasons(exclusions)
        interrupted_runs = {
            card_id: run_id
            for card_id, run_id in self._find_interrupted_runs().items()
            if card_id not in active_cards and card_id not in exclusions
        }
        cards = [status.card for status in self._card_statuses]
        interrupted_cards = [card for card in cards if card.id in interrupted_runs]
        eligible_cards = sort_by_priority(card for card in cards if reasons[card.id] is None)
        selected: list[SelectedCard] = []
        for card in (*interrupted_cards, *eligible_cards):
            if len(selected) < count:
                new_run_count = sum(not selected_card.resumed_run_id for selected_card in selected)
                concurrent_cards = [*active_cards.values(), *selected]
                result = self._evaluate_card(card, interrupted_runs.get(card.id), concurrent_cards, new_run_count)
            else:
                result = SkipReason("queued", f"ready, queued after {selected[-1].card.id}" if selected else "ready")
            if isinstance(result, SelectedCard):
                selected.append(result)
                reasons[card.id] = None
            else:
                reasons[card.id] = result
        return CardSelection(selected, {card_id: reason for card_id, reason in reasons.items() if reason})

    def list_scheduled_open_cards(self) -> list[CardStatus]:
        """Return the cards in progress whose open Run was started by the loop."""
        scheduled_ids = list_scheduled_runs(self._repo)
        return [
            status
            for status in self._card_statuses
            if status.status == "in-progress" and status.run and status.run.is_open and status.run.id in scheduled_ids
        ]

    def list_card_paths(self, card: Card) -> tuple[str, ...]:
        """Return the card's own path patterns. The project's `allowedPaths` are omitted, since every card has them."""
        paths = list(get_tag_values(card.tags, "paths"))
        if card.id in self._snapshot.work_ids:
            for config_path in list_work_configs(self._repo.get_work_directory(card.id))[:1]:
                paths.extend(load_document(config_path, Settings).allowed_paths or ())
        return tuple(paths)

    def _get_skip_reasons(self, exclusions: Mapping[str, SkipReason]) -> dict[str, SkipReason | None]:
        settled_ids = {status.card.id for status in self._snapshot.card_statuses if status.is_settled}
        problems_by_card = {
            card_id: f"line {problem.line}: {problem.message}"
            for problem in reversed(self._snapshot.problems)
            for card_id in problem.cards
        }
        return {
            status.card.id: get_skip_reason(status, settled_ids, problems_by_card) or exclusions.get(status.card.id)
            for status in self._card_statuses
        }

    def _find_interrupted_runs(self) -> dict[str, str]:
        """Return, by card id, each open scheduled Run that has neither a runner nor a pending request."""
        runs = (status.run for status in self.list_scheduled_open_cards() if status.run and not status.run.request_kind)
        return {run.card: run.id for run in runs if not has_active_runner(self._repo, run.id)}

    def _evaluate_card(
        self, card: Card, interrupted_run: str | None, concurrent_cards: list[SelectedCard], new_run_count: int
    ) -> SelectedCard | SkipReason:
        """`new_run_count` is the number of Runs that the cards selected so far would create."""
        limit = self._snapshot.config.settings.max_waiting
        if not interrupted_run and limit and self._open_run_count + new_run_count >= limit:
            return SkipReason("limit", f"the number of open Runs has reached loop.maxWaiting ({limit})")
        try:
            paths = self.list_card_paths(card)
            for concurrent in concurrent_cards:
                if can_overlap(paths, concurrent.paths):
                    return SkipReason("overlap", f"its paths overlap those of {concurrent.card.id}")
            if interrupted_run:
                return SelectedCard(card, paths, resumed_run_id=interrupted_run)
            return self._evaluate_new_run(card, paths)
        except BuildbeatError as error:
            return SkipReason("refused", str(error), error.hints)
        except OSError as error:
            return SkipReason("refused", str(error))

    def _evaluate_new_run(self, card: Card, paths: tuple[str, ...]) -> SelectedCard | SkipReason:
        get_requested_profile(card.id, card.tags, ())  # raises for an invalid profile tag
        repo = self._repo
        has_work = card.id in self._snapshot.work_ids
        config = load_work_config(repo, self._snapshot.config.path, card.id, {}) if has_work else self._default_config
        decisions = read_decisions(repo, card.id) if has_work else []
        if any(decision.is_closing for decision in decisions):
            return SkipReason("closed", "its Work is closed")
        is_controlled = config.risk_preset == "controlled"
        if is_controlled and not decisions:
            return _describe_missing_acceptance(card, is_controlled)
        if is_controlled or card.id in self._planned_work_ids:
            accepted_digests = get_accepted_digests(decisions)
            artifacts = build_card_artifacts(repo, self._snapshot.config.backlog, card, with_intent=is_controlled)
            if not is_controlled:
                artifacts = {name: content for name, content in artifacts.items() if not is_generated(content)}
            if not compute_artifact_digests(artifacts, accepted_digests).items() <= accepted_digests.items():
                return _describe_missing_acceptance(card, is_controlled)
        return SelectedCard(card, paths, start_point=self._find_start_point(card, config), is_controlled=is_controlled)

    @cached_property
    def _planned_work_ids(self) -> set[str]:
        """The Works whose plan may have been written by a planner. The loop never accepts such a plan."""
        return {run.work for run in self._snapshot.all_runs if "plan" in run.attempts}

    @cached_property
    def _default_config(self) -> RunConfig:
        return load_work_config(self._repo, self._snapshot.config.path, None, {})

    def _find_start_point(self, card: Card, config: RunConfig) -> StartPoint | None:
        """Return a start point that contains the card's dependencies, or None if the config's base is up to date.

        A merge may exist only on the upstream branch. The base may then be fast-forwarded, but never replaced.
        """
        root = self._repo.root
        deliveries = self._snapshot.deliveries
        remote_start = self._find_remote_start_point(config)
        merges = {card_id: deliveries[card_id].merge for card_id in card.depends_on if card_id in deliveries}
        if not merges:
            return remote_start
        base_commit = resolve_commit(root, remote_start.commit if remote_start else config.base)
        if not base_commit:
            return remote_start
        missing_ids = [
            card_id for card_id, merge in merges.items() if not is_ancestor(root, merge.merge_point.commit, base_commit)
        ]
        if not missing_ids:
            return remote_start
        target = merges[missing_ids[0]].target
        required_commits = (base_commit, *(merges[card_id].merge_point.commit for card_id in missing_ids))
        for ref in (target, f"{target}@{{upstream}}", f"origin/{target}"):
            tip = resolve_commit(root, ref)
            if tip and all(is_ancestor(root, commit, tip) for commit in required_commits):
                return StartPoint(tip, resolve_branch(root, config.base) or target)
        hint = create_hint("next", "--cards", card.id, why=f"check again after merging {target} into {config.base}")
        raise Refused(f"its base, {config.base}, does not contain {format_list(missing_ids)}", hint)

    def _find_remote_start_point(self, config: RunConfig) -> StartPoint | None:
        """Return the remote's tip of the base branch, if the remote is ahead and lacks only that branch's records."""
        root = self._repo.root
        target = resolve_branch(root, config.base)
        if not target:
            return None
        tips = find_target_tips(root, target, self._snapshot.config.delivery.remote)
        if not tips or tips[-1].ref == target:
            return None
        has_local_changes = len(tips) > 1 and has_advanced(root, tips[-1].commit, tips[0].commit, config.backlog)
        return None if has_local_changes else StartPoint(tips[-1].commit, target)


def list_skipped_cards(selection: CardSelection) -> list[SkippedCard]:
    return [
        SkippedCard(card_id, reason.kind, reason.message, reason.hints)
        for card_id, reason in selection.skip_reasons.items()
    ]


def _describe_missing_acceptance(card: Card, is_controlled: bool) -> SkipReason:
    if is_controlled:
        hint = hints.suggest_accept(card.id, ["intent", "plan"])
        return SkipReason("accept", "`riskPreset: controlled` requires you to accept its intent and plan", (hint,))
    hint = hints.suggest_accept(card.id, ["plan"])
    return SkipReason("draft", "a planner wrote its plan, which requires your acceptance", (hint,))

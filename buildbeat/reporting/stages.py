"""Derives the stage of a Work, and the commands that advance it."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from buildbeat.common.errors import Hint, create_hint
from buildbeat.git.merge.detection import filter_existing_commits
from buildbeat.git.merge.target_branches import MergeTargets
from buildbeat.git.refs import Branches, read_branches
from buildbeat.kernel.delivery_status import DeliveryFacts
from buildbeat.kernel.run import hints
from buildbeat.kernel.run.state import RunState
from buildbeat.queries.deliveries import DeliveryView, build_delivery_facts, build_delivery_view
from buildbeat.queries.merge import (
    MergeView,
    apply_approved_merge_view,
    apply_merge_view,
    get_approved_merge_views,
    get_waiting_merge_views,
)
from buildbeat.queries.phase import list_current_reasons, list_pending_flags, read_phase
from buildbeat.store.layout import Repo, get_run_branch
from buildbeat.store.runs.facts import read_stored_facts
from buildbeat.store.runs.merges import Delivery, exclude_reverted, find_deliveries
from buildbeat.store.runs.states import read_open_states
from buildbeat.store.runs.summary import RunSummary
from buildbeat.store.works.findings_log import FindingsLog
from buildbeat.store.works.work import DecisionRow, is_planned_by_review

_MERGE_DESCRIPTIONS = {
    "merge": "merged into",
    "squash": "squashed into",
    "rebase": "rebased onto",
    "pull-request": "merged into",
}


class Artifact(Struct, frozen=True, omit_defaults=True):
    exists: bool
    accepted: bool
    stale: bool
    by: str | None = None
    at: str | None = None


class WorkDocuments(Struct, frozen=True, array_like=True, gc=False):
    """The content of the files in a Work's directory."""

    intent: Artifact
    plan: Artifact
    closure: DecisionRow | None
    findings_log: FindingsLog
    #: The errors from reading the files.
    problems: tuple[str, ...]


class Work(WorkDocuments, frozen=True):
    """Everything that is stored about one Work."""

    id: str
    files: frozenset[str]
    runs: list[RunSummary]

    @property
    def latest_run(self) -> RunSummary | None:
        """An open Run has priority, so that a pending request is never hidden."""
        return max(reversed(self.runs), key=lambda run: (run.is_open, run.status != "SUPERSEDED"), default=None)

    @property
    def damaged_runs(self) -> list[RunSummary]:
        return [run for run in self.runs if run.status == "DAMAGED"]


class Stage(NamedTuple):
    name: str
    advice: str
    hints: Sequence[Hint] = ()
    flags: tuple[str, ...] = ()


class StageResolver:
    """Caches the lookups that all Works share."""

    def __init__(self, repo: Repo, runs: Sequence[RunSummary]) -> None:
        self.repo = repo
        self.runs = runs
        self.states = read_open_states(repo, runs)
        self._merges = find_deliveries(repo, runs)
        self.deliveries = exclude_reverted(self._merges)

    def get_stage(self, work: Work) -> Stage:
        """A candidate in a pull request is merged there, so the pull request's commands replace the local ones."""
        stage = self._derive_stage(work)
        pull_request = self.get_pull_request(work)
        if pull_request and stage.name in ("MERGE_DECISION", "MERGE_READY") and pull_request.next:
            advice = stage.advice if stage.name == "MERGE_DECISION" else "the candidate is approved"
            return Stage(stage.name, advice, pull_request.next, stage.flags)
        return stage

    def get_pull_request(self, work: Work) -> DeliveryView | None:
        """Return the state that `reconcile` last recorded."""
        if "deliveries.jsonl" not in work.files:
            return None
        view = build_delivery_view(self.repo, work.id, self._delivery_facts[work.id])
        return view if view and (view.url or view.state == "damaged") else None

    def _derive_stage(self, work: Work) -> Stage:
        run = work.latest_run
        closure = work.closure
        if run and run.id in self.states and not work.problems:
            return self._get_open_stage(self.states[run.id])
        if work.problems or work.damaged_runs:
            reason = "back up the damaged ledger and continue from the last valid event"
            repair_hints = [
                create_hint("repair", "--run", run.id, why=reason) for run in work.damaged_runs if run.has_ledger
            ]
            return Stage("DAMAGED", "repair the damaged record", repair_hints)
        if closure and not (run and closure.ts and run.created_at > closure.ts):
            name = "CANCELLED" if closure.decision == "cancelled" else "CLOSED"
            return Stage(name, f"{name.lower()}: {closure.subject.get('result') or 'no result was given'}")
        return self._get_ended_stage(work, run) if run else self._get_unstarted_stage(work)

    def _get_open_stage(self, state: RunState) -> Stage:
        phase = "waiting"
        if not state.request:
            ledger, phase = read_phase(self.repo, state.id)
            state = ledger.state or state
        facts = read_stored_facts(self.repo, state)
        commands = hints.list_next_commands(state, facts, is_runner_active=phase == "running")
        if merge := self._waiting_merges.get(state.id):
            commands = list(apply_merge_view(commands, state, merge))
        if state.request:
            name = "MERGE_DECISION" if state.request.is_final else "WAITING_HUMAN"
            flags = list_pending_flags(state)
            if flags and state.request.is_final:
                commands.insert(0, create_hint("status", "--run", state.id, why="review the flags before you decide"))
            first_reason = next(iter(list_current_reasons(state, facts)), "")
            return Stage(name, first_reason.partition("\n")[0], commands, flags)
        if phase == "answered":
            return Stage("WAITING_HUMAN", f"{state.id} is approved but not resumed", commands)
        if phase == "runner-gone":
            return Stage("RUNNER_GONE", f"the runner has exited; {state.id} was at {state.position}", commands)
        return Stage("RUNNING", f"{state.id} is at {state.position}", commands)

    def _get_unstarted_stage(self, work: Work) -> Stage:
        directory = f"{self.repo.get_relative_path(self.repo.works)}/{work.id}"
        if work.plan.accepted:
            return Stage("READY_TO_RUN", "the plan is accepted", [self._suggest_start(work, None)])
        if work.plan.stale:
            return Stage(
                "PLAN_STALE", "the plan changed after it was accepted", [hints.suggest_accept(work.id, ["plan"])]
            )
        if work.plan.exists:
            return Stage("PLAN_DRAFT", f"read {directory}/plan.md", [hints.suggest_accept(work.id, ["plan"])])
        if work.intent.accepted:
            return Stage("INTENT_ACCEPTED", f"write {directory}/plan.md")
        if work.intent.exists:
            return Stage("INTENT_DRAFT", f"read {directory}/intent.md", [hints.suggest_accept(work.id, ["intent"])])
        return Stage("NO_INTENT", f"write {directory}/plan.md, or start with intent.md in the same directory")

    def _get_ended_stage(self, work: Work, run: RunSummary) -> Stage:
        if run.status == "SUCCEEDED" and (run.workflow == "release-readback" or "apply-readback" in run.attempts):
            return Stage("RELEASED", f"{run.id} verified the release", [_suggest_close(work, "released")])
        if delivery := self.deliveries.get(work.id):
            description = f"{_MERGE_DESCRIPTIONS[delivery.merge.merge_point.how]} {delivery.merge.target}"
            cleanup_hint = create_hint("gc", why="see what can be removed")
            return Stage(
                "MERGED",
                f"{delivery.candidate[:7]} of {delivery.run} is {description}",
                [cleanup_hint, _suggest_close(work, "merged")],
            )
        if reverted_delivery := self._merges.get(work.id):
            return self._get_reverted_stage(work, run, reverted_delivery)
        if run.status == "SUCCEEDED":
            return self._get_merge_stage(work, run)
        prerequisites = [hints.suggest_accept(work.id, ["plan"])] if work.plan.exists and not work.plan.accepted else []
        cancel_hint = create_hint(
            "close", "--work", work.id, "--cancelled", "--result", "cancelled", why="or cancel the Work"
        )
        commands = [*prerequisites, *self._suggest_pushed_candidate(run), self._suggest_start(work, run), cancel_hint]
        return Stage(f"STOPPED_{run.status}", "retry, or close the Work", commands)

    def _get_reverted_stage(self, work: Work, run: RunSummary, delivery: Delivery) -> Stage:
        reverts = [commit[:12] for commit in delivery.reverts]
        restore_hints = self._targets.create_commands(
            delivery.merge.target, ("revert", "--no-edit", *reverts), "restore it"
        )
        close_hint = create_hint(
            "close", "--work", work.id, "--cancelled", "--result", "reverted", why="or close the Work"
        )
        advice = f"{delivery.candidate[:7]} of {delivery.run} is reverted on {delivery.merge.target} by {reverts[0]}"
        return Stage("REVERTED", advice, [self._suggest_start(work, run), *restore_hints, close_hint])

    def _suggest_pushed_candidate(self, run: RunSummary) -> list[Hint]:
        """If the candidate of `run` was pushed, suggest continuing from it instead of rebuilding."""
        if not run.candidate or not (
            remote_branch := self._remote_branches.get((get_run_branch(run.id), run.candidate))
        ):
            return []
        base_refs = (("heads", run.target), ("remotes", f"{remote_branch.partition('/')[0]}/{run.target}"))
        base = next((name for kind, name in base_refs if f"refs/{kind}/{name}" in self._branches.commits), None)
        config = run.config if run.config and (self.repo.root / run.config).is_file() else None
        return [hints.suggest_review_with_fixer(remote_branch, run.work, base, config, "continue from its candidate")]

    def _get_merge_stage(self, work: Work, run: RunSummary) -> Stage:
        if not run.candidate:
            return Stage(
                "MERGE_READY", f"{run.id} produced nothing to merge", [_suggest_close(work, "nothing to merge")]
            )
        candidate = run.candidate[:12]
        if run.candidate not in self._existing_candidates:
            return Stage(
                "MERGE_READY", f"this clone lacks the approved candidate {candidate}; fetch {get_run_branch(run.id)}"
            )
        advice = f"merge the approved candidate {candidate} into {self._targets.get_destination(run.target)}"
        commands = self._targets.create_commands(run.target, ("merge", "--no-edit", candidate), "merge it")
        if merge := self._approved_merges.get(run.id):
            commands = list(apply_approved_merge_view(commands, merge, work.id, run.candidate, run.config))
        return Stage("MERGE_READY", advice, commands)

    def _suggest_start(self, work: Work, run: RunSummary | None) -> Hint:
        config = run.config if run and run.config and (self.repo.root / run.config).is_file() else None
        if run and run.candidate and "build" not in run.attempts and is_planned_by_review(self.repo, work.id):
            return hints.suggest_review_with_fixer(run.candidate[:12], work.id, run.base, config, "review it again")
        work_configs = sorted((name for name in work.files if re.fullmatch(r"run-config.*\.ya?ml", name)), key=len)
        if config:
            return hints.suggest_new_start(work.id, config)
        if work_configs:
            return hints.suggest_new_start(
                work.id, self.repo.get_relative_path(self.repo.works / work.id / work_configs[0])
            )
        if self.repo.project_file.exists():
            return hints.suggest_new_start(work.id, None)
        return create_hint("init", why="configure the workers")

    @cached_property
    def _delivery_facts(self) -> dict[str, DeliveryFacts]:
        return build_delivery_facts(self.repo, self.runs, self._merges)

    @cached_property
    def _waiting_merges(self) -> Mapping[str, MergeView]:
        return get_waiting_merge_views(self.repo, self.states.values())

    @cached_property
    def _approved_merges(self) -> Mapping[str, MergeView]:
        approved_runs = (run for run in self.runs if run.status == "SUCCEEDED" and run.work not in self._merges)
        return get_approved_merge_views(
            self.repo, (run for run in approved_runs if run.candidate in self._existing_candidates)
        )

    @cached_property
    def _existing_candidates(self) -> set[str]:
        return filter_existing_commits(
            self.repo.root, (run.candidate or "" for run in self.runs if run.status == "SUCCEEDED")
        )

    @cached_property
    def _remote_branches(self) -> dict[tuple[str, str], str]:
        """Remote branch names such as origin/topic, by local branch name and commit."""
        refs = ((ref.split("/", 2), commit) for ref, commit in self._branches.commits.items())
        return {(name.partition("/")[2], commit): name for (_, kind, name), commit in refs if kind == "remotes"}

    @cached_property
    def _targets(self) -> MergeTargets:
        return MergeTargets(self.repo.root, {run.target for run in self.runs})

    @cached_property
    def _branches(self) -> Branches:
        return read_branches(self.repo.root, (run.target for run in self.runs))


def _suggest_close(work: Work, result: str) -> Hint:
    return create_hint("close", "--work", work.id, "--result", result, why="close the Work")

"""Whether a candidate merges into its target, whether the target has moved, and whether that merge was checked."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from buildbeat.common.errors import Hint
from buildbeat.git.command import GitFailed
from buildbeat.git.merge.target_tips import TargetTip, find_destination_tips, has_advanced
from buildbeat.git.merge.trial import MergeCheck, check_merges
from buildbeat.kernel.events import BACKLOG_FILE, MergeChecked
from buildbeat.kernel.run import hints, merge_results
from buildbeat.kernel.run.state import RunState
from buildbeat.store.cache import Stamp, load_cache, save_cache
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.run_ledger import read_ledger
from buildbeat.store.runs.merge_checks import select_current_checks
from buildbeat.store.runs.run_record import RunRecord, read_record
from buildbeat.store.runs.summary import RunSummary

_CACHE_NAME = "merge-views-1"


class MergeView(Struct, frozen=True, rename="camel"):
    #: `present` means that the merge would change nothing.
    result: Literal["clean", "conflicts", "present", "unknown"]
    conflicts: tuple[str, ...] = ()
    #: The ref that `result` is about: the target, or its remote counterpart.
    ref: str | None = None
    #: The target has changed more than records since the base. Only set for a Run that can still be merged.
    moved: bool = False
    #: The result of the checks on the merge; None if the merge needs none.
    check: Literal["unchecked", "passed", "failed", "unverified"] | None = None
    failure: MergeChecked | None = None

    @property
    def is_blocked(self) -> bool:
        return self.result == "conflicts" or self.failure is not None

    @property
    def needs_attention(self) -> bool:
        return self.is_blocked or self.check == "unchecked"


class MergeQuery(Struct, frozen=True):
    base: str
    candidate: str
    target: str | None
    backlog: str = BACKLOG_FILE
    checks: Sequence[MergeChecked] = ()
    #: The steps that must pass on the merge; None if the Run's workflow is not on record.
    step_ids: Sequence[str] | None = None
    #: False for a Run that has ended without an approval.
    is_mergeable: bool = True


class MergeReader:
    """Memoizes Git's results, so create one for each view or batch of views."""

    def __init__(self, repo: Repo) -> None:
        self._repo = repo
        self._merges: dict[tuple[str, str], MergeCheck] = {}
        self.find_tips = cache(partial(find_destination_tips, repo.root))
        self._has_advanced = cache(partial(has_advanced, repo.root))

    def prefetch(self, queries: Collection[MergeQuery]) -> None:
        """Run the trial merges of all `queries` with one Git process for each tip."""
        candidates_by_tip: dict[str, set[str]] = {}
        for query in queries:
            for tip in self._find_other_tips(query):
                if (tip.commit, query.candidate) not in self._merges:
                    candidates_by_tip.setdefault(tip.commit, set()).add(query.candidate)
        for commit, candidates in candidates_by_tip.items():
            merges = check_merges(self._repo.root, commit, sorted(candidates))
            self._merges |= {(commit, name): merges.get(name, MergeCheck("unknown")) for name in candidates}

    def get_view(self, query: MergeQuery) -> MergeView:
        """For a branch that has diverged from its remote, return the view of the tip that matters most."""
        if not self.find_tips(query.target):
            return MergeView("unknown")
        self.prefetch([query])
        try:
            views = [self._get_tip_view(query, tip) for tip in self._find_other_tips(query)]
        except GitFailed:
            return MergeView("unknown")
        return max(views, key=_get_priority, default=MergeView("clean", ref=self.find_tips(query.target)[0].ref))

    def _find_other_tips(self, query: MergeQuery) -> list[TargetTip]:
        return [tip for tip in self.find_tips(query.target) if tip.commit != query.base]

    def _get_tip_view(self, query: MergeQuery, tip: TargetTip) -> MergeView:
        merge = self._merges[tip.commit, query.candidate]
        view = MergeView(merge.result, merge.conflicts, tip.ref)
        if merge.result == "present" or not query.is_mergeable:
            return view
        view = replace(view, moved=self._has_advanced(query.base, tip.commit, query.backlog))
        if not view.moved or merge.result != "clean" or query.step_ids == []:
            return view
        checks = select_current_checks(self._repo, query.checks, query.candidate, tip.commit, query.backlog)
        if failure := merge_results.find_failed_check(checks):
            return replace(view, check=failure.status, failure=failure)
        is_complete = checks and {check.step for check in checks}.issuperset(query.step_ids or ())
        return replace(view, check="passed" if is_complete else "unchecked")


def create_merge_query(state: RunState) -> MergeQuery:
    step_ids = [step.id for step in merge_results.get_check_steps(state)] if state.frozen else None
    is_mergeable = not state.terminal or state.status == "SUCCEEDED"
    return MergeQuery(state.base, state.head, state.target, state.backlog, state.merge_checks, step_ids, is_mergeable)


def create_record_merge_query(record: RunRecord, base: str, candidate: str) -> MergeQuery:
    is_approved = record.terminal is not None and record.terminal.status == "SUCCEEDED"
    return MergeQuery(base, candidate, record.target, record.backlog, record.merge_checks, None, is_approved)


def get_waiting_merge_views(repo: Repo, states: Iterable[RunState]) -> Mapping[str, MergeView]:
    """Return a view for each of `states` that waits for its final decision, by Run id."""
    final_states = {state.id: state for state in states if state.request and state.request.is_final and state.candidate}
    keys = {run: (state.digest, state.target) for run, state in final_states.items()}
    return _get_cached_views(repo, "waiting", keys, lambda run: create_merge_query(final_states[run]))


def get_approved_merge_views(repo: Repo, runs: Iterable[RunSummary]) -> Mapping[str, MergeView]:
    """Return a view for each of the approved `runs`, by Run id. Each must have a candidate.

    An approved Run's merge is never checked again, so a view that needs attention is not refreshed. Otherwise each
    commit to the target would cost a trial merge for every Run that was approved and never merged.
    """
    summaries = {run.id: run for run in runs}

    def create_query(run_id: str) -> MergeQuery:
        run = summaries[run_id]
        assert run.base and run.candidate
        if run.has_ledger:
            return create_merge_query(read_ledger(repo, run_id).require_valid_state())
        return create_record_merge_query(
            read_record(repo, repo.get_run_record_path(run.work, run_id)), run.base, run.candidate
        )

    keys = {run.id: (f"{run.digest} {run.candidate}", run.target) for run in summaries.values()}
    return _get_cached_views(repo, "approved", keys, create_query, is_final=lambda view: view.needs_attention)


def _get_cached_views(
    repo: Repo,
    name: str,
    keys: Mapping[str, tuple[str, str | None]],
    create_query: Callable[[str], MergeQuery],
    is_final: Callable[[MergeView], bool] = lambda _: False,
) -> Mapping[str, MergeView]:
    """`keys` holds each Run's digest and target. Its view is cached until the digest or the target's tips change."""
    if not keys:
        return {}
    reader = MergeReader(repo)
    cache_name = f"{name}-{_CACHE_NAME}"
    cached_entries = load_cache(repo, cache_name, dict[str, tuple[Stamp, MergeView]]) or {}
    entries = {}
    stale_queries = {}
    for run, (digest, target) in keys.items():
        stamp: Stamp = (digest, *(f"{tip.ref} {tip.commit}" for tip in reader.find_tips(target)))
        cached_stamp, view = cached_entries.get(run, ((), MergeView("unknown")))
        if cached_stamp[:1] == stamp[:1] and is_final(view):
            stamp = cached_stamp
        entries[run] = stamp, view
        if cached_stamp != stamp:
            stale_queries[run] = create_query(run)
    reader.prefetch(stale_queries.values())
    entries |= {run: (entries[run][0], reader.get_view(query)) for run, query in stale_queries.items()}
    if entries != cached_entries:
        save_cache(repo, cache_name, entries)
    return {run: view for run, (_, view) in entries.items()}


def apply_merge_view(commands: Sequence[Hint], state: RunState, view: MergeView) -> Sequence[Hint]:
    """Return the `commands` of a final decision, with `approve` adapted to the state of the merge."""
    if not (state.request and state.request.is_final):
        return commands
    adapted_commands: list[Hint] = []
    for command in commands:
        if command.argv[:2] != ("buildbeat", "approve"):
            adapted_commands.append(command)
        elif view.is_blocked:
            adapted_commands += merge_results.suggest_commands(state, view.failure)
        elif view.check == "unchecked":
            adapted_commands.append(replace(command, why=f"check the merge with {view.ref}, and approve if it passes"))
        else:
            adapted_commands.append(command)
    return adapted_commands


def apply_approved_merge_view(
    commands: Sequence[Hint], view: MergeView, work: str, candidate: str, config: str | None
) -> Sequence[Hint]:
    """Return the `commands` that merge an approved candidate, after a `review` command if the merge is unchecked."""
    if not view.needs_attention:
        return commands
    warning = f"{view.ref} has moved since the approval: merge it although no check has passed on the result"
    reason = "start a Run on this commit, whose approval checks the merge"
    review_command = hints.suggest_review_with_fixer(candidate[:12], work, view.ref, config, reason)
    return [review_command, *(replace(command, why=warning) for command in commands)]


def _get_priority(view: MergeView) -> tuple[bool, ...]:
    return (
        view.result == "present",
        view.result == "conflicts",
        view.is_blocked,
        view.result == "unknown",
        view.check == "unchecked",
        view.moved,
    )

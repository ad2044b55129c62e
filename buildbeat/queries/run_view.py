"""The view of one Run, which the text output, the JSON output and the live view all render."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from buildbeat.common.errors import Hint, Refused, create_hint
from buildbeat.git.merge.target_branches import MergeTargets
from buildbeat.kernel.events import Dispatch, PolicyEvaluated
from buildbeat.kernel.run import hints
from buildbeat.kernel.run.gates import format_refusals
from buildbeat.queries.candidate import CandidateView, Outlines, build_candidate_view, build_recorded_candidate_view
from buildbeat.queries.deliveries import DeliveryView, add_pull_request_hints, list_pull_requests
from buildbeat.queries.in_flight import InFlight, Retry, get_retry, read_in_flight
from buildbeat.queries.merge import apply_approved_merge_view, apply_merge_view
from buildbeat.queries.phase import (
    Phase,
    RequestView,
    build_request_view,
    get_damage,
    list_open_run_commands,
    read_phase,
    suggest_failure_log,
)
from buildbeat.queries.steps import (
    AttemptView,
    Samples,
    StepView,
    build_attempt_views,
    build_step_views,
    collect_samples,
    list_remaining_steps,
)
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.run_ledger import Ledger
from buildbeat.store.runs.facts import read_stored_facts
from buildbeat.store.runs.history import list_runs
from buildbeat.store.runs.merges import find_deliveries
from buildbeat.store.runs.run_record import Cost, build_run_record, read_record
from buildbeat.store.runs.summary import RunSummary
from buildbeat.store.works.findings_log import read_findings_log


class RunView(Struct, frozen=True, rename="camel", kw_only=True):
    run: str
    work: str
    #: The ledger's status, or DAMAGED.
    status: str
    phase: Phase
    #: The reason for its termination or interruption, or the location of the damage in its ledger.
    reason: str | None = None
    #: The current step.
    position: str | None = None
    has_ledger: bool = True
    steps: Sequence[StepView] = ()
    attempts: Sequence[AttemptView] = ()
    #: The remaining steps, assuming that each passes.
    ahead: Sequence[str] = ()
    in_flight: InFlight | None = None
    retry: Retry | None = None
    request: RequestView | None = None
    #: None while the Run is running, and before it has a candidate.
    candidate: CandidateView | None = None
    pull_request: DeliveryView | None = None
    cost: Cost | None = None
    #: The selected profile and pool agents, with the reason for each.
    dispatch: Dispatch | None = None
    #: Advisory policies that did not hold when last evaluated.
    advice: Sequence[str] = ()
    worktree: str | None = None
    next: Sequence[Hint] = ()


def build_run_view(
    repo: Repo,
    run: str,
    *,
    stall_after_ms: int | None = None,
    runs: Sequence[RunSummary] | None = None,
    outlines: Outlines | None = None,
) -> RunView:
    """`runs` is the result of `list_runs`, if the caller already has it."""
    runs = list_runs(repo) if runs is None else runs
    view = _read_view(repo, run, runs, stall_after_ms, outlines or {})
    # A caller that passes `outlines` renders many Runs, and a merge query for each would be quadratic.
    if outlines is None and view.status == "SUCCEEDED" and (revert := _find_revert(repo, view, runs)):
        reason = f"its merge is reverted by {revert[:12]}: list the options"
        return replace(view, next=[create_hint("overview", "--work", view.work, why=reason)])
    if not view.next or not (pull_request := list_pull_requests(repo, runs, [view.work]).get(run)):
        return view
    # A candidate in a pull request is merged there, not manually.
    is_manual_merge = (
        view.status == "SUCCEEDED" and view.next[-1].argv[0] == "git" and pull_request.state != "closed-unmerged"
    )
    return replace(
        view, pull_request=pull_request, next=add_pull_request_hints(() if is_manual_merge else view.next, pull_request)
    )


def _read_view(
    repo: Repo, run: str, runs: Sequence[RunSummary], stall_after_ms: int | None, outlines: Outlines
) -> RunView:
    samples = collect_samples(runs, excluded_run=run)
    if not repo.get_ledger_path(run).exists():
        return _build_record_view(repo, _require_summary(run, runs), samples, outlines)
    ledger, phase = read_phase(repo, run)
    view = build_progress_view(ledger, phase, samples)
    state = ledger.state
    if state is None or phase == "damaged":
        return view
    facts = read_stored_facts(repo, state)
    view = replace(view, worktree=_find_worktree(repo, run), next=list_open_run_commands(state, facts, phase))
    view = replace(view, request=build_request_view(state, facts))
    if phase == "running":
        return replace(
            view, in_flight=read_in_flight(repo, state, stall_after_ms=stall_after_ms), retry=get_retry(state)
        )
    if state.candidate or (state.request and state.request.is_final):
        candidate = build_candidate_view(repo, state, facts.dismissed, outlines)
        view = replace(view, candidate=candidate, next=apply_merge_view(view.next, state, candidate.merge))
    if not state.compacted:
        return view
    if state.status in ("FAILED", "CANCELLED") and not any(
        summary.work == state.work and summary.created_at > state.created_at for summary in runs
    ):
        retry_hint = hints.suggest_new_run(state)
        return replace(view, next=[*suggest_failure_log(state), retry_hint])
    return _add_merge_commands(repo, view, state.config)


def build_progress_view(ledger: Ledger, phase: Phase, samples: Samples) -> RunView:
    """Return the part of the view that needs only the ledger."""
    state = ledger.state
    damage = get_damage(ledger)
    view = RunView(run=ledger.run, work="", status="CREATED", phase=phase)
    if state:
        record = build_run_record(state)
        attempts = build_attempt_views(record, state, samples)
        if phase != "running":
            attempts = [
                replace(attempt, result="interrupted") if attempt.result == "running" else attempt
                for attempt in attempts
            ]
        view = replace(
            view,
            work=state.work,
            status=state.status,
            reason=state.terminal.reason if state.terminal else state.interruption if phase == "runner-gone" else None,
            position=state.position,
            steps=build_step_views(record, attempts, list_remaining_steps(state), samples),
            attempts=attempts,
            ahead=list_remaining_steps(state),
            request=build_request_view(state),
            cost=record.cost,
            dispatch=record.dispatch,
            advice=_list_advisories(ledger),
        )
    if damage and phase == "damaged":
        return replace(view, status="DAMAGED", reason=str(damage), request=None, next=damage.hints)
    return view


def _require_summary(run: str, runs: Sequence[RunSummary]) -> RunSummary:
    if match := next((summary for summary in runs if summary.id == run), None):
        return match
    from difflib import get_close_matches

    similar_ids = get_close_matches(run, [summary.id for summary in runs], 2)
    suggestions = [create_hint("status", "--run", name, why="if you meant this one") for name in similar_ids]
    raise Refused(
        f"there is no Run {run} in this repository", *suggestions, create_hint("overview", why="list the Works")
    )


def _build_record_view(repo: Repo, summary: RunSummary, samples: Samples, outlines: Outlines) -> RunView:
    view = RunView(
        run=summary.id, work=summary.work, status=summary.status, phase="ended", reason=summary.reason, has_ledger=False
    )
    if summary.status == "DAMAGED":
        return replace(view, phase="damaged")
    record = read_record(repo, repo.get_run_record_path(summary.work, summary.id))
    attempts = build_attempt_views(record, None, samples)
    view = replace(
        view,
        steps=build_step_views(record, attempts, (), samples),
        attempts=attempts,
        candidate=build_recorded_candidate_view(
            repo, record, read_findings_log(repo, summary.work).dismissed, outlines
        ),
        cost=record.cost,
        dispatch=record.dispatch,
        worktree=_find_worktree(repo, summary.id),
    )
    return _add_merge_commands(repo, view, record.config)


def _add_merge_commands(repo: Repo, view: RunView, config: str | None) -> RunView:
    """The commands name the approved commit, because its branch can move."""
    candidate = view.candidate
    if view.status != "SUCCEEDED" or not candidate or not candidate.changes or candidate.merge.result == "present":
        return view
    target = candidate.target
    targets = MergeTargets(repo.root, [candidate.target])
    reason = f"merge it into {targets.get_destination(target)}"
    commands = targets.create_commands(target, ("merge", "--no-edit", candidate.commit[:12]), reason)
    return replace(view, next=apply_approved_merge_view(commands, candidate.merge, view.work, candidate.commit, config))


def _find_revert(repo: Repo, view: RunView, runs: Sequence[RunSummary]) -> str | None:
    delivery = find_deliveries(repo, [run for run in runs if run.id == view.run]).get(view.work)
    return delivery.reverts[0] if delivery and delivery.run == view.run and delivery.reverts else None


def _find_worktree(repo: Repo, run: str) -> str | None:
    return str(repo.get_worktree_path(run)) if repo.get_worktree_path(run).is_dir() else None


def _list_advisories(ledger: Ledger) -> list[str]:
    rows = (event.data for event in ledger.events if isinstance(event.data, PolicyEvaluated))
    latest_by_policy = {row.policy: row for row in rows if row.enforcement == "ADVISORY"}
    return format_refusals([row for row in latest_by_policy.values() if row.result != "PASS"])

"""The stage, cost and next commands of each Work."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import asdict

from buildbeat.common.errors import BuildbeatError, Hint
from buildbeat.common.newlines import matches_text_digest
from buildbeat.kernel.usage import Spend
from buildbeat.queries.deliveries import DeliveryView
from buildbeat.queries.findings import derive_finding_statuses
from buildbeat.reporting.stages import Artifact, StageResolver, Work, WorkDocuments
from buildbeat.store.cache import get_cached
from buildbeat.store.layout import Repo
from buildbeat.store.runs.history import list_directory, list_runs
from buildbeat.store.runs.summary import RunSummary
from buildbeat.store.works.findings_log import FindingsLog, read_findings_log
from buildbeat.store.works.work import (
    DecisionRow,
    compute_work_stamp,
    get_acceptances,
    read_artifacts,
    read_decisions,
    require_work,
)

_CACHE_NAME = "papers-2"
_WORK_FILE_NAMES = {"intent.md", "spec.md", "plan.md", "decisions.jsonl", "runs", "run-config.yaml"}


class WorkCost(Struct, frozen=True, rename="camel"):
    runs: int
    review_rounds: int
    findings: int
    human_waits: int
    infra_failures: int
    worker_ms: int
    first_at: str | None
    last_at: str | None
    spend: Spend


class LatestRun(Struct, frozen=True, rename="camel"):
    id: str
    status: str
    candidate: str | None
    at: str
    source: str
    terminal_reason: str | None
    waiting: str | None


class WorkView(Struct, frozen=True, rename="camel", kw_only=True):
    #: Empty for ledgers that are too damaged to name their Work.
    work: str
    stage: str
    intent: Artifact
    plan: Artifact
    env_facts: bool
    #: P0 and P1 findings that have no adjudication and are not resolved.
    open_findings: int
    runs: int
    cost: WorkCost | None
    latest: LatestRun | None
    merged: bool
    merged_candidate: str | None
    pull_request: DeliveryView | None
    problems: tuple[str, ...]
    #: The flags of the candidate that waits for a decision.
    flags: tuple[str, ...]
    advice: str
    hints: tuple[Hint, ...]


def build_overview(repo: Repo, work: str | None = None, all_runs: Sequence[RunSummary] | None = None) -> list[WorkView]:
    """Return the view of `work`, or of every Work. `all_runs` is the result of `list_runs`, if the caller has it."""
    if all_runs is None:
        all_runs = list_runs(repo)
    runs_by_work = defaultdict(list)
    for run in all_runs:
        runs_by_work[run.work].append(run)
    if work is not None and work not in runs_by_work:
        require_work(repo, work)
    names = sorted({*list_directory(repo.works), *runs_by_work}) if work is None else [work]
    works_directory = str(repo.works)
    files_by_work = {}
    for name in names:
        files = frozenset(list_directory(f"{works_directory}/{name}") if name else ())
        if runs_by_work[name] or work or files & _WORK_FILE_NAMES:
            files_by_work[name] = files
    if work:
        documents = {work: _read_documents(repo, work, files_by_work[work])}
    else:
        documents = _read_cached_documents(repo, files_by_work)
    resolver = StageResolver(repo, all_runs)
    return [
        _build_work_view(Work(id=name, files=files, runs=runs_by_work[name], **asdict(documents[name])), resolver)
        for name, files in files_by_work.items()
    ]


def _read_cached_documents(repo: Repo, files_by_work: dict[str, frozenset[str]]) -> dict[str, WorkDocuments]:
    works_directory = str(repo.works)
    stamps = {name: compute_work_stamp(f"{works_directory}/{name}", files) for name, files in files_by_work.items()}
    return get_cached(
        repo,
        _CACHE_NAME,
        WorkDocuments,
        stamps,
        lambda name: _read_documents(repo, name, files_by_work[name]),
        lambda documents: not documents.problems,
    )


def _read_documents(repo: Repo, name: str, files: frozenset[str]) -> WorkDocuments:
    decisions: list[DecisionRow] = []
    findings_log = FindingsLog({}, {}, frozenset())
    contents = {}
    problems = []
    try:
        contents = read_artifacts(
            repo, name, [artifact for artifact in ("intent", "plan") if f"{artifact}.md" in files]
        )
        decisions = read_decisions(repo, name) if "decisions.jsonl" in files else decisions
        findings_log = read_findings_log(repo, name) if "review-findings.jsonl" in files else findings_log
    except (BuildbeatError, OSError) as error:
        problems.append(str(error))
    acceptances = get_acceptances(decisions)
    intent, plan = (
        _build_artifact(contents.get(artifact), acceptances.get(artifact)) for artifact in ("intent", "plan")
    )
    closure = next((row for row in reversed(decisions) if row.is_closing), None)
    return WorkDocuments(intent, plan, closure, findings_log, tuple(problems))


def _build_artifact(data: bytes | None, acceptance: DecisionRow | None) -> Artifact:
    if data is None or acceptance is None:
        return Artifact(exists=data is not None, accepted=False, stale=False)
    is_stale = not matches_text_digest(data, str(acceptance.subject.get("digest")))
    return Artifact(exists=True, accepted=not is_stale, stale=is_stale, by=acceptance.by, at=acceptance.ts)


def _build_work_view(work: Work, resolver: StageResolver) -> WorkView:
    stage = resolver.get_stage(work)
    delivery = resolver.deliveries.get(work.id)
    findings = derive_finding_statuses(work.findings_log, work.runs)
    latest_run = work.latest_run
    run_errors = (run.reason or f"the record of {run.id} has no terminal status" for run in work.damaged_runs)
    return WorkView(
        work=work.id,
        stage=stage.name,
        intent=work.intent,
        plan=work.plan,
        env_facts="env-facts.md" in work.files,
        open_findings=sum(finding.state == "open" and finding.severity < "P2" for finding in findings),
        runs=len(work.runs),
        cost=_aggregate_cost(work.runs, len(findings)) if work.runs else None,
        latest=_build_latest_run(latest_run) if latest_run else None,
        merged=delivery is not None,
        merged_candidate=delivery.candidate if delivery else None,
        pull_request=resolver.get_pull_request(work),
        problems=(*work.problems, *run_errors),
        flags=stage.flags,
        advice=stage.advice,
        hints=tuple(stage.hints),
    )


def _aggregate_cost(runs: Sequence[RunSummary], finding_count: int) -> WorkCost:
    costs = [run.cost for run in runs]
    return WorkCost(
        runs=len(runs),
        review_rounds=sum(cost.review_rounds for cost in costs),
        findings=finding_count,
        human_waits=sum(cost.human_waits for cost in costs),
        infra_failures=sum(cost.infra_failures for cost in costs),
        worker_ms=sum(cost.worker_ms for cost in costs),
        first_at=min((run.created_at for run in runs if run.created_at), default=None),
        last_at=max(run.updated_at for run in runs) or None,
        spend=sum((cost.spend for cost in costs), Spend()),
    )


def _build_latest_run(run: RunSummary) -> LatestRun:
    source = "runtime" if run.has_ledger else "run-record"
    transition = run.waiting[0] if run.waiting else None
    reason = None if run.status == "DAMAGED" else run.reason
    return LatestRun(run.id, run.status, run.candidate, run.updated_at, source, reason, transition)

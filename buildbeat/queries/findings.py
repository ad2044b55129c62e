"""Derives the status of each finding of a Work."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, field

from buildbeat.kernel.findings import Severity, is_similar
from buildbeat.store.layout import Repo
from buildbeat.store.runs.history import list_runs
from buildbeat.store.runs.summary import RunSummary
from buildbeat.store.works.findings_log import AdjudicationRow, FindingRow, FindingsLog, read_findings_log
from buildbeat.store.works.work import require_work

State = Literal["open", "accepted", "dismissed", "resolved"]


class FindingStatus(Struct, frozen=True):
    fingerprint: str
    severity: Severity
    summary: str
    file: str | None
    line: int | None
    #: The Run that first raised it.
    run: str
    state: State
    adjudication: AdjudicationRow | None = field(name="ruling")


def list_findings(repo: Repo, work: str) -> list[FindingStatus]:
    require_work(repo, work)
    return derive_finding_statuses(read_findings_log(repo, work), [run for run in list_runs(repo) if run.work == work])


def derive_finding_statuses(findings_log: FindingsLog, runs: Sequence[RunSummary]) -> list[FindingStatus]:
    """`runs` are the Work's, oldest first."""
    latest_run_by_step = {step: run for run in runs if run.status != "DAMAGED" for step in run.last_fingerprints}
    statuses = []
    for row in findings_log.findings.values():
        adjudication = (
            findings_log.adjudications.get(row.finding.normalized_summary) if findings_log.adjudications else None
        )
        state: State = "accepted" if adjudication else "open"
        if adjudication and adjudication.action == "dismiss":
            state = "dismissed"
        elif _is_resolved(row, findings_log, latest_run_by_step):
            state = "resolved"
        statuses.append(
            FindingStatus(row.fingerprint, row.severity, row.summary, row.file, row.line, row.run, state, adjudication)
        )
    return statuses


def _is_resolved(row: FindingRow, findings_log: FindingsLog, latest_run_by_step: dict[str, RunSummary]) -> bool:
    """Return whether the step that raised `row` has run again, and no step's last verdict has a similar finding."""
    run = latest_run_by_step.get(row.step)
    if run is None or not (run.id == row.run or run.created_at > row.ts):
        return False
    fingerprints = {
        fingerprint
        for step, latest_run in latest_run_by_step.items()
        for fingerprint in latest_run.last_fingerprints[step]
    }
    current_findings = (
        findings_log.findings[fingerprint].finding
        for fingerprint in fingerprints
        if fingerprint in findings_log.findings
    )
    return row.fingerprint not in fingerprints and not any(
        is_similar(row.finding, finding) for finding in current_findings
    )

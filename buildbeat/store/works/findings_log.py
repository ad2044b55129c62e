"""A Work's `review-findings.jsonl`: every finding that a review raised, and the users' adjudications."""

from pathlib import Path
from typing import cast

from msgspec import Struct

from buildbeat.common.record import Record
from buildbeat.kernel.events import Via
from buildbeat.kernel.findings import Adjudication, Finding, Severity
from buildbeat.kernel.run.state import RunState
from buildbeat.store.json_lines import append_rows, read_rows
from buildbeat.store.layout import Repo
from buildbeat.store.locks import wait_for_lock


class FindingRow(Record, frozen=True, tag_field="kind", tag="finding"):
    ts: str
    run: str
    step: str
    attempt: int
    id: str
    severity: Severity
    summary: str
    fingerprint: str
    file: str | None = None
    line: int | None = None
    re_raised: bool = False

    @property
    def finding(self) -> Finding:
        return Finding(self.severity, self.summary, self.file, self.line)


class AdjudicationRow(Record, frozen=True, tag_field="kind", tag="adjudication"):
    ts: str
    fingerprint: str
    action: Adjudication
    by: str
    note: str | None = None
    via: Via | None = None


class FindingsLog(Struct, frozen=True):
    #: The first row of each finding, by fingerprint.
    findings: dict[str, FindingRow]
    #: The latest adjudication of each finding, by normalized summary.
    adjudications: dict[str, AdjudicationRow]
    ids: frozenset[str]

    @property
    def dismissed(self) -> frozenset[str]:
        return frozenset(summary for summary, row in self.adjudications.items() if row.action == "dismiss")

    def get_adjudication(self, finding: Finding) -> str:
        """Return `open`, `accept` or `dismiss` for `finding`."""
        row = self.adjudications.get(finding.normalized_summary) if self.adjudications else None
        return row.action if row else "open"


def get_findings_path(repo: Repo, work: str) -> Path:
    return repo.get_work_directory(work) / "review-findings.jsonl"


def read_findings_log(repo: Repo, work: str) -> FindingsLog:
    rows = read_rows(
        repo, get_findings_path(repo, work), cast("type[FindingRow | AdjudicationRow]", FindingRow | AdjudicationRow)
    )
    finding_rows = [row for row in rows if isinstance(row, FindingRow)]
    findings: dict[str, FindingRow] = {}
    for row in finding_rows:
        findings.setdefault(row.fingerprint, row)
    adjudication_rows = (row for row in rows if isinstance(row, AdjudicationRow) and row.fingerprint in findings)
    adjudications = {findings[row.fingerprint].finding.normalized_summary: row for row in adjudication_rows}
    return FindingsLog(findings, adjudications, frozenset(row.id for row in finding_rows))


def record_adjudication(repo: Repo, work: str, row: AdjudicationRow) -> None:
    with wait_for_lock(repo, "work-files"):
        read_findings_log(repo, work)  # raises Damaged instead of appending to an invalid file
        append_rows(get_findings_path(repo, work), [row])


def copy_findings(repo: Repo, state: RunState) -> None:
    """Append the findings of `state` that the log lacks. Idempotent, so a crash before this call loses nothing."""
    if not any(review.findings for review in state.reviews):
        return
    with wait_for_lock(repo, "work-files"):
        findings_log = read_findings_log(repo, state.work)
        logged_fingerprints = set(findings_log.findings)
        rows = []
        for review in state.reviews:
            suppressed = {fingerprint for item in review.evidence for fingerprint in item.suppressed_fingerprints}
            for number, finding in enumerate(review.findings or (), 1):
                row = FindingRow(
                    ts=review.finished_at or "",
                    run=state.id,
                    step=review.step,
                    attempt=review.number,
                    id=f"F-{state.id}-{review.step}-{review.number}-{number}",
                    severity=finding.severity,
                    summary=finding.summary,
                    fingerprint=finding.fingerprint,
                    file=finding.file,
                    line=finding.line,
                    re_raised=finding.fingerprint in suppressed,
                )
                if row.fingerprint not in logged_fingerprints or (row.re_raised and row.id not in findings_log.ids):
                    rows.append(row)
                    logged_fingerprints.add(row.fingerprint)
        append_rows(get_findings_path(repo, state.work), rows)

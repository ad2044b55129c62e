"""The header of an intent draft, and how probe results and triage decisions change it."""

import hashlib
from typing import Literal

from msgspec.structs import replace

from buildbeat.common.errors import Hint, create_hint
from buildbeat.common.record import Record
from buildbeat.kernel.events import EvidenceStatus, Via
from buildbeat.observe.events import Action, ProbeEvidence, Severity, rank_severity

DraftStatus = Literal["draft", "accepted", "scheduled", "dismissed"]
#: The reason why a draft needs triage.
Cause = Literal["drafted", "reopened", "relapsed", "escalated"]
Outcome = Cause | Literal["already-queued", "suppressed", "recovered"]

CAUSE_DESCRIPTIONS: dict[str, str] = {
    "drafted": "new draft",
    "reopened": "reopened: the severity is higher than when it was dismissed",
    "relapsed": "reopened: the failure recurred",
    "escalated": "reopened: the severity increased",
}
_STATUS_BY_ACTION: dict[Action, DraftStatus] = {"fix_now": "accepted", "schedule": "scheduled", "dismiss": "dismissed"}


class Triage(Record, frozen=True):
    action: Action
    by: str
    at: str
    via: Via | None = None
    note: str | None = None


class Header(Record, frozen=True):
    id: str
    fingerprint: str
    provider: str
    kind: str
    subject: str
    severity: Severity
    status: DraftStatus
    evidence_digest: str
    created: str
    updated: str
    triage: Triage | None = None
    dismissed_severity: Severity | None = None
    #: When the probe passed again. This is not a `status` value, because the npm tool rejects unknown ones.
    recovered: str | None = None
    work: str | None = None

    @property
    def is_open(self) -> bool:
        """Whether the draft needs triage. A recovered one does not: dismissing it would suppress the next outage."""
        return self.status == "draft" and not self.recovered

    @property
    def can_recover(self) -> bool:
        return self.status != "dismissed" and not self.recovered


def compute_fingerprint(evidence: ProbeEvidence, status: EvidenceStatus | None = None) -> str:
    key = "|".join((evidence.provider, evidence.kind, evidence.subject, status or evidence.status))
    return hashlib.sha256(key.encode()).hexdigest()[:16]


def apply_failure(
    header: Header | None, evidence: ProbeEvidence, severity: Severity, now: str
) -> tuple[Outcome, Header]:
    """Return the outcome and the new header for `evidence` that reached the intent band."""
    if header is None:
        fingerprint = compute_fingerprint(evidence)
        return "drafted", Header(
            id=fingerprint,
            fingerprint=fingerprint,
            provider=evidence.provider,
            kind=evidence.kind,
            subject=evidence.subject,
            severity=severity,
            status="draft",
            evidence_digest=evidence.digest,
            created=now,
            updated=now,
        )
    updated_header = replace(header, severity=severity, evidence_digest=evidence.digest, updated=now)
    reopened_header = replace(
        updated_header, status="draft", triage=None, dismissed_severity=None, recovered=None, work=None
    )
    is_more_severe = rank_severity(severity) > rank_severity(header.dismissed_severity or header.severity)
    if header.status == "dismissed":
        return ("reopened", reopened_header) if is_more_severe else ("suppressed", header)
    if header.recovered:
        return "relapsed", reopened_header
    if is_more_severe and header.status != "accepted":
        return "escalated", reopened_header
    return "already-queued", updated_header if is_more_severe else header


def apply_triage(header: Header, triage: Triage, work: str | None) -> Header:
    is_dismissed = triage.action == "dismiss"
    return replace(
        header,
        status=_STATUS_BY_ACTION[triage.action],
        updated=triage.at,
        triage=triage,
        dismissed_severity=header.severity if is_dismissed else None,
        recovered=None if is_dismissed else header.recovered,
        work=work or header.work,
    )


def list_triage_hints(header: Header) -> tuple[Hint, ...]:
    descriptions = {
        "fix_now": "create a Work for it",
        "schedule": "defer it",
        "dismiss": "suppress it until its severity increases",
    }
    command = ("observe", "triage", "--intent", header.fingerprint, "--action")
    return tuple(create_hint(*command, action, why=description) for action, description in descriptions.items())

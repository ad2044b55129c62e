"""Creates and updates intent drafts. Only the header and the evidence section are rewritten; user text is kept."""

import re

from msgspec import Struct
from msgspec.structs import replace

from buildbeat.common.text import strip_control_sequences
from buildbeat.observe.drafts.model import CAUSE_DESCRIPTIONS, Header, Outcome, apply_failure, compute_fingerprint
from buildbeat.observe.drafts.storage import Draft, get_drafts_directory, read_drafts, write_draft
from buildbeat.observe.events import OBSERVER, IntentDrafted, IntentRecovered, ProbeEvidence, ProbeState, Severity
from buildbeat.observe.journal import Journal
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.chain import get_current_timestamp
from buildbeat.store.output import logs

_SECTION_START = "<!-- buildbeat-evidence -->"
_SECTION_END = "<!-- /buildbeat-evidence -->"
_SECTION_PATTERN = re.compile(rf"^{_SECTION_START}\r?$.*?^{_SECTION_END}\r?$", re.DOTALL | re.MULTILINE)


class DraftChange(Struct, frozen=True, rename="camel"):
    outcome: Outcome
    intent_ref: str
    header: Header


async def update_draft(repo: Repo, journal: Journal, probe: ProbeState, severity: Severity) -> list[DraftChange]:
    """Create, reopen or update the draft for the last failure of `probe`."""
    fingerprint = compute_fingerprint(probe.last)
    existing = read_drafts(repo).find_draft(fingerprint)
    path = get_drafts_directory(repo) / f"INTENT-{fingerprint}.md"
    if existing is None and path.exists():
        return []  # the file is invalid, which the cycle reports, and may contain a user's edits
    outcome, header = apply_failure(
        existing.header if existing else None, probe.last, severity, get_current_timestamp()
    )
    draft = replace(existing, header=header) if existing else Draft(path, header, _format_title(probe.last))
    ref = repo.get_relative_path(draft.path)
    if outcome in CAUSE_DESCRIPTIONS:
        # Write the ledger first. If the cycle is killed before it writes the draft, the next cycle creates it.
        # In the opposite order, the notification would be lost.
        await journal.append_events(IntentDrafted(ref, header.provider, severity, fingerprint, outcome), actor=OBSERVER)
    if draft != existing:
        earlier_work = existing.header.work if existing and not header.work else None
        write_draft(update_evidence_section(repo, draft, probe, earlier_work))
    return [DraftChange(outcome, ref, header)]


async def mark_recovered(repo: Repo, journal: Journal, evidence: ProbeEvidence) -> list[DraftChange]:
    """Mark the drafts of the probe that produced the passing `evidence` as recovered."""
    fingerprints = (compute_fingerprint(evidence, "failed"), compute_fingerprint(evidence, "unverified"))
    changes = []
    for draft in read_drafts(repo).valid:
        if draft.header.fingerprint in fingerprints and draft.header.can_recover:
            timestamp = get_current_timestamp()
            header = replace(draft.header, recovered=timestamp, updated=timestamp)
            ref = repo.get_relative_path(draft.path)
            await journal.append_events(IntentRecovered(ref, header.fingerprint), actor=OBSERVER)
            body = re.sub(
                rf"(?m)^(?={_SECTION_END})", f"The probe passed again at {timestamp}.\n\n", draft.body, count=1
            )
            write_draft(replace(draft, header=header, body=body))
            changes.append(DraftChange("recovered", ref, header))
    return changes


def has_evidence(draft: Draft) -> bool:
    return bool(_SECTION_PATTERN.search(draft.body))


def update_evidence_section(repo: Repo, draft: Draft, probe: ProbeState, earlier_work: str | None = None) -> Draft:
    parts = [_SECTION_START, "## Evidence", f"Observed at {probe.at}, with severity {draft.header.severity}."]
    if earlier_work:
        parts.append(f"The failure recurred after {earlier_work}.")
    parts += _describe_evidence(repo, "The probe", probe.last)
    if probe.diagnosis:
        parts += ["## Diagnosis", *_describe_evidence(repo, "The diagnosis", probe.diagnosis)]
    section = "\n\n".join([*parts, _SECTION_END])
    body, match_count = _SECTION_PATTERN.subn(lambda _: section, draft.body, count=1)
    return replace(draft, body=body if match_count else f"{body.rstrip()}\n\n{section}\n")


def _format_title(evidence: ProbeEvidence) -> str:
    verb = "fails" if evidence.status == "failed" else "could not complete"
    return strip_control_sequences(f"# The probe {evidence.provider} {verb}: {evidence.kind} of {evidence.subject}\n")


def _describe_evidence(repo: Repo, label: str, evidence: ProbeEvidence) -> list[str]:
    # Only a diagnosis is quoted with the status `passed`, which does not mean that the system is healthy.
    outcome = "ran" if evidence.status == "passed" else " ".join((evidence.ending or evidence.status).split())
    parts = [f"{label} {outcome}. Its log is `{evidence.evidence_ref}` ({evidence.digest})."]
    if evidence.changed:
        parts.append(f"It should be read-only, but these files changed while it ran: {list(evidence.changed)}")
    if excerpt := logs.read_excerpt(repo.root / evidence.evidence_ref):
        # Indented, so that no line of it can end the quotation or this section.
        parts += ["Output excerpt:", "\n".join(f"    {line}" for line in excerpt.splitlines())]
    return parts

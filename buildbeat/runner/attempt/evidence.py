"""Creates the evidence of an attempt from its worker's log, verdict and screenshots."""

from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from buildbeat.common.files import replace_file
from buildbeat.common.record import compute_digest
from buildbeat.kernel.events import EvidenceRecorded, EvidenceStatus
from buildbeat.kernel.findings import Finding, Verdict, filter_blocking
from buildbeat.runner.attempt.context import AttemptContext, ExecutionResult
from buildbeat.runner.attempt.criteria import evaluate_criteria, list_empty_section_flags, read_criteria
from buildbeat.runner.attempt.results import EvidenceResult, PhaseResults
from buildbeat.store.output.logs import compute_file_digest
from buildbeat.store.works.findings_log import read_findings_log

_IMAGE_SIGNATURES = (b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff", b"GIF8", b"RIFF")


def collect_evidence(
    context: AttemptContext, execution: ExecutionResult, phases: PhaseResults, cache_key: str | None
) -> EvidenceResult:
    """Return the evidence. The log gets `cache_key` only for a pass that has no verdict and no screenshot."""
    failure = phases.failure
    candidate = phases.candidate
    subject = candidate.pin.candidate if candidate.pin and not candidate.is_rewrite else context.state.head
    attachments = []
    tree_flags: tuple[str, ...] = ()
    if phases.output.verdict and not (failure and failure.violation):
        attachments.append(_store_verdict(context, phases.output.verdict, subject, is_passing=failure is None))
        if context.step.kind == "review":
            tree_flags = tuple(list_empty_section_flags(context))
    attachments += _collect_screenshots(context, subject, "failed" if failure else "passed")
    status = "failed" if failure and failure.status == "blocked" else phases.output.evidence_status
    is_reusable = not (failure or candidate.is_rewrite or attachments)
    log = context.create_evidence(execution.log_path, execution.log_digest, status, subject=subject)
    log = replace(log, tests=phases.output.tests, cache_key=cache_key if is_reusable else None)
    return EvidenceResult(log=log, attachments=tuple(attachments), tree_flags=tree_flags)


def _store_verdict(context: AttemptContext, verdict: Verdict, subject: str, *, is_passing: bool) -> EvidenceRecorded:
    """Write `verdict` in canonical form, so that the file has the envelope's digest. The original becomes `.txt`."""
    path = context.get_path("outputs", ".json")
    dismissed = read_findings_log(context.session.repo, context.state.work).dismissed
    if path.is_file():
        path.replace(path.with_suffix(".txt"))
    findings = verdict.findings
    criteria = read_criteria(context) if context.step.kind == "review" else []
    if criteria and context.uses_built_in_prompt and is_passing:
        criteria = evaluate_criteria(context, criteria, verdict.criteria)
        findings += tuple(
            Finding("P1", criterion.failure_summary) for criterion in criteria if criterion.failure_summary
        )
    content = msgspec.json.encode({"status": verdict.status, "findings": findings}, order="sorted")
    replace_file(path, content)
    status: EvidenceStatus = "passed" if is_passing and not filter_blocking(findings, dismissed) else "failed"
    fingerprints = tuple(finding.fingerprint for finding in findings if finding.normalized_summary in dismissed)
    evidence = context.create_evidence(path, compute_digest(content), status, "review", subject=subject)
    return replace(evidence, findings=findings, suppressed_fingerprints=fingerprints, criteria=tuple(criteria))


def _collect_screenshots(context: AttemptContext, subject: str, status: EvidenceStatus) -> list[EvidenceRecorded]:
    directory = context.get_path("screenshots")
    screenshots = [
        context.create_evidence(path, compute_file_digest(path), status, "screenshot", subject=subject)
        for path in sorted(directory.rglob("*"))
        if _is_image(path)
    ]
    with suppress(OSError):  # only an empty directory is removed
        directory.rmdir()
    return screenshots


def _is_image(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(8).startswith(_IMAGE_SIGNATURES)

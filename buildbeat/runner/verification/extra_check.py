"""Runs a step's check on a tree other than the candidate, such as a trial merge."""

from anyio.to_thread import run_sync
from msgspec import Struct
from msgspec.structs import replace

from buildbeat.kernel.events import EvidenceRecorded, EvidenceStatus, TestReport
from buildbeat.runner.attempt.context import AttemptContext
from buildbeat.runner.attempt.launch import build_attempt_command, prepare_process_command
from buildbeat.runner.attempt.results import Failure
from buildbeat.runner.attempt.sink import discard_live_output
from buildbeat.runner.attempt.worker_output import read_worker_output
from buildbeat.runner.verification.pool import acquire_slot
from buildbeat.runner.verification.preparation import prepare_checkout


class CheckResult(Struct, frozen=True):
    #: `unverified` means an infrastructure failure, which says nothing about the tree.
    status: EvidenceStatus
    problem: str | None
    excerpt: str | None
    #: The log of the check, or of the setup that failed.
    evidence: EvidenceRecorded | None
    tests: TestReport | None = None
    needs_credentials: bool = False


async def run_extra_check(
    context: AttemptContext, commit: str, *, part: str, trusted_commit: str, overlay_tree: str | None = None
) -> CheckResult:
    """Run the check of `context.step` on `commit`, or on `overlay_tree` after the setup of `commit`.

    `trusted_commit` is the nearest commit that no worker wrote. The log is named `<step><part>-<attempt>.log`.
    The ledger does not change.
    """
    if context.slot is None:
        async with acquire_slot(context.session.repo.root, context.session.owner_id) as slot:
            return await run_extra_check(
                replace(context, slot=slot), commit, part=part, trusted_commit=trusted_commit, overlay_tree=overlay_tree
            )
    slot = context.slot
    context = replace(context, part=part, advice=())
    try:
        record = await prepare_checkout(context, slot, commit, trusted_commit, overlay_tree)
        if isinstance(record, Failure):
            return _convert_setup_failure(record, commit)
        command = build_attempt_command(context)
        process_command = await run_sync(prepare_process_command, context, command)
        execution = await context.run_command(process_command, command.argv)
        output = await run_sync(read_worker_output, context, execution)
    finally:
        discard_live_output(context.session, context.step.id, context.number)
    findings = output.verdict.findings if output.verdict else ()
    if not output.failure and any(finding.severity < "P2" for finding in findings):
        output = replace(output, failure=Failure("it reported a blocking finding"))
    evidence = context.create_evidence(execution.log_path, execution.log_digest, output.evidence_status, subject=commit)
    return CheckResult(
        status=output.evidence_status,
        problem=output.failure.problem if output.failure else None,
        excerpt=output.excerpt if output.failure else None,
        evidence=replace(evidence, tests=output.tests),
        tests=output.tests,
    )


def _convert_setup_failure(failure: Failure, commit: str) -> CheckResult:
    assert failure.log is not None
    evidence = replace(failure.log.evidence, subject=commit, status="unverified")
    return CheckResult(
        "unverified", failure.problem, failure.log.excerpt, evidence, needs_credentials=failure.needs_credentials
    )

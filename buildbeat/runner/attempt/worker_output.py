"""Reads what a worker reports: its exit status, its agent's event stream, its verdict and its test report."""

from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from buildbeat.agents import load_profile
from buildbeat.agents.codex import find_sandbox_failure
from buildbeat.common.errors import BadInput
from buildbeat.common.files import replace_file
from buildbeat.execution.results.verdict import READ_LIMIT, InvalidVerdict, read_verdict
from buildbeat.kernel.criteria import Claim, Reference
from buildbeat.kernel.events import StepStatus
from buildbeat.kernel.findings import Finding
from buildbeat.kernel.usage import Usage
from buildbeat.runner.attempt.context import AttemptContext, ExecutionResult
from buildbeat.runner.attempt.criteria import read_criteria
from buildbeat.runner.attempt.denied_writes import explain_denied_write
from buildbeat.runner.attempt.launch import COMMAND_NOT_RUNNABLE_CODES, find_conversation_id, is_sandboxed
from buildbeat.runner.attempt.results import AgentReport, Failure, WorkerOutput
from buildbeat.store.output.excerpt import OMISSION_MARKER
from buildbeat.store.output.logs import compute_file_digest

_MAX_MESSAGE_LENGTH = 1500
_MAX_REFERENCE_COUNT = 20
_MAX_REFERENCE_LENGTH = 500


def read_worker_output(context: AttemptContext, execution: ExecutionResult) -> WorkerOutput:
    exit_code = execution.exit_status.code
    failure = _classify_exit(context, execution)
    output = WorkerOutput(failure=failure, exit_code=exit_code, excerpt=execution.read_excerpt())
    if context.worker.agent:
        output = _add_agent_report(context, execution, output, context.worker.agent)
    if exit_code and not output.agent.fault and is_sandboxed(context):
        failure = output.failure or Failure(f"it exited with status {exit_code}")
        output = replace(output, failure=explain_denied_write(context, execution.live_files, failure) or output.failure)
    output = _add_verdict(context, execution, output)
    return _add_test_report(context, output)


def _classify_exit(context: AttemptContext, execution: ExecutionResult) -> Failure | None:
    exit_status = execution.exit_status
    if exit_status.problem:
        status: StepStatus = "failed" if exit_status.code else "crashed"
        problem = f"the {context.role} {exit_status.problem}"
        return Failure.from_infrastructure(problem, "timeout" if exit_status.timed_out else status)
    if exit_status.code in COMMAND_NOT_RUNNABLE_CODES and (context.worker.line or is_sandboxed(context)):
        problem = f"the {context.role} names a program that is missing or cannot be run"
        return Failure.from_infrastructure(problem, "failed")
    if context.step.expect == "failure":
        if exit_status.code == 0:
            return Failure("it passed, but it is expected to fail: the new tests prove nothing")
        return None
    if exit_status.code:
        return Failure(f"it exited with status {exit_status.code}")
    is_scripted_review = context.step.kind == "review" and not context.worker.agent
    if is_scripted_review and (error := find_sandbox_failure(execution.live_files.paths)):
        problem = context.sanitize_text(f"the reviewer's own sandbox cannot start: {error}")
        return Failure.from_infrastructure(problem, "failed")
    return None


def _add_agent_report(
    context: AttemptContext, execution: ExecutionResult, output: WorkerOutput, agent_name: str
) -> WorkerOutput:
    """Return `output` with the content of the agent's event stream. Any failure of an agent is infrastructure."""
    profile = load_profile(agent_name)
    summary = profile.read_summary(*execution.live_files.paths)
    provider_switches = profile.list_enabled_switches(context.worker)
    usage = summary.usage
    if usage and summary.is_usage_cumulative:
        usage = _subtract_earlier_usage(context, usage)
    report = AgentReport(
        final_message=summary.message,
        usage=usage,
        fault=summary.fault,
        retry_after_ms=summary.retry_after_ms,
        # The agent's login command does not sign in to a cloud provider.
        remedy=profile.login_command if summary.fault == "login" and not provider_switches else (),
        conversation=summary.conversation_id,
    )
    excerpt_lines = (output.excerpt or "").splitlines()
    lines = [profile.describe_line(line) for line in excerpt_lines if not line.startswith(("{", OMISSION_MARKER))]
    lines.append((summary.message or "")[-_MAX_MESSAGE_LENGTH:])
    excerpt = context.sanitize_text("\n".join(filter(None, lines)))

    failure = output.failure
    is_classified = failure is not None and failure.is_infrastructure
    if summary.fault or (not is_classified and (summary.problem or failure)):
        cause = summary.problem or (failure.problem if failure else summary.fault)
        provider_note = f" (with the provider that {provider_switches[0]} selects)" if provider_switches else ""
        failure = Failure.from_infrastructure(context.sanitize_text(f"{agent_name}: {cause}{provider_note}"), "failed")
    elif context.step.kind != "write" and not failure and (read_error := summary.get_read_failure()):
        problem = f"{agent_name} could read no file, so its verdict is invalid: {read_error}"
        failure = Failure.from_infrastructure(context.sanitize_text(problem), "failed")
    return replace(output, failure=failure, excerpt=excerpt, agent=report)


def _subtract_earlier_usage(context: AttemptContext, total_usage: Usage) -> Usage:
    """Return this attempt's share of the `total_usage` of a resumed conversation."""
    conversation_id = find_conversation_id(context)
    usage = total_usage
    for attempt in context.state.attempts:
        result = attempt.result
        if conversation_id and result and result.conversation == conversation_id and result.usage:
            usage = usage.subtract_usage(result.usage)
    return usage


def _add_verdict(context: AttemptContext, execution: ExecutionResult, output: WorkerOutput) -> WorkerOutput:
    """Return `output` with the verdict. A review must give one; any other worker may, and it is then enforced."""
    is_judging = context.step.kind != "write"
    is_required = is_judging and (context.step.kind == "review" or bool(context.worker.agent))
    path = context.get_path("outputs", ".json")
    file_text = _read_text(path) if path.is_file() else ""
    if file_text:
        replace_file(path, context.sanitize_text(file_text).encode(), durable=False)
    if output.failure or not (is_required or _is_envelope(file_text)):
        return output
    text = file_text.strip()
    if not text:
        text = (output.agent.final_message or "") if context.worker.agent else _read_text(execution.live_files.stdout)
    has_criteria = context.uses_built_in_prompt and bool(read_criteria(context))
    try:
        verdict = read_verdict(
            text, with_criteria=has_criteria, is_review=is_judging, sanitize_text=context.sanitize_text
        )
    except InvalidVerdict as error:
        return replace(output, failure=Failure.from_infrastructure(context.sanitize_text(str(error)), "invalid-output"))
    if verdict.status != "succeeded":
        output = replace(output, failure=Failure(f"it reported the status {verdict.status}"))
    if not (is_required or (verdict.findings and is_judging)):
        return output
    findings = tuple(_sanitize_finding(context, finding) for finding in verdict.findings)
    claims = tuple(_sanitize_claim(context, claim) for claim in verdict.criteria)
    return replace(output, verdict=replace(verdict, findings=findings, criteria=claims))


def _add_test_report(context: AttemptContext, output: WorkerOutput) -> WorkerOutput:
    """Return `output` with the test report. With one, a check passes only if tests ran and none failed."""
    failure = output.failure
    if not context.worker.report or context.step.expect == "failure" or (failure and failure.is_infrastructure):
        return output
    from buildbeat.execution.results.junit import read_report, redact_report

    source_path = context.directory / context.worker.report
    try:
        tests = read_report(source_path)
        content = redact_report(source_path, context.redactor) if context.redactor else source_path.read_bytes()
    except BadInput as error:
        problem = f"UNVERIFIED: {context.sanitize_text(str(error))}"
        return replace(output, failure=failure or Failure.from_infrastructure(problem, "invalid-output"))
    if not failure and tests.failed:
        failure = Failure(f"its report shows {tests.failed} failed test(s), although it exited with status 0")
    elif not failure and tests.total == tests.skipped:
        problem = f"UNVERIFIED: {context.worker.report} shows that no test ran"
        failure = Failure.from_infrastructure(problem, "invalid-output")
    stored_path = context.get_path("reports", ".xml")
    replace_file(stored_path, content)
    failing_tests = tuple(map(context.sanitize_text, read_report(stored_path).failing)) if tests.failed else ()
    output = replace(output, failure=failure, tests=replace(tests, failing=failing_tests))
    evidence = context.create_evidence(stored_path, compute_file_digest(stored_path), output.evidence_status, "test")
    return replace(output, test_evidence=replace(evidence, grade="L3"))


def _is_envelope(text: str) -> bool:
    """Return whether `text` is meant as a verdict. A JSON object without `status` and `findings` is not."""
    with suppress(ValueError, RecursionError):
        return bool({"status", "findings"} & set(msgspec.json.decode(text, type=dict[str, msgspec.Raw])))
    return bool(text.strip())


def _sanitize_finding(context: AttemptContext, finding: Finding) -> Finding:
    file = finding.file and context.sanitize_text(_make_relative(context, finding.file))
    return replace(finding, summary=context.sanitize_text(finding.summary), file=file)


def _sanitize_claim(context: AttemptContext, claim: Claim) -> Claim:
    def sanitize_field(text: str | None) -> str | None:
        return text and context.sanitize_text(text)[:_MAX_REFERENCE_LENGTH]

    def sanitize_reference(reference: Reference) -> Reference:
        file = sanitize_field(reference.file)
        file = file and _make_relative(context, file)
        return Reference(sanitize_field(reference.test), file, reference.line, sanitize_field(reference.screenshot))

    return replace(claim, evidence=tuple(map(sanitize_reference, claim.evidence[:_MAX_REFERENCE_COUNT])))


def _make_relative(context: AttemptContext, path: str) -> str:
    """Strip the checkout from `path`: an absolute path would send the fixer outside its worktree."""
    return path.removeprefix(f"{context.directory}/")


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(READ_LIMIT).decode("utf-8-sig", errors="replace")

"""The value that each phase of an attempt returns, and the pure function that combines them."""

from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from buildbeat.kernel.events import CandidatePinned, EvidenceRecorded, EvidenceStatus, StepStatus, TestReport, Violation
from buildbeat.kernel.findings import Verdict
from buildbeat.kernel.run.completion import AttemptResult
from buildbeat.kernel.usage import Fault, Usage


class FailureLog(Struct, frozen=True):
    """The log of a failed setup or commit. Its exit code and excerpt replace the worker's."""

    exit_code: int | None
    excerpt: str
    evidence: EvidenceRecorded


class Failure(Struct, frozen=True):
    """Why a phase failed. With the defaults, the candidate is at fault."""

    problem: str
    status: StepStatus = "failed"
    is_infrastructure: bool = False
    violation: Violation | None = None
    needs_credentials: bool = False
    log: FailureLog | None = None

    @classmethod
    def from_violation(cls, violation: Violation, problem: str) -> Self:
        """Return the failure of a worker that broke a rule, whose changes are therefore rejected."""
        return cls(problem, "blocked", violation=violation)

    @classmethod
    def from_infrastructure(cls, problem: str, status: StepStatus = "crashed") -> Self:
        """Return a failure of the worker or its environment, which says nothing about the candidate."""
        return cls(problem, status, is_infrastructure=True)


class SetupResult(Struct, frozen=True, kw_only=True):
    failure: Failure | None = None
    flags: tuple[str, ...] = ()
    tree_flags: tuple[str, ...] = ()


class AgentReport(Struct, frozen=True, kw_only=True):
    """What an agent's event stream says about the attempt."""

    final_message: str | None = None
    usage: Usage | None = None
    fault: Fault | None = None
    retry_after_ms: int | None = None
    remedy: tuple[str, ...] = ()
    conversation: str | None = None


class WorkerOutput(Struct, frozen=True, kw_only=True):
    failure: Failure | None = None
    exit_code: int | None = None
    excerpt: str | None = None
    agent: AgentReport = AgentReport()
    verdict: Verdict | None = None
    tests: TestReport | None = None
    test_evidence: EvidenceRecorded | None = None

    @property
    def evidence_status(self) -> EvidenceStatus:
        has_only_skipped_tests = self.tests is not None and self.tests.total == self.tests.skipped
        if has_only_skipped_tests or (self.failure and self.failure.is_infrastructure):
            return "unverified"
        return "failed" if self.failure else "passed"


class CandidateResult(Struct, frozen=True, kw_only=True):
    """The result of reading the worktree back after the worker, and of committing its changes."""

    failure: Failure | None = None
    flags: tuple[str, ...] = ()
    tree: str | None = None
    pin: CandidatePinned | None = None
    #: A passing check rewrote tracked files, and `pin` is the commit of that rewrite.
    is_rewrite: bool = False
    tcr_commit_count: int = 0
    tcr_revert_count: int = 0
    #: The Git or I/O error that interrupted this phase. The other fields hold what was done before it.
    error: Failure | None = None


class EvidenceResult(Struct, frozen=True, kw_only=True):
    log: EvidenceRecorded | None = None
    #: The verdict and the screenshots.
    attachments: tuple[EvidenceRecorded, ...] = ()
    flags: tuple[str, ...] = ()
    tree_flags: tuple[str, ...] = ()


class Diagnosis(Struct, frozen=True, kw_only=True):
    """What extra checks add to a check: the cause of its failure, or flags on its pass."""

    failure: Failure | None = None
    tree_flags: tuple[str, ...] = ()


class PhaseResults(Struct, frozen=True, kw_only=True):
    """The results in the order of their phases. A phase that did not run has its default."""

    setup: SetupResult = SetupResult()
    output: WorkerOutput = WorkerOutput()
    candidate: CandidateResult = CandidateResult()
    evidence: EvidenceResult = EvidenceResult()
    diagnosis: Diagnosis = Diagnosis()
    #: The Git or I/O error that ended the attempt before its last phase.
    error: Failure | None = None

    @property
    def failure(self) -> Failure | None:
        """The last failure. It keeps the violation, log and infrastructure mark of an earlier one."""
        combined = None
        for failure in (self.setup.failure, self.output.failure, self.candidate.failure, self.diagnosis.failure):
            combined = _combine_failures(combined, failure)
        return _combine_failures(combined, self.error)


def build_attempt_result(phases: PhaseResults) -> AttemptResult:
    failure = phases.failure
    failure_log = failure.log if failure else None
    output = phases.output
    evidence = (
        phases.evidence.log,
        output.test_evidence,
        failure_log.evidence if failure_log else None,
        *phases.evidence.attachments,
    )
    result = AttemptResult(
        exit_code=(failure_log or output).exit_code,
        excerpt=(failure_log or output).excerpt,
        evidence=tuple(filter(None, evidence)),
        flags=phases.setup.flags + phases.candidate.flags + phases.evidence.flags,
        tree_flags=phases.setup.tree_flags + phases.evidence.tree_flags + phases.diagnosis.tree_flags,
        tree=phases.candidate.tree,
        pin=phases.candidate.pin,
        rewrote=phases.candidate.is_rewrite,
        commits=phases.candidate.tcr_commit_count,
        reverts=phases.candidate.tcr_revert_count,
        usage=output.agent.usage,
        fault=output.agent.fault,
        retry_after_ms=output.agent.retry_after_ms,
        remedy=output.agent.remedy,
        conversation=output.agent.conversation,
    )
    if failure is None:
        return result
    return replace(
        result,
        status=failure.status,
        problem=failure.problem,
        infra=failure.is_infrastructure,
        violation=failure.violation,
        needs_credentials=failure.needs_credentials,
    )


def _combine_failures(earlier: Failure | None, later: Failure | None) -> Failure | None:
    if earlier is None or later is None:
        return later or earlier
    return replace(
        later,
        is_infrastructure=later.is_infrastructure or earlier.is_infrastructure,
        violation=later.violation or earlier.violation,
        needs_credentials=later.needs_credentials or earlier.needs_credentials,
        log=later.log or earlier.log,
    )

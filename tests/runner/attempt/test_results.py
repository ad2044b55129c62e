"""How the results of an attempt's phases combine into one `AttemptResult`."""

from buildbeat.kernel.events import EvidenceRecorded
from buildbeat.kernel.usage import Usage
from buildbeat.runner.attempt.results import (
    AgentReport,
    CandidateResult,
    EvidenceResult,
    Failure,
    FailureLog,
    PhaseResults,
    SetupResult,
    WorkerOutput,
    build_attempt_result,
)


def make_evidence(path):
    return EvidenceRecorded(path, "command", "head", "sha256:1", "failed", "L2")


def test_flags_follow_the_order_of_the_phases():
    phases = PhaseResults(
        setup=SetupResult(flags=("setup",)),
        candidate=CandidateResult(flags=("candidate",)),
        evidence=EvidenceResult(flags=("evidence",)),
    )
    result = build_attempt_result(phases)
    assert (result.status, result.flags) == ("succeeded", ("setup", "candidate", "evidence"))


def test_violation_after_a_timeout_remains_an_infrastructure_failure():
    phases = PhaseResults(
        output=WorkerOutput(failure=Failure.from_infrastructure("timed out", "timeout")),
        candidate=CandidateResult(failure=Failure.from_violation("strayed", "left the branch")),
    )
    result = build_attempt_result(phases)
    assert (result.status, result.infra, result.violation) == ("blocked", True, "strayed")


def test_failed_commit_replaces_the_workers_exit_code_and_excerpt():
    commit_log = FailureLog(1, "hook output", make_evidence("commit.log"))
    phases = PhaseResults(
        output=WorkerOutput(exit_code=0, excerpt="worker output"),
        candidate=CandidateResult(failure=Failure("a hook failed", violation="hook", log=commit_log)),
        evidence=EvidenceResult(log=make_evidence("worker.log")),
    )
    result = build_attempt_result(phases)
    assert (result.exit_code, result.excerpt) == (1, "hook output")
    assert [evidence.evidence_ref for evidence in result.evidence] == ["worker.log", "commit.log"]


def test_usage_is_kept_after_a_workspace_error():
    output = WorkerOutput(agent=AgentReport(usage=Usage(micro_dollars=400)))
    result = build_attempt_result(PhaseResults(output=output, error=Failure.from_infrastructure("disk full")))
    assert (result.status, result.usage) == ("crashed", Usage(micro_dollars=400))

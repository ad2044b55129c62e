"""Lists the claims for which a report has no evidence."""

from collections.abc import Iterator, Sequence

from buildbeat.kernel.scope import format_list
from buildbeat.queries.candidate import CandidateView
from buildbeat.queries.formatting import pluralize
from buildbeat.queries.run_view import RunView
from buildbeat.reporting.report.evidence import EvidenceItem


def iter_unverified_claims(run: RunView, items: Sequence[EvidenceItem]) -> Iterator[str]:
    if run.phase == "damaged":
        yield "The Run's record is damaged. Later events cannot be read, so nothing counts as verified."
    elif run.candidate is None:
        yield "There is no candidate, so nothing was checked or reviewed."
    else:
        yield from _describe_check_gaps(run.candidate)
        yield from _describe_review_gaps(run.candidate, items)
        yield from _describe_environment_gaps(run.candidate)
    yield from _describe_evidence_gaps(run, items)
    spend = run.cost.spend if run.cost else None
    if spend is None or (spend.without_money and not spend.micro_dollars):
        yield "The cost is unknown: no worker reported one."
    elif spend.without_money:
        yield f"The cost is a lower bound: {pluralize(spend.without_money, 'attempt')} reported none."


def _describe_check_gaps(candidate: CandidateView) -> Iterator[str]:
    checks = [check for check in candidate.checks or () if check.kind != "review"]
    if not checks:
        yield "No check is known to have run on this candidate."
    for check in checks:
        if check.result not in ("passed", "failed"):
            yield f"{check.step} has no result on this candidate."
        elif check.kind == "check" and check.tests is None:
            yield f"{check.step} produced no test report, so only its exit status is known."
        elif check.tests and check.tests.skipped:
            yield f"{check.step} skipped {pluralize(check.tests.skipped, 'test')}."


def _describe_review_gaps(candidate: CandidateView, items: Sequence[EvidenceItem]) -> Iterator[str]:
    reviews = [item.row for item in items if item.is_current and item.row.kind == "review"]
    if candidate.findings is None:
        yield "No review of this candidate is on record."
    elif reviews and reviews[-1].status != "passed" and not reviews[-1].findings:
        yield "The reviewer did not complete its review."
    if not candidate.criteria:
        yield "No acceptance criteria are known, so nothing ties the evidence to the goal."
    elif unverified_ids := [item.id for item in candidate.criteria if item.status not in ("met", "failed")]:
        yield f"Not backed by evidence: {', '.join(unverified_ids)}."


def _describe_environment_gaps(candidate: CandidateView) -> Iterator[str]:
    if not candidate.sandbox:
        yield "Whether the workers ran in a sandbox is not on record."
    elif "off" in candidate.sandbox:
        quantifier = "The" if len(candidate.sandbox) == 1 else "Some"
        yield f"{quantifier} workers ran without a sandbox, so their effects outside the worktree are unknown."
    if candidate.changes is None:
        yield "Git no longer has the candidate, so the change cannot be shown."
    elif candidate.changes and candidate.merge.result == "unknown":
        yield "Whether it merges cleanly is not known."
    elif candidate.merge.check in ("unchecked", "unverified"):
        yield f"{candidate.merge.ref} has moved, and no check has a result on the merge with it."


def _describe_evidence_gaps(run: RunView, items: Sequence[EvidenceItem]) -> Iterator[str]:
    if not run.has_ledger:
        yield "The ledger does not exist. This page uses the run-record, which no hash chain protects."
    for state, description in (("changed", "no longer matches its digest"), ("gone", "does not exist")):
        if names := [item.name for item in items if item.state == state]:
            yield f"Evidence that {description}: {format_list(names)}."

"""Verifies a Work's records against their digests."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from buildbeat.common.canonical_json import compute_javascript_digest
from buildbeat.common.errors import BuildbeatError, Damaged, Hint
from buildbeat.common.record import compute_json_digest
from buildbeat.kernel.events import RunCompacted
from buildbeat.kernel.run.evidence import list_current_evidence
from buildbeat.kernel.run.state import RunState
from buildbeat.store.json_lines import decode_json
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.delivery_ledger import DeliveryLedger
from buildbeat.store.ledger.run_ledger import read_ledger
from buildbeat.store.output.evidence import is_intact
from buildbeat.store.output.logs import compute_file_digest
from buildbeat.store.runs.run_record import RunRecord, build_run_record, read_record
from buildbeat.store.runs.summary import RunSummary
from buildbeat.store.works.findings_log import read_findings_log
from buildbeat.store.works.work import DecisionRow, read_decisions


class _CompactionEvent(Struct):
    digest: str
    data: RunCompacted


def find_mismatches(repo: Repo, work: str, runs: Sequence[RunSummary]) -> Iterator[BuildbeatError]:
    """Logs and ledgers are not committed to Git, so a missing one is not a mismatch."""
    decisions = None
    try:
        if work:
            decisions = read_decisions(repo, work)
            read_findings_log(repo, work)
            DeliveryLedger(repo, work)
    except BuildbeatError as error:
        yield error
    for run in runs:
        try:
            yield from _verify_run(repo, run, decisions)
        except BuildbeatError as error:
            yield error


def _verify_run(repo: Repo, run: RunSummary, decisions: Sequence[DecisionRow] | None) -> Iterator[Damaged]:
    record = (
        _read_verified_record(repo, run)
        if run.has_ledger
        else read_record(repo, repo.get_run_record_path(run.work, run.id))
    )
    if record is None:
        state = read_ledger(repo, run.id).require_valid_state()
        record = build_run_record(state)
        yield from (*_verify_record(repo, state), *_verify_evidence(repo, state))
    if decisions is not None and record.terminal and record.terminal.status == "SUCCEEDED":
        yield from _verify_approval(repo, record, decisions)


def _read_verified_record(repo: Repo, run: RunSummary) -> RunRecord | None:
    """Return the run-record if it matches the ledger's last event, which avoids a second replay.

    `list_runs` has already verified the chain. Return None on any mismatch, which the replay then reports.
    """
    if run.is_open or run.status == "DAMAGED":
        return None
    try:
        last_event = decode_json(repo.get_ledger_path(run.id).read_bytes().rsplit(b"\n", 2)[-2], _CompactionEvent)
        data = repo.get_run_record_path(run.work, run.id).read_bytes()
        record = decode_json(data, RunRecord)
    except (OSError, ValueError, IndexError, RecursionError):
        return None
    if last_event.digest != run.digest or not _has_digest(data, last_event.data.run_record_digest):
        return None
    digests = {row.ref: row.digest for row in record.evidence}
    with suppress(OSError):
        if all(compute_file_digest(repo.root / ref) == digests.get(ref) for ref in run.evidence_refs):
            return record
    return None


def _verify_evidence(repo: Repo, state: RunState) -> Iterator[Damaged]:
    for item in list_current_evidence(state):
        should_verify = item.status == "passed" and (repo.root / item.evidence_ref).is_file()
        if should_verify and not is_intact(repo.root, replace(item, reused=None)):
            yield Damaged(f"{item.evidence_ref} no longer matches its digest")


def _verify_record(repo: Repo, state: RunState) -> Iterator[Damaged]:
    if state.compacted:
        path = repo.get_run_record_path(state.work, state.id)
        restore_hint = Hint(("git", "restore", repo.get_relative_path(path)), "if it was committed")
        if not path.is_file():
            yield Damaged(f"{repo.get_relative_path(path)} does not exist", restore_hint)
            return
        read_record(repo, path)
        if not _has_digest(path.read_bytes(), state.compacted.run_record_digest):
            yield Damaged(f"{repo.get_relative_path(path)} no longer matches the digest in its ledger", restore_hint)


def _has_digest(data: bytes, digest: str) -> bool:
    """The slower JavaScript encoding is needed only for some records of the npm tool."""
    with suppress(ValueError):
        if compute_json_digest(msgspec.json.decode(data)) == digest:
            return True
    return compute_javascript_digest(json.loads(data)) == digest


def _verify_approval(repo: Repo, record: RunRecord, decisions: Sequence[DecisionRow]) -> Iterator[Damaged]:
    """A fresh clone has only the run-record and `decisions.jsonl`, so each is checked against the other."""
    workspace = record.workspaces.get(record.run)
    decision = record.decisions[-1] if record.decisions else None
    candidate = (workspace.candidate or workspace.base) if workspace else None
    expected_row = (
        ("approved", decision.decision_ref, candidate, decision.subject.evidence_digest) if decision else None
    )
    rows = (
        (row.decision, row.decision_ref, row.subject.get("candidate"), row.subject.get("evidenceDigest"))
        for row in decisions
    )
    if all(row != expected_row for row in rows):
        decisions_path = repo.get_relative_path(repo.get_work_directory(record.work) / "decisions.jsonl")
        yield Damaged(
            f"{record.run} is recorded as approved, but {decisions_path} has no such approval of its candidate"
        )

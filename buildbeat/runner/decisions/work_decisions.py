"""User decisions about a Work: accept its artifacts, adjudicate its findings, close it."""

from collections.abc import Sequence

from buildbeat.common.errors import BadInput, Refused, create_hint
from buildbeat.common.files import replace_file
from buildbeat.common.text import strip_control_sequences
from buildbeat.kernel.findings import Adjudication
from buildbeat.runner.user import identify_user
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.chain import get_current_timestamp
from buildbeat.store.runs.history import list_runs
from buildbeat.store.works.findings_log import AdjudicationRow, FindingRow, read_findings_log, record_adjudication
from buildbeat.store.works.work import (
    CLOSE_TRANSITION,
    DecisionRow,
    compute_artifact_digests,
    get_accepted_digests,
    read_artifacts,
    read_decisions,
    record_decision,
    require_work,
)


def accept_artifacts(repo: Repo, work: str, artifacts: Sequence[str], *, by: str | None = None) -> list[DecisionRow]:
    """Accept the current content of `artifacts`, with either line ending. If one is missing, accept none."""
    user = identify_user(repo, by)
    require_work(repo, work)
    digests = compute_artifact_digests(read_artifacts(repo, work, artifacts))
    if not artifacts:
        raise BadInput("specify the artifact to accept: plan, intent or spec")
    missing_paths = [
        repo.get_relative_path(repo.get_artifact_path(work, name)) for name in artifacts if name not in digests
    ]
    if missing_paths:
        raise Refused(
            f"there is nothing to accept at {', '.join(missing_paths)}; write it, or name another artifact: "
            "plan, intent or spec"
        )
    rows = []
    for name, digest in digests.items():
        subject: dict[str, object] = {"artifact": name, "digest": digest}
        rows.append(record_decision(repo, work, "approved", f"accept-{name}", subject, user.name, user.via))
    return rows


def write_accepted_artifacts(repo: Repo, work: str, files: dict[str, bytes], by: str | None) -> None:
    """Write and accept the artifacts in `files`. Unchanged ones are skipped, so a repeated call records nothing."""
    current_files = read_artifacts(repo, work)
    accepted_digests = get_accepted_digests(read_decisions(repo, work))
    for name, content in files.items():
        if current_files.get(name) != content:
            replace_file(repo.get_artifact_path(work, name), content)
    digests = compute_artifact_digests(files, accepted_digests)
    unaccepted_names = [name for name, digest in digests.items() if accepted_digests.get(name) != digest]
    if unaccepted_names:
        accept_artifacts(repo, work, unaccepted_names, by=by)


def adjudicate_finding(
    repo: Repo, work: str, prefix: str, action: Adjudication, *, by: str | None = None, note: str | None = None
) -> FindingRow:
    """Record `action` for the finding whose fingerprint starts with `prefix`. Exactly one must match."""
    user = identify_user(repo, by)
    require_work(repo, work)
    rows = read_findings_log(repo, work).findings.values()
    matches = [row for row in rows if prefix and row.fingerprint.startswith(prefix.lower())]
    if len(matches) != 1:
        match_lines = "".join(f"\n  {row.finding}" for row in matches)
        list_hint = create_hint("findings", "list", "--work", work)
        raise Refused(
            f"{len(matches) or 'no'} findings of {work} have a fingerprint that starts with {prefix!r}{match_lines}",
            list_hint,
        )
    record_adjudication(
        repo,
        work,
        AdjudicationRow(
            get_current_timestamp(),
            matches[0].fingerprint,
            action,
            user.name,
            note and strip_control_sequences(note),
            user.via,
        ),
    )
    return matches[0]


def close_work(repo: Repo, work: str, result: str, *, cancelled: bool = False, by: str | None = None) -> DecisionRow:
    user = identify_user(repo, by)
    require_work(repo, work)
    if open_runs := [run.id for run in list_runs(repo) if run.work == work and run.is_open]:
        stop_hints = (create_hint("stop", "--run", run, why="stop it first") for run in open_runs)
        raise Refused(f"{work} still has an open Run: {', '.join(open_runs)}", *stop_hints)
    decision = "cancelled" if cancelled else "closed"
    subject: dict[str, object] = {"result": strip_control_sequences(result)}
    return record_decision(repo, work, decision, CLOSE_TRANSITION, subject, user.name, user.via)

"""A Work's artifacts and its `decisions.jsonl`."""

from collections.abc import Iterable, Mapping

from msgspec import field

from buildbeat.common.errors import Refused, create_hint
from buildbeat.common.newlines import compute_text_digest, normalize_newlines
from buildbeat.common.record import Record
from buildbeat.kernel.events import Via
from buildbeat.kernel.run.state import RunState
from buildbeat.store.cache import Stamp, compute_stamp
from buildbeat.store.json_lines import append_rows, read_rows
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.chain import get_current_timestamp
from buildbeat.store.locks import wait_for_lock

ARTIFACTS = ("intent", "spec", "plan")
CLOSE_TRANSITION = "close-work"
#: The first line of a plan that `review` wrote.
REVIEW_PLAN_HEADER = (
    b"<!-- Each `buildbeat review` writes this file again. Delete this line to keep your own plan. -->\n"
)


class DecisionRow(Record, frozen=True, kw_only=True):
    ts: str = ""
    run: str | None = None
    decision_ref: str = ""
    decision: str
    transition: str
    subject: dict[str, object] = field(default_factory=dict)
    by: str = ""
    via: Via | None = None
    reason: str | None = None
    adopted: str | None = None
    resume_at: str | None = None
    revision: str | None = None

    @property
    def is_closing(self) -> bool:
        return self.transition == CLOSE_TRANSITION


def is_planned_by_review(repo: Repo, work: str) -> bool:
    return normalize_newlines(read_artifacts(repo, work, ["plan"]).get("plan", b"")).startswith(REVIEW_PLAN_HEADER)


def require_work(repo: Repo, work: str) -> None:
    if not repo.get_work_directory(work).is_dir():
        raise Refused(
            f"there is no Work {work}: {repo.get_relative_path(repo.get_work_directory(work))} does not exist",
            create_hint("overview"),
        )


def compute_work_stamp(work_directory: str, file_names: Iterable[str]) -> Stamp:
    """Return the stamp of the artifacts and records among `file_names` in `work_directory`."""
    names = sorted([name for name in file_names if name.endswith((".md", ".jsonl"))])
    return ("/".join(names), *compute_stamp([f"{work_directory}/{name}" for name in names]))


def read_artifacts(repo: Repo, work: str, names: Iterable[str] = ARTIFACTS) -> dict[str, bytes]:
    paths = {name: repo.get_artifact_path(work, name) for name in names}
    return {name: path.read_bytes() for name, path in paths.items() if path.is_file()}


def compute_artifact_digests(artifacts: dict[str, bytes], recorded: Mapping[str, str] = {}) -> dict[str, str]:
    """Return the digest of each of `artifacts`, reusing its `recorded` digest if only the line endings differ."""
    return {name: compute_text_digest(data, recorded.get(name)) for name, data in artifacts.items()}


def read_decisions(repo: Repo, work: str) -> list[DecisionRow]:
    return read_rows(repo, repo.get_work_directory(work) / "decisions.jsonl", DecisionRow)


def get_acceptances(rows: Iterable[DecisionRow]) -> dict[str, DecisionRow]:
    """Return the latest acceptance of each artifact in `rows`."""
    accepted_rows = (row for row in rows if row.decision == "approved" and row.transition.startswith("accept-"))
    return {row.transition.removeprefix("accept-"): row for row in accepted_rows}


def get_accepted_digests(rows: Iterable[DecisionRow]) -> dict[str, str]:
    return {name: str(row.subject.get("digest")) for name, row in get_acceptances(rows).items()}


def record_decision(
    repo: Repo, work: str, decision: str, transition: str, subject: dict[str, object], by: str, via: Via
) -> DecisionRow:
    """Append and return a decision about `work` itself, such as accepting its plan or closing it."""
    with wait_for_lock(repo, "work-files"):
        decision_ref = f"A-{work}-{len(read_decisions(repo, work)) + 1}"
        row = DecisionRow(
            ts=get_current_timestamp(),
            decision_ref=decision_ref,
            decision=decision,
            transition=transition,
            subject=subject,
            by=by,
            via=via,
        )
        append_rows(repo.get_work_directory(work) / "decisions.jsonl", [row])
    return row


def copy_decisions(repo: Repo, state: RunState) -> None:
    """Append the decisions of `state` that the file lacks. Idempotent, so a crash before this call loses nothing."""
    if not state.decisions:
        return
    with wait_for_lock(repo, "work-files"):
        recorded_keys = {(row.decision_ref, row.ts) for row in read_decisions(repo, state.work)}
        rows = [
            DecisionRow(
                ts=decision.at,
                run=state.id,
                decision_ref=decision.record.decision_ref,
                decision=decision.record.decision,
                transition=decision.record.transition,
                subject={
                    "candidate": decision.record.subject.candidate,
                    "planDigest": decision.record.subject.plan_digest,
                    "evidenceDigest": decision.record.subject.evidence_digest,
                },
                by=decision.by,
                via=decision.record.via,
                reason=decision.record.reason,
                adopted=decision.record.adopted,
                resume_at=decision.record.resume_at,
                revision=decision.record.revision,
            )
            for decision in state.decisions
            if (decision.record.decision_ref, decision.at) not in recorded_keys
        ]
        append_rows(repo.get_work_directory(state.work) / "decisions.jsonl", rows)

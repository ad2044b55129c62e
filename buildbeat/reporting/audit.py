"""Compares what the backlog, the decisions and the digests claim with what Git contains."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct

from buildbeat.backlog.markdown import Backlog, parse_backlog
from buildbeat.backlog.model import Card
from buildbeat.backlog.snapshot import format_problems
from buildbeat.backlog.storage import read_backlog
from buildbeat.common.errors import BadInput, BuildbeatError, Hint, create_hint
from buildbeat.common.newlines import matches_text_digest
from buildbeat.config.loop import load_loop
from buildbeat.git.command import run_git
from buildbeat.git.files import read_committed_file
from buildbeat.git.merge.detection import filter_existing_commits
from buildbeat.git.repository import resolve_commit
from buildbeat.kernel.delivery_events import MERGE_TRANSITION
from buildbeat.kernel.delivery_status import DeliveryFacts, derive_delivery_status
from buildbeat.kernel.run import hints
from buildbeat.queries.deliveries import build_delivery_facts
from buildbeat.store.cache import Stamp, compute_stamp, get_cached
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.chain import format_timestamp
from buildbeat.store.runs.history import list_directory, list_runs
from buildbeat.store.runs.merges import find_deliveries
from buildbeat.store.runs.run_record import read_record
from buildbeat.store.runs.summary import RunSummary
from buildbeat.store.works import work as work_files

_CACHE_NAME = "audit-1"

DriftKind = Literal["done-not-merged", "merged-without-decision", "record-changed"]


class Drift(Struct, frozen=True):
    work: str
    kind: DriftKind
    message: str
    next: Sequence[Hint] = ()


class Audit(Struct, frozen=True):
    since: str | None
    #: The number of audited Works and Done cards.
    works: int
    drift: list[Drift]
    #: The errors in backlog rows. An unreadable row may hide a Done card.
    problems: list[str]


def audit_repository(repo: Repo, since: str | None = None) -> Audit:
    all_runs = list_runs(repo)
    backlog_path = load_loop(repo.root).backlog
    runs_by_work = defaultdict(list)
    for run in all_runs:
        runs_by_work[run.work].append(run)
    facts = build_delivery_facts(repo, all_runs, find_deliveries(repo, all_runs))
    parsed_backlog = read_backlog(repo, backlog_path) if backlog_path.exists() else Backlog()
    done_cards = _list_done_cards(parsed_backlog.cards)
    works = {*facts, *runs_by_work}
    if since is not None:
        release = _resolve_release(repo, since)
        done_cards -= _list_done_cards(_read_cards_at(repo, release, backlog_path))
        works -= _list_works_before(repo, release, facts)
    drift = [item for card in sorted(done_cards) for item in _audit_done_card(card, facts.get(card))]
    root = str(repo.root)
    directory = str(repo.works)
    stamps = {
        work: _compute_audit_stamp(root, f"{directory}/{work}", facts.get(work), runs_by_work[work]) for work in works
    }
    drift_by_work = get_cached(
        repo,
        _CACHE_NAME if since is None else f"{_CACHE_NAME}-since",
        tuple[Drift, ...],
        stamps,
        lambda work: tuple(_audit_work(repo, work, facts.get(work), runs_by_work[work])),
        lambda work_drift: not work_drift,
    )
    drift += [item for work_drift in drift_by_work.values() for item in work_drift]
    drift.sort(key=lambda item: item.work)
    return Audit(since, len(works | done_cards), drift, format_problems(repo, backlog_path, parsed_backlog.problems))


def _compute_audit_stamp(root: str, directory: str, facts: DeliveryFacts | None, runs: Sequence[RunSummary]) -> Stamp:
    """Cover every input of `_audit_work`. `list_runs` has verified each ledger, so its last digest identifies it."""
    run_keys = [f"{run.id} {run.status} {run.has_ledger} {run.digest}" for run in runs]
    files = [f"{directory}/runs/{run.id}/run-record.json" for run in runs]
    files += [f"{root}/{evidence_ref}" for run in runs for evidence_ref in run.evidence_refs]
    merge = f"{facts.merged.run} {facts.merged.candidate}" if facts and facts.merged else None
    return (
        " ".join(run_keys),
        merge,
        *work_files.compute_work_stamp(directory, list_directory(directory)),
        *compute_stamp(files),
    )


def _audit_work(repo: Repo, work: str, facts: DeliveryFacts | None, runs: Sequence[RunSummary]) -> Iterator[Drift]:
    from buildbeat.reporting.integrity import find_mismatches

    yield from (Drift(work, "record-changed", str(error), error.hints) for error in find_mismatches(repo, work, runs))
    with suppress(BuildbeatError):  # a record that cannot be read was already reported by `find_mismatches`
        yield from _audit_merge(repo, work, facts, runs) if facts else ()


def _list_done_cards(cards: Sequence[Card]) -> set[str]:
    return {card.id for card in cards if card.declared_status == "done"}


def _audit_done_card(card: str, facts: DeliveryFacts | None) -> Iterator[Drift]:
    if facts is None:
        yield Drift(card, "done-not-merged", "the backlog says Done, but no Run produced a candidate for it")
    elif facts.merged is None:
        reason = f": {status.reason}" if (status := derive_delivery_status(facts)) else ""
        hint = create_hint("overview", "--work", card, why="show its stage")
        yield Drift(card, "done-not-merged", f"the backlog says Done, but no candidate is merged{reason}", [hint])


def _audit_merge(repo: Repo, work: str, facts: DeliveryFacts, runs: Sequence[RunSummary]) -> Iterator[Drift]:
    """Closing the Work acknowledges a merge that no Run can approve any more."""
    rows = work_files.read_decisions(repo, work)
    merged = facts.merged
    pull_request = facts.delivery_state.pull_request
    last_run_at = max((run.created_at for run in runs), default="")
    is_closed = any(row.is_closing and row.ts >= last_run_at for row in rows)
    approved_candidates = {run.candidate for run in runs if run.status == "SUCCEEDED"}
    decided_candidates = approved_candidates | {
        str(row.subject.get("candidate")) for row in rows if row.transition == MERGE_TRANSITION
    }
    close_hint = create_hint(
        "close", "--work", work, "--result", "merged without a decision", why="to acknowledge the merge"
    )
    if (
        not is_closed
        and pull_request
        and pull_request.state == "MERGED"
        and not pull_request.exact
        and pull_request.head not in decided_candidates
    ):
        message = f"its pull request was merged at {pull_request.head[:12]}, which nobody approved"
        yield Drift(
            work,
            "merged-without-decision",
            message,
            [create_hint("reconcile", "--work", work, why="show the details"), close_hint],
        )
    elif not is_closed and merged and merged.candidate not in decided_candidates:
        message = f"{merged.candidate[:12]} of {merged.run} is on {merged.target}, but nobody approved it"
        yield Drift(
            work, "merged-without-decision", message, [_suggest_decision(work, facts, merged.run) or close_hint]
        )
    if merged and merged.candidate in approved_candidates:
        yield from _audit_artifacts(repo, work, merged.run, work_files.get_accepted_digests(rows))


def _suggest_decision(work: str, facts: DeliveryFacts, run: str) -> Hint | None:
    if facts.delivery_state.state == "OPEN":
        return create_hint("reconcile", "--work", work, why="record the merge of its pull request")
    if run in facts.runs and facts.runs[run].is_waiting:
        return create_hint("approve", "--run", run, why="to approve it retroactively")
    return None


def _audit_artifacts(repo: Repo, work: str, run: str, accepted_digests: dict[str, str]) -> Iterator[Drift]:
    path = repo.get_run_record_path(work, run)
    digests = read_record(repo, path).artifacts if path.is_file() else {}
    contents = work_files.read_artifacts(repo, work, digests)
    for name, digest in digests.items():
        allowed_digests = (digest, accepted_digests.get(name))
        if name not in contents or not any(
            matches_text_digest(contents[name], expected) for expected in allowed_digests
        ):
            artifact_path = repo.get_relative_path(repo.get_artifact_path(work, name))
            message = f"{artifact_path} differs from the version that {run} was approved with"
            yield Drift(
                work, "record-changed", message, [hints.suggest_accept(work, [name])] if name in contents else []
            )


def _resolve_release(repo: Repo, tag: str) -> str:
    if commit := resolve_commit(repo.root, tag):
        return commit
    raise BadInput(f"--since: there is no tag or commit {tag}", Hint(("git", "tag", "--list"), "list the tags"))


def _read_cards_at(repo: Repo, commit: str, backlog: Path) -> list[Card]:
    content = read_committed_file(repo.root, commit, repo.get_relative_path(backlog.resolve())) or b""
    text = content.decode(errors="replace")
    return parse_backlog([f"{line}\n" for line in text.split("\n")]).cards


def _list_works_before(repo: Repo, release: str, facts: dict[str, DeliveryFacts]) -> set[str]:
    """Return the Works that `release` contains, and the unmerged Works with no activity since its commit."""
    merge_commits = {work: commit for work, work_facts in facts.items() if (commit := _get_merge_commit(work_facts))}
    existing_commits = filter_existing_commits(repo.root, merge_commits.values())
    later_commits = run_git(
        repo.root, "rev-list", "--stdin", stdin="\n".join([*existing_commits, f"^{release}"]).encode()
    ).split()
    released_at = format_timestamp(
        int(run_git(repo.root, "show", "--no-patch", "--no-show-signature", "--format=%ct", release))
    )
    released_commits = existing_commits.difference(later_commits)
    inactive_works = {
        work
        for work, work_facts in facts.items()
        if all("" < run.updated_at < released_at for run in work_facts.runs.values())
    }
    return {work for work, commit in merge_commits.items() if commit in released_commits} | (
        inactive_works - merge_commits.keys()
    )


def _get_merge_commit(facts: DeliveryFacts) -> str | None:
    if facts.merged:
        return facts.merged.commit
    pull_request = facts.delivery_state.pull_request
    return pull_request.merge_commit if pull_request else None

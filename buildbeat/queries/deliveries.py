"""The delivery status of each Work, from Git and the last recorded GitHub state. It never uses the network."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from buildbeat.common.errors import Hint, create_hint
from buildbeat.kernel import delivery_status
from buildbeat.kernel.delivery_events import DeliveryState, PublishRequest
from buildbeat.kernel.delivery_status import DeliveryFacts, DeliveryStatus
from buildbeat.kernel.run import hints
from buildbeat.kernel.run.state import compute_elapsed_ms
from buildbeat.queries.formatting import format_duration
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.chain import get_current_timestamp
from buildbeat.store.ledger.delivery_ledger import is_published, list_repair_hints, read_delivery_states
from buildbeat.store.runs.history import list_runs
from buildbeat.store.runs.merges import Delivery, find_deliveries
from buildbeat.store.runs.summary import RunSummary


class DeliveryView(Struct, frozen=True, rename="camel", kw_only=True):
    work: str
    #: A `delivery_status.State`, or `damaged`.
    state: str
    reason: str
    cause: str | None = None
    since: str | None = None
    age_ms: int | None = None
    delivered: bool = False
    pull_request: int | None = None
    url: str | None = None
    next: Sequence[Hint] = ()

    @property
    def description(self) -> str:
        number = f"#{self.pull_request} " if self.pull_request else ""
        age = (
            f" for {format_duration(self.age_ms, whole_seconds=True)}"
            if self.age_ms is not None and not self.delivered
            else ""
        )
        return f"{number}{self.state.replace('-', ' ')}{age}: {self.reason}"


def read_delivery_facts(repo: Repo) -> dict[str, DeliveryFacts]:
    """Return the facts of each Work, by Work id."""
    runs = list_runs(repo)
    return build_delivery_facts(repo, runs, find_deliveries(repo, runs))


def build_delivery_facts(
    repo: Repo, runs: Sequence[RunSummary], deliveries: Mapping[str, Delivery]
) -> dict[str, DeliveryFacts]:
    by_work: defaultdict[str, dict[str, delivery_status.DeliveryRun]] = defaultdict(dict)
    for run in runs:
        is_waiting = run.status == "WAITING_HUMAN" and run.waiting is not None and run.waiting[1] == "final-decision"
        candidate = run.candidate if run.candidate != run.base else None
        by_work[run.work][run.id] = delivery_status.DeliveryRun(
            run.id, run.status, candidate, is_waiting, run.updated_at, run.config
        )
    delivery_states = read_delivery_states(repo)
    now = get_current_timestamp()
    return {
        work: DeliveryFacts(
            now, by_work[work], delivery_states.get(work) or DeliveryState(), *_split_delivery(deliveries.get(work))
        )
        for work in sorted({*by_work, *delivery_states} - {""})
    }


def list_pull_requests(repo: Repo, runs: Sequence[RunSummary], works: Iterable[str]) -> dict[str, DeliveryView]:
    """Return the pull requests of `works`, keyed by the Run whose candidate each contains."""
    works = {work for work in works if is_published(repo, work)}
    if not (work_runs := [run for run in runs if run.work in works]):
        return {}
    facts = build_delivery_facts(repo, work_runs, find_deliveries(repo, work_runs))
    views = ((facts[work].published_run, build_delivery_view(repo, work, facts[work])) for work in works)
    return {run.id: view for run, view in views if run and view and view.url}


def add_pull_request_hints(commands: Sequence[Hint], pull_request: DeliveryView | None) -> list[Hint]:
    pull_request_hints = pull_request.next if pull_request else ()
    return [
        *pull_request_hints,
        *(command for command in commands if all(command.argv != hint.argv for hint in pull_request_hints)),
    ]


def build_delivery_view(repo: Repo, work: str, facts: DeliveryFacts) -> DeliveryView | None:
    """Return None for a Work that has nothing to deliver yet."""
    delivery_state = facts.delivery_state
    is_delivered = facts.merged is not None
    if delivery_state.ledger_error:
        return DeliveryView(
            work=work,
            state="damaged",
            reason=delivery_state.ledger_error,
            delivered=is_delivered,
            next=list_repair_hints(repo, work),
        )
    if not (status := delivery_status.derive_delivery_status(facts)):
        return None
    published = None if facts.has_newer_run and not is_delivered else delivery_state.published
    return DeliveryView(
        work=work,
        state=status.state,
        reason=status.reason,
        cause=status.cause,
        since=status.since,
        age_ms=compute_elapsed_ms(status.since, facts.now) if status.since else None,
        delivered=is_delivered,
        pull_request=published.number if published else None,
        url=published.url if published else None,
        next=_suggest_next_commands(work, facts, status) if published else (),
    )


def suggest_verification(
    work: str, request: PublishRequest, ref: str, commit: str, is_waiting: bool, config: str | None
) -> list[Hint]:
    """Return the commands that verify a third party's `commit`. An ended Run cannot adopt it, so a new Run must."""
    review = (
        "review",
        commit[:12],
        *(("--config", config) if config else ()),
        "--base",
        request.target,
        "--work",
        work,
    )
    arguments = ("resume", "--run", request.run, "--adopt", commit[:12]) if is_waiting else review
    reason = "verify their commits"
    return [Hint(("git", "fetch", request.remote, ref), reason), create_hint(*arguments, why=reason)]


def _split_delivery(
    delivery: Delivery | None,
) -> tuple[delivery_status.MergedCandidate | None, delivery_status.MergedCandidate | None]:
    """Return `DeliveryFacts.merged` and `DeliveryFacts.reverted`, of which at most one is set."""
    if delivery is None:
        return None, None
    merged = delivery_status.MergedCandidate(
        delivery.run, delivery.candidate, delivery.merge.target, delivery.merge.merge_point.commit
    )
    return (None, replace(merged, commit=delivery.reverts[0])) if delivery.reverts else (merged, None)


def _suggest_next_commands(work: str, facts: DeliveryFacts, status: DeliveryStatus) -> list[Hint]:
    published = facts.delivery_state.published
    pull_request = facts.delivery_state.pull_request
    run = facts.published_run
    fix_run = facts.latest_fix_run
    assert published
    cause = status.cause or status.state
    url = published.url
    if fix_run and fix_run.is_open and fix_run is not run and not facts.merged:
        return [create_hint("status", "--run", fix_run.id, why="see the fix-forward Run")]
    if cause in ("ci-failed", "ci-stuck", "conflict"):
        return [create_hint("reconcile", "--work", work, "--fix", why="run the fixer")]
    if run and cause == facts.delivery_state.hold.cause:
        return _suggest_hold_commands(work, run, published.request, cause)
    if pull_request and run and (cause == "other-commits" or (cause == "merged-differently" and run.is_waiting)):
        return suggest_verification(
            work, published.request, f"pull/{published.number}/head", pull_request.head, run.is_waiting, run.config
        )
    if cause in ("outdated", "closed-unmerged") and facts.mergeable_run:
        deliver_hint = create_hint("deliver", "--run", facts.mergeable_run.id, why="publish its candidate")
        if facts.mergeable_run.is_waiting:
            return [
                deliver_hint,
                create_hint("reject", "--run", facts.mergeable_run.id, why="or reject it, which ends the Run"),
            ]
        return [deliver_hint]
    if cause == "awaiting-merge" and delivery_status.select_next_action(facts) == "merge":
        merge = ("gh", "pr", "merge", url, "--squash", "--match-head-commit", published.request.candidate)
        return [Hint(merge, "merge it"), create_hint("reconcile", "--work", work, why="then record the merge")]
    close = Hint(("gh", "pr", "close", url), "close the pull request")
    return {
        "reverted": [create_hint("overview", "--work", work, why="list the options")],
        "superseded": [close],
        "outdated": [close],
        "other-target": [close, create_hint("deliver", "--run", published.request.run, why="then open another")],
        "not-on-target": [Hint(("git", "fetch", published.request.remote), "update the target")],
        "draft": [Hint(("gh", "pr", "ready", url), "mark it ready")],
        "no-permission": [Hint(("gh", "auth", "status"), "check the permissions of gh")],
        "awaiting-merge": [create_hint("reconcile", "--work", work, why="refresh the state from GitHub")],
    }.get(cause, [])


def _suggest_hold_commands(
    work: str, run: delivery_status.DeliveryRun, request: PublishRequest, cause: str
) -> list[Hint]:
    recheck = create_hint("reconcile", "--work", work, "--recheck", why="check the merge again")
    fix = create_hint("reconcile", "--work", work, "--fix", why="merge the target in, and run the fixer")
    status = create_hint("status", "--run", run.id, why="read the details, and decide")
    review = hints.suggest_review_with_fixer(
        request.candidate[:12],
        work,
        f"{request.remote}/{request.remote_target}",
        run.config,
        "start a new Run on this commit",
    )
    return {
        "flagged": [status],
        "merge-failed": [fix, recheck],
        "target-failed": [recheck, fix],
        "merge-unverified": [recheck, status if run.is_waiting else review],
        "no-ledger": [review],
    }[cause]

"""Finds the hold that prevents an automatic merge: a flagged candidate, or a merge result that fails the checks."""

from pathlib import Path

from anyio.to_thread import run_sync

from buildbeat.delivery import remote
from buildbeat.git.merge.target_tips import TargetTip, find_trial_merges
from buildbeat.kernel.delivery_events import MergeHold, PublishRequest
from buildbeat.kernel.events import MergeChecked
from buildbeat.kernel.run import evidence
from buildbeat.runner.decisions.merge_verification import MergeVerifier
from buildbeat.runner.session import Session
from buildbeat.store.ledger.delivery_ledger import DeliveryLedger
from buildbeat.store.runs.run_record import read_record


def fetch_target_tip(root: Path, request: PublishRequest) -> TargetTip:
    return TargetTip(
        f"{request.remote}/{request.remote_target}", remote.fetch_branch(root, request.remote, request.remote_target)
    )


def find_flag_hold(session: Session | None) -> MergeHold | None:
    """Return a hold if the candidate is flagged. An approved Run has none, since a user has accepted its flags."""
    flags = evidence.list_flags(session.state) if session and not session.state.terminal else []
    if not flags:
        return None
    return MergeHold("flagged", "autoMerge skips a flagged candidate until you approve it")


async def find_check_hold(
    ledger: DeliveryLedger, request: PublishRequest, session: Session | None, *, retry_failures: bool
) -> MergeHold | None:
    """Fetch the target and check the merge. `session` is None if only the run-record exists."""
    if session is None:
        return await run_sync(_find_hold_without_ledger, ledger, request)

    async def record_check(check: MergeChecked) -> None:
        if session.state.terminal:
            await run_sync(ledger.append_event, request.run, check)
        else:
            await session.append_events(check)

    verifier = MergeVerifier(
        session=session,
        find_tips=lambda: [fetch_target_tip(ledger.repo.root, request)],
        record_check=record_check,
        checks=[*session.state.merge_checks, *ledger.delivery_state.merge_checks],
        retry_failures=retry_failures,
    )
    if (failure := await verifier.find_failure()) is None:
        return None
    if failure.check and failure.check.status == "unverified":
        return MergeHold("merge-unverified", failure.description)
    is_target_failing = failure.check is not None and failure.check.target_status == "failed"
    return MergeHold("target-failed" if is_target_failing else "merge-failed", failure.description)


def _find_hold_without_ledger(ledger: DeliveryLedger, request: PublishRequest) -> MergeHold | None:
    repo = ledger.repo
    record = read_record(repo, repo.get_run_record_path(ledger.work, request.run))
    tip = fetch_target_tip(repo.root, request)
    if not find_trial_merges(repo.root, request.base, request.candidate, [tip], record.backlog):
        return None
    return MergeHold("no-ledger", f"{tip.ref} has moved, and the merge cannot be checked without the Run's ledger")

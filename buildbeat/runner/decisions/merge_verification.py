"""Runs a Run's check steps on the trial merge of its candidate and its target, if the target has moved."""

from collections.abc import Awaitable, Callable, Sequence
from itertools import count
from pathlib import Path

from anyio.to_thread import run_sync
from msgspec import Struct
from msgspec.structs import replace

from buildbeat.common.errors import Busy, Hint, Refused, create_hint
from buildbeat.config.model import RunConfig
from buildbeat.execution.local.termination import terminate_orphan_processes
from buildbeat.git.command import GitFailed
from buildbeat.git.merge.target_tips import (
    TargetTip,
    TrialMerge,
    commit_trial_merge,
    find_destination_tips,
    find_trial_merges,
)
from buildbeat.kernel.events import MergeChecked
from buildbeat.kernel.run import hints, merge_results
from buildbeat.kernel.scope import format_list
from buildbeat.kernel.workflow import Step
from buildbeat.runner.assembly import load_resources
from buildbeat.runner.attempt.context import create_attempt_context
from buildbeat.runner.resources import RunResources
from buildbeat.runner.run_config import load_run_config
from buildbeat.runner.session import Session
from buildbeat.runner.verification.extra_check import CheckResult, run_extra_check
from buildbeat.store.output import logs
from buildbeat.store.output.live import clear_live, read_live
from buildbeat.store.runs.merge_checks import select_current_checks

#: How many successive tips are checked before a target that keeps moving is reported.
MAX_TIP_COUNT = 3
#: How often an infrastructure failure on one merge is run without an explicit retry.
MAX_UNVERIFIED_COUNT = 3
_PART = ".merge"


class MergeFailure(Struct, frozen=True):
    merge: TrialMerge
    #: None if the merge has conflicts.
    check: MergeChecked | None = None

    @property
    def description(self) -> str:
        if self.check:
            return merge_results.describe_failed_check(self.check)
        return f"the candidate conflicts with {self.merge.tip.ref} in {format_list(self.merge.conflicts or ())}"


class MergeVerifier(Struct, kw_only=True):
    """A result is reused for the same candidate, tip and command."""

    session: Session
    #: Runs in a thread, before the first check and again after the last one.
    find_tips: Callable[[], Sequence[TargetTip]]
    record_check: Callable[[MergeChecked], Awaitable[None]]
    #: The results recorded so far, oldest first.
    checks: list[MergeChecked]
    retry_failures: bool
    config_path: Path | None = None
    has_setup_credentials: bool = False
    check_count: int = 0
    _resources: RunResources | None = None

    async def find_failure(self) -> MergeFailure | None:
        """Return None if the merge passes every check step, or needs no check."""
        for round_index in count():
            previous_count = self.check_count
            merges = await run_sync(lambda: find_merges(self.session, self.find_tips()))
            if conflicting_merge := next((merge for merge in merges if merge.conflicts is not None), None):
                return MergeFailure(conflicting_merge)
            for merge in merges:
                if failed_check := await self._find_failed_check(merge, may_run=round_index < MAX_TIP_COUNT):
                    return MergeFailure(merge, failed_check)
            if self.check_count == previous_count:
                break
        return None

    async def _find_failed_check(self, merge: TrialMerge, *, may_run: bool) -> MergeChecked | None:
        repo, state = self.session.repo, self.session.state
        config = replace(await run_sync(load_run_config, repo, state, self.config_path), repo=repo.root)
        checks = await run_sync(select_current_checks, repo, self.checks, state.head, merge.tip.commit, state.backlog)
        for step in merge_results.get_check_steps(state):
            if (worker := config.workers.get(step.worker or "")) is None:
                raise Refused(
                    f"{merge.tip.ref} has moved, and {step.id} cannot check the merge: no {step.worker} is configured",
                    merge_results.suggest_merge_target(state.id),
                )
            step_checks = [check for check in checks if (check.step, check.command_digest) == (step.id, worker.digest)]
            if await run_sync(self._is_reusable, step_checks):
                check = step_checks[-1]
            elif may_run:
                check = await self._run_check(merge, step, config)
            else:
                retry = create_hint("status", "--run", state.id, why="see how to check the merge again")
                raise Busy(f"{merge.tip.ref} moved during each of {MAX_TIP_COUNT} checks of the merge", retry)
            if check.status != "passed":
                return check
        return None

    def _is_reusable(self, step_checks: Sequence[MergeChecked]) -> bool:
        if not step_checks:
            return False
        latest = step_checks[-1]
        if latest.status == "passed":
            log = self.session.repo.root / (latest.evidence_ref or "")
            return log.is_file() and logs.compute_file_digest(log) == latest.digest
        is_final = latest.status == "failed" or latest.needs_credentials or len(step_checks) >= MAX_UNVERIFIED_COUNT
        return is_final and not self.retry_failures

    async def _run_check(self, merge: TrialMerge, step: Step, config: RunConfig) -> MergeChecked:
        session, tip = self.session, merge.tip
        if self._resources is None:
            await _clean_up_interrupted_check(session)
            self._resources = await load_resources(config)
        session.run_hooks.report_progress(f"{tip.ref} has moved; running {step.id} on its merge with {session.run}")
        commit = await run_sync(commit_trial_merge, session.repo.root, merge)
        result = await self._run_step(self._resources, step, commit, tip)
        target_status = None
        if result.status == "failed":
            session.run_hooks.report_progress(f"{step.id} failed; running it on {tip.ref} alone")
            target_status = (await self._run_step(self._resources, step, tip.commit, tip)).status
        check = MergeChecked(
            target=tip.ref,
            tip=tip.commit,
            candidate=merge.candidate,
            tree=merge.tree,
            step=step.id,
            command_digest=config.workers[step.worker or ""].digest,
            status=result.status,
            problem=result.problem or ("no test ran" if result.status == "unverified" else None),
            evidence_ref=result.evidence.evidence_ref if result.evidence else None,
            digest=result.evidence.digest if result.evidence else None,
            needs_credentials=result.needs_credentials,
            target_status=target_status,
        )
        await self.record_check(check)
        self.checks.append(check)
        self.check_count += 1
        return check

    async def _run_step(self, resources: RunResources, step: Step, commit: str, tip: TargetTip) -> CheckResult:
        number = _get_next_log_number(self.session, step)
        worker = resources.config.workers[step.worker or ""]
        context = create_attempt_context(self.session, resources, step, number, worker)
        context = replace(context, has_setup_credentials=self.has_setup_credentials)
        return await run_extra_check(context, commit, part=_PART, trusted_commit=tip.commit)


def find_local_tips(session: Session) -> Sequence[TargetTip]:
    """Return the target's tips as this clone knows them. Nothing is fetched."""
    return find_destination_tips(session.repo.root, session.state.target)


def find_merges(session: Session, tips: Sequence[TargetTip]) -> list[TrialMerge]:
    state = session.state
    if state.head == state.base:
        return []
    try:
        return find_trial_merges(session.repo.root, state.base, state.head, tips, state.backlog)
    except GitFailed as error:
        merge = Hint(
            ("git", "-C", str(session.worktree.path), "merge", "--no-edit", tips[-1].commit), "merge it yourself"
        )
        raise Refused(
            f"cannot try the merge with {tips[-1].ref}: {error}", merge, hints.suggest_adopt(state.id)
        ) from None


async def require_passing_merge(session: Session, config_path: Path | None, *, with_credentials: bool) -> bool:
    """Raise Refused unless the merge passes or needs no check. Return whether a check ran."""
    verifier = MergeVerifier(
        session=session,
        find_tips=lambda: find_local_tips(session),
        record_check=session.append_events,
        checks=list(session.state.merge_checks),
        retry_failures=True,
        config_path=config_path,
        has_setup_credentials=with_credentials,
    )
    if (failure := await verifier.find_failure()) is None:
        return verifier.check_count > 0
    lines = [f"{session.run} is not approved: {failure.description}"]
    if failure.check and (log_ref := failure.check.evidence_ref):
        excerpt = await run_sync(logs.read_excerpt, session.repo.root / log_ref, 20)
        lines += [f"  excerpt of {log_ref}:", *(f"    │ {line}" for line in excerpt.splitlines() or ["(no output)"])]
    reject = hints.suggest_reject(session.run)
    raise Refused("\n".join(lines), *merge_results.suggest_commands(session.state, failure.check), reject)


def _get_next_log_number(session: Session, step: Step) -> int:
    """Count from the logs, since a check of the target alone and an interrupted check have no event of their own."""
    directory = session.repo.get_log_path(session.run, step.id, 1).parent
    numbers = (log.stem.rpartition("-")[2] for log in directory.glob(f"{step.id}{_PART}*.log"))
    return max((int(number) for number in numbers if number.isdigit()), default=0) + 1


async def _clean_up_interrupted_check(session: Session) -> None:
    """Terminate the processes and remove the output files that a killed merge check left."""
    if live := read_live(session.directory):
        await terminate_orphan_processes(live.get_files(session.directory))
        logs.discard_live_files(live.get_files(session.directory))
        clear_live(session.directory)

"""Starts and resumes Runs."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from anyio.to_thread import run_sync
from msgspec.structs import replace

from buildbeat.common.errors import BadInput, Busy, Damaged, Refused, create_hint
from buildbeat.common.tasks import run_concurrently
from buildbeat.config.model import RunConfig
from buildbeat.git.command import GitFailed, run_git
from buildbeat.git.repository import find_root, resolve_commit
from buildbeat.git.worktree import provision
from buildbeat.kernel.events import Cause, RunCreated, RunStarted, get_artifact_digest
from buildbeat.kernel.run import hints
from buildbeat.kernel.run.state import RunState
from buildbeat.runner import termination
from buildbeat.runner.admission import acquire_run_locks
from buildbeat.runner.assembly import load_resources
from buildbeat.runner.attempt.prompts import compute_envelope_digest
from buildbeat.runner.decisions.approval import DecisionHandler
from buildbeat.runner.hooks import RunHooks
from buildbeat.runner.recovery import RUNNER_KILLED, record_interruption
from buildbeat.runner.resources import RunResources
from buildbeat.runner.run_config import create_frozen_config, freeze_rules, load_run_config
from buildbeat.runner.run_loop import execute_run
from buildbeat.runner.session import Session, open_run
from buildbeat.runner.workspace.worktree import ensure_worktree
from buildbeat.store.layout import Repo, validate_id
from buildbeat.store.ledger.run_ledger import read_ledger
from buildbeat.store.runs.facts import list_artifact_names
from buildbeat.store.runs.history import list_directory, list_runs
from buildbeat.store.runs.summary import RunSummary
from buildbeat.store.works.findings_log import read_findings_log
from buildbeat.store.works.work import compute_artifact_digests, read_artifacts, read_decisions


async def start_run(
    config: RunConfig,
    *,
    attempt_new: bool = False,
    head: str | None = None,
    target: str | None = None,
    cause: Cause | None = None,
    run_hooks: RunHooks | None = None,
) -> RunState:
    """Create a Run and execute it until it stops. `head` is an existing commit to use as its first candidate."""
    repo = Repo(find_root(config.repo))
    run_hooks = run_hooks or RunHooks()
    if config.work is None:
        raise BadInput(
            'no goal or Work is specified: run `buildbeat start "a goal"`, pass --work, or set `work:` in the config'
        )
    work = validate_id(config.work, "Work")
    resources = await load_resources(replace(config, repo=repo.root))
    # Both reads raise if their file is damaged, so no Run is created in that case.
    read_decisions(repo, work)
    read_findings_log(repo, work)

    def read_history() -> tuple[list[RunSummary], str]:
        """Return the existing Runs and the id of the new Run."""
        runs = list_runs(repo)
        return runs, allocate_run_id(repo, config, runs, attempt_new)

    async with acquire_run_locks(repo, work, parallel=config.parallel, on_queued=run_hooks.on_queued):
        created_event, history = await run_concurrently(
            lambda: create_run_event(repo, resources, work, head, target), read_history
        )
        runs, run_id = history
        superseded_runs = tuple(run.id for run in runs if config.supersede and run.work == work and run.is_open)
        created_event = replace(created_event, supersedes=superseded_runs, cause=cause)
        async with open_run(repo, run_id, run_hooks, create_in_work=work) as session:
            session.history = runs
            async with resources.prefetch_capabilities():
                await _initialize_run(session, created_event, work)
            if not config.parallel:
                await run_sync(provision.pack_branches, session.worktree)
            for old_run in superseded_runs:
                await _supersede_run(session, old_run)
            await execute_run(session, resources)
        return session.state


async def resume_run(
    repo: Repo,
    run: str,
    *,
    config: Path | None = None,
    decision_handler: DecisionHandler | None = None,
    parallel: bool = False,
    run_hooks: RunHooks | None = None,
) -> RunState:
    """Execute `run` until it stops again. `answer` first records a decision on its pending request."""
    state = read_ledger(repo, run).require_valid_state()
    run_hooks = run_hooks or RunHooks()
    if state.terminal and not decision_handler:
        async with open_run(repo, run, run_hooks) as session:
            await termination.compact_run(session)
        return session.state
    if state.request and not decision_handler:
        return state
    termination.require_open(state)
    resources = await load_resources(replace(load_run_config(repo, state, config), repo=repo.root))
    async with (
        acquire_run_locks(
            repo, state.work, parallel=parallel or resources.config.parallel, on_queued=run_hooks.on_queued
        ),
        open_run(repo, run, run_hooks) as session,
    ):
        termination.require_open(session.state)
        await freeze_rules(session, config)
        if session.state.status == "RUNNING":
            await record_interruption(session, RUNNER_KILLED)
        async with resources.prefetch_capabilities():
            await ensure_worktree(session)
        if decision_handler:
            await decision_handler(session)
        await run_sync(session.copy_to_work)
        await execute_run(session, resources)
    return session.state


def allocate_run_id(repo: Repo, config: RunConfig, runs: list[RunSummary], attempt_new: bool) -> str:
    """Return `config.run`, or the next numbered id (RUN-X-01, RUN-X-02) if it is unset or `attempt_new` is true.

    Raise Refused if `config.run` names a Run that has a ledger. Any other use of that id also selects a numbered id.
    """
    work = config.work or ""
    prefix = validate_id(config.run or f"RUN-{work.removeprefix('WORK-')}", "Run")
    provision.require_branch_namespace(repo.root)
    refs = run_git(repo.root, "for-each-ref", "--format=%(refname:lstrip=3)", f"refs/heads/run/{prefix}*").split("\n")
    used_ids = {*(run.id for run in runs), *(ref.partition("/")[0] for ref in refs), *list_directory(repo.worktrees)}
    if config.run and not attempt_new:
        if prefix not in used_ids:
            return prefix
        if existing_run := next((run for run in runs if run.id == prefix and run.has_ledger), None):
            config_ref = repo.get_relative_path(config.path.resolve()) if config.path else None
            start_hint = hints.suggest_new_start(work, config_ref)
            status_hint = create_hint("status", "--run", prefix, why="show its status")
            raise Refused(f"{prefix} already exists with status {existing_run.status}", start_hint, status_hint)
    matches = (
        re.fullmatch(rf"{re.escape(prefix)}-([0-9]{{2,}})", name) for name in used_ids if name.startswith(prefix)
    )
    last_number = max((int(match[1]) for match in matches if match), default=0)
    return f"{prefix}-{last_number + 1:02}"


def create_run_event(
    repo: Repo, resources: RunResources, work: str, head: str | None, target: str | None
) -> RunCreated:
    config = resources.config
    base = resolve_commit(repo.root, config.base)
    if not base:
        reason = "the repository has no commit yet" if config.base == "HEAD" else "there is no such commit"
        raise BadInput(f"a Run cannot start from {config.base}: {reason}")
    frozen = create_frozen_config(repo, config, target)
    artifacts = compute_artifact_digests(read_artifacts(repo, work, list_artifact_names(frozen)))
    return RunCreated(
        config.rules.workflow.name,
        config.workflow_digest,
        base,
        config.risk_preset,
        config.rules.entry,
        plan_digest=get_artifact_digest(artifacts, "plan"),
        intent_digest=get_artifact_digest(artifacts, "intent"),
        artifacts=artifacts,
        frozen=frozen,
        head=head,
        envelope_digest=compute_envelope_digest(config, resources.prompts),
    )


async def _initialize_run(session: Session, created_event: RunCreated, work: str) -> None:
    """Write the ledger before creating the worktree, so that `resume` can complete a Run that is killed in between."""
    creation_times = (run.created_at for run in session.history if run.work == work)
    await session.append_events(created_event, RunStarted(), after=max(creation_times, default=""))
    try:
        await ensure_worktree(session, is_new_run=True)
    except (GitFailed, OSError):
        provision.discard_worktree(session.worktree)
        shutil.rmtree(session.directory)
        raise


async def _supersede_run(session: Session, old_run: str) -> None:
    with suppress(Busy, Damaged):  # a decision on that Run is in progress, or its ledger needs repair
        async with open_run(session.repo, old_run, session.run_hooks) as old_session:
            await termination.terminate_run(old_session, "SUPERSEDED", f"superseded by {session.run}")

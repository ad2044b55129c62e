"""Runs setup and the checks on the base commit exactly as a Run would, then deletes all of that Run's state."""

import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec.structs import replace

from buildbeat.common.errors import Busy
from buildbeat.git.command import run_git
from buildbeat.git.refs import list_refs
from buildbeat.git.worktree import provision
from buildbeat.kernel.events import RUN_EVENTS, RunCreated, RunStarted
from buildbeat.kernel.run import reducer
from buildbeat.kernel.run.actions import Perform
from buildbeat.kernel.run.state import Attempt, RunState
from buildbeat.runner.attempt.perform import perform_attempt
from buildbeat.runner.hooks import RunHooks
from buildbeat.runner.resources import RunResources
from buildbeat.runner.session import Session
from buildbeat.runner.workspace.worktree import ensure_worktree
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.chain import ChainPosition
from buildbeat.store.ledger.writer import LedgerWriter
from buildbeat.store.locks import acquire_observable_lock, wait_for_lock

#: A fixed id, so that the next baseline cleans up after a killed one.
_RUN_ID = "_baseline"


class _TemporarySession(Session):
    def copy_to_work(self) -> None:
        """Leave the Work's files unchanged."""


async def run_baseline(repo: Repo, resources: RunResources, work: str, created: RunCreated) -> list[Attempt]:
    """Return one attempt of each required check, bypassing the cache."""
    config = replace(resources.config, cached_steps=frozenset())
    check_steps = [
        step for step in config.rules.list_required_steps() if step.kind == "check" and step.worker in config.workers
    ]
    async with _open_temporary_session(repo, work) as session:
        await session.append_events(created, RunStarted())
        await ensure_worktree(session)
        for step in check_steps:
            await perform_attempt(session, replace(resources, config=config), Perform(step, 1))
        return list(session.state.attempts)


@asynccontextmanager
async def _open_temporary_session(repo: Repo, work: str) -> AsyncIterator[Session]:
    """Yield a session whose ledger has a nonstandard name, so that no command lists it as a Run."""
    ledger_path = repo.get_run_directory(_RUN_ID) / "trial.jsonl"
    writer = LedgerWriter[RunState | None](
        ledger_path, ChainPosition(_RUN_ID, work), RUN_EVENTS, None, reducer.apply_event
    )
    session = _TemporarySession(repo, writer, RunHooks())
    with acquire_observable_lock(repo, f"run-{_RUN_ID}", Busy("another `doctor --baseline` is in progress")):
        shutil.rmtree(session.directory, ignore_errors=True)
        try:
            async with writer.run_writer_task():
                yield session
        finally:
            with wait_for_lock(repo, "worktrees"):
                provision.discard_worktree(session.worktree)
            for ref in list_refs(repo.root, f"refs/buildbeat/{_RUN_ID}"):
                run_git(repo.root, "update-ref", "-d", ref)
            shutil.rmtree(session.directory, ignore_errors=True)

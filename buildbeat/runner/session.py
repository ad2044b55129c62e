"""Exclusive access to one Run: its lock, its verified ledger and the task that writes the ledger."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from buildbeat.common.debug import log_debug
from buildbeat.common.record import Record
from buildbeat.config.model import NotificationKind
from buildbeat.git.worktree.backup import backup_and_reset
from buildbeat.git.worktree.worktree import Worktree
from buildbeat.kernel.events import KERNEL, RUN_EVENTS, Actor, Attendant
from buildbeat.kernel.run import reducer
from buildbeat.kernel.run.facts import Facts
from buildbeat.kernel.run.state import RunState
from buildbeat.runner.hooks import RunHooks
from buildbeat.store.layout import Repo, get_run_branch
from buildbeat.store.ledger.chain import ChainPosition
from buildbeat.store.ledger.run_ledger import read_ledger
from buildbeat.store.ledger.writer import LedgerWriter
from buildbeat.store.locks import lock_run
from buildbeat.store.runs.facts import aggregate_budget_usage, read_stored_facts
from buildbeat.store.runs.history import list_runs
from buildbeat.store.runs.summary import RunSummary
from buildbeat.store.works.findings_log import copy_findings
from buildbeat.store.works.work import copy_decisions


class Submission(Struct, frozen=True):
    """The result of a step that a user performed manually, before it is validated."""

    step: str
    attendant: Attendant
    result: bytes


class Session:
    def __init__(self, repo: Repo, writer: LedgerWriter[RunState | None], run_hooks: RunHooks) -> None:
        self.repo = repo
        self.run_hooks = run_hooks
        self._writer = writer
        self.run = writer.position.run
        self.directory = repo.get_run_directory(self.run)
        self.worktree = Worktree(repo.root, repo.get_worktree_path(self.run), get_run_branch(self.run))
        self.submission: Submission | None = None

    @property
    def state(self) -> RunState:
        assert self._writer.state is not None
        return self._writer.state

    @property
    def owner_id(self) -> str:
        """Identifies the Run even if a later Run has the same id."""
        return f"{self.run}@{self.state.created_at}"

    @cached_property
    def history(self) -> list[RunSummary]:
        return [run for run in list_runs(self.repo) if run.id != self.run]

    @property
    def earlier_runs(self) -> list[RunSummary]:
        """The Work's other Runs. The Work's lock keeps them from running while this Run executes."""
        return [run for run in self.history if run.work == self.state.work]

    async def append_events(self, *events: Record, actor: Actor = KERNEL, after: str = "") -> None:
        await self._writer.append_events(*events, actor=actor, after=after)

    def backup_and_reset(self, label: str, commit: str) -> str:
        """Reset the worktree to `commit`. Return the location of the backup of its discarded changes."""
        return backup_and_reset(self.worktree, label, commit, self.directory / "kept")

    def copy_to_work(self) -> None:
        """Copy the ledger's decisions and findings to the Work's directory."""
        copy_decisions(self.repo, self.state)
        copy_findings(self.repo, self.state)

    def read_facts(self, workers: frozenset[str] = frozenset()) -> Facts:
        """Return the worktree status and stored data that the kernel needs. `workers` are the available roles."""
        if self.submission:
            workers |= {self.state.rules.get_step(self.submission.step).worker or ""}
        worktree_status = self.worktree.read_status()
        stored_facts = read_stored_facts(self.repo, self.state)
        return replace(
            stored_facts,
            head=worktree_status.head,
            is_dirty=worktree_status.is_dirty,
            workers=workers,
            other_runs_usage=aggregate_budget_usage(self.earlier_runs),
        )

    async def send_notification(self, kind: NotificationKind) -> None:
        if self.run_hooks.notify:
            try:
                await self.run_hooks.notify(self.repo, kind, self.state)
            except Exception as error:  # its text may contain a secret URL, so only its type is logged
                log_debug("the %s notification of %s failed with %s", kind, self.run, type(error).__name__)


@asynccontextmanager
async def open_run(
    repo: Repo, run: str, run_hooks: RunHooks | None = None, *, create_in_work: str | None = None
) -> AsyncIterator[Session]:
    """Lock `run`, then read its ledger. `create_in_work` is the Work of a new Run, which has no ledger yet."""
    ledger_path = repo.get_ledger_path(run)
    if not create_in_work and not ledger_path.exists():
        read_ledger(repo, run)  # raises for an unknown Run before a lock file is created
    with lock_run(repo, run):
        if create_in_work and not ledger_path.exists():
            initial_state = None
            position = ChainPosition(run, create_in_work)
        else:
            initial_state = read_ledger(repo, run, locked=True).require_valid_state()
            position = ChainPosition(run, initial_state.work, initial_state.seq, initial_state.digest)
        writer = LedgerWriter[RunState | None](ledger_path, position, RUN_EVENTS, initial_state, reducer.apply_event)
        session = Session(repo, writer, run_hooks or RunHooks())
        async with writer.run_writer_task():
            yield session
    await _notify_state_change(session, initial_state)


async def _notify_state_change(session: Session, initial_state: RunState | None) -> None:
    """Notify of a new termination or request. Call it after releasing the lock, so that the recipient can respond."""
    state = session.state
    if state.terminal and not (initial_state and initial_state.terminal):
        await session.send_notification("RUN_TERMINAL")
    elif state.request and state.request is not (initial_state and initial_state.request):
        await session.send_notification("HUMAN_REQUESTED")

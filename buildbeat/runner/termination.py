"""Terminates a Run, from inside or outside its runner, and writes its run-record."""

from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from buildbeat.common.errors import Busy, Refused
from buildbeat.common.files import replace_file
from buildbeat.git.worktree.provision import reconnect_worktree
from buildbeat.kernel.events import RunTerminal, TerminalStatus
from buildbeat.kernel.run.state import RunState
from buildbeat.runner.hooks import RunHooks
from buildbeat.runner.recovery import record_interruption
from buildbeat.runner.session import Session, open_run
from buildbeat.runner.user import identify_user
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.run_ledger import read_ledger
from buildbeat.store.locks import require_no_npm_lock
from buildbeat.store.runs.run_record import write_record

#: Allows a runner to kill a worker that ignores SIGTERM and to seal a large log.
STOP_TIMEOUT_SECONDS = 120
_LOCK_POLL_SECONDS = 0.05


async def terminate_run(session: Session, status: TerminalStatus, reason: str) -> None:
    """End the Run with `status` and `reason`. Its worktree and branch are not removed."""
    if session.state.running_attempt:
        await record_interruption(session, reason)
    await run_sync(reconnect_worktree, session.worktree)
    if not session.state.terminal:
        await session.append_events(RunTerminal(status, reason))
    await compact_run(session)


async def compact_run(session: Session) -> None:
    """Write the run-record, unless the ledger already refers to one."""
    if not session.state.compacted:
        await run_sync(session.copy_to_work)
        await session.append_events(await run_sync(write_record, session.repo, session.state))


async def stop_run(
    repo: Repo, run: str, *, reason: str | None = None, by: str | None = None, run_hooks: RunHooks | None = None
) -> RunState:
    """Cancel `run`. Only the lock holder may write the ledger, so an active runner is signalled through a file."""
    stop_reason = f"stopped by {identify_user(repo, by).name}" + (f": {reason}" if reason else "")
    require_open(read_ledger(repo, run).require_valid_state())
    require_no_npm_lock(repo, run)
    replace_file(_get_stop_request_path(repo, run), stop_reason.encode(errors="replace"), durable=False)
    try:
        with anyio.move_on_after(STOP_TIMEOUT_SECONDS):
            while True:
                try:
                    async with open_run(repo, run, run_hooks) as session:
                        await terminate_run(session, "CANCELLED", stop_reason)
                    return session.state
                except Busy:
                    await anyio.sleep(_LOCK_POLL_SECONDS)
        raise Busy(
            f"the runner of {run} did not stop within {STOP_TIMEOUT_SECONDS} s; if it is suspended, continue or kill it"
        )
    finally:
        _get_stop_request_path(repo, run).unlink(missing_ok=True)


def read_stop_request(repo: Repo, run: str) -> str | None:
    """Return the reason of a pending `stop_run` call, or None."""
    try:
        return _get_stop_request_path(repo, run).read_text("utf-8")
    except FileNotFoundError:
        return None


def require_open(state: RunState) -> None:
    if state.terminal:
        raise Refused(f"{state.id} has ended as {state.terminal.status}: {state.terminal.reason}")


def _get_stop_request_path(repo: Repo, run: str) -> Path:
    return repo.get_run_directory(run) / "stop"

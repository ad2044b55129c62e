"""Callbacks that a caller passes to the runner, and signal handling."""

import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio
from msgspec import Struct, field

from buildbeat.common.errors import BuildbeatError, Busy, create_hint
from buildbeat.common.tasks import open_task_group
from buildbeat.config.model import NotificationKind
from buildbeat.execution.executor import Executor
from buildbeat.kernel.run.state import RunState
from buildbeat.store.layout import Repo


class Interruption(Struct):
    """The cause of a cancellation, and the ids of the Runs that it interrupted."""

    cause: str = "cancelled by the caller"
    runs: list[str] = field(default_factory=list)


class RunHooks(Struct, frozen=True, kw_only=True):
    """Optional callbacks. An exception from `display` or `notify` does not affect the Run."""

    #: Called with the Run's id, concurrently with the Run. It must return soon after the event is set.
    display: Callable[[Repo, str, anyio.Event], Awaitable[None]] | None = None
    notify: Callable[[Repo, NotificationKind, RunState], Awaitable[None]] | None = None
    #: If set, a Run that conflicts with another waits instead of failing, and reports the conflict here.
    on_queued: Callable[[Busy], None] | None = None
    interruption: Interruption = field(default_factory=Interruption)
    #: Receives a line before slow work that `display` does not cover, such as a merge check.
    report_progress: Callable[[str], None] = lambda _: None
    #: Runs each attempt. If None, attempts run in the Run's local worktree.
    executor: Executor | None = None


class Interrupted(BuildbeatError):
    def __init__(self, signal_number: int, interruption: Interruption) -> None:
        resume_hints = (
            create_hint("resume", "--run", run, why="continue from the interrupted step") for run in interruption.runs
        )
        super().__init__(interruption.cause, *resume_hints)
        self.exit_code = 128 + signal_number


@asynccontextmanager
async def handle_signals() -> AsyncIterator[Interruption]:
    """Cancel the body on SIGINT, SIGTERM or SIGHUP, then raise Interrupted."""
    interruption = Interruption()
    body_scope = anyio.CancelScope()
    received_signals: list[signal.Signals] = []
    handled_signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        handled_signals.append(signal.SIGHUP)

    async def receive_signals(signals: AsyncIterator[signal.Signals]) -> None:
        async for signal_number in signals:  # a second signal must not abort the cleanup
            received_signals.append(signal_number)
            interruption.cause = f"interrupted by {received_signals[0].name}"
            body_scope.cancel()

    with anyio.open_signal_receiver(*handled_signals) as signals:
        async with open_task_group() as group:
            group.start_soon(receive_signals, signals)
            with body_scope:
                yield interruption
            group.cancel_scope.cancel()
    if body_scope.cancelled_caught:
        raise Interrupted(received_signals[0], interruption)

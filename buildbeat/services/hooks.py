"""Connects a request to the runner: its notifier, its listener and process signals."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio
from msgspec.structs import replace

from buildbeat.common.errors import BadInput, Busy
from buildbeat.notify import create_notifier
from buildbeat.runner.hooks import Interrupted, Interruption, RunHooks, handle_signals
from buildbeat.services.context import RequestContext
from buildbeat.store.layout import Repo

__all__ = ["Interrupted", "create_run_hooks", "run_with_signal_handling"]

T = TypeVar("T")


def create_run_hooks(context: RequestContext, *, wait: bool = False, is_decision: bool = False) -> RunHooks:
    """With `wait`, a Run queues behind a conflicting Run instead of being refused.

    An invalid notify.yaml raises BadInput, unless `is_decision`: it must never prevent a user from deciding.
    """
    listener = context.listener
    try:
        notifier = context.notifier or create_notifier(context.repository)
    except BadInput as error:
        if not is_decision:
            raise
        notifier = None
        listener.on_warning(f"no notification is sent: {error}")

    async def report_run(repository: Repo, run_id: str, stopped: anyio.Event) -> None:
        listener.on_run_started(replace(context, repository=repository), run_id)
        await stopped.wait()
        listener.on_run_stopped(run_id)

    def report_queued(conflict: Busy) -> None:
        listener.on_progress(f"queued: {conflict}")

    return RunHooks(
        display=report_run,
        notify=notifier,
        executor=context.executor,
        on_queued=report_queued if wait else None,
        interruption=context.interruption or Interruption(),
        report_progress=listener.on_progress,
    )


def run_with_signal_handling(context: RequestContext, service: Callable[[RequestContext], Awaitable[T]]) -> T:
    """Run `service` in a new event loop. SIGINT, SIGTERM and SIGHUP cancel it and then raise Interrupted."""

    async def run_service() -> T:
        async with handle_signals() as interruption:
            return await service(replace(context, interruption=interruption))

    return anyio.run(run_service)

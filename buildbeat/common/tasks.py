"""Concurrent tasks. A single failure is raised without an exception group, so that callers can catch it by type."""

from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio
from anyio.abc import TaskGroup

A = TypeVar("A")
B = TypeVar("B")


@asynccontextmanager
async def open_task_group() -> AsyncIterator[TaskGroup]:
    try:
        async with anyio.create_task_group() as group:
            yield group
    except BaseExceptionGroup as exception_group:
        if len(exception_group.exceptions) > 1:
            raise
        raise exception_group.exceptions[0] from exception_group.exceptions[0].__cause__


async def run_concurrently(first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
    """Call two blocking functions concurrently, each in a thread. If both fail, the error of `first` is raised."""
    second_future: Future[B] = Future()

    def call_second() -> None:
        try:
            second_future.set_result(second())
        except Exception as error:
            second_future.set_exception(error)

    async with open_task_group() as group:
        group.start_soon(anyio.to_thread.run_sync, call_second)
        first_result = await anyio.to_thread.run_sync(first)
    await anyio.lowlevel.checkpoint_if_cancelled()
    return first_result, second_future.result()

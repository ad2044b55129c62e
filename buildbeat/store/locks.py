"""File locks (`flock`). The operating system releases them on process exit, so a held lock implies a live runner."""

import fcntl
import os
import shlex
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import BinaryIO

from buildbeat.common.errors import Busy, Hint, create_hint
from buildbeat.store.layout import Repo, validate_id


@contextmanager
def acquire_lock(repo: Repo, name: str, *, shared: bool = False) -> Iterator[None]:
    """Hold the lock `name`, or raise `Busy` without waiting."""
    with _open_lock_file(repo, name) as file:
        if not _try_lock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX):
            raise Busy(f"another process holds the lock {shlex.quote(name)}")
        yield


@contextmanager
def wait_for_lock(repo: Repo, name: str) -> Iterator[None]:
    """Hold the lock `name`, blocking the thread until it is free. Use it only for short critical sections."""
    with _open_lock_file(repo, name) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@asynccontextmanager
async def wait_for_lock_async(repo: Repo, name: str) -> AsyncIterator[None]:
    """Hold the lock `name`, waiting in a worker thread so that other tasks continue.

    Cancellation interrupts the wait. The abandoned thread then releases the lock as soon as it acquires it.
    """
    import threading

    import anyio

    file = _open_lock_file(repo, name)
    close_mutex = threading.Lock()

    def acquire_in_thread() -> None:
        # A duplicate descriptor shares the lock with `file`, and stays valid if cancellation closes `file`.
        with close_mutex:
            if file.closed:
                return
            descriptor = os.dup(file.fileno())
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        finally:
            os.close(descriptor)

    try:
        if not _try_lock(file, fcntl.LOCK_EX):
            # A private limiter: waiters must not exhaust the default thread pool, which the holder may need.
            await anyio.to_thread.run_sync(acquire_in_thread, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
        yield
    finally:
        with close_mutex:
            file.close()


@contextmanager
def acquire_observable_lock(repo: Repo, name: str, busy: Busy) -> Iterator[None]:
    """Hold the lock `name`, or raise `busy`. Retry while only `is_held` callers have it, briefly, in shared mode."""
    with _open_lock_file(repo, name) as file:
        while not _try_lock(file, fcntl.LOCK_EX):
            if is_held(repo, name):
                raise busy
            time.sleep(0.001)
        yield


def is_held(repo: Repo, name: str) -> bool:
    """Return whether the lock `name` is held exclusively."""
    try:
        with _get_lock_path(repo, name).open("rb") as file:
            return not _try_lock(file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


@contextmanager
def lock_run(repo: Repo, run: str) -> Iterator[None]:
    require_no_npm_lock(repo, run)
    busy = Busy(f"another process is acting on {run}", create_hint("watch", "--run", run, why="show its progress"))
    with acquire_observable_lock(repo, f"run-{validate_id(run, 'Run')}", busy):
        yield


def has_active_runner(repo: Repo, run: str) -> bool:
    """Return whether a runner of this tool or of the npm tool holds the lock of `run`."""
    return is_held(repo, f"run-{run}") or get_npm_lock_path(repo, run).exists()


def get_npm_lock_path(repo: Repo, name: str) -> Path:
    return repo.runtime / "locks" / f"{name}.lock"


def require_no_npm_lock(repo: Repo, name: str) -> None:
    """Raise `Busy` if the npm tool's lock `name` exists.

    Those locks are directories, which survive a crash, so only the user can decide whether one is stale.
    """
    lock_path = get_npm_lock_path(repo, name)
    if lock_path.exists():
        lock_directories = (str(directory) for directory in sorted(lock_path.parent.glob("*.lock")))
        removal_hint = Hint(("rm", "-r", *lock_directories), "only if the npm tool is no longer running")
        raise Busy(f"the npm buildbeat holds {repo.get_relative_path(lock_path)}", removal_hint)


def _get_lock_path(repo: Repo, name: str) -> Path:
    return repo.runtime / "held" / name


def _open_lock_file(repo: Repo, name: str) -> BinaryIO:
    repo.create_directories()
    path = _get_lock_path(repo, name)
    path.parent.mkdir(exist_ok=True)
    return path.open("ab")


def _try_lock(file: BinaryIO, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

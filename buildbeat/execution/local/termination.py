"""Terminates a worker's processes, and detects whether the current process is one of them."""

import os
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING

from buildbeat.execution.environment import MARKER_VARIABLE
from buildbeat.store.output.live import LiveFiles

if TYPE_CHECKING:
    from buildbeat.execution.local.process_tree import ProcessTree

GRACE_SECONDS = 2.0
KILL_TIMEOUT_SECONDS = 5.0  # a process in uninterruptible sleep may never exit

ProcessSnapshot = frozenset[tuple[int, int]]


def list_processes() -> ProcessSnapshot:
    """Return the pid and inode of each process in /proc, if it exists. The inode distinguishes a reused pid."""
    try:
        with os.scandir("/proc") as entries:
            return frozenset((int(entry.name), entry.inode()) for entry in entries if entry.name.isdigit())
    except OSError:
        return frozenset()


async def terminate_orphan_processes(live: LiveFiles) -> int:
    """Terminate the processes that the attempt `live` left after its runner died, and return their count."""
    return await terminate_process_tree(live, session=None, preexisting_processes=frozenset())


async def terminate_process_tree(live: LiveFiles, session: int | None, preexisting_processes: ProcessSnapshot) -> int:
    """Send SIGTERM, then SIGKILL after GRACE_SECONDS, even under cancellation. Return the number of processes.

    `preexisting_processes` were running before the command started, and are excluded.
    """
    if preexisting_processes and list_processes() <= preexisting_processes:
        return 0
    import anyio

    from buildbeat.execution.local.process_tree import ProcessTree

    tree = ProcessTree(live, session)
    with anyio.CancelScope(shield=True):
        try:
            await _request_termination(tree, preexisting_processes)
        finally:
            _kill_members(tree, preexisting_processes)
    return len(tree.members)


async def _request_termination(tree: "ProcessTree", preexisting_processes: ProcessSnapshot) -> None:
    import anyio

    tree.discover_members(_list_surviving_pids(preexisting_processes))
    tree.send_signal(signal.SIGTERM)
    tree.send_signal(signal.SIGCONT)  # a stopped process cannot handle SIGTERM
    with anyio.move_on_after(GRACE_SECONDS):
        while tree.has_live_members():
            await anyio.sleep(0.005)


def _kill_members(tree: "ProcessTree", preexisting_processes: ProcessSnapshot) -> None:
    """Send SIGKILL without awaiting, so that a second Ctrl-C cannot skip it. Rescan, since a process may still fork."""
    deadline = time.monotonic() + KILL_TIMEOUT_SECONDS
    while tree.members and time.monotonic() < deadline:
        tree.discover_members(_list_surviving_pids(preexisting_processes))
        if not tree.has_live_members():
            return
        tree.send_signal(signal.SIGKILL)
        time.sleep(0.002)


def _list_surviving_pids(snapshot: ProcessSnapshot) -> set[int]:
    return {pid for pid, _ in snapshot & list_processes()}


def is_called_by_worker(runtime: Path) -> bool:
    """Return whether this process or an ancestor is a worker whose live files are below `runtime`."""
    from buildbeat.execution.local.process_tree import list_ancestors, read_marker

    markers = [os.environ.get(MARKER_VARIABLE), *map(read_marker, list_ancestors())]
    return any(Path(marker).resolve().is_relative_to(runtime.resolve()) for marker in markers if marker)

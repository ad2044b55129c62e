"""Finds the processes that belong to one attempt.

A process belongs if it has the attempt's marker variable, writes its output to the live files, is in a session that
the attempt created, or descends from a member. Its working directory is ignored: the user may have a shell there.
"""

import os
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec import Struct

from buildbeat.execution.environment import MARKER_VARIABLE
from buildbeat.store.output.live import LiveFiles


class _ProcessInfo(Struct, frozen=True):
    process: psutil.Process
    parent_pid: int
    session: int


class ProcessTree:
    """Members accumulate across scans, because a child cannot be traced after its parent has exited."""

    def __init__(self, live: LiveFiles, session: int | None) -> None:
        self.members: set[psutil.Process] = set()
        self._stem = live.stem.resolve()
        self._output_paths = {path.resolve() for path in live.paths}
        self._sessions = {session} if session else set()

    def discover_members(self, preexisting_processes: set[int]) -> None:
        ancestor_pids = {process.pid for process in list_ancestors()}
        candidates = [
            info
            for pid in set(psutil.pids()) - preexisting_processes - ancestor_pids
            if (info := _read_process_info(pid))
        ]
        matches = [info for info in candidates if self._is_marked(info.process) or info.session in self._sessions]
        matches += [info for info in candidates if info.process in self.members]
        while matches:
            self.members.update(info.process for info in matches)
            pids = {info.process.pid for info in matches}
            self._sessions.update(info.session for info in matches if _is_attempt_session(info.session, pids))
            candidates = [info for info in candidates if info.process.pid not in pids]
            matches = [info for info in candidates if info.parent_pid in pids or info.session in self._sessions]

    def has_live_members(self) -> bool:
        return any(map(_is_alive, self.members))

    def send_signal(self, signal_number: int) -> None:
        # Parents first, so that a shell does not run its next command when its child exits.
        for process in sorted(self.members, key=lambda member: (member.create_time(), member.pid)):
            with suppress(psutil.Error):
                process.send_signal(signal_number)

    def _is_marked(self, process: psutil.Process) -> bool:
        if (marker := read_marker(process)) and Path(marker).resolve() == self._stem:
            return True
        with suppress(OSError):
            return any(Path(f"/proc/{process.pid}/fd/{fd}").readlink() in self._output_paths for fd in (1, 2))
        return False


def list_ancestors() -> list[psutil.Process]:
    """Return this process and its ancestors."""
    processes = [psutil.Process()]
    with suppress(psutil.Error):
        while (parent := processes[-1].parent()) and parent not in processes:
            processes.append(parent)
    return processes


def read_marker(process: psutil.Process) -> str | None:
    try:
        return process.environ().get(MARKER_VARIABLE)
    except (psutil.Error, OSError, SystemError):  # on macOS, psutil raises SystemError for a process that is exiting
        return None


def _read_process_info(pid: int) -> _ProcessInfo | None:
    try:
        process = psutil.Process(pid)
        return _ProcessInfo(process, process.ppid(), os.getsid(pid)) if _is_alive(process) else None
    except (psutil.Error, OSError):
        return None


def _is_attempt_session(session: int, member_pids: set[int]) -> bool:
    """Return whether the attempt created `session`. A user's session has a running leader outside `member_pids`."""
    return session not in (0, os.getsid(0)) and (session in member_pids or _read_process_info(session) is None)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False

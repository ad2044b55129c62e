"""Implements `--detach`. The forked child keeps the terminal until its Run exists, so errors are printed as usual."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from buildbeat.common.files import open_private


class ParentProcess(NamedTuple):
    #: The message of `ChildProcess.detach_from_terminal`. None if the child exited first, with `exit_status`.
    message: str | None
    exit_status: int = 0


class ChildProcess(NamedTuple):
    pipe_descriptor: int

    def detach_from_terminal(self, log_path: Path, message: str) -> None:
        """Start a new session, redirect all output to `log_path`, and send the non-empty `message` to the parent."""
        os.setsid()
        log_path.parent.mkdir(parents=True, exist_ok=True)
        log_descriptor = open_private(str(log_path), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        null_descriptor = os.open(os.devnull, os.O_RDONLY)
        for standard_descriptor, source in enumerate((null_descriptor, log_descriptor, log_descriptor)):
            os.dup2(source, standard_descriptor)
        os.close(null_descriptor)
        os.close(log_descriptor)
        with suppress(BrokenPipeError), os.fdopen(self.pipe_descriptor, "wb") as pipe:
            pipe.write(message.encode())


def fork_process() -> ParentProcess | ChildProcess:
    """In the parent, return when the child detaches or exits. Call this before any thread or event loop exists."""
    sys.stdout.flush()
    read_descriptor, write_descriptor = os.pipe()
    child_pid = os.fork()
    if child_pid == 0:
        os.close(read_descriptor)
        return ChildProcess(write_descriptor)
    os.close(write_descriptor)
    with os.fdopen(read_descriptor, "rb") as pipe:
        message = pipe.read().decode()
    if message:
        return ParentProcess(message)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    return ParentProcess(None, exit_code if exit_code >= 0 else 128 - exit_code)

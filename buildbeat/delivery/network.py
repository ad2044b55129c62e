"""Runs a command that uses the network. Prompts are disabled, and a timeout or Ctrl-C terminates it."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from anyio.from_thread import check_cancelled

from buildbeat.common.errors import BuildbeatError
from buildbeat.git.command import get_git_environment

_NONINTERACTIVE_ENV = {
    "GIT_TERMINAL_PROMPT": "0",
    "GH_PROMPT_DISABLED": "1",
    "GH_NO_UPDATE_NOTIFIER": "1",
    "NO_COLOR": "1",
}
#: These variables enable colour, paging or debug logging in gh's output.
_OUTPUT_FORMAT_VARIABLES = ("CLICOLOR_FORCE", "GH_FORCE_TTY", "GH_DEBUG", "DEBUG")


class RemoteFailed(BuildbeatError):
    """The remote is unreachable or rejected the request."""


def run_network_command(
    cwd: Path, *argv: str, timeout_seconds: int, stdin: str = "", env: Mapping[str, str] = {}
) -> subprocess.CompletedProcess[str]:
    inherited_env = {
        name: value for name, value in get_git_environment().items() if name not in _OUTPUT_FORMAT_VARIABLES
    }
    try:
        with tempfile.TemporaryFile() as stdin_file:
            stdin_file.write(stdin.encode(errors="replace"))
            stdin_file.seek(0)
            process = subprocess.Popen(
                argv,
                cwd=cwd,
                env={**inherited_env, **_NONINTERACTIVE_ENV, **env},
                stdin=stdin_file,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
                start_new_session=True,
            )
    except FileNotFoundError:
        raise RemoteFailed(f"{argv[0]} is not installed, or not on PATH") from None
    with process:
        try:
            if output := _wait_for_output(process, time.monotonic() + timeout_seconds):
                return subprocess.CompletedProcess(argv, process.returncode, *output)
            raise RemoteFailed(f"{argv[0]} {argv[1]} timed out after {timeout_seconds} s")
        except BaseException:
            _terminate_process_group(process)
            raise


def _wait_for_output(process: subprocess.Popen[str], deadline: float) -> tuple[str, str] | None:
    while time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=0.2)
        with suppress(RuntimeError):  # raised outside an event loop, where there is no cancellation
            check_cancelled()
    return None


def _terminate_process_group(process: subprocess.Popen[str]) -> None:
    """Send SIGTERM before SIGKILL, so that Git removes its lock files."""
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal_number)
            process.wait(2)

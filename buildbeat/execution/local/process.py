"""Runs a command and terminates all its descendants afterwards. Its output never passes through this process."""

import errno
import os
import signal
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import anyio
from anyio.abc import Process
from msgspec import Struct

from buildbeat.common.debug import log_debug
from buildbeat.common.files import replace_file
from buildbeat.execution.environment import MARKER_VARIABLE
from buildbeat.execution.local.output_capture import OutputCapture, capture_output, has_stream_path
from buildbeat.execution.local.termination import list_processes, terminate_process_tree
from buildbeat.store.output.live import LiveFiles, get_output_size

OUTPUT_LIMIT = 16 * 1024**3
TEMPORARY_FAILURE = 75  # EX_TEMPFAIL: the worker reports an infrastructure failure, not a defect of the candidate
_REOPENED_NOTE = b"\nbuildbeat: the command opened /dev/stdout or /dev/stderr, which can overwrite earlier output."
_REPEATED_NOTE = b" The complete output of a second run follows; the exit status is that of the first.\n"


class Command(Struct, frozen=True):
    argv: tuple[str, ...]
    cwd: Path
    env: Mapping[str, str]
    timeout_ms: int | None = None
    stdin: Path | None = None
    #: Set only for a command that is safe to run twice. The file exists once the command is known to need pipes.
    pipe_marker: Path | None = None


class ExitStatus(Struct, frozen=True):
    """How a command exited. After a timeout or an output overflow, `code` is None even if it handled SIGTERM."""

    code: int | None = None
    signal: str | None = None
    timed_out: bool = False
    spawn_error: str | None = None
    overflowed: bool = False

    @property
    def problem(self) -> str | None:
        """The reason for an infrastructure failure, as a predicate for the command's name. None if there is none."""
        if self.spawn_error:
            return f"could not start: {self.spawn_error}"
        if self.timed_out:
            return "timed out"
        if self.overflowed:
            return f"printed more than the limit of {OUTPUT_LIMIT // 1024**3} GiB"
        if self.signal:
            return f"was terminated by {self.signal}"
        if self.code == TEMPORARY_FAILURE:
            return f"reported a temporary failure (exit {TEMPORARY_FAILURE})"
        return None

    def build_log_header(self, command: str) -> dict[str, object]:
        """Return the header fields of the log of `command`."""
        return {
            "command": command,
            "exitCode": self.code,
            "signal": self.signal,
            "timedOut": self.timed_out,
            "spawnError": self.spawn_error,
        }


async def run_command(command: Command, live: LiveFiles) -> ExitStatus:
    """Run `command` with its output in `live`. On exit, timeout or cancellation, terminate all its descendants."""
    marker = command.pipe_marker
    use_pipes = has_stream_path(command.argv) or bool(marker and marker.exists())
    exit_status, was_reopened = await _run_captured(command, live, use_pipes=use_pipes)
    if not was_reopened:
        return exit_status
    if marker:
        replace_file(marker, b"", durable=False)
    is_repeated = marker is not None and exit_status.problem is None
    with live.stderr.open("ab") as stderr:
        stderr.write(_REOPENED_NOTE + (_REPEATED_NOTE if is_repeated else b"\n"))
    if is_repeated:
        # Only the output counts: a second run must not turn a failure into a pass.
        await _run_captured(command, live, use_pipes=True)
    return exit_status


async def _run_captured(command: Command, live: LiveFiles, *, use_pipes: bool) -> tuple[ExitStatus, bool]:
    """Return how `command` exited, and whether it reopened its live files."""
    await anyio.lowlevel.checkpoint()
    with ExitStack() as stack:
        try:
            capture = stack.enter_context(capture_output(live, use_pipes=use_pipes))
        except OSError as error:
            return ExitStatus(spawn_error=_format_spawn_error(error)), False
        return await _run_process(command, live, capture), capture.was_reopened()


async def _run_process(command: Command, live: LiveFiles, capture: OutputCapture) -> ExitStatus:
    preexisting_processes = list_processes()
    try:
        # A cancellation during the spawn would leave an untracked child process.
        with anyio.CancelScope(shield=True):
            process = await _spawn_process(command, live, capture)
    except (OSError, ValueError) as error:
        log_debug("%s: cannot start %s: %s", live.stem.name, command.argv[0], type(error).__name__)
        return ExitStatus(spawn_error=_format_spawn_error(error))
    # The arguments are not logged: a shell line or the sandbox's options can contain secrets.
    log_debug("%s: started %s as pid %d in %s", live.stem.name, command.argv[0], process.pid, command.cwd)
    try:
        with anyio.move_on_after(command.timeout_ms / 1000 if command.timeout_ms else None) as timeout:
            await _wait_for_exit_or_overflow(process, live)
    finally:
        await terminate_process_tree(live, session=process.pid, preexisting_processes=preexisting_processes)
        with anyio.move_on_after(5, shield=True):
            await process.wait()
    exit_status = _create_exit_status(
        process.returncode, timeout.cancelled_caught, get_output_size(live) > OUTPUT_LIMIT
    )
    log_debug("%s: pid %d %s", live.stem.name, process.pid, exit_status.problem or f"exited with {exit_status.code}")
    return exit_status


async def _spawn_process(command: Command, live: LiveFiles, capture: OutputCapture) -> Process:
    with (command.stdin or Path(os.devnull)).open("rb") as stdin:

        async def open_process(*argv: str) -> Process:
            env = {**command.env, MARKER_VARIABLE: live.marker}
            return await anyio.open_process(
                argv,
                stdin=stdin,
                stdout=capture.stdout,
                stderr=capture.stderr,
                cwd=command.cwd,
                env=env,
                start_new_session=True,
            )

        try:
            return await open_process(*command.argv)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            # The program is a script without a shebang line. Run it with `sh`, as an interactive shell does.
            return await open_process("/bin/sh", "-c", 'exec "$@"', "sh", *command.argv)


def _format_spawn_error(error: OSError | ValueError) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


async def _wait_for_exit_or_overflow(process: Process, live: LiveFiles) -> None:
    async def cancel_on_overflow() -> None:
        while get_output_size(live) <= OUTPUT_LIMIT:
            await anyio.sleep(0.5)
        group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        group.start_soon(cancel_on_overflow)
        await process.wait()
        group.cancel_scope.cancel()


def _create_exit_status(return_code: int | None, timed_out: bool, overflowed: bool) -> ExitStatus:
    if return_code is not None and return_code < 0:
        name = next((member.name for member in signal.Signals if member == -return_code), f"signal {-return_code}")
        return ExitStatus(signal=name, timed_out=timed_out, overflowed=overflowed)
    return ExitStatus(None if timed_out or overflowed else return_code, timed_out=timed_out, overflowed=overflowed)

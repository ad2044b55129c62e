"""Shared by the commands that execute a Run: the event loop, `--detach`, the progress display and the exit status."""

import os
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import copy_context

from msgspec.structs import replace

from buildbeat.cli.detach import ChildProcess, ParentProcess, fork_process
from buildbeat.cli.output import print_json, print_lines, render_hints
from buildbeat.cli.rendering.progress import show_progress
from buildbeat.cli.rendering.run import print_run
from buildbeat.cli.request import TerminalListener
from buildbeat.common.debug import log_debug
from buildbeat.kernel.run.hints import list_active_run_commands
from buildbeat.queries.monitor import RunMonitor
from buildbeat.services.context import RequestContext
from buildbeat.services.hooks import Interrupted, run_with_signal_handling
from buildbeat.services.runs import RunResult, create_run_monitor

_RUNNER_LOG_NAME = "runner.log"
_POLL_INTERVAL_SECONDS = 0.1
#: How long an interrupted command waits for a blocked output stream.
_OUTPUT_TIMEOUT_SECONDS = 2.0


def supervise_run(
    context: RequestContext,
    service: Callable[[RequestContext], Awaitable[RunResult]],
    *,
    json: bool,
    detach: bool = False,
) -> int:
    """Call `service` with a progress display, print the resulting Run, and return the exit status."""
    process = fork_process() if detach else None
    if isinstance(process, ParentProcess):
        if process.message:
            _print_detached_run(process.message, json)
        return process.exit_status
    display = _ProgressDisplay(process, is_silent=json and not detach)
    try:
        result = run_with_signal_handling(replace(context, listener=display), service)
    except Interrupted as error:
        if not display.finish(_OUTPUT_TIMEOUT_SECONDS):
            os._exit(error.exit_code)  # the interruption is recorded, and a normal exit would block on the output
        raise
    finally:
        display.finish()
    with suppress(OSError):  # the exit status describes the Run, even if the output is closed
        if display.has_started:
            print_lines("")
        print_run(result.view, json=json, has_step_table=not (display.has_started or result.is_decision_only))
    return _get_exit_status(result)


class _ProgressDisplay(TerminalListener):
    """Draws in a thread that the Run never waits for, so blocked or closed output cannot delay the Run."""

    def __init__(self, child_process: ChildProcess | None, *, is_silent: bool) -> None:
        self._child_process = child_process
        self._is_silent = is_silent
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def has_started(self) -> bool:
        return self._thread is not None

    def on_run_started(self, context: RequestContext, run_id: str) -> None:
        if self._child_process:
            log_path = context.repository.get_run_directory(run_id) / _RUNNER_LOG_NAME
            self._child_process.detach_from_terminal(log_path, run_id)
        if not self._is_silent:
            monitor = create_run_monitor(context, run_id)
            self._thread = threading.Thread(target=copy_context().run, args=(self._show_progress, monitor), daemon=True)
            self._thread.start()

    def on_run_stopped(self, run_id: str) -> None:
        self._stopped.set()

    def finish(self, timeout_seconds: float | None = None) -> bool:
        """Stop drawing, and return whether the thread exited within `timeout_seconds`."""
        self._stopped.set()
        if self._thread is None:
            return True
        self._thread.join(timeout_seconds)
        return not self._thread.is_alive()

    def _show_progress(self, monitor: RunMonitor) -> None:
        def wait_for_next_poll() -> bool:
            return not self._stopped.wait(_POLL_INTERVAL_SECONDS)

        try:
            show_progress(monitor, wait_for_next_poll, key_help="Ctrl-C interrupts; `buildbeat resume` continues")
        except Exception as error:
            log_debug("the progress display failed: %s", type(error).__name__)


def _get_exit_status(result: RunResult) -> int:
    state = result.state
    if result.is_decision_only:
        return 0
    if state.request:
        return 0 if state.request.is_final else 3
    return 0 if state.status == "SUCCEEDED" else 1


def _print_detached_run(run_id: str, json: bool) -> None:
    hints = list_active_run_commands(run_id)
    if json:
        print_json({"run": run_id, "detached": True, "next": hints})
    else:
        print_lines(f"{run_id} is running in the background", *render_hints(hints))

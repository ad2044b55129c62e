"""The only error boundary: converts an expected failure to a message, hints and an exit status."""

import io
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from buildbeat.cli.output import get_output_settings, open_output_scope, print_json, print_lines
from buildbeat.common.errors import BuildbeatError


def run_with_error_boundary(command: Callable[[], int | None]) -> int:
    _prepare_streams()
    with open_output_scope():
        try:
            return command() or 0
        except BrokenPipeError:
            return 128 + signal.SIGPIPE
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        except OSError as error:
            message = ": ".join(str(part) for part in (error.filename, error.strerror or error) if part)
            return _report_error(BuildbeatError(message))
        except BuildbeatError as error:
            return _report_error(error)
        finally:
            _flush_streams()


def _report_error(error: BuildbeatError) -> int:
    from buildbeat.cli.rendering.layout import render_error

    with suppress(OSError):
        print_lines(*render_error(error), err=True)
    with suppress(OSError):
        if get_output_settings().has_json_errors:
            print_json({"error": str(error), "exitCode": error.exit_code, "next": error.hints})
    return error.exit_code


def _prepare_streams() -> None:
    for name in ("stdin", "stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:  # the caller closed it, and a ledger must not receive its file descriptor
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r" if name == "stdin" else "w"))
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")


def _flush_streams() -> None:
    """Redirect an unwritable stream to the null device, so that Python's flush at exit prints no error."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())

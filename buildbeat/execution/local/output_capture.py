"""Connects a command's stdout and stderr to its live files.

A command normally inherits the files' descriptors. On Linux, opening /dev/stdout or /dev/stderr opens the file a second
time, so `> /dev/stderr` truncates it and `tee /dev/stderr` overwrites it. An unprivileged process cannot prevent that,
but inotify reports it. A command that does so writes to pipes instead, which `cat` processes copy to the files.
"""

import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from msgspec import Struct

from buildbeat.common.files import open_private
from buildbeat.store.output.live import LiveFiles

_STREAM_PATH = re.compile(r"/dev/(stdout|stderr|fd/[12]\b)|/proc/[^/\s]+/fd/[12]\b")
_IN_CLOSE_WRITE = 0x8
_RELAY_TIMEOUT_SECONDS = 5.0


class OutputCapture(Struct, frozen=True):
    stdout: IO[bytes]
    stderr: IO[bytes]
    #: Watches the live files. None if a second open cannot damage them.
    inotify_descriptor: int | None = None

    def was_reopened(self) -> bool:
        """Return whether the command opened a live file for writing. Call it after every process has exited."""
        if self.inotify_descriptor is None:
            return False
        try:
            events = os.read(self.inotify_descriptor, 4096)
        except BlockingIOError:
            return False
        # Each event has 16 bytes, with its mask in the second word.
        return any(mask & _IN_CLOSE_WRITE for mask in memoryview(events).cast("I")[1::4])


def has_stream_path(argv: Sequence[str]) -> bool:
    """Return whether `argv` mentions a path such as /dev/stderr, so that pipes are needed from the first run."""
    return any(_STREAM_PATH.search(argument) for argument in argv)


@contextmanager
def capture_output(live: LiveFiles, *, use_pipes: bool) -> Iterator[OutputCapture]:
    """Yield the streams that write to `live`.

    The files stay open inside the context, so inotify reports only the closing of a second descriptor.
    """
    live.stem.parent.mkdir(parents=True, exist_ok=True)
    with (
        open(live.stdout, "ab", opener=open_private) as stdout,
        open(live.stderr, "ab", opener=open_private) as stderr,
        ExitStack() as stack,
    ):
        if sys.platform != "linux":
            yield OutputCapture(stdout, stderr)  # opening /dev/stderr duplicates the descriptor there
        elif not use_pipes and (descriptor := stack.enter_context(_watch_files(live))) is not None:
            yield OutputCapture(stdout, stderr, descriptor)
        else:
            yield OutputCapture(stack.enter_context(_start_relay(stdout)), stack.enter_context(_start_relay(stderr)))


@contextmanager
def _watch_files(live: LiveFiles) -> Iterator[int | None]:
    """Yield an inotify descriptor, or None if the user's limit of instances or watches is reached."""
    import ctypes

    libc = ctypes.CDLL(None)
    descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    if descriptor < 0:
        yield None
        return
    try:
        watches = [libc.inotify_add_watch(descriptor, os.fsencode(path), _IN_CLOSE_WRITE) for path in live.paths]
        yield descriptor if min(watches) >= 0 else None
    finally:
        # Closing it blocks for a kernel grace period of several milliseconds.
        threading.Thread(target=os.close, args=(descriptor,), daemon=True).start()


@contextmanager
def _start_relay(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """Yield a pipe to `file`. The relay has its own session, so it survives Ctrl-C and the supervisor's death."""
    relay = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file, stderr=file, start_new_session=True)
    assert relay.stdin is not None
    try:
        yield relay.stdin
    finally:
        relay.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            relay.wait(_RELAY_TIMEOUT_SECONDS)
        relay.kill()
        relay.wait()

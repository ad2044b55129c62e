"""Detects that a step neither writes output nor changes its worktree.

The output files are checked with `stat` on a timer, so the cost does not depend on the amount of output. The worktree
is watched, but events can be lost or unsupported, so it is also scanned shortly before the deadline.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import anyio

from buildbeat.store.output.live import LiveFiles, get_last_activity_time, record_activity

POLL_INTERVAL_SECONDS = 0.1
WATCH_DELAY_SECONDS = 1.0  # a shorter step avoids the cost of creating a watch
SCAN_LEAD_SECONDS = 1.0  # so that scanning a large tree does not delay the report
SCAN_CPU_SHARE = 0.002  # of one processor


async def detect_stalls(
    run_directory: Path, live: LiveFiles, worktree: Path, after_ms: int, report: Callable[[bool], None]
) -> NoReturn:
    """Run until cancelled. Call `report(True)` after `after_ms` without activity, and `report(False)` on activity."""
    monitor = _ActivityMonitor(run_directory, live, worktree, after_ms / 1000)
    # Not joined: cancelling must not wait for a watch to close. The thread exits within one poll interval.
    threading.Thread(target=monitor.monitor_worktree, name="worktree watch").start()
    is_stalled = False
    try:
        while True:
            remaining_seconds = monitor.get_remaining_seconds()
            if is_stalled != (remaining_seconds <= 0):
                is_stalled = not is_stalled
                report(is_stalled)
            await anyio.sleep(2 * POLL_INTERVAL_SECONDS if is_stalled else min(remaining_seconds, 1.0))
    finally:
        monitor.stop_requested.set()


class _ActivityMonitor:
    def __init__(self, run_directory: Path, live: LiveFiles, worktree: Path, threshold_seconds: float) -> None:
        self.stop_requested = threading.Event()
        self._run_directory = run_directory
        self._live = live
        self._worktree = worktree
        self._threshold_seconds = threshold_seconds
        self._last_change_time = time.time()
        self._last_scanned_change_time = 0.0
        self._next_scan_time = 0.0

    def get_remaining_seconds(self) -> float:
        output_time = get_last_activity_time(self._run_directory, self._live)
        return max(self._last_change_time, output_time) + self._threshold_seconds - time.time()

    def monitor_worktree(self) -> None:
        for has_changed in self._poll_changes():
            if has_changed:
                self._record_change(time.time())
            elif time.monotonic() >= self._next_scan_time:
                self._scan_if_due()

    def _poll_changes(self) -> Iterator[bool]:
        """Yield, once per poll interval, whether the watch reported a change."""
        yield from self._iter_idle_intervals(deadline=time.monotonic() + WATCH_DELAY_SECONDS)
        if not self.stop_requested.is_set():
            # If the watch limit is reached or the worktree does not exist, scanning still detects changes.
            with suppress(OSError, RuntimeError):
                yield from _watch_worktree(self._worktree, self.stop_requested)
        yield from self._iter_idle_intervals(deadline=float("inf"))

    def _iter_idle_intervals(self, deadline: float) -> Iterator[bool]:
        while time.monotonic() < deadline and not self.stop_requested.wait(POLL_INTERVAL_SECONDS):
            yield False

    def _scan_if_due(self) -> None:
        start_cpu_time = time.thread_time()
        seconds_until_scan = self.get_remaining_seconds() - SCAN_LEAD_SECONDS
        if seconds_until_scan > 0:
            self._next_scan_time = time.monotonic() + seconds_until_scan
            return
        change_time = max(_iter_change_times(self._worktree, self.stop_requested), default=0.0)
        self._next_scan_time = time.monotonic() + (time.thread_time() - start_cpu_time) / SCAN_CPU_SHARE
        # A network file system's clock may be ahead, so a timestamp that was already seen is not a new change.
        if change_time != self._last_scanned_change_time:
            self._last_scanned_change_time = change_time
            self._record_change(min(change_time, time.time()))

    def _record_change(self, change_time: float) -> None:
        if change_time > self._last_change_time and not self.stop_requested.is_set():
            self._last_change_time = change_time
            record_activity(self._run_directory, change_time)


def _watch_worktree(worktree: Path, stop_requested: threading.Event) -> Iterator[bool]:
    from watchfiles import watch

    interval_ms = int(POLL_INTERVAL_SECONDS * 1000)
    batches = watch(
        worktree,
        watch_filter=None,
        debounce=interval_ms // 2,
        step=interval_ms // 2,
        stop_event=stop_requested,
        rust_timeout=interval_ms,
        yield_on_timeout=True,
        force_polling=False,
        ignore_permission_denied=True,
    )
    return map(bool, batches)


def _iter_change_times(worktree: Path, stop_requested: threading.Event) -> Iterator[float]:
    """Yield each ctime in `worktree`. Unlike an mtime, it is updated by a rename and cannot be set."""
    for directory, _, files in os.walk(worktree):
        if stop_requested.is_set():
            return
        for name in (".", *files):
            with suppress(OSError):
                yield os.lstat(f"{directory}/{name}").st_ctime

import shutil
import threading
from contextlib import asynccontextmanager

import anyio
import pytest

from buildbeat.execution.local import stall
from buildbeat.store.output.live import LiveFiles

pytestmark = pytest.mark.anyio


@pytest.fixture
def worktree(tmp_path):
    (tmp_path / "tree/src").mkdir(parents=True)
    return tmp_path / "tree"


async def wait_until(condition, on_poll=lambda: None):
    with anyio.fail_after(30):
        while not condition():
            on_poll()
            await anyio.sleep(0.02)


@asynccontextmanager
async def run_stall_detector(worktree, after_ms=200):
    run_directory = worktree.parent
    reports = []
    (run_directory / "live.json").touch()
    async with anyio.create_task_group() as group:
        group.start_soon(
            stall.detect_stalls, run_directory, LiveFiles(run_directory / "b-1"), worktree, after_ms, reports.append
        )
        yield reports
        group.cancel_scope.cancel()
    await wait_until(lambda: all(thread.name != "worktree watch" for thread in threading.enumerate()))


async def test_output_clears_a_stall_until_the_next_inactivity(worktree):
    async with run_stall_detector(worktree) as reports:
        await wait_until(lambda: reports)
        await wait_until(lambda: len(reports) > 1, lambda: (worktree.parent / "b-1.stderr.live").write_text("x"))
        await wait_until(lambda: len(reports) > 2)
    assert reports[:3] == [True, False, True]


async def test_watched_change_is_recorded_before_the_deadline(worktree, monkeypatch):
    monkeypatch.setattr(stall, "WATCH_DELAY_SECONDS", 0)
    async with run_stall_detector(worktree, after_ms=900_000) as reports:
        marker = worktree.parent / "live.json"
        initial_mtime = marker.stat().st_mtime
        await wait_until(lambda: marker.stat().st_mtime > initial_mtime, lambda: (worktree / "src/a").write_text("x"))
    assert reports == []


async def test_scan_detects_changes_when_the_watch_limit_is_reached(worktree, monkeypatch):
    def raise_watch_limit(*_):
        raise OSError("OS file watch limit reached")

    monkeypatch.setattr(stall, "WATCH_DELAY_SECONDS", 0)
    monkeypatch.setattr(stall, "_watch_worktree", raise_watch_limit)
    async with run_stall_detector(worktree) as reports:
        await wait_until(lambda: reports)
        await wait_until(lambda: len(reports) > 1, lambda: (worktree / "src/a").write_text("x"))
    assert reports[:2] == [True, False]


async def test_deleted_worktree_is_reported_as_a_stall(worktree, monkeypatch):
    monkeypatch.setattr(stall, "WATCH_DELAY_SECONDS", 0)
    shutil.rmtree(worktree)
    async with run_stall_detector(worktree) as reports:
        await wait_until(lambda: reports)
    assert reports == [True]

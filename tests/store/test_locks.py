import anyio
import pytest

from buildbeat.store.layout import Repo
from buildbeat.store.locks import is_held, wait_for_lock, wait_for_lock_async

pytestmark = pytest.mark.anyio

TIMEOUT_SECONDS = 30


async def test_tasks_of_one_process_acquire_the_async_lock_one_at_a_time(tmp_path):
    repo = Repo(tmp_path)
    events = []

    async def hold_lock():
        async with wait_for_lock_async(repo, "test"):
            events.append("acquired")
            await anyio.to_thread.run_sync(is_held, repo, "test")
            events.append("released")

    task_count = int(anyio.to_thread.current_default_thread_limiter().total_tokens) + 2
    with anyio.fail_after(TIMEOUT_SECONDS):
        async with anyio.create_task_group() as group:
            for _ in range(task_count):
                group.start_soon(hold_lock)
    assert events == ["acquired", "released"] * task_count


async def test_cancelled_wait_does_not_retain_the_lock(tmp_path):
    repo = Repo(tmp_path)
    with wait_for_lock(repo, "test"), anyio.move_on_after(0.1) as scope:
        async with wait_for_lock_async(repo, "test"):
            pytest.fail("acquired a lock that is held")
    assert scope.cancelled_caught
    with anyio.fail_after(TIMEOUT_SECONDS):
        async with wait_for_lock_async(repo, "test"):
            assert is_held(repo, "test")

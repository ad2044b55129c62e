"""Runs an agent, and terminates it when its output shows that it keeps retrying a failed request."""

from contextlib import closing
from pathlib import Path

import anyio

from buildbeat.agents import load_profile
from buildbeat.common.tasks import open_task_group
from buildbeat.execution.local.process import Command, ExitStatus, run_command
from buildbeat.store.output.live import LiveStep, OutputReader

_POLL_INTERVAL_SECONDS = 0.25


async def run_agent(command: Command, run_directory: Path, live: LiveStep) -> ExitStatus:
    """Run `command`. If the watchdog terminates it, return SIGTERM; the profile parses the cause from the output."""
    profile = load_profile(live.agent or "")
    exit_status = ExitStatus(signal="SIGTERM")

    async def cancel_on_retry_limit() -> None:
        with closing(OutputReader(run_directory, live)) as reader:
            while not any(map(profile.is_retry_limit_exceeded, reader.read())):
                await anyio.sleep(_POLL_INTERVAL_SECONDS)
        group.cancel_scope.cancel()

    async with open_task_group() as group:
        group.start_soon(cancel_on_retry_limit)
        exit_status = await run_command(command, live.get_files(run_directory))
        group.cancel_scope.cancel()
    return exit_status

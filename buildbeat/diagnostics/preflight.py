"""Runs one step's worker in the main checkout. Nothing is recorded, so the result is not evidence."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import anyio

from buildbeat.agents import load_profile
from buildbeat.agents._retry_watchdog import run_agent
from buildbeat.common.errors import BadInput
from buildbeat.common.tasks import open_task_group
from buildbeat.common.text import Redactor, hash_secrets
from buildbeat.config.model import RunConfig, Worker
from buildbeat.execution.included_secrets import read_included_secrets
from buildbeat.execution.local.process import Command, ExitStatus, run_command
from buildbeat.kernel.run.gates import PROTECTED_ACTIONS
from buildbeat.runner.attempt.launch import (
    WorkerCommand,
    build_placeholders,
    build_process_command,
    build_worker_command,
)
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.chain import get_current_timestamp
from buildbeat.store.output.live import LiveStep, OutputReader

_PROMPT = "This is a connectivity check. Use no tools, change nothing, and reply with the word: ready\n"
_OUTPUT_POLL_SECONDS = 0.05


def get_step_worker(config: RunConfig, step: str) -> tuple[str, Worker]:
    """Return the role and the worker of `step`. Raise BadInput if it has no configured worker."""
    roles = {
        definition.id: definition.worker
        for definition in config.rules.workflow.steps
        if definition.worker in config.workers
    }
    role = roles.get(step)
    if not role:
        raise BadInput(f"{step} is not a step with a configured worker; choose from: {', '.join(roles)}")
    return role, config.workers[role]


def build_preflight_command(config: RunConfig, step: str, workspace: Path, temporary_directory: Path) -> WorkerCommand:
    """Return the command for the worker of `step`. An agent is read-only, because it runs in the main checkout."""
    role, worker = get_step_worker(config, step)
    placeholders = build_placeholders(config, step, role, workspace) | {
        "prompt": str(temporary_directory / "prompt.md")
    }
    return build_worker_command(worker, placeholders, temporary_directory, readonly=True, denied=PROTECTED_ACTIONS)


async def run_preflight(
    repo: Repo, config: RunConfig, step: str, show: Callable[[str], None]
) -> tuple[ExitStatus, str | None]:
    """Run the worker of `step`, calling `show` with each output line.

    Return its exit status, and any failure that the exit status does not show.
    """
    role, worker = get_step_worker(config, step)
    repo.create_directories()
    # A path in the runtime directory identifies the process as a worker of this repository, which blocks decisions.
    with tempfile.TemporaryDirectory(prefix="preflight-", dir=repo.runtime) as directory_name:
        directory = Path(directory_name)
        worker_command = build_preflight_command(config, step, repo.root, directory)
        prompt_path = directory / "prompt.md"
        prompt_path.write_text(_PROMPT)
        env = {"BUILDBEAT_PREFLIGHT": "1", "BUILDBEAT_OUTPUT": str(directory / "output.json")}
        if not config.path:
            env["BUILDBEAT_PROMPT"] = str(prompt_path)
        command = build_process_command(
            worker_command, worker, repo.root, step=config.rules.get_step(step), env=env, prompt_path=prompt_path
        )
        secrets = (*worker_command.secrets, *read_included_secrets(repo))
        live = LiveStep(
            step, 1, role, "", get_current_timestamp(), None, worker.agent, config.redact, hash_secrets(secrets)
        )
        exit_status = await _run_with_live_output(command, directory, live, show)
        problem = (
            load_profile(worker.agent).read_summary(*live.get_files(directory).paths).problem if worker.agent else None
        )
    return exit_status, Redactor(config.redact, secrets).redact_text(problem) if problem else exit_status.problem


async def _run_with_live_output(
    command: Command, directory: Path, live: LiveStep, show: Callable[[str], None]
) -> ExitStatus:
    reader = OutputReader(directory, live)
    profile = load_profile(live.agent) if live.agent else None

    def show_lines(lines: list[str]) -> None:
        for line in filter(None, map(profile.describe_line, lines)) if profile else lines:
            show(line)

    async def poll_output() -> None:
        while True:
            lines = reader.read()
            show_lines(lines)
            await anyio.sleep(0 if lines else _OUTPUT_POLL_SECONDS)

    async with open_task_group() as group:
        group.start_soon(poll_output)
        exit_status = await (
            run_agent(command, directory, live) if profile else run_command(command, live.get_files(directory))
        )
        group.cancel_scope.cancel()
    show_lines(reader.close())
    return exit_status

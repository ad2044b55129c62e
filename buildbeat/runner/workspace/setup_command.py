"""Runs setup commands. They get the user's credentials only on a tree that no worker wrote, or after an approval."""

import os
import shlex
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from buildbeat.config.shell import make_argv_strict
from buildbeat.execution.local import sandbox
from buildbeat.execution.setup_environment import build_setup_environment
from buildbeat.git.worktree.private_common import prepare_sandboxed_setup
from buildbeat.runner.attempt.context import AttemptContext, ExecutionResult
from buildbeat.runner.attempt.denied_writes import explain_denied_write
from buildbeat.runner.attempt.launch import (
    WorkerCommand,
    build_process_command,
    build_sandbox_policy,
    build_virtualenv_variables,
)
from buildbeat.runner.attempt.results import Failure

SUBMODULE_COMMAND = "git submodule update --init --recursive"


async def run_setup_commands(
    context: AttemptContext, lines: Sequence[str], *, has_credentials: bool
) -> ExecutionResult:
    """Run `lines` in `context.directory`, stopping at the first failure. With credentials there is no sandbox."""
    env = build_setup_environment(has_credentials=has_credentials, checkout=context.directory, commands=lines)
    env |= build_virtualenv_variables(context)
    script = " && ".join(shlex.join(make_argv_strict(("sh", "-c", line))) for line in lines)
    policy = None
    if context.resources.sandbox != "off":
        env |= sandbox.build_cache_variables({}, context.directory)
        if not has_credentials:
            if not context.slot:
                script = f"{prepare_sandboxed_setup(context.worktree.git_dir)} && {script}"
            policy = replace(build_sandbox_policy(context), is_read_only=False, visible_home_paths=(), environment={})
    command = WorkerCommand(("sh", "-c", script), env)
    process_command = build_process_command(command, context.worker, context.directory, policy=policy)
    context = replace(context, secrets=(*context.secrets, *command.secrets))
    try:
        return await context.run_command(process_command, ("sh", "-c", " && ".join(lines)), ".setup")
    finally:
        context.resources.checkout_snapshot = None  # a setup outside the sandbox may have changed the main checkout


def create_setup_failure(context: AttemptContext, execution: ExecutionResult, *, has_credentials: bool) -> Failure:
    exit_status = execution.exit_status
    problem = f"setup {exit_status.problem or f'exited with status {exit_status.code}'}"
    if not has_credentials:
        problem += (
            "; it ran without your credentials, because a worker changed its input files "
            "(`approve --with-credentials` runs it with them, and outside the sandbox)"
        )
    log = context.create_failure_log(execution)
    failure = replace(Failure.from_infrastructure(problem), needs_credentials=not has_credentials, log=log)
    if exit_status.code and not has_credentials and context.resources.sandbox != "off":
        return explain_denied_write(context, execution.live_files, failure) or failure
    return failure


def copy_included_files(root: Path, directory: Path, paths: Iterable[str]) -> None:
    """Copy `paths` from the main checkout at `root` into `directory`, except those that exist there."""
    for path in paths:
        if not os.path.lexists(directory / path):
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(root / path, directory / path, follow_symlinks=False)

"""Builds a worker's command: its arguments, its environment and its sandbox."""

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from buildbeat.agents import list_home_paths, load_profile
from buildbeat.common.files import replace_file
from buildbeat.config.checks import get_executed_argv
from buildbeat.config.model import RunConfig, Worker
from buildbeat.execution.environment import build_worker_environment, extract_secrets
from buildbeat.execution.local import sandbox
from buildbeat.execution.local.process import Command
from buildbeat.execution.python_redirect import build_python_redirect
from buildbeat.git.repository import list_changed_paths
from buildbeat.kernel.workflow import Step
from buildbeat.runner.attempt.context import AttemptContext
from buildbeat.runner.attempt.prompts import build_prompt, compute_envelope_digest
from buildbeat.runner.attempt.worker_input import EnvelopeRef, build_worker_input, serialize_worker_input
from buildbeat.runner.verification.pool import reserve_pool_root
from buildbeat.runner.workspace.trust import get_trusted_commit

#: A shell's exit codes for a program that is not executable or does not exist.
COMMAND_NOT_RUNNABLE_CODES = (126, 127)
#: Each one is a mount, and bubblewrap accepts 9,000 arguments.
_MAX_REDIRECTED_FILES = 500


class WorkerCommand(Struct, frozen=True):
    #: The arguments without the sandbox wrapper.
    argv: tuple[str, ...]
    env: dict[str, str]

    @property
    def secrets(self) -> tuple[str, ...]:
        return extract_secrets(self.env)

    def format_command(self, worker: Worker) -> str:
        return self.argv[-1] if worker.line else shlex.join(self.argv)


def expand_placeholders(worker: Worker, values: Mapping[str, str]) -> tuple[str, ...]:
    """Return `worker.argv` with `values` for placeholders such as `{workspace}`, quoted in a shell line."""
    quote = shlex.quote if worker.line else str

    def expand_match(match: re.Match[str]) -> str:
        return quote(values[match[1]]) if match[1] in values else match[0]

    return tuple(re.sub(r"(?<!\$)\{([\w.-]+)\}", expand_match, argument) for argument in worker.argv)


def build_placeholders(config: RunConfig, step: str, role: str, workspace: Path) -> dict[str, str]:
    """Return the value of each placeholder except `{prompt}`, which not every caller has."""
    variables = config.envelope.vars if config.envelope else {}
    values = {f"vars.{name}": value for name, value in variables.items()}
    return values | {"workspace": str(workspace), "step": step, "worker": role}


def build_worker_command(
    worker: Worker,
    values: Mapping[str, str],
    scratch: Path,
    *,
    readonly: bool,
    denied: Sequence[str],
    readable: Sequence[Path] = (),
) -> WorkerCommand:
    """Return the command of `worker` with `values` for its placeholders. Only an agent uses the other arguments."""
    worker = replace(worker, argv=expand_placeholders(worker, values))
    env = build_worker_environment(worker.env, worker.inherit_env)
    if not worker.agent:
        return WorkerCommand(worker.argv, env)
    scratch.mkdir(parents=True, exist_ok=True)
    invocation = load_profile(worker.agent).build_invocation(
        worker, readonly=readonly, denied=denied, scratch=scratch, readable=readable
    )
    return WorkerCommand(invocation.argv, env | invocation.env)


def build_process_command(
    command: WorkerCommand,
    worker: Worker,
    directory: Path,
    *,
    step: Step | None = None,
    env: Mapping[str, str] | None = None,
    policy: sandbox.SandboxPolicy | None = None,
    prompt_path: Path | None = None,
    pipe_marker: Path | None = None,
) -> Command:
    """Return the process that runs `command` in `directory`, with the timeout of `worker` and the extra `env`.

    `step` is None for setup and commits. `policy` adds the sandbox. An agent reads `prompt_path` on stdin.
    """
    argv = get_executed_argv(step, worker, command.argv) if step else command.argv
    if policy:
        argv = sandbox.wrap_command(argv, policy)
    stdin = prompt_path if worker.agent else None
    return Command(argv, directory, {**command.env, **(env or {})}, worker.timeout_ms, stdin, pipe_marker)


def build_attempt_command(context: AttemptContext) -> WorkerCommand:
    values = build_placeholders(context.resources.config, context.step.id, context.role, context.directory)
    values["prompt"] = str(context.get_path("prompts", ".md"))
    command = build_worker_command(
        context.worker,
        values,
        context.get_path("scratch"),
        readonly=context.step.kind != "write",
        denied=context.denied_actions,
        readable=(context.session.directory,),
    )
    if context.worker.agent and (conversation_id := find_conversation_id(context)):
        resume_arguments = load_profile(context.worker.agent).build_resume_arguments(conversation_id)
        return replace(command, argv=(*command.argv, *resume_arguments))
    return command


def find_conversation_id(context: AttemptContext) -> str | None:
    """Return the agent's conversation in this Run, or None after an infrastructure failure that it may have caused."""
    dispatch = context.state.dispatch
    if not (dispatch and dispatch.converse) or context.step.kind != "write":
        return None
    roles = ("builder", "fixer") if context.role in ("builder", "fixer") else (context.role,)
    for attempt in reversed(context.state.attempts):
        started = attempt.started
        if started.worker in roles and started.command_digest == context.worker.digest and attempt.result:
            return attempt.result.conversation if attempt.is_completed else None
    return None


def prepare_process_command(context: AttemptContext, command: WorkerCommand) -> Command:
    """Write the worker's input files, delete its stale output files, and return its process."""
    prompt_path = context.get_path("prompts", ".md")
    output_path = context.get_path("outputs", ".json")
    env = command.env | {"BUILDBEAT_OUTPUT": str(output_path)} | build_virtualenv_variables(context)
    env |= build_python_redirect(context.session.repo.root, context.directory, env)
    env |= _write_input_files(context, prompt_path)
    if context.step.kind == "write":
        env["PATH"] = os.pathsep.join((str(_create_launcher_directory(context)), env.get("PATH", os.defpath)))
    output_directories = [output_path.parent]
    if context.step.kind in ("check", "readback"):
        screenshot_directory = context.get_path("screenshots")
        output_directories.append(screenshot_directory)
        env["BUILDBEAT_SCREENSHOT_DIR"] = str(screenshot_directory)
    for directory in output_directories:
        directory.mkdir(parents=True, exist_ok=True)
    output_path.unlink(missing_ok=True)
    if context.worker.report:
        (context.directory / context.worker.report).unlink(missing_ok=True)
    return build_process_command(
        command,
        context.worker,
        context.directory,
        step=context.step,
        env=env,
        policy=build_sandbox_policy(context, *output_directories) if is_sandboxed(context) else None,
        prompt_path=prompt_path,
        pipe_marker=_get_pipe_marker(context),
    )


def _write_input_files(context: AttemptContext, prompt_path: Path) -> dict[str, str]:
    """Write the prompt, and return the variables that pass it and the `WorkerInput` to the worker."""
    config = context.resources.config
    prompts = context.resources.prompts
    worker_input = build_worker_input(context)
    env = {}
    prompt = build_prompt(context, worker_input)
    if prompt is not None:
        replace_file(prompt_path, prompt.encode(errors="replace"), durable=False)
        env["BUILDBEAT_PROMPT"] = str(prompt_path)
    if config.envelope and context.role in prompts:
        prompt_ref = context.session.repo.get_relative_path(prompt_path)
        digest = compute_envelope_digest(config, prompts) or ""
        envelope = EnvelopeRef(prompt_ref, prompts[context.role].file, digest, config.envelope.vars)
        worker_input = replace(worker_input, envelope=envelope)
    env["BUILDBEAT_INPUT"] = serialize_worker_input(context, worker_input)
    return env


def build_virtualenv_variables(context: AttemptContext) -> dict[str, str]:
    """Make Poetry and Pipenv use the slot's directory. Under HOME, a candidate's packages would outlast the Run."""
    names = [name for name in ("POETRY_VIRTUALENVS_PATH", "WORKON_HOME") if name not in context.worker.env]
    return dict.fromkeys(names, str(context.slot.environments_directory)) if context.slot else {}


def _get_pipe_marker(context: AttemptContext) -> Path | None:
    """Return None unless the step is a scripted check, which is safe to run twice. All Runs share the marker."""
    if context.step.kind != "check" or context.worker.agent:
        return None
    return context.session.repo.runtime / "piped-checks" / context.worker.digest.rpartition(":")[2]


def _create_launcher_directory(context: AttemptContext) -> Path:
    """Return a directory with only `buildbeat`, for `tcr`. The installed one has a Python that hides the project's."""
    path = context.session.directory / "bin/buildbeat"
    script = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m buildbeat "$@"\n'
    replace_file(path, os.fsencode(script), durable=False)
    path.chmod(0o700)
    return path.parent


def is_sandboxed(context: AttemptContext) -> bool:
    """A readback step queries production with the user's credentials, unless it could run code that a worker wrote."""
    if context.resources.sandbox == "off":
        return False
    if context.step.kind != "readback":
        return True
    return context.state.head != get_trusted_commit(context.worktree.root, context.state)


def get_git_directories(context: AttemptContext) -> sandbox.GitDirectories:
    resources = context.resources
    if resources.git_directories is None:
        resources.git_directories = sandbox.GitDirectories.from_worktree(context.worktree.path)
    return resources.git_directories


def _list_redirected_files(context: AttemptContext) -> tuple[str, ...]:
    """Return the changed Python files that a check must not import from the main checkout.

    The redirect through `PYTHONPATH` is lost when a check replaces that variable or runs `python -I`.
    """
    state, root = context.state, context.worktree.root
    if context.step.kind != "check" or context.slot is None or state.head == state.base:
        return ()
    paths = [path for path in list_changed_paths(root, state.base, state.head) if path.endswith(".py")]
    command = " ".join(context.worker.argv)
    return tuple(path for path in paths if f"{root.name}/{path}" not in command)[:_MAX_REDIRECTED_FILES]


def build_sandbox_policy(context: AttemptContext, *writable_directories: Path) -> sandbox.SandboxPolicy:
    return sandbox.SandboxPolicy(
        git_directories=get_git_directories(context),
        repo=context.worktree.root,
        worktree=context.directory,
        is_standalone=context.slot is not None,
        read_only_paths=(reserve_pool_root(),),
        redirected_files=_list_redirected_files(context),
        run=context.state.id,
        is_read_only=context.step.kind == "review",
        writable=(*writable_directories, context.slot.environments_directory) if context.slot else writable_directories,
        writable_paths=context.resources.config.writable_paths,
        environment=context.worker.env,
        hidden_home_paths=list_home_paths(),
        visible_home_paths=load_profile(context.worker.agent).home_paths if context.worker.agent else (),
    )

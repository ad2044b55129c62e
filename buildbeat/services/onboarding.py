"""Configures a repository for buildbeat, and runs the demo."""

from __future__ import annotations

import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING

from msgspec import Struct

from buildbeat.common.errors import Refused, create_hint
from buildbeat.common.resources import get_resource_path
from buildbeat.config.model import list_agent_names
from buildbeat.config.run import PROJECT_FILE
from buildbeat.config.toolchains.manifests import Toolchain
from buildbeat.config.toolchains.test_collection import list_collection_warnings
from buildbeat.git.command import run_git
from buildbeat.git.status import UNBORN, read_status
from buildbeat.git.worktree.worktree import get_fallback_identity
from buildbeat.kernel.scope import format_list
from buildbeat.onboarding import init
from buildbeat.services.context import RequestContext, create_context

if TYPE_CHECKING:
    from buildbeat.services.runs import RunResult

DEMO_GOAL = "add a date filter to the CSV export"
_MANAGED_PATHS = (".buildbeat/", "delivery/", "AGENTS.md", ".claude/", ".agents/")

#: Takes a question and the default answer, and returns the user's answer.
Prompt = Callable[[str, str], str]


class InitOptions(Struct, frozen=True, kw_only=True):
    """A field that is None is detected or prompted for."""

    agent: str | None = None
    reviewer: str | None = None
    model: str | None = None
    test_command: str | None = None
    setup_commands: Sequence[str] | None = None
    add_agents_section: bool = False
    add_skill: bool = False

    @property
    def has_config_values(self) -> bool:
        values = (self.agent, self.reviewer, self.model, self.test_command, self.setup_commands)
        return any(value is not None for value in values)


class InitFile(Struct, frozen=True):
    #: Relative to the repository root.
    path: str
    is_written: bool


class InitResult(Struct, frozen=True, kw_only=True):
    #: The project config, and then each instruction file that was requested.
    files: list[InitFile]
    #: None if the project config already existed.
    choices: init.InitChoices | None
    installed_agents: list[str]
    toolchains: list[Toolchain]
    notes: list[str]


def initialize_project(context: RequestContext, options: InitOptions, *, prompt: Prompt | None = None) -> InitResult:
    """Write the project config unless it exists, and the requested instruction files. Overwrites nothing."""
    repository = context.repository
    installed_agents = init.list_installed_agents()
    toolchains: list[Toolchain] = []
    choices = None
    agent_name = None
    should_add_section = options.add_agents_section
    if not repository.project_file.exists():
        toolchains = init.detect_project_toolchains(repository)
        choices = _resolve_choices(options, installed_agents, toolchains, prompt)
        init.write_project(repository, choices)
        agent_name = choices.agent.agent if choices.agent else None
        if prompt and not should_add_section:
            answer = prompt("Add buildbeat instructions for your agent to AGENTS.md (y/n)", "n")
            should_add_section = answer.lower().startswith("y")
    elif options.has_config_values:
        raise Refused(f"{PROJECT_FILE} exists, and init overwrites nothing; edit it, or delete it and run init again")

    files = [(repository.project_file, choices is not None)]
    if should_add_section:
        files.append(init.add_agents_section(repository))
    if options.add_skill:
        files.append(init.add_skill(repository, agent_name or next(iter(installed_agents), None)))
    return InitResult(
        files=[InitFile(repository.get_relative_path(path), is_written) for path, is_written in files],
        choices=choices,
        installed_agents=installed_agents,
        toolchains=toolchains,
        notes=list(_iter_notes(repository.root, toolchains)),
    )


def create_demo_context(*, delay_seconds: float = 0) -> RequestContext:
    """Create the demo project in a temporary directory. `delay_seconds` slows its scripted workers down."""
    template_directory = get_resource_path("templates", "demo")
    root = Path(tempfile.mkdtemp(prefix="buildbeat-demo-")).resolve() / "expenses"
    shutil.copytree(template_directory, root, ignore=shutil.ignore_patterns("__pycache__", "project.yaml"))
    config_template = Template((template_directory / "project.yaml").read_text("utf-8"))
    quoted_python = json.dumps(sys.executable, ensure_ascii=False)
    (root / PROJECT_FILE).parent.mkdir()
    (root / PROJECT_FILE).write_text(config_template.substitute(python=quoted_python, pause=delay_seconds), "utf-8")
    run_git(root, "init", "--quiet", "--initial-branch=main", "--template=")
    # The user's global signing and hook settings must not apply to the demo.
    run_git(root, "config", "commit.gpgSign", "false")
    run_git(root, "config", "core.hooksPath", str(root / ".git/hooks"))
    run_git(root, "add", "--all", "--force")
    run_git(root, "commit", "--quiet", "--message", "Export expenses as CSV", env=get_fallback_identity())
    return create_context(root)


async def run_demo(context: RequestContext) -> RunResult:
    """Execute a Run in the project of `create_demo_context`. It bypasses the pool, so that no real agent runs."""
    from anyio.to_thread import run_sync

    from buildbeat.runner.start import start_run
    from buildbeat.services.hooks import create_run_hooks
    from buildbeat.services.runs import execute_run
    from buildbeat.services.start import prepare_run_config

    config = await run_sync(lambda: prepare_run_config(context, DEMO_GOAL, work_id="WORK-demo"))
    return await execute_run(context, lambda: start_run(config, run_hooks=create_run_hooks(context)))


def _resolve_choices(
    options: InitOptions, installed_agents: list[str], toolchains: list[Toolchain], prompt: Prompt | None
) -> init.InitChoices:
    builder = init.parse_worker(options.agent or _select_agent(options, installed_agents, prompt), options.model)
    reviewer = init.parse_worker(options.reviewer) if options.reviewer else builder
    test_command = (options.test_command or "").strip() or _select_test_command(options, toolchains, prompt)
    if options.setup_commands is None:
        setup_commands = [command for toolchain in toolchains for command in toolchain.setup]
    else:
        setup_commands = [command for command in options.setup_commands if command.strip()]
    return init.InitChoices(agent=builder, reviewer=reviewer, test=test_command, setup=tuple(setup_commands))


def _select_agent(options: InitOptions, installed_agents: list[str], prompt: Prompt | None) -> str:
    if not installed_agents:
        arguments = _format_arguments(options)
        raise Refused(
            f"no agent is on PATH; install one of {', '.join(list_agent_names())} and log in, or continue without one",
            create_hint("init", "--agent", "./my-agent {prompt}", *arguments, why="use your own command line"),
            create_hint("init", "--agent", "none", *arguments, why="or perform each step manually"),
            create_hint("demo", why="or watch a Run that needs no agent"),
        )
    if prompt and len(installed_agents) > 1:
        return prompt(f"Which agent ({', '.join(installed_agents)})", installed_agents[0])
    return installed_agents[0]


def _select_test_command(options: InitOptions, toolchains: list[Toolchain], prompt: Prompt | None) -> str:
    command = " && ".join(toolchain.test for toolchain in toolchains if toolchain.test)
    if prompt:
        command = prompt("The command that runs the tests", command)
    if command:
        return command
    arguments = _format_arguments(options)
    if options.model:
        arguments += ["--model", options.model]
    raise Refused(
        "no test command was found in the repository root, and a Run needs one to verify a candidate",
        create_hint("init", "--test", "make test", *arguments, why="name your test, build or lint command"),
    )


def _format_arguments(options: InitOptions) -> list[str]:
    """Return the arguments of `init` that a hint must repeat, except `--model`, which depends on the agent."""
    values_by_flag = {"--agent": options.agent, "--reviewer": options.reviewer, "--test": options.test_command}
    arguments = []
    for flag, value in values_by_flag.items():
        if value:
            arguments += [flag, value]
    for command in options.setup_commands or ():
        arguments += ["--setup", command]
    return arguments


def _iter_notes(root: Path, toolchains: list[Toolchain]) -> Iterator[str]:
    for toolchain in toolchains:
        if not shutil.which(toolchain.program):
            yield f"{toolchain.program} is not on PATH yet"
    yield from list_collection_warnings(root)
    status = read_status(root)
    uncommitted_paths = [path for path in status.paths if not path.startswith(_MANAGED_PATHS)]
    if status.head == UNBORN:
        yield "the repository has no commit yet, and a Run starts from one"
    elif uncommitted_paths:
        yield f"a Run starts from the last commit, without your changes to {format_list(uncommitted_paths, 3)}"
    if (root / ".env").is_file() and not (root / ".worktreeinclude").exists():
        yield "if the tests need an untracked file such as .env, list it in .worktreeinclude"

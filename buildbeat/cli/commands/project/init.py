"""`init`."""

import sys
from collections.abc import Iterator, Sequence
from typing import Annotated

from buildbeat.cli.options import ContextOption
from buildbeat.cli.output import print_lines, render_hints
from buildbeat.cli.rendering.table import align_rows
from buildbeat.common.errors import create_hint
from buildbeat.common.styled_text import Line, Span, make_dim
from buildbeat.config.model import Worker
from buildbeat.onboarding.init import InitChoices
from buildbeat.services import onboarding


def initialize_project(
    *,
    context: ContextOption,
    agent: Annotated[
        str | None, "the builder and fixer: an agent, a command line, or none (default: the first on PATH)", "AGENT"
    ] = None,
    reviewer: Annotated[str | None, "the reviewer, in the same forms (default: as --agent)", "AGENT[:MODEL]"] = None,
    model: Annotated[str | None, "the model of --agent (default: the agent's default)", "MODEL"] = None,
    test: Annotated[str | None, "the shell command that runs the tests", "LINE"] = None,
    setup: Annotated[
        list[str] | None, "a shell command that prepares a worktree; repeatable, or '' for none", "LINE"
    ] = None,
    yes: Annotated[bool, "do not prompt, even on a terminal"] = False,
    agents_md: Annotated[bool, "add instructions for using buildbeat to AGENTS.md"] = False,
    skill: Annotated[bool, "add the same instructions as a skill file"] = False,
) -> None:
    """Detect the installed agents and the project's test and setup commands, and write .buildbeat/project.yaml.

    Overwrites nothing, and runs no agent or test.
    """
    options = onboarding.InitOptions(
        agent=agent,
        reviewer=reviewer,
        model=model,
        test_command=test,
        setup_commands=setup,
        add_agents_section=agents_md,
        add_skill=skill,
    )
    is_interactive = not yes and sys.stdin.isatty() and sys.stdout.isatty()
    result = onboarding.initialize_project(context, options, prompt=_read_answer if is_interactive else None)
    print_lines(*_render_result(result))


def _read_answer(question: str, default: str) -> str:
    prompt = f"{question} [{default}]: " if default else f"{question}: "
    try:
        return input(prompt).strip() or default
    except EOFError:
        return default


def _render_result(result: onboarding.InitResult) -> Iterator[Line]:
    config_file, *instruction_files = result.files
    yield _format_file(config_file)
    if result.choices:
        yield from _render_choices(result.choices, result)
    yield from map(_format_file, instruction_files)
    for note in result.notes:
        yield [Span("note: ", "yellow"), note]
    yield ""
    baseline_hint = create_hint("doctor", "--baseline", why="check that setup and the tests pass before any change")
    yield from render_hints([baseline_hint, create_hint("start", "what you want built", why="start the first Run")])


def _format_file(file: onboarding.InitFile) -> str:
    return f"wrote {file.path}" if file.is_written else f"kept {file.path} unchanged"


def _render_choices(choices: InitChoices, result: onboarding.InitResult) -> Sequence[Line]:
    # `pip` is the default for every Python project, including one that has no manifest.
    toolchain_names = ["Python" if toolchain.name == "pip" else toolchain.name for toolchain in result.toolchains]
    rows = [
        ("found", ", ".join([*result.installed_agents, *toolchain_names])),
        ("agent", _describe_worker(choices.agent, result.installed_agents)),
        ("reviewer", _describe_worker(choices.reviewer, result.installed_agents)),
        *(("setup", command) for command in choices.setup),
        ("tests", choices.test),
    ]
    return align_rows(((make_dim(label), value) for label, value in rows if value), "  ")


def _describe_worker(worker: Worker | None, installed_agents: list[str]) -> str:
    if worker is None:
        return "none: a Run waits for you, and `buildbeat step show` prints the prompt"
    if worker.line:
        return worker.line
    description = f"{worker.agent} ({worker.model})" if worker.model else f"{worker.agent}"
    return description if worker.agent in installed_agents else f"{description}, which is not on PATH yet"

"""Handles a command line that names no command: prints the help or the version, or suggests a command."""

from collections.abc import Iterable
from difflib import get_close_matches

from buildbeat.cli.main import COMMAND_GROUPS, COMMANDS
from buildbeat.cli.output import print_lines
from buildbeat.common.errors import BadInput, create_hint
from buildbeat.common.styled_text import Line, make_bold

_DESCRIPTION = "Runs AI coding agents through build, verify and review, up to the merge."


def handle_missing_command(args: list[str]) -> int:
    first_arg = args[0] if args else "--help"
    subcommand_names = [name for name in COMMANDS if name.startswith(f"{first_arg} ")]
    if first_arg in ("--version", "-V", "-v", "version"):
        from importlib.metadata import version

        print_lines(f"buildbeat {version('buildbeat')}")
    elif first_arg in ("--help", "-h"):
        _print_help()
    elif not subcommand_names:
        raise _create_command_error(f"there is no command {first_arg!r}", get_close_matches(first_arg, COMMANDS, 2))
    elif args[-1] in ("--help", "-h"):
        print_lines(f"usage: buildbeat {first_arg} COMMAND [OPTIONS]", "", *_render_commands(subcommand_names))
    else:
        raise _create_command_error(f"`{first_arg}` requires a subcommand", subcommand_names)
    return 0


def _print_help() -> None:
    print_lines("usage: buildbeat [--verbose] COMMAND [OPTIONS]", "", _DESCRIPTION)
    for heading, commands in COMMAND_GROUPS.items():
        print_lines("", [make_bold(heading)], *_render_commands(commands))
    print_lines("", "`buildbeat demo` shows a complete Run. `buildbeat COMMAND --help` lists options.")


def _create_command_error(message: str, suggested_names: list[str]) -> BadInput:
    hints = [create_hint(*name.split(), "--help", why=COMMANDS[name].summary) for name in suggested_names]
    return BadInput(message, *(hints or [create_hint("--help", why="list the commands")]))


def _render_commands(names: Iterable[str]) -> list[Line]:
    name_width = max(map(len, COMMANDS))
    return [f"  {name:{name_width}}  {COMMANDS[name].summary}" for name in names]

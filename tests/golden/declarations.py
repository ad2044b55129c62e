"""Reads what a version declares: its commands and options, its API and its structs."""

import json
import re

from tests.golden.support import SCRIPT_DIRECTORY

OPTION_PATTERN = re.compile(
    r"^  ((?:-\w, )?--[\w-]+(?:, --?[\w-]+)*)(?: / --[\w-]+)?(?: (\S+))?(.*(?:\n {4,}.*)*)", re.M
)


def list_commands(workspace):
    return re.findall(r"^  (\w+(?: \w+)?)  ", workspace.run_command("--help"), re.M)


def describe_command(workspace, command_name):
    """Return one entry for each option, choice and positional argument in the help of `command_name`."""
    help_text = workspace.run_command(*command_name.split(), "--help")
    entries = []
    required_names = []
    for flags, metavar, description in OPTION_PATTERN.findall(help_text):
        choices = metavar[1:-1].split("|") if metavar.startswith(("<", "[")) else []
        for flag in flags.split(", "):
            entries.append(f"{flag} {'takes a value' if metavar else 'is a switch'}")
            entries += [f"{flag} accepts {choice}" for choice in choices]
            if "[required]" in description:
                required_names.append(flag)
    usage = help_text.partition("[OPTIONS]")[2].partition("\n\n")[0]
    for index, argument in enumerate(usage.split()):
        entries.append(f"argument {index} is {argument.strip('[]{}.')}")
        if not argument.startswith("["):
            required_names.append(f"argument {index}")
    return [*entries, *(f"required {name}" for name in required_names)]


def introspect_package(workspace, subject):
    """`subject` is `api` or `structs`."""
    return json.loads(workspace.run_script(SCRIPT_DIRECTORY / "introspect.py", subject).stdout)

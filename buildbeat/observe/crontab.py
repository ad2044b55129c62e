"""Builds the crontab line. cron runs a command in the home directory with an almost empty environment."""

import os
import shlex
import sys
from pathlib import Path

from buildbeat.common.errors import Refused
from buildbeat.observe.config import ObserveConfig

#: Copied into the line, so that probes and schedules behave as they do in the user's shell.
_COPIED_VARIABLES = ("LANG", "LC_ALL", "TZ")
MAX_COMMAND_BYTES = 990  # Debian's cron rejects a command of 1,000 bytes


def format_crontab_line(config: ObserveConfig) -> str:
    directories = [
        directory for directory in os.get_exec_path() if directory.startswith("/") and Path(directory).is_dir()
    ]
    env = {"PATH": ":".join(dict.fromkeys(directories))} | {
        name: os.environ.get(name, "") for name in _COPIED_VARIABLES
    }
    assignments = [f"{name}={shlex.quote(value)}" for name, value in env.items() if value]
    argv = [*_get_program_argv(), "observe", "run", "--due", "--quiet", "--config", str(config.path)]
    if config.path.parent != config.root / ".buildbeat":
        argv += ["--repo", str(config.root)]
    command = " ".join([*assignments, shlex.join(argv)])
    if not command.isprintable() or "\\" in command:
        raise Refused("a crontab line cannot contain a backslash or control character; check PATH and the config path")
    command = command.replace("%", r"\%")  # cron treats an unescaped % as the end of the command
    if len(command.encode()) > MAX_COMMAND_BYTES:
        raise Refused(
            f"the crontab command exceeds {MAX_COMMAND_BYTES} bytes; run `observe cron` again with a shorter PATH"
        )
    return f"* * * * * {command}"


def _get_program_argv() -> list[str]:
    program = Path(sys.argv[0])
    return [str(program.absolute())] if program.name == "buildbeat" else [sys.executable, "-m", "buildbeat"]

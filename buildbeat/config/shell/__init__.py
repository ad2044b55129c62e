"""Makes a shell script fail when a command in it fails, unless the script handles that failure.

A shell reports only its last command, and `set -e` ignores pipelines, `a && b`, `! a`, background jobs and most
command substitutions. The script is therefore parsed and rewritten. Scripts that cannot hide a failure, such as
`a && b`, are returned unchanged without importing the parser.
"""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from buildbeat.common.errors import BadInput

SHELLS = frozenset({"sh", "bash", "dash", "ash", "ksh", "zsh"})

_TRANSPARENT_OPERATOR = r"&&|[<>]&"
_CONTROL_CHARACTER = r"[;|&(`\n]"


class UnsupportedScript(BadInput):
    """The script cannot be rewritten to report every failure."""


def make_script_strict(script: str) -> str:
    """Return a script with the same effects whose exit status reports every unhandled failure."""
    if not re.search(_CONTROL_CHARACTER, re.sub(_TRANSPARENT_OPERATOR, "", script.strip())):
        return script
    from buildbeat.config.shell.rewrite import rewrite_script

    return rewrite_script(script)


def make_argv_strict(argv: Sequence[str]) -> tuple[str, ...]:
    """If `argv` runs a shell with `-c`, directly or through a program such as `env`, make its script strict."""
    index = find_script_index(argv)
    if index is None:
        return tuple(argv)
    program = argv[0]
    if program == "sh" and "pipefail" in argv[index]:
        from buildbeat.config.shell.syntax import has_pipefail

        program = "bash" if has_pipefail(argv[index]) else program  # not every `sh` has the option
    return (program, *argv[1:index], make_script_strict(argv[index]), *argv[index + 1 :])


def find_script_index(argv: Sequence[str]) -> int | None:
    """Return the index of the argument that a shell in `argv` runs as its `-c` script."""
    for shell_index, word in enumerate(argv):
        if PurePosixPath(word).name not in SHELLS:
            continue
        index = shell_index + 1
        has_script_option = False
        while index < len(argv) and argv[index].startswith(("-", "+")):
            option = argv[index]
            has_script_option |= bool(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", option))
            takes_value = re.fullmatch(r"[-+][a-zA-Z]*[oO][a-zA-Z]*|--rcfile|--init-file", option)
            index += 2 if takes_value else 1
        if has_script_option and index < len(argv):
            return index
    return None

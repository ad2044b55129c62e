"""Runs `git` so that neither the caller's environment nor the user's config affects the result."""

import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

from buildbeat.common.debug import log_debug
from buildbeat.common.errors import BuildbeatError, Hint

#: Environment variables that select another repository, index or object store, or change how Git parses paths.
_EXCLUDED_VARIABLES = frozenset(
    f"GIT_{name}"
    for name in (
        *("DIR", "WORK_TREE", "INDEX_FILE", "COMMON_DIR", "OBJECT_DIRECTORY", "ALTERNATE_OBJECT_DIRECTORIES"),
        *("NAMESPACE", "PREFIX", "GRAFT_FILE", "SHALLOW_FILE", "EXTERNAL_DIFF", "DIFF_OPTS", "CONFIG"),
        *("LITERAL_PATHSPECS", "GLOB_PATHSPECS", "NOGLOB_PATHSPECS", "ICASE_PATHSPECS"),
    )
)
_GLOBAL_OPTIONS = (
    "--no-replace-objects",
    "--literal-pathspecs",
    "-c",
    "core.fsmonitor=false",
)


class GitFailed(BuildbeatError):
    pass


def get_git_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _EXCLUDED_VARIABLES}


def invoke_git(
    directory: Path, *args: str, stdin: bytes = b"", env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[bytes]:
    """Run Git in `directory` and return the completed process, whatever its exit status.

    Git runs in a new session, so that Ctrl-C does not interrupt a write. Optional locks are disabled, so that reading
    the user's checkout does not refresh its index.
    """
    log_debug("git -C %s %s", directory, shlex.join(map(str, args)))
    try:
        return subprocess.run(
            ["git", *_GLOBAL_OPTIONS, "-C", directory, *args],
            input=stdin,
            capture_output=True,
            env={**get_git_environment(), "GIT_OPTIONAL_LOCKS": "0", **(env or {})},
            start_new_session=True,
            check=False,
        )
    except FileNotFoundError:
        raise GitFailed("git is not installed, or not on PATH") from None


def run_git(directory: Path, *args: str, stdin: bytes = b"", env: Mapping[str, str] | None = None) -> str:
    """Return Git's output without the trailing newline. Raise `GitFailed` with Git's error message."""
    return _decode_output(read_git_output(directory, *args, stdin=stdin, env=env))


def read_git_output(directory: Path, *args: str, stdin: bytes = b"", env: Mapping[str, str] | None = None) -> bytes:
    """Return Git's output unchanged. Raise `GitFailed` with Git's error message."""
    process = invoke_git(directory, *args, stdin=stdin, env=env)
    if process.returncode:
        raise _create_error(directory, args, process.stderr)
    return process.stdout


def query_git(directory: Path, *args: str, env: Mapping[str, str] | None = None) -> str | None:
    """Return Git's output, or None for exit status 1. Raise `GitFailed` for any other failure."""
    process = invoke_git(directory, *args, env=env)
    if process.returncode not in (0, 1):
        raise _create_error(directory, args, process.stderr)
    return None if process.returncode else _decode_output(process.stdout)


def try_git(directory: Path, *args: str, env: Mapping[str, str] | None = None) -> str | None:
    """Return Git's output, or None after any failure. Use it only if the failure is harmless to the caller."""
    process = invoke_git(directory, *args, env=env)
    return None if process.returncode else _decode_output(process.stdout)


def _decode_output(stdout: bytes) -> str:
    return os.fsdecode(stdout).removesuffix("\n")


def _create_error(directory: Path, args: tuple[str, ...], stderr: bytes) -> GitFailed:
    message = stderr.decode(errors="replace").strip()
    subcommand = next(arg for arg in args if arg[0] != "-" and "=" not in arg)
    return GitFailed(f"git {subcommand} failed: {message}", *_suggest_lock_removal(directory, message))


def _suggest_lock_removal(directory: Path, stderr_text: str) -> list[Hint]:
    """Return an `rm` hint for each lock file or incomplete worktree record that `stderr_text` names.

    A killed Git process leaves these files. Only the user can tell whether a running process still uses them.
    """
    names = re.findall(r"'(/.+\.lock)'", stderr_text) + [
        f"{name}.lock" for name in re.findall(r"config file (.+):", stderr_text)
    ]
    names += re.findall(r"failed to read (.+/commondir): (?:Success|Undefined error)", stderr_text)
    lock_paths = (directory / name for name in dict.fromkeys(names))
    return [Hint(("rm", str(lock)), "if no Git command is running") for lock in lock_paths if lock.is_file()]


def split_fields(output: str) -> list[str]:
    """Return the non-empty entries of NUL-separated (`-z`) `output`."""
    return [entry for entry in output.split("\0") if entry]

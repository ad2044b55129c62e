"""Checks that each worker's program exists, on the worker's PATH or in a worktree of the base commit."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from itertools import dropwhile
from pathlib import Path

from buildbeat.common.errors import BuildbeatError
from buildbeat.common.text import Redactor
from buildbeat.config.model import RunConfig, Worker
from buildbeat.diagnostics.check import Diagnostic, Level, convert_error
from buildbeat.diagnostics.preflight import build_preflight_command
from buildbeat.git.command import try_git
from buildbeat.git.main_checkout import list_included_files
from buildbeat.runner.attempt.launch import WorkerCommand
from buildbeat.runner.verification.missing_setup import describe_missing_setup, has_packages

_INTERPRETER_PATTERN = r"(ba|da|z)?sh|node|python[\d.]*|ruby|perl"
_UNCHECKED_TEXT = "a shell command, which cannot be checked without running it"
_EXECUTABLE_OR_SYMLINK_MODES = ("100755", "120000")


def check_programs(config: RunConfig, base: str) -> Iterator[Diagnostic]:
    if not config.setup and has_packages(config.repo / "node_modules"):
        yield Diagnostic("workers", "warn", describe_missing_setup(config.repo, ["node_modules"], "the config"))
    rules = config.rules
    steps = list(rules.list_steps_from(rules.entry))
    if fix_step := rules.get_fix_step():
        steps.append(rules.get_step(fix_step))
    for role, step in {step.worker: step.id for step in steps if step.worker}.items():
        if role not in config.workers:
            yield Diagnostic(
                "workers", "warn", f"no {role} is configured, so the Run waits for you if it reaches {step}"
            )
            continue
        worker = config.workers[role]
        try:
            with tempfile.TemporaryDirectory() as temporary_directory:
                worker_command = build_preflight_command(config, step, Path(), Path(temporary_directory))
        except BuildbeatError as error:
            yield convert_error("workers", error)
            continue
        argv = _parse_first_command(worker_command.argv[-1]) if worker.line else worker_command.argv
        level, text = _check_program(config, base, worker_command, argv, is_shell=bool(worker.line))
        yield Diagnostic(
            "workers", level, Redactor(config.redact, worker_command.secrets).redact_text(f"{role}: {text}")
        )


def find_missing_program(root: Path, worker: Worker) -> str | None:
    """Return the program or script that `worker` runs first, if it is neither in `root` nor on PATH."""
    if worker.agent:
        return None
    argv = _parse_first_command(worker.line) if worker.line else worker.argv
    if not argv or "{" in argv[0]:
        return None
    program = argv[0]
    script = _find_script(argv)
    executable = shutil.which(root / program if "/" in program else program, path=worker.env.get("PATH"))
    if not executable and not (worker.line and _is_shell_builtin(program)):
        return program
    return script if script and not (root / script).exists() else None


def _find_script(argv: Sequence[str]) -> str | None:
    """Return the script path if `argv` runs an interpreter on a file."""
    is_interpreter = argv[1:] and re.fullmatch(_INTERPRETER_PATTERN, Path(argv[0]).name)
    return argv[1] if is_interpreter and re.fullmatch(r"(\.?/)?\w[\w./ -]*\.\w+", argv[1]) else None


def _parse_first_command(line: str) -> Sequence[str]:
    """Return the argv of the first command in `line`, or an empty sequence if only a shell can determine it."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        argv = list(dropwhile(re.compile(r"(?!PATH=)\w+=[^$`]*\Z").match, lexer))
    except ValueError:
        return ()
    return argv if argv and re.fullmatch(r"[\w./+ -]+", argv[0]) and argv[1:2] != ["()"] else ()


def _check_program(
    config: RunConfig, base: str, worker_command: WorkerCommand, argv: Sequence[str], *, is_shell: bool
) -> tuple[Level, str]:
    """Return the level and text of the diagnostic for the program and script in `argv`."""
    if not argv:
        return "ok", _UNCHECKED_TEXT
    program = argv[0]
    search_directories = worker_command.env.get("PATH", os.defpath).split(os.pathsep)
    paths = [Path(program)] if "/" in program else [Path(directory, program) for directory in search_directories]
    executable = next((str(path) for path in paths if _is_executable(config.repo, base, path)), None)
    if not executable and not (is_shell and _is_shell_builtin(program)):
        is_in_worktree = any(not path.is_absolute() for path in paths)
        text = f"there is no executable {program}"
        if "/" not in program:
            text += " on the worker's PATH"
        elif is_in_worktree:
            text += " in the base commit"
        return _describe_missing_file(config, text) if is_in_worktree else ("fail", text)
    script = _find_script(argv)
    if script and not script.startswith("/") and not _get_file_mode(config.repo, base, Path(script)):
        return _describe_missing_file(config, f"there is no {script} in the base commit")
    return "ok", executable or _UNCHECKED_TEXT


def _describe_missing_file(config: RunConfig, text: str) -> tuple[Level, str]:
    """A file that is missing from the base commit is only a warning if setup or a submodule may provide it."""
    if config.setup or (config.repo / ".gitmodules").exists():
        return "warn", f"{text}; run `doctor --baseline` to check whether setup creates it"
    return "fail", f"{text}, and a worktree contains only files that are committed or listed in .worktreeinclude"


def _is_executable(root: Path, base: str, path: Path) -> bool:
    if path.is_absolute():
        return bool(shutil.which(path))
    return _get_file_mode(root, base, path) in _EXECUTABLE_OR_SYMLINK_MODES


def _get_file_mode(root: Path, base: str, path: Path) -> str:
    """Return the Git mode that `path` has in a new worktree of `base`, or an empty string if it is missing there."""
    if str(path) in list_included_files(root):
        return "100755" if os.access(root / path, os.X_OK) else "100644"
    return (try_git(root, "ls-tree", base, "--", str(path)) or "")[:6]


def _is_shell_builtin(program: str) -> bool:
    argv = ["/bin/sh", "-c", 'command -v -- "$1"', "sh", program]
    return "/" not in program and not subprocess.run(argv, env={"PATH": os.devnull}, capture_output=True).returncode

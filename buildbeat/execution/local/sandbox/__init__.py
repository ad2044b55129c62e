"""Runs a worker in a bubblewrap sandbox.

A wrapped command exits with the same code or signal as the unwrapped one. If the program or the sandbox cannot start,
it exits 75 (infrastructure failure) and prints the reason on stderr. The sandbox creates no PID namespace or session
and passes the environment through, so `ProcessTree` finds every process by ancestry or by the marker variable.
"""

import functools
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Literal

from buildbeat.common.debug import log_debug
from buildbeat.common.errors import Refused
from buildbeat.config.model import Sandbox
from buildbeat.execution.local.sandbox.caches import build_cache_variables
from buildbeat.execution.local.sandbox.mounts import (
    GitDirectories,
    SandboxPolicy,
    build_mount_options,
    is_denied_by_default,
)
from buildbeat.store.layout import get_run_branch

__all__ = [
    "GitDirectories",
    "SandboxPolicy",
    "build_cache_variables",
    "create_sandboxed_hooks",
    "find_denied_write",
    "get_blocking_reason",
    "resolve_level",
    "wrap_command",
]

#: Root keeps its other capabilities, so that builds behave as they do outside.
#: A nested sandbox, such as Codex's or Chromium's, writes its user mapping to /proc.
_BASE_OPTIONS = (
    *("--ro-bind", "/", "/", "--dev-bind", "/dev", "/dev", "--bind", "/proc", "/proc"),
    *("--cap-drop", "CAP_SYS_ADMIN", "--cap-drop", "CAP_SYS_PTRACE"),
)

_DENIED_PATH_LIMIT = 50

#: bubblewrap converts a signal to 128 + N and its own failure to 1, so `launcher.py` reports the real exit status
#: on a pipe. It adds the Run's branch if the worker moved it. The trap keeps this shell alive for that report.
_WRAPPER_SCRIPT = """\
trap : HUP INT TERM
{{ report=$({bwrap} "$@" 9>&1 >&8 2>&7 7>&- 8>&-); }} 8>&1 7>&2 2>/dev/null
set -- $report
if [ $# -gt 1 ]; then
  {git} -c core.hooksPath=/dev/null update-ref -m 'commits by a worker' {ref} "$2" $3 || exit 75
fi
trap - HUP INT TERM
case $1 in -*) kill "$1" $$; exit 75;; esac
exit "${{1:-75}}"
"""


def get_blocking_reason() -> str | None:
    """Return why bubblewrap is unavailable and how to fix that, or None if it works."""
    if sys.platform != "linux":
        return "bubblewrap runs on Linux only"
    program = shutil.which("bwrap")
    if not program:
        return "bubblewrap is not installed; install your system's package `bubblewrap`"
    try:
        _probe_bubblewrap(program)
    except subprocess.CalledProcessError as error:
        stderr_text = error.stderr.decode(errors="replace").strip()
        return f"bubblewrap cannot start ({stderr_text}); allow user namespaces on this machine or in this container"
    return None


@functools.cache
def _probe_bubblewrap(program: str) -> None:
    """Only a success is cached, so a transient failure does not disable the sandbox of later Runs."""
    log_debug("probing %s", program)
    subprocess.run([program, *_BASE_OPTIONS, "true"], stdin=subprocess.DEVNULL, capture_output=True, check=True)


def resolve_level(setting: Sandbox) -> Literal["bubblewrap", "off"]:
    if setting == "off":
        return "off"
    reason = get_blocking_reason()
    if reason and setting == "required":
        raise Refused(f"The sandbox is required, but {reason}. To continue without it, set `sandbox: auto`.")
    return "off" if reason else "bubblewrap"


def wrap_command(argv: Sequence[str], sandbox_policy: SandboxPolicy) -> tuple[str, ...]:
    """Return the command that runs `argv` under `sandbox_policy`. Start it in the policy's worktree."""
    return ("/bin/sh", "-c", _build_wrapper_script(sandbox_policy, has_private_stash=False), "buildbeat-sandbox", *argv)


def create_sandboxed_hooks(sandbox_policy: SandboxPolicy, hooks: Path, scratch: Path) -> Path:
    """Return a directory for `git -c core.hooksPath=...` whose scripts run each hook in `hooks` in the sandbox.

    Workers must not be able to write `scratch`, because the scripts themselves run outside the sandbox.
    """
    wrapper_directory = scratch / "hooks"
    shutil.rmtree(wrapper_directory, ignore_errors=True)
    wrapper_directory.mkdir(parents=True)
    executable_hooks = [hook for hook in hooks.glob("*") if not hook.suffix and os.access(hook, os.X_OK)]
    script = _build_wrapper_script(sandbox_policy, has_private_stash=True) if executable_hooks else ""
    for hook in executable_hooks:
        # Git passes `-c` options to the hook, whose own Git commands must not use these wrappers again.
        preamble = f'#!/bin/sh\nunset GIT_CONFIG_PARAMETERS\nset -- {shlex.quote(str(hook))} "$@"\n'
        (wrapper_directory / hook.name).write_bytes(os.fsencode(preamble + script))
        (wrapper_directory / hook.name).chmod(0o700)
    return wrapper_directory


def find_denied_write(output_lines: Sequence[str], sandbox_policy: SandboxPolicy) -> str | None:
    """Return a path that `output_lines` report as read-only and that adding to `writablePaths` would make writable."""
    from buildbeat.execution.local.sandbox.denials import list_denied_paths

    for path in islice(filter(_is_writable_outside, list_denied_paths(output_lines)), _DENIED_PATH_LIMIT):
        if is_denied_by_default(path, sandbox_policy, _get_git_directories(sandbox_policy)):
            return os.path.normpath(path)
    return None


def _get_git_directories(sandbox_policy: SandboxPolicy) -> GitDirectories:
    return sandbox_policy.git_directories or GitDirectories.from_worktree(sandbox_policy.worktree)


def _is_writable_outside(path: str) -> bool:
    nearest = next(entry for entry in (Path(path), *Path(path).parents) if os.access(entry, os.F_OK))
    return os.access(nearest, os.W_OK) and not nearest.is_relative_to("/dev") and not nearest.is_relative_to("/proc")


def _build_wrapper_script(sandbox_policy: SandboxPolicy, *, has_private_stash: bool) -> str:
    git_directories = _get_git_directories(sandbox_policy)
    ref = f"refs/heads/{get_run_branch(sandbox_policy.run)}"
    launcher = (sys.executable, "-I", "-S", Path(__file__).with_name("launcher.py"))
    bwrap = (
        shutil.which("bwrap") or "bwrap",
        *_BASE_OPTIONS,
        *build_mount_options(sandbox_policy, git_directories, has_private_stash=has_private_stash),
    )
    # Chrome's crash handler fails to start if it cannot create its database, which is under ~/.config by default.
    chrome_home = sandbox_policy.environment.get("CHROME_CONFIG_HOME") or f"{Path.home()}/.cache/buildbeat-chrome"
    variables = build_cache_variables(sandbox_policy.environment, sandbox_policy.worktree)
    for name, value in (*variables.items(), ("CHROME_CONFIG_HOME", chrome_home)):
        bwrap += ("--setenv", name, value)
    return _WRAPPER_SCRIPT.format(
        bwrap=shlex.join(map(str, (*bwrap, *launcher, git_directories.real_branches, git_directories.common / ref))),
        git=shlex.join((shutil.which("git") or "git", f"--git-dir={git_directories.common}")),
        ref=shlex.quote(ref),
    )

"""Recognizes a check that failed because the project has dependencies but no `setup:` that installs them."""

import json
import os
import re
from pathlib import Path

from anyio.to_thread import run_sync

from buildbeat.git.command import run_git, split_fields
from buildbeat.git.repository import list_changed_paths
from buildbeat.kernel.scope import format_list, is_manifest
from buildbeat.runner.attempt.context import AttemptContext
from buildbeat.runner.attempt.results import Failure
from buildbeat.runner.verification.extra_check import run_extra_check

_DEPENDENCY_DIRECTORY = re.compile(r"(^|/)(node_modules|\.?venv)/?$")


async def find_missing_setup(context: AttemptContext, failure: Failure) -> str | None:
    """Return the explanation if the check had `failure` because it lacked packages that only another checkout has."""
    if context.resources.config.setup:
        return None
    directories = await run_sync(_list_missing_directories, context)
    if not directories:
        return None
    state = context.state
    changes = await run_sync(list_changed_paths, context.worktree.root, state.base, state.head)
    if changes and not failure.is_infrastructure and not any(map(is_manifest, changes)):
        base_result = await run_extra_check(context, state.base, part=".base", trusted_commit=state.base)
        if base_result.status == "passed":
            return None
    config_name = state.config or context.session.repo.get_relative_path(context.session.repo.project_file)
    return await run_sync(describe_missing_setup, context.worktree.path, directories, config_name)


def describe_missing_setup(checkout: Path, directories: list[str], config_name: str) -> str:
    """Name the `setup:` lines that would install `directories` for the project in `checkout`."""
    from buildbeat.config.toolchains.detection import detect_toolchains

    files = set(split_fields(run_git(checkout, "ls-files", "-z")))
    lines = [line for toolchain in detect_toolchains(checkout, files) for line in toolchain.setup]
    setting = f"setup: {json.dumps(lines)}" if lines else "setup: <the command that installs them>"
    return (
        f"checks run in a clean checkout, which lacks the packages in {format_list(directories)}, and no setup "
        f"installs them. Set the `setup` key in {config_name}, replacing any `setup: []` "
        f'(use `setup: "true"` if the check needs none):\n{setting}'
    )


def has_packages(directory: Path) -> bool:
    """Tools create `node_modules/.cache` without installing anything."""
    return any(directory.glob("[!.]*"))


def _list_missing_directories(context: AttemptContext) -> list[str]:
    """Node searches parent directories, so the main checkout's `node_modules` is visible in a Run's worktree."""
    candidates = {path.rstrip("/"): context.worktree.path for path in context.worktree.read_status().ignored_paths}
    candidates.setdefault("node_modules", context.worktree.root)
    return sorted(
        path
        for path, checkout in candidates.items()
        if _DEPENDENCY_DIRECTORY.search(path)
        and has_packages(checkout / path)
        and not os.path.lexists(context.directory / path)
    )

"""Checks that Git can check out the files that a required filter, such as git-crypt or Git LFS, converts."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from buildbeat.diagnostics.check import Diagnostic
from buildbeat.git.command import invoke_git, run_git, split_fields
from buildbeat.git.config_file import list_settings


def check_filters(root: Path, base: str) -> Iterator[Diagnostic]:
    """Run each required filter on one file of `base`. Git LFS could download it, so only its program is looked up."""
    settings = dict(list_settings(root))
    required_names = [
        key.removeprefix("filter.").removesuffix(".required")
        for key in settings
        if key.startswith("filter.") and key.endswith(".required") and run_git(root, "config", "--bool", key) == "true"
    ]
    for name in required_names:
        paths = split_fields(run_git(root, "--no-literal-pathspecs", "ls-files", "-z", "--", f":(attr:filter={name})"))
        if paths and (problem := _find_problem(root, base, name, paths[0])):
            yield Diagnostic(
                "filters", "fail", f"a worktree cannot be created, because the Git filter {name} fails: {problem}"
            )


def _find_problem(root: Path, base: str, name: str, path: str) -> str | None:
    if name == "lfs":
        return None if shutil.which("git-lfs") else "git-lfs is not installed"
    if not run_git(root, "ls-tree", base, "--", path):
        return None
    result = invoke_git(root, "cat-file", "--filters", f"{base}:{path}")
    return result.stderr.decode(errors="replace").strip() if result.returncode else None

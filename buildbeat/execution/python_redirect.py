"""Keeps Python from importing the main checkout's code through an editable install or a `.pth` file."""

import os
from collections.abc import Mapping
from pathlib import Path

from buildbeat.common.resources import get_resource_path


def build_python_redirect(repo: Path, worktree: Path, env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that make editable installs of the main checkout `repo` import from `worktree`."""
    search_path = [str(get_resource_path("templates", "python-redirect")), env.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        "BUILDBEAT_CHECKOUT": str(repo.resolve()),
        "BUILDBEAT_WORKTREE": str(worktree.resolve()),
    }

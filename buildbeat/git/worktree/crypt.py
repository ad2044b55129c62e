"""Makes git-crypt's filter work in a new checkout."""

import shutil
from pathlib import Path

from buildbeat.git.repository import get_common_directory
from buildbeat.git.worktree.worktree import get_git_directory


def copy_crypt_keys(root: Path, git_directory: Path) -> None:
    """Copy the keys of the unlocked checkout `root`. git-crypt looks for them in each checkout's own Git directory."""
    is_linked = (root / ".git").is_file()
    for source in (get_git_directory(root), get_common_directory(root)) if is_linked else (root / ".git",):
        if (source / "git-crypt").is_dir():
            shutil.copytree(source / "git-crypt", git_directory / "git-crypt", dirs_exist_ok=True)
            return

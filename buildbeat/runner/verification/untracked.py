"""The untracked files of a verification checkout: setup's output stays, and everything else is removed."""

import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from buildbeat.git.worktree.standalone import SUBMODULE_STORE, StandaloneCheckout

#: The change time of each file by relative path, and 0 for each directory. No program can set a change time.
Inventory = dict[bytes, int]
#: Holds the virtual environments that tools create outside a project. Relative to the checkout.
ENVIRONMENTS_DIRECTORY = "../.virtualenvs"


def create_inventory(checkout: StandaloneCheckout) -> Inventory:
    inventory: Inventory = {}
    root = os.fsencode(checkout.path)
    pending_paths = [path for path in _list_top_level_paths(checkout) if path != b".git"]
    if (checkout.path / SUBMODULE_STORE).is_dir():
        pending_paths.append(os.fsencode(SUBMODULE_STORE))
    while pending_paths:
        path = pending_paths.pop()
        inventory[path] = _get_change_time(root, path)
        if not inventory[path]:
            pending_paths += _iter_children(root, path)
    return inventory


def restore_inventory(checkout: StandaloneCheckout, inventory: Inventory, *, should_keep_bytecode: bool) -> bool:
    """Remove each untracked path that `inventory` lacks. Return False if one that it lists was changed or deleted.

    With `should_keep_bytecode`, the bytecode of installed packages stays, so the next check need not compile it.
    """
    root = os.fsencode(checkout.path)
    pending_paths = _list_top_level_paths(checkout)
    seen_paths = set()
    while pending_paths:
        path = pending_paths.pop()
        expected_time = 0 if path == b".git" and os.fsencode(SUBMODULE_STORE) in inventory else inventory.get(path)
        if expected_time is None:
            if not (should_keep_bytecode and b"/site-packages/" in path and path.endswith((b"/__pycache__", b".pyc"))):
                remove_path(checkout.path / os.fsdecode(path))
            continue
        if _get_change_time(root, path) != expected_time:
            return False
        seen_paths.add(path)
        if not expected_time:
            pending_paths += _iter_children(root, path)
    # Git does not list a directory of setup's output once it holds a tracked file.
    return all(not inventory[path] and os.path.lexists(root + b"/" + path) for path in inventory.keys() - seen_paths)


def remove_path(path: Path) -> None:
    """Delete a file, a link or a directory tree, read-only directories included."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    try:
        shutil.rmtree(path)
    except PermissionError:
        path.chmod(0o700)
        for child in path.iterdir():
            remove_path(child)
        path.rmdir()


def _list_top_level_paths(checkout: StandaloneCheckout) -> list[bytes]:
    root = os.fsencode(checkout.path)
    paths = [os.fsencode(path) for path in checkout.list_untracked_paths()]
    paths += [child for path in checkout.list_submodules() for child in _iter_children(root, os.fsencode(path))]
    if (checkout.path / ENVIRONMENTS_DIRECTORY).is_dir():
        paths += _iter_children(root, os.fsencode(ENVIRONMENTS_DIRECTORY))
    return [*paths, b".git"] if os.path.lexists(checkout.path / ".git") else paths


def _iter_children(root: bytes, directory: bytes) -> Iterator[bytes]:
    return (directory + b"/" + name for name in os.listdir(root + b"/" + directory))  # noqa: PTH208


def _get_change_time(root: bytes, path: bytes) -> int:
    status = os.lstat(root + b"/" + path)
    return 0 if stat.S_ISDIR(status.st_mode) else status.st_ctime_ns

"""Creates a Run's worktree, restores one that was deleted or moved, and disables pushing from it."""

import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from buildbeat.common.errors import Hint, Refused
from buildbeat.git.command import run_git, try_git
from buildbeat.git.config_file import format_push_block, list_settings, quote_value
from buildbeat.git.refs import list_worktrees
from buildbeat.git.repository import get_common_directory, resolve_commit
from buildbeat.git.worktree.crypt import copy_crypt_keys
from buildbeat.git.worktree.hooks import NO_HOOKS
from buildbeat.git.worktree.private_common import HOOKS_CONFIG, SETUP_CONFIG, restore_shared_directory
from buildbeat.git.worktree.worktree import Worktree

_MAX_LOOSE_BRANCH_COUNT = 50
#: A Run's worktree is complete even if the main checkout is sparse.
_NOT_SPARSE = ("-c", "core.sparseCheckout=false")

#: Files that tools generate and that should never be committed.
_DEFAULT_IGNORE_RULES = b"__pycache__/\n.coverage\n.DS_Store\n"


def create_worktree(worktree: Worktree, commit: str) -> None:
    """Create `worktree` at `commit`, resetting its branch, which must have no commits to preserve.

    The caller holds the `worktrees` lock, because concurrent `git worktree` commands conflict.
    """
    _add_worktree(worktree, "--no-track", "-B", worktree.branch, str(worktree.path), commit)


def require_branch_namespace(root: Path) -> None:
    """Raise Refused if a branch called `run` exists, because Git then cannot create any branch under `run/`."""
    if resolve_commit(root, "refs/heads/run"):
        rename_hint = Hint(("git", "-C", str(root), "branch", "-m", "run", "run-renamed"), "rename it, then try again")
        raise Refused(
            "the branch `run` exists, so Git cannot create a Run's branch, whose name is run/<RUN>", rename_hint
        )


def discard_worktree(worktree: Worktree) -> None:
    """Remove `worktree` and its branch, even if partially created. Use it only if no worker has run there."""
    shutil.rmtree(worktree.path, ignore_errors=True)
    _unregister_worktree(worktree)
    try_git(worktree.root, *NO_HOOKS, "update-ref", "-d", f"refs/heads/{worktree.branch}")


def restore_worktree(worktree: Worktree, commit: str) -> None:
    """Make `worktree` usable again. If its directory is missing, recreate it from its branch or from `commit`."""
    repair_links(worktree)
    if worktree.path.exists():
        if not _is_linked(worktree):
            raise Refused(f"{worktree.path} is not a worktree of this repository; move it away, then try again")
        _clear_stale_locks(
            *worktree.git_dir.glob("*.lock"), _get_branch_lock_path(worktree, worktree.git_dir.parents[1])
        )
        reconnect_worktree(worktree)
        # An earlier runner was killed before the checkout finished.
        if not (worktree.git_dir / "index").exists() and not worktree.metadata_directory.exists():
            _check_out_files(worktree)
        return
    reconnect_worktree(worktree)
    _unregister_worktree(worktree)
    for path, record in list_worktrees(worktree.root).items():
        if record.branch == f"refs/heads/{worktree.branch}":
            detach_hint = Hint(("git", "-C", str(path), "switch", "--detach"), "detach HEAD there, then try again")
            message = f"cannot recreate the worktree: its branch {worktree.branch} is checked out in {path}"
            raise Refused(message, detach_hint)
    if worktree.get_branch_tip():
        _add_worktree(worktree, str(worktree.path), worktree.branch)
    else:
        create_worktree(worktree, commit)


def repair_links(worktree: Worktree) -> None:
    """Relink `worktree` and its Git directory, which point to the old location after a move or a copy.

    In a copy, `git worktree repair` would follow the old links and take over the worktrees of the original.
    """
    if _is_linked(worktree):
        return
    link = worktree.path / ".git"
    if git_directory := _find_git_directory(worktree):
        (git_directory / "gitdir").write_bytes(os.fsencode(f"{link}\n"))
        if worktree.path.is_dir() and not link.is_dir():
            link.write_bytes(os.fsencode(f"gitdir: {git_directory}\n"))


def reconnect_worktree(worktree: Worktree) -> None:
    """Reconnect `worktree` to the repository's refs if its runner was killed while a command ran in it."""
    git_directory = worktree.git_dir if _is_linked(worktree) else _find_git_directory(worktree)
    if git_directory:
        restore_shared_directory(worktree, git_directory)


def configure_worktree(worktree: Worktree, excluded_paths: Sequence[str], *, fresh: bool) -> None:
    """Write the settings that apply only to `worktree`, and keep `excluded_paths` out of its commits. Idempotent."""
    settings = list_settings(worktree.root)
    effective_settings = dict(settings)
    exclude_path = worktree.metadata_directory / "exclude"
    if effective_settings.get("extensions.worktreeconfig") != "true":
        _enable_worktree_config(worktree, effective_settings)
    worktree.metadata_directory.mkdir(exist_ok=True)
    lines = ["[include]", f"path = {SETUP_CONFIG}"]
    lines += ["[core]", "sparseCheckout = false", f"excludesFile = {quote_value(str(exclude_path))}"]
    hooks_path = effective_settings.get("core.hookspath", "")
    if hooks_path and not (worktree.path / hooks_path).exists() and (worktree.root / hooks_path).is_dir():
        # An ignored hooks directory, such as husky's, exists only in the main checkout.
        lines.append(f"hooksPath = {quote_value(str(worktree.root / hooks_path))}")
    lines += [*format_push_block(settings), "[include]", f"path = {HOOKS_CONFIG}"]
    (worktree.metadata_directory / "config").write_bytes(os.fsencode("\n".join(lines) + "\n"))
    config_path = worktree.git_dir / "config.worktree"
    include_section = b"\n[include]\npath = buildbeat/config\n"
    if not config_path.exists() or include_section not in config_path.read_bytes():
        with config_path.open("ab") as file:
            file.write(include_section)
    if not exclude_path.exists():
        exclude_path.write_bytes(
            _read_global_ignore_rules(worktree.root, effective_settings) + b"\n" + _DEFAULT_IGNORE_RULES
        )
        worktree.exclude_paths(excluded_paths)
        worktree.set_skip_worktree(excluded_paths, worktree.read_status().changed if fresh else ())


def pack_branches(worktree: Worktree) -> None:
    """Pack the refs if there are many loose Run branches, to speed up the copy that precedes each command."""
    if len(list((worktree.git_dir.parents[1] / "refs/heads/run").glob("*"))) > _MAX_LOOSE_BRANCH_COUNT:
        try_git(worktree.root, "pack-refs", "--all")


def _add_worktree(worktree: Worktree, *args: str) -> None:
    """Run `git worktree add` with `args` and check out the files, without running the user's hooks."""
    _repair_commondir_files(get_common_directory(worktree.root))
    run_git(worktree.root, *NO_HOOKS, *_NOT_SPARSE, "worktree", "add", "--quiet", "--no-checkout", *args)
    _check_out_files(worktree)


def _check_out_files(worktree: Worktree) -> None:
    copy_crypt_keys(worktree.root, worktree.git_dir)
    worktree.run_git(*_NOT_SPARSE, "reset", "--quiet", "--hard", "--no-recurse-submodules")


def _find_git_directory(worktree: Worktree) -> Path | None:
    """Find the Git directory of `worktree` without its `.git` file, which may be missing or out of date."""
    suffix = os.fsencode((worktree.path / ".git").relative_to(worktree.root))
    records = get_common_directory(worktree.root).glob("worktrees/*/gitdir")
    return next((record.parent for record in records if record.read_bytes().rstrip().endswith(suffix)), None)


def _is_linked(worktree: Worktree) -> bool:
    """Return whether `worktree` and its Git directory point to each other, which a repository move breaks."""
    try:
        return (worktree.git_dir / os.fsdecode((worktree.git_dir / "gitdir").read_bytes()).strip()).samefile(
            worktree.path / ".git"
        )
    except OSError:
        return False


def _unregister_worktree(worktree: Worktree) -> None:
    """Remove Git's record of `worktree`. `git worktree prune` would also remove the user's unavailable worktrees."""
    common_directory = get_common_directory(worktree.root)
    _repair_commondir_files(common_directory)
    try_git(worktree.root, "worktree", "remove", "--force", "--force", str(worktree.path))
    _clear_stale_locks(_get_branch_lock_path(worktree, common_directory))


def _repair_commondir_files(common_directory: Path) -> None:
    """Fill each empty `commondir` file. A killed `git worktree add` leaves one, which fails all worktree commands."""
    for pointer in common_directory.glob("worktrees/*/commondir"):
        with suppress(FileNotFoundError):
            if not pointer.stat().st_size:
                pointer.write_text("../..\n")  # the content that Git writes


def _get_branch_lock_path(worktree: Worktree, common_directory: Path) -> Path:
    return common_directory / f"refs/heads/{worktree.branch}.lock"


def _clear_stale_locks(*lock_paths: Path) -> None:
    """Delete `lock_paths`, which a killed Git process left, after waiting up to 2 s for a live one to release them."""
    deadline = time.monotonic() + 2
    for lock_path in lock_paths:
        while lock_path.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        lock_path.unlink(missing_ok=True)


def _enable_worktree_config(worktree: Worktree, settings: dict[str, str]) -> None:
    """Enable `extensions.worktreeConfig`.

    As Git's manual requires, move `core.worktree` and `core.bare`, which would otherwise apply to every worktree.
    """
    common_directory = worktree.git_dir.parents[1]
    moved_keys = [key for key in ("core.worktree", "core.bare") if settings.get(key, "false") != "false"]
    for key in moved_keys:
        run_git(worktree.root, "config", "--file", str(common_directory / "config.worktree"), key, settings[key])
    run_git(worktree.root, "config", "extensions.worktreeConfig", "true")
    for key in moved_keys:
        run_git(worktree.root, "config", "--unset", key)


def _read_global_ignore_rules(root: Path, settings: dict[str, str]) -> bytes:
    """Return the content of the user's global ignore file, which the worktree's exclude file replaces."""
    default_path = f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/git/ignore"
    path = root / Path(settings.get("core.excludesfile", default_path)).expanduser()
    return path.read_bytes() if path.is_file() else b""

"""Gives the commands in a Run's worktree a private copy of the repository's refs, config and hooks.

Linked worktrees share those, including the stash, through the directory that their `commondir` file names. While a
command runs, that file names a private directory, which shares only the object stores. The user's files are never
written and restored, so neither a crash nor a concurrent `git stash` or `git config` by the user loses anything.

`commondir` is the only record of the state, and it is replaced atomically. `restore_shared_directory` is idempotent.
"""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from buildbeat.git.command import run_git
from buildbeat.git.config_file import format_settings, list_file_settings
from buildbeat.git.worktree.hooks import NO_HOOKS, write_hook_wrappers
from buildbeat.git.worktree.worktree import Worktree

#: Relative to the worktree's Git directory.
PRIVATE_DIRECTORY = "buildbeat/common"
#: Config files that the worktree's config includes, relative to `Worktree.metadata_directory`.
SETUP_CONFIG = "setup-config"
HOOKS_CONFIG = "common/hooks-config"

_SHARED_DIRECTORY = "../.."
_SETUP_HOOKS = "setup-hooks"
_LINKED_ENTRIES = ("objects", "lfs", "annex", "rr-cache")
_COPIED_FILES = ("HEAD", "shallow", "info/exclude", "info/attributes")
#: The private refs do not reach all of the user's objects, so nothing may be pruned from there.
_NO_PRUNING = (("extensions.preciousObjects", "true"), ("gc.auto", "0"), ("maintenance.auto", "false"))
_MAX_PATTERN_COUNT = 100
_REF_FORMAT = "--format=%(objectname) %(refname) %(symref)"


@contextmanager
def use_private_directory(worktree: Worktree, *, is_setup: bool = False) -> Iterator[Path]:
    """Yield the directory of the user's hooks.

    With `is_setup`, the settings and hooks that the body adds stay in effect for this worktree alone.
    """
    git_directory = worktree.git_dir
    hooks_directory = Path(run_git(worktree.path, "rev-parse", "--path-format=absolute", "--git-path", "hooks"))
    if _is_private(git_directory):  # `tcr`, called by a worker
        yield hooks_directory
        return
    _create_private_directory(worktree, hooks_directory, is_setup=is_setup)
    try:
        yield hooks_directory
        if is_setup:
            _save_setup_output(git_directory)
    finally:
        restore_shared_directory(worktree, git_directory)


def prepare_sandboxed_setup(git_directory: Path) -> str:
    """Return the shell line that makes config and hooks writable for a setup in the sandbox.

    There the private directory is a tmpfs with read-only entries, so what setup writes is discarded.
    """
    private_directory = git_directory.resolve() / PRIVATE_DIRECTORY
    (private_directory / "hooks").rmdir()
    return f"(cd {shlex.quote(str(private_directory))} && mkdir hooks && cp config config.new && mv config.new config)"


def _is_private(git_directory: Path) -> bool:
    pointer = git_directory / "commondir"
    return pointer.is_file() and pointer.read_text().strip() == PRIVATE_DIRECTORY


def _create_private_directory(worktree: Worktree, hooks_directory: Path, *, is_setup: bool) -> None:
    git_directory = worktree.git_dir
    shared_directory = git_directory.parents[1]
    private_directory = git_directory / PRIVATE_DIRECTORY
    shutil.rmtree(private_directory, ignore_errors=True)
    for name in ("refs/heads", "refs/tags", "info", "hooks", "worktrees"):
        (private_directory / name).mkdir(parents=True)
    if shutil.which("git-lfs"):
        (shared_directory / "lfs").mkdir(exist_ok=True)
    for name in _LINKED_ENTRIES:
        if (shared_directory / name).exists():
            (private_directory / name).symlink_to(os.path.relpath(shared_directory / name, private_directory))
    for name in _COPIED_FILES:
        if (shared_directory / name).is_file():
            shutil.copyfile(shared_directory / name, private_directory / name)
    _copy_config(shared_directory, private_directory)
    _copy_refs(worktree, shared_directory, private_directory)
    # Setup gets an empty hooks directory to install into. Other commands run the user's hooks, or else setup's.
    if not is_setup:
        write_hook_wrappers(
            private_directory / "hooks",
            (worktree.metadata_directory / _SETUP_HOOKS, hooks_directory),
            git_directory / "index",
        )
    if hooks_directory.resolve() != (shared_directory / "hooks").resolve():
        (worktree.metadata_directory / HOOKS_CONFIG).write_bytes(
            format_settings([("core.hooksPath", str(private_directory / "hooks"))])
        )
    _write_pointer(git_directory, PRIVATE_DIRECTORY)


def _save_setup_output(git_directory: Path) -> None:
    """Store the settings and hooks that setup added, for the later commands in the worktree."""
    private_directory = git_directory / PRIVATE_DIRECTORY
    if (private_directory / "config").read_bytes() != (private_directory / "initial-config").read_bytes():
        initial_settings = list_file_settings(private_directory / "initial-config")
        added_settings = [
            setting for setting in list_file_settings(private_directory / "config") if setting not in initial_settings
        ]
        with (private_directory.parent / SETUP_CONFIG).open("ab") as file:
            file.write(format_settings(added_settings))
    if any((private_directory / "hooks").glob("*")):
        shutil.rmtree(private_directory.parent / _SETUP_HOOKS, ignore_errors=True)
        (private_directory / "hooks").rename(private_directory.parent / _SETUP_HOOKS)


def restore_shared_directory(worktree: Worktree, git_directory: Path) -> None:
    """Copy the Run's branch to the repository and reconnect the worktree, whose `.git` file may be missing."""
    if not _is_private(git_directory):
        return
    worktree.invalidate_status_cache()
    private_directory = git_directory / PRIVATE_DIRECTORY
    if all((private_directory / name).exists() for name in ("initial-config", "initial-refs", "refs", "objects")):
        (private_directory / "config").unlink(missing_ok=True)
        shutil.copyfile(private_directory / "initial-config", private_directory / "config")
        _export_refs(worktree, git_directory)
        _export_worktrees(git_directory)
    _write_pointer(git_directory, _SHARED_DIRECTORY)
    shutil.rmtree(private_directory, ignore_errors=True)


def _write_pointer(git_directory: Path, target: str) -> None:
    temporary = (git_directory / PRIVATE_DIRECTORY).with_name("commondir.new")
    temporary.parent.mkdir(exist_ok=True)
    temporary.write_text(f"{target}\n")
    temporary.replace(git_directory / "commondir")


def _copy_config(shared_directory: Path, private_directory: Path) -> None:
    """A relative include is resolved from the directory of its config file, so it is repeated as an absolute one."""
    content = (shared_directory / "config").read_bytes()
    settings = list_file_settings(shared_directory / "config") if re.search(rb"(?i)\[include", content) else []
    includes = [
        (key, str(shared_directory / path))
        for key, path in settings
        if re.fullmatch(r"include(if\..*)?\.path", key) and not path.startswith(("/", "~", "%"))
    ]
    content += b"\n" + format_settings([*includes, *_NO_PRUNING])
    for name in ("config", "initial-config"):
        (private_directory / name).touch(0o600)
        (private_directory / name).write_bytes(content)


def _copy_refs(worktree: Worktree, shared_directory: Path, private_directory: Path) -> None:
    """Copy all refs but the stash and buildbeat's own, whose number grows with history."""
    prefixes = ("refs/heads", "refs/tags", "refs/remotes", "refs/notes", "refs/replace")
    listing = run_git(worktree.root, "for-each-ref", _REF_FORMAT, *prefixes)
    (private_directory / "initial-refs").write_bytes(os.fsencode(listing))
    if (shared_directory / "reftable").is_dir():
        shutil.copytree(
            shared_directory / "reftable", private_directory / "reftable", ignore=shutil.ignore_patterns("*.lock")
        )
        _run_git(private_directory, "update-ref", "-d", "refs/stash")
        return
    packed_lines = ["# pack-refs with: sorted "]
    for line in filter(None, listing.split("\n")):
        entry, _, target = line.rpartition(" ")
        if target:
            path = private_directory / entry.partition(" ")[2]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(os.fsencode(f"ref: {target}\n"))
        else:
            packed_lines.append(entry)
    for name in ("packed-refs", "initial-packed-refs"):
        (private_directory / name).write_bytes(os.fsencode("\n".join(packed_lines) + "\n"))


def _list_updated_refs(private_directory: Path) -> dict[str, str]:
    """Return at least the refs that were written. Git writes loose refs, so normally only those need reading."""
    packed_path = private_directory / "packed-refs"
    initial_path = private_directory / "initial-packed-refs"
    patterns = ["refs"]
    if packed_path.exists() and initial_path.exists() and packed_path.read_bytes() == initial_path.read_bytes():
        loose_refs = [
            str(path.relative_to(private_directory)) for path in private_directory.glob("refs/**/*") if path.is_file()
        ]
        patterns = loose_refs if len(loose_refs) <= _MAX_PATTERN_COUNT else patterns
    return _parse_refs(_run_git(private_directory, "for-each-ref", _REF_FORMAT, *patterns)) if patterns else {}


def _parse_refs(listing: str) -> dict[str, str]:
    """Map each ref in `listing` that is not symbolic to its object id."""
    return {ref: commit for commit, ref in re.findall(r"(?m)^(\w+) ([^ ]+) $", listing)}


def _export_refs(worktree: Worktree, git_directory: Path) -> None:
    """Export the Run's branch and the fetched refs. Back up other new commits under refs/buildbeat."""
    private_directory = git_directory / PRIVATE_DIRECTORY
    run_branch = f"refs/heads/{worktree.branch}"
    if not (current_refs := _list_updated_refs(private_directory)):
        return
    initial_refs = _parse_refs(os.fsdecode((private_directory / "initial-refs").read_bytes()))
    changed_refs = {ref: commit for ref, commit in current_refs.items() if initial_refs.get(ref) != commit}
    updates = _select_fetched_refs(worktree, git_directory, initial_refs, changed_refs)
    if run_branch in changed_refs:
        updates[run_branch] = changed_refs.pop(run_branch)
    unreferenced_commits = {commit for ref, commit in changed_refs.items() if ref.startswith("refs/heads/")}
    if "refs/stash" in changed_refs:
        unreferenced_commits.update(_run_git(private_directory, "rev-list", "--walk-reflogs", "refs/stash").split())
    for commit in unreferenced_commits - {*initial_refs.values(), *updates.values()}:
        updates[f"refs/buildbeat/{worktree.path.name}/private-{commit[:7]}"] = commit
    if updates:
        commands = os.fsencode("".join(f"update {ref} {commit}\n" for ref, commit in updates.items()))
        run_git(worktree.root, *NO_HOOKS, "update-ref", "-m", "commits in the worktree", "--stdin", stdin=commands)
    # A HEAD that names one of the discarded branches is detached at its commit.
    if any(ref.startswith("refs/heads/") for ref in changed_refs):
        for directory in (git_directory, *private_directory.glob("worktrees/*")):
            head = _run_git(directory, "rev-parse", "--revs-only", "--symbolic-full-name", "HEAD")
            if head in changed_refs:
                _run_git(directory, "update-ref", "--no-deref", "HEAD", changed_refs[head])


def _export_worktrees(git_directory: Path) -> None:
    """Register the worktrees that a command added, or their files would count as untracked ones."""
    for record in (git_directory / PRIVATE_DIRECTORY).glob("worktrees/*/gitdir"):
        link = record.parent / os.fsdecode(record.read_bytes()).rstrip("\n")
        if link.is_file():
            destination = git_directory.with_name(f"{record.parent.name}-{os.urandom(4).hex()}")
            record.write_bytes(os.fsencode(f"{link.resolve()}\n"))
            link.write_bytes(os.fsencode(f"gitdir: {destination}\n"))
            record.parent.rename(destination)


def _select_fetched_refs(
    worktree: Worktree, git_directory: Path, initial_refs: Mapping[str, str], changed_refs: Mapping[str, str]
) -> dict[str, str]:
    """Return the changed remote-tracking refs and the new tags, except those that the user changed concurrently."""
    fetched_refs = {
        ref: commit
        for ref, commit in changed_refs.items()
        if ref.startswith("refs/remotes/") or (ref.startswith("refs/tags/") and ref not in initial_refs)
    }
    shallow_paths = (git_directory / directory / "shallow" for directory in (PRIVATE_DIRECTORY, _SHARED_DIRECTORY))
    # After a shallow fetch, the repository would lack the ancestors of these commits.
    if not fetched_refs or len({path.read_bytes() if path.exists() else b"" for path in shallow_paths}) > 1:
        return {}
    latest_refs = _parse_refs(run_git(worktree.root, "for-each-ref", _REF_FORMAT, "refs/remotes", "refs/tags"))
    conflicting_names = {str(parent) for ref in latest_refs for parent in Path(ref).parents}
    return {
        ref: commit
        for ref, commit in fetched_refs.items()
        if latest_refs.get(ref) == initial_refs.get(ref)
        and ref not in conflicting_names
        and not any(str(parent) in latest_refs for parent in Path(ref).parents)
    }


def _run_git(git_directory: Path, *arguments: str) -> str:
    return run_git(git_directory, *NO_HOOKS, *arguments, env={"GIT_DIR": str(git_directory)})

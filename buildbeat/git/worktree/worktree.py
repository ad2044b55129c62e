"""A Run's worktree: its status, HEAD, index flags and file overlays."""

import os
import re
import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from msgspec import Struct, field

from buildbeat.common.record import compute_digest
from buildbeat.git.command import query_git, run_git, split_fields, try_git
from buildbeat.git.repository import is_ancestor, resolve_commit
from buildbeat.git.status import UNBORN, WorktreeStatus, read_status
from buildbeat.git.worktree.hooks import NO_HOOKS

#: Files in `Worktree.metadata_directory`. Existing worktrees depend on these names.
_OVERLAY_PATHS_FILE = "covered"
_EXPECTED_SKIPS_FILE = "excused"


def get_fallback_identity() -> dict[str, str]:
    """Return the Git identity variables for automatic commits, or for a machine without a configured identity."""
    identity = {"NAME": "buildbeat", "EMAIL": "buildbeat@localhost"}
    return {f"GIT_{role}_{key}": value for role in ("AUTHOR", "COMMITTER") for key, value in identity.items()}


class Worktree(Struct):
    #: The main checkout.
    root: Path
    path: Path
    branch: str
    #: The last status, until a Git command or `invalidate_status_cache` clears it.
    _cached_status: WorktreeStatus | None = None
    #: The tree id followed by the parent ids of each queried commit. These are immutable.
    _commit_cache: dict[str, list[str]] = field(default_factory=dict)

    @property
    def ceiling_environment(self) -> dict[str, str]:
        """Variables that stop Git from using the main checkout if the worktree's `.git` file is missing."""
        return {"GIT_CEILING_DIRECTORIES": str(self.path.parent)}

    @property
    def git_dir(self) -> Path:
        return get_git_directory(self.path)

    @property
    def metadata_directory(self) -> Path:
        """The directory for buildbeat's own files, which is removed with the worktree."""
        return self.git_dir / "buildbeat"

    def run_git(self, *args: str, stdin: bytes = b"", env: Mapping[str, str] | None = None) -> str:
        """Run Git without hooks, because `core.hooksPath` can name a directory that a worker can write to."""
        self.invalidate_status_cache()
        return run_git(self.path, *NO_HOOKS, *args, stdin=stdin, env={**self.ceiling_environment, **(env or {})})

    def try_git(self, *args: str) -> str | None:
        """Like `run_git`, but return None after any failure."""
        self.invalidate_status_cache()
        return try_git(self.path, *NO_HOOKS, *args, env=self.ceiling_environment)

    def _list_files(self, *args: str) -> str:
        return run_git(self.path, "ls-files", "-z", *args, env=self.ceiling_environment)

    def read_status(self) -> WorktreeStatus:
        self._cached_status = self._cached_status or read_status(
            self.path, self.ceiling_environment | {"GIT_OPTIONAL_LOCKS": "1"}
        )
        return self._cached_status

    def list_untracked_directories(self) -> list[str]:
        """Return the outermost directories that contain no tracked file and are not ignored themselves."""
        untracked_paths = split_fields(self._list_files("--others", "--exclude-standard", "--directory"))
        return [name for name in untracked_paths if name.endswith("/")]

    def get_branch_tip(self) -> str | None:
        """Return the commit of the Run's branch, regardless of HEAD."""
        return resolve_commit(self.root, f"refs/heads/{self.branch}")

    def get_tree_id(self, commit: str) -> str:
        return self._get_tree_and_parents(commit)[0]

    def is_ancestor(self, ancestor: str, commit: str) -> bool:
        """Return whether `commit` descends from `ancestor`. Cached parents cover the usual case of one new commit."""
        if commit in (ancestor, UNBORN):
            return commit == ancestor
        return ancestor in self._get_tree_and_parents(commit)[1:] or is_ancestor(self.root, ancestor, commit)

    def _get_tree_and_parents(self, commit: str) -> list[str]:
        if commit not in self._commit_cache:
            self._commit_cache[commit] = run_git(self.root, "rev-parse", f"{commit}^{{tree}}", f"{commit}^@").split()
        return self._commit_cache[commit]

    def invalidate_status_cache(self) -> None:
        """Discard the cached status. Call it whenever another process may have changed the worktree."""
        self._cached_status = None

    def stage_all(self) -> str:
        """Stage all files and return the id of the resulting tree."""
        self.run_git("add", "--all")
        return self.run_git("write-tree")

    def list_merge_heads(self) -> list[str]:
        """Return the commits being merged by an uncommitted merge."""
        path = self.git_dir / "MERGE_HEAD"
        return path.read_text().split() if path.exists() else []

    def is_rebasing(self) -> bool:
        return any((self.git_dir / name).is_dir() for name in ("rebase-merge", "rebase-apply"))

    def list_conflicted_paths(self, base: str, tree: str) -> list[str]:
        return split_fields(
            self.run_git("diff-tree", "-r", "-z", "--name-only", "--no-textconv", "-G^<<<<<<< ", base, tree)
        )

    def is_unpublished_module(self, path: str) -> bool:
        module = self.path / path
        return (module / ".git").is_file() and not try_git(module, "branch", "--remotes", "--contains", "HEAD")

    def create_snapshot_commit(self, message: str, status: WorktreeStatus) -> str:
        """Return a new commit of the current files, without modifying the index or the branch."""
        index = shutil.copy2(self.git_dir / "index", self.git_dir / "snapshot-index")
        env = get_fallback_identity() | {"GIT_INDEX_FILE": str(index)}
        query_git(self.path, *NO_HOOKS, "add", "--all", "--ignore-errors", env=self.ceiling_environment | env)
        parents = [] if status.head == UNBORN else ["-p", status.head]
        tree = self.run_git("write-tree", env=env)
        return self.run_git("commit-tree", "--no-gpg-sign", *parents, "-m", message, tree, env=env)

    def create_backup_ref(self, label: str, commit: str) -> str:
        ref = f"refs/buildbeat/{self.path.name}/{label}-{commit[:7]}"
        self.run_git("update-ref", ref, commit)
        return ref

    def attach_head(self, commit: str) -> None:
        """Point the Run's branch at `commit` and HEAD at the branch, without modifying any file."""
        self.run_git("update-ref", f"refs/heads/{self.branch}", commit)
        self.run_git("symbolic-ref", "HEAD", f"refs/heads/{self.branch}")

    def reset_to_commit(self, commit: str) -> None:
        """Reset the tracked files to `commit`. `backup.backup_and_reset` also preserves what this discards."""
        for operation in ("rebase-merge", "rebase-apply", "sequencer"):
            shutil.rmtree(self.git_dir / operation, ignore_errors=True)
        self.attach_head(commit)
        skipped_paths = self._list_skipped_paths()
        self._update_index_flag("--no-skip-worktree", skipped_paths)
        self.run_git("reset", "--quiet", "--hard", "--recurse-submodules")
        self._skip_tracked_paths(skipped_paths)

    def remove_untracked_files(self) -> None:
        """Remove everything untracked that is not ignored."""
        self.run_git("clean", "-ffdq")

    def remove_bytecode(self, paths: Iterable[str]) -> None:
        """Delete the bytecode next to `paths`. Python reuses it if the source has the same size and mtime second."""
        for directory in {(self.path / path).parent for path in paths if path.endswith(".py")}:
            shutil.rmtree(directory / "__pycache__", ignore_errors=True)

    def has_local_commits_only(self, old: str, new: str) -> bool:
        """Return whether every commit in `old..new` was created in this worktree."""
        reflog_entries = (
            line.split(" ", 1) for line in self.run_git("log", "--walk-reflogs", "--format=%H %gs", "HEAD").split("\n")
        )
        local_commits = {entry[0] for entry in reflog_entries if entry[-1].startswith("commit")}
        return set(self.run_git("rev-list", f"{old}..{new}").split()) <= local_commits

    def exclude_paths(self, paths: Iterable[str]) -> None:
        """Exclude `paths` from every commit in this worktree, including a worker's own commits."""
        self.invalidate_status_cache()
        with (self.metadata_directory / "exclude").open("ab") as file:
            file.write(format_ignore_rules(paths))

    def apply_overlay(self, files: Mapping[str, bytes]) -> None:
        """Write `files` over the committed content, without Git reporting them as changes."""
        changed_files = {name: data for name, data in files.items() if _read_optional_file(self.path / name) != data}
        replaced_paths = [name for name in changed_files if (self.path / name).exists()]
        for name, data in changed_files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).unlink(missing_ok=True)
            (self.path / name).write_bytes(data)
        if tracked_paths := self._skip_tracked_paths(replaced_paths):
            with (self.metadata_directory / _OVERLAY_PATHS_FILE).open("ab") as file:
                file.write(os.fsencode("".join(f"{path}\0" for path in tracked_paths)))

    def remove_overlay(self) -> None:
        """Restore the tracked files that an overlay replaced. Git refuses to merge or rebase over them."""
        if overlay_paths := self._read_metadata_entries(_OVERLAY_PATHS_FILE):
            tracked_paths = split_fields(self._list_files("--", *overlay_paths))
            self._update_index_flag("--no-skip-worktree", tracked_paths)
            self.run_git("checkout-index", "--force", "--index", "--", *tracked_paths)
            self._skip_tracked_paths(tracked_paths)
            (self.metadata_directory / _OVERLAY_PATHS_FILE).unlink()

    def _skip_tracked_paths(self, paths: Collection[str]) -> list[str]:
        """Set the skip-worktree flag on the tracked files among `paths`, and return those files."""
        tracked_paths = split_fields(self._list_files("--", *paths)) if paths else []
        self._update_index_flag("--skip-worktree", tracked_paths)
        return tracked_paths

    def set_skip_worktree(self, overlay_paths: Collection[str], initially_dirty_paths: Collection[str]) -> None:
        """Hide changes to `overlay_paths` permanently, and to `initially_dirty_paths` until their content changes."""
        digests = dict.fromkeys(overlay_paths, "") | {
            path: self._compute_digest(path) for path in initially_dirty_paths
        }
        entries = "".join(f"{digest} {path}\0" for path, digest in digests.items())
        (self.metadata_directory / _EXPECTED_SKIPS_FILE).write_bytes(os.fsencode(entries))
        existing_overlays = (path for path in overlay_paths if os.path.lexists(self.path / path))
        self._skip_tracked_paths([*initially_dirty_paths, *existing_overlays])

    def clear_unexpected_skip_flags(self) -> None:
        """Clear the flags that `set_skip_worktree` did not set, so that no check runs on edits hidden from Git."""
        paths = self.list_unexpected_skip_flags()
        self._update_index_flag("--no-skip-worktree", paths)
        self._update_index_flag("--no-assume-unchanged", paths)

    def list_unexpected_skip_flags(self) -> list[str]:
        """Return the files whose skip-worktree or assume-unchanged flag may hide an edit."""
        entries = (entry.split(" ", 1) for entry in self._read_metadata_entries(_EXPECTED_SKIPS_FILE))
        expected_paths = {path for digest, path in entries if digest in ("", self._compute_digest(path))}
        return [path for path in self._list_skipped_paths() if path not in expected_paths]

    def _compute_digest(self, path: str) -> str:
        return compute_digest(_read_optional_file(self.path / path) or b"")

    def _read_metadata_entries(self, name: str) -> list[str]:
        return split_fields(os.fsdecode(_read_optional_file(self.metadata_directory / name) or b""))

    def _list_skipped_paths(self) -> list[str]:
        return re.findall(r"(?:^|\0)[Sa-z] ([^\0]+)", self._list_files("-v"))

    def _update_index_flag(self, option: str, paths: list[str]) -> None:
        if paths:
            self.run_git("update-index", option, "-z", "--stdin", stdin=os.fsencode("\0".join(paths) + "\0"))


def get_git_directory(worktree: Path) -> Path:
    return worktree / os.fsdecode((worktree / ".git").read_bytes()).removeprefix("gitdir: ").rstrip("\n")


def format_ignore_rules(paths: Iterable[str]) -> bytes:
    literals = (re.sub(r"([\\*?\[ ])", r"\\\1", path).replace("\n", "?") for path in paths)
    return os.fsencode("".join(f"/{literal}\n" for literal in literals))


def _read_optional_file(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None

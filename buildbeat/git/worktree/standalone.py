"""A checkout that Git has no record of as a worktree.

buildbeat updates its files through the main repository and a private index. Its `.git` is a disposable repository for
the commands that run there: it shares only objects with the main repository, and buildbeat never reads it. A command
therefore cannot change the user's refs, stash, hooks or config, or make buildbeat run a filter or a hook.
"""

import os
import re
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from buildbeat.git.command import run_git, split_fields
from buildbeat.git.config_file import format_push_block, format_settings, quote_value
from buildbeat.git.worktree.crypt import copy_crypt_keys
from buildbeat.git.worktree.worktree import format_ignore_rules

_OVERRIDES = (
    *("core.sparseCheckout=false", "core.splitIndex=false", "core.untrackedCache=false", "core.ignoreStat=false"),
    *("core.trustctime=true", "core.checkStat=default", "core.hooksPath=/dev/null", "submodule.recurse=false"),
)
#: The repository's own settings that a command needs to fetch, filter files and commit.
_COPIED_KEY = re.compile(
    r"(remote|url|http|credential|protocol|submodule|filter|diff|lfs|user)\..+|core\.(autocrlf|eol|sshcommand)"
)
SUBMODULE_STORE = ".git/modules"


class StandaloneCheckout(Struct, frozen=True):
    #: The main checkout.
    root: Path
    path: Path
    index: Path

    def switch_files(self, tree: str) -> None:
        """Make the tracked files equal to `tree`, which may be a commit. Untracked files stay."""
        self._run_git("read-tree", "--reset", "-u", tree)

    def list_tracked_paths(self) -> list[str]:
        return split_fields(self._run_git("ls-files", "-z"))

    def list_submodules(self) -> list[str]:
        if not (self.path / ".gitmodules").is_file():
            return []
        entries = split_fields(self._run_git("ls-files", "-z", "--stage"))
        return [entry.partition("\t")[2] for entry in entries if entry.startswith("160000")]

    def list_untracked_paths(self) -> list[str]:
        """Return the outermost untracked files and directories, ignored and empty ones included."""
        return [path.rstrip("/") for path in split_fields(self._run_git("ls-files", "-z", "--others", "--directory"))]

    def list_untracked_files(self, *, with_ignored: bool) -> list[str]:
        """Return every untracked file. A nested repository is one entry, which ends with a slash."""
        exclusions = () if with_ignored else ("--exclude-standard", "--exclude=__pycache__")
        return split_fields(self._run_git("ls-files", "-z", "--others", *exclusions))

    def list_modified_paths(self) -> dict[str, str]:
        """Return each tracked file that differs from the index, with the status D, M or T."""
        options = ("-z", "--name-status", "--no-renames", "--no-ext-diff", "--ignore-submodules=all")
        entries = split_fields(self._run_git("diff", *options))
        return dict(zip(entries[1::2], entries[::2], strict=True))

    def write_git_directory(
        self, common_directory: Path, commit: str, branches: Sequence[str], ignored_paths: Sequence[str] = ()
    ) -> None:
        """Create `.git` as a clone has it: HEAD detached at `commit`, with tags, remote branches and `branches`."""
        directory = self.path / ".git"
        for name in ("objects/info", "refs/heads", "refs/tags", "hooks", "info"):
            (directory / name).mkdir(parents=True)
        patterns = ("refs/tags", "refs/remotes", *(f"refs/heads/{branch}" for branch in branches))
        refs = run_git(self.root, "for-each-ref", "--format=%(objectname) %(refname)", *patterns)
        contents = {
            "HEAD": f"{commit}\n",
            "objects/info/alternates": f"{common_directory / 'objects'}\n",
            "packed-refs": refs and f"{refs}\n",
            "config": self._format_config(common_directory, commit),
        }
        for name, text in contents.items():
            (directory / name).write_bytes(os.fsencode(text))
        (directory / "info/exclude").write_bytes(format_ignore_rules(ignored_paths))
        if (common_directory / "shallow").exists():
            shutil.copyfile(common_directory / "shallow", directory / "shallow")
        copy_crypt_keys(self.root, directory)
        shutil.copy2(self.index, directory / "index")

    def copy_commit(self, commit: str, tree: str) -> str:
        """Return the id of a commit that has the parents, author and message of `commit`, and the files of `tree`."""
        _, _, remainder = run_git(self.root, "cat-file", "commit", commit).partition("\n")
        content = os.fsencode(f"tree {tree}\n{remainder}\n")
        return run_git(self.root, "hash-object", "-w", "-t", "commit", "--literally", "--stdin", stdin=content)

    def hide_modifications(self, paths: Sequence[str]) -> None:
        """Keep the checkout's own `git status` and `git diff` from reporting those of `paths` that are tracked."""
        if tracked_paths := split_fields(self._run_git("ls-files", "-z", "--", *paths)) if paths else []:
            self._run_git("update-index", "--skip-worktree", "--", *tracked_paths, index=self.path / ".git/index")

    def postdate_index(self) -> None:
        """Keep `git status` from reading every file, as it does for files written in the same second as the index."""
        timestamp = time.time() + 2
        os.utime(self.path / ".git/index", (timestamp, timestamp))

    def _format_config(self, common_directory: Path, commit: str) -> str:
        listing = run_git(self.root, "config", "--local", "--includes", "--list", "-z")
        entries = (entry.partition("\n") for entry in split_fields(listing))
        settings = [
            (key, value if newline else "true") for key, newline, value in entries if _COPIED_KEY.fullmatch(key)
        ]
        lines = ["[lfs]", f"storage = {quote_value(str(common_directory / 'lfs'))}"]
        if len(commit) == 64:
            lines += ["[core]", "repositoryFormatVersion = 1", "[extensions]", "objectFormat = sha256"]
        return "\n".join([*lines, os.fsdecode(format_settings(settings)), *format_push_block(settings), ""])

    def _run_git(self, *args: str, index: Path | None = None) -> str:
        index = index or self.index
        env = {"GIT_DIR": str(self.root / ".git"), "GIT_WORK_TREE": str(self.path), "GIT_INDEX_FILE": str(index)}
        return run_git(self.path, *(argument for setting in _OVERRIDES for argument in ("-c", setting)), *args, env=env)

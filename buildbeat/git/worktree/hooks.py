"""Runs Git hooks in a linked worktree with the environment that they have in a main checkout."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

#: Options for Git commands that must not run, or be stopped by, a hook.
NO_HOOKS = ("-c", f"core.hooksPath={os.devnull}")

#: In a linked worktree Git exports absolute paths, so a hook's `git init` in another directory would act on them.
_WRAPPER = """\
#!/bin/sh
unset GIT_DIR GIT_WORK_TREE
if [ "$GIT_INDEX_FILE" -ef {index} ]; then unset GIT_INDEX_FILE; fi
[ -x {hook} ] || exit 0
exec {hook} "$@"
"""


def write_hook_wrappers(output_directory: Path, hook_directories: Sequence[Path], index_path: Path) -> None:
    """Write a wrapper for each hook in `hook_directories`. A later directory overrides an earlier one."""
    for directory in hook_directories:
        for hook in directory.glob("*"):
            if not hook.suffix and hook.is_file() and os.access(hook, os.X_OK):
                script = _WRAPPER.format(hook=shlex.quote(str(hook)), index=shlex.quote(str(index_path)))
                (output_directory / hook.name).write_bytes(os.fsencode(script))
                (output_directory / hook.name).chmod(0o755)

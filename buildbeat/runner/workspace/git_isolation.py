"""Keeps an attempt's commands away from the user's stash, hooks, Git config and branches."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

import anyio
from anyio.to_thread import run_sync

from buildbeat.execution.local.sandbox import GitDirectories
from buildbeat.git.worktree.private_common import PRIVATE_DIRECTORY, use_private_directory
from buildbeat.runner.attempt.context import AttemptContext
from buildbeat.runner.workspace.user_files import record_command_end


@asynccontextmanager
async def isolate_git_state(context: AttemptContext, *, is_setup: bool = False) -> AsyncIterator[None]:
    """Build and run a command for the Run's worktree inside this context: the sandbox mounts the private directory."""
    if context.slot:  # a verification checkout has a Git directory of its own
        yield
        return
    stack = ExitStack()
    previous_directories = context.resources.git_directories
    git_directory = context.worktree.git_dir.resolve()
    try:
        hooks = await run_sync(stack.enter_context, use_private_directory(context.worktree, is_setup=is_setup))
        context.resources.git_directories = GitDirectories(git_directory, git_directory / PRIVATE_DIRECTORY, hooks)
        yield
    finally:
        context.resources.git_directories = previous_directories
        with anyio.CancelScope(shield=True):
            await run_sync(stack.close)
        record_command_end(context.session.directory)

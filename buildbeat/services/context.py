"""The request context that every service function takes as its first argument."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct, field
from msgspec.structs import replace

from buildbeat.common.errors import BadInput
from buildbeat.git.repository import find_root
from buildbeat.store.layout import Repo

if TYPE_CHECKING:
    from buildbeat.execution.executor import Executor
    from buildbeat.kernel.run.state import RunState
    from buildbeat.runner.hooks import Interruption


class RequestListener:
    """Receives what a service reports before it returns. This base class discards everything.

    A method may be called from a worker thread.
    """

    def on_warning(self, message: str) -> None:
        """The request continues despite the problem in `message`."""

    def on_progress(self, message: str) -> None:
        """`message` describes a choice that was made, or slow work outside a step."""

    def on_repository_changed(self, context: RequestContext) -> None:
        """A config file redirected the request to the repository of `context`."""

    def on_run_started(self, context: RequestContext, run_id: str) -> None:
        """The ledger of `run_id` exists, and this process starts to execute its steps."""

    def on_run_stopped(self, run_id: str) -> None:
        """This process has stopped executing the steps of `run_id`."""


class RequestContext(Struct, frozen=True, kw_only=True):
    """Holds no open resource, so it needs no cleanup."""

    repository: Repo
    #: The directory that the request was made from, which defines `HEAD`.
    working_directory: Path
    #: The name to record for decisions. None selects Git's `user.name`.
    user: str | None = None
    #: Replaces the channels of `.buildbeat/notify.yaml`.
    notifier: Callable[[Repo, str, RunState], Awaitable[None]] | None = None
    #: Runs the attempts of a Run. None selects the local executor.
    executor: Executor | None = None
    listener: RequestListener = field(default_factory=RequestListener)
    #: Set by `run_with_signal_handling`, so that a cancelled Run records which signal interrupted it.
    interruption: Interruption | None = None


def create_context(directory: Path, *, user: str | None = None) -> RequestContext:
    """Raise BadInput if `directory` is not inside a Git repository."""
    return RequestContext(repository=Repo(find_root(directory)), working_directory=directory.resolve(), user=user)


def find_config_repository(config_path: Path) -> Path | None:
    """Return a directory of the repository that the config file applies to, or None if it cannot be determined."""
    from buildbeat.config.run import load_config

    root = None
    for directory in (config_path.absolute().parent, Path()):
        with suppress(BadInput):
            root = find_root(directory)
            break
    # An invalid config is reported by the services that load it. Other services still work.
    with suppress(BadInput):
        return load_config(root or Path(), config_path).repo
    return root


def switch_repository(context: RequestContext, root: Path) -> RequestContext:
    """Return `context` for the repository at `root`, and report a change to the listener."""
    if root == context.repository.root:
        return context
    context = replace(context, repository=Repo(root))
    context.listener.on_repository_changed(context)
    return context

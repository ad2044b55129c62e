"""Sends notifications to the configured channels. The submodules are imported only if a channel is configured."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from buildbeat.common.errors import Hint
    from buildbeat.config.model import NotificationKind
    from buildbeat.kernel.run.state import RunState
    from buildbeat.notify.config import Channel
    from buildbeat.store.layout import Repo


class ChannelStatus(Struct, frozen=True):
    id: str
    type: str
    events: tuple[str, ...]
    #: The reason why this channel cannot send in the current environment.
    problem: str | None


def create_notifier(repo: Repo) -> Callable[[Repo, NotificationKind, RunState], Awaitable[None]] | None:
    """Return the callback for `RunHooks.notify`, or None if `repo` has no channels."""
    channels = _load_configured_channels(repo)
    if not channels:
        return None

    async def notify_run_event(repo: Repo, kind: NotificationKind, state: RunState) -> None:
        from buildbeat.notify.dispatch import dispatch_message
        from buildbeat.notify.message import create_run_message

        await dispatch_message(channels, create_run_message(repo, kind, state), repo.get_run_directory(state.id))

    return notify_run_event


async def send_notification(
    repo: Repo, title: str, reasons: tuple[str, ...] = (), hints: tuple[Hint, ...] = ()
) -> list[str]:
    """Send a HUMAN_REQUESTED notification that has no Run. Return a line for each channel that failed."""
    channels = _load_configured_channels(repo)
    if not channels:
        return []
    from buildbeat.notify.dispatch import dispatch_message
    from buildbeat.notify.message import create_message

    return await dispatch_message(
        channels, create_message(repo, "HUMAN_REQUESTED", title, reasons, hints), repo.runtime
    )


def list_channels(repo: Repo) -> list[ChannelStatus]:
    channels = _load_configured_channels(repo)
    if not channels:
        return []
    from buildbeat.notify.transport import get_blocking_reason

    return [
        ChannelStatus(channel.id, channel.type, channel.events, get_blocking_reason(channel)) for channel in channels
    ]


def list_environment_variables(repo: Repo) -> list[str]:
    """Return the names of the environment variables that `send_notification` reads."""
    return list(
        dict.fromkeys(
            channel.url_env for channel in _load_configured_channels(repo) if "HUMAN_REQUESTED" in channel.events
        )
    )


def _load_configured_channels(repo: Repo) -> tuple[Channel, ...]:
    path = repo.root / ".buildbeat/notify.yaml"
    if not path.exists():
        return ()
    from buildbeat.notify.config import load_channels

    return load_channels(path)

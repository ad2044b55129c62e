"""Sends a message to all subscribed channels concurrently, with a timeout, and logs each outcome."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import anyio

from buildbeat.common.files import append_lines
from buildbeat.common.text import strip_control_sequences
from buildbeat.notify.config import Channel
from buildbeat.notify.message import Message
from buildbeat.notify.transport import SendFailed, get_blocking_reason, send_message
from buildbeat.store.ledger.chain import get_current_timestamp

TIMEOUT_SECONDS = 10.0
RETRY_DELAYS = (0.5, 1.5)

_SendStatus = Literal["SENT", "SKIPPED", "FAILED", "CANCELLED"]


async def dispatch_message(channels: Iterable[Channel], message: Message, directory: Path) -> list[str]:
    """Send `message` and append the outcomes to `directory`/notify.log. Return the lines for unsent messages.

    A channel's failure is never raised.
    """
    failures: list[str] = []

    async def send_and_log(channel: Channel) -> None:
        status: _SendStatus = "CANCELLED"
        detail = None
        try:
            status, detail = await _try_send(channel, message)
        finally:
            line = strip_control_sequences(" ".join(filter(None, (channel.id, status, detail))))
            with suppress(OSError):
                append_lines(directory / "notify.log", f"{get_current_timestamp()} {message.kind} {line}\n".encode())
        if status != "SENT":
            failures.append(line)

    async with anyio.create_task_group() as group:
        for channel in channels:
            if message.kind in channel.events:
                group.start_soon(send_and_log, channel)
    return sorted(failures)


async def _try_send(channel: Channel, message: Message) -> tuple[_SendStatus, str | None]:
    """Return the status and, unless `message` was sent, the reason."""
    try:
        if reason := get_blocking_reason(channel):
            return "SKIPPED", reason
        with anyio.fail_after(TIMEOUT_SECONDS):
            await _send_with_retries(channel, message)
    except SendFailed as error:
        return "FAILED", str(error)
    except TimeoutError:
        return "FAILED", f"timed out after {TIMEOUT_SECONDS:g} s"
    except Exception as error:
        return "FAILED", type(error).__name__  # the error's text may contain the URL
    return "SENT", None


async def _send_with_retries(channel: Channel, message: Message) -> None:
    for delay in RETRY_DELAYS:
        try:
            return await send_message(channel, message)
        except SendFailed as error:
            if not error.is_transient:
                raise
        await anyio.sleep(delay)
    return await send_message(channel, message)

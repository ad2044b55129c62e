"""One send attempt on one channel. A library's error text may contain the URL, so it is never propagated."""

import os
from contextlib import suppress
from importlib.util import find_spec

import httpx
import msgspec
from anyio.to_thread import run_sync

from buildbeat.notify.config import Channel
from buildbeat.notify.message import Message

MAX_RESPONSE_BYTES = 64 * 1024


class SendFailed(Exception):
    def __init__(self, reason: str, *, is_transient: bool = False) -> None:
        super().__init__(reason)
        #: Whether a retry may succeed.
        self.is_transient = is_transient


class _DingTalkResponse(msgspec.Struct):
    errcode: int


def get_blocking_reason(channel: Channel) -> str | None:
    """Return the reason why `channel` cannot send, or None."""
    url = _get_url(channel)
    if not url:
        return f"{channel.url_env} is not set"
    if channel.type != "apprise":
        return None if _is_http_url(url) else f"{channel.url_env} does not contain an http or https URL"
    if not find_spec("apprise"):
        return "Apprise is not installed; install buildbeat with its `notify` extra"
    from apprise import Apprise

    return None if Apprise().add(url) else f"{channel.url_env} does not contain a URL that Apprise supports"


async def send_message(channel: Channel, message: Message) -> None:
    url = _get_url(channel)
    if channel.type == "webhook":
        await _send_json(url, {**msgspec.to_builtins(message), "text": message.text})
    elif channel.type == "dingtalk":
        text = message.text if channel.keyword in message.text else f"{channel.keyword}\n{message.text}"
        _check_dingtalk_response(await _send_json(url, {"msgtype": "text", "text": {"content": text}}, read_body=True))
    elif not await run_sync(_send_with_apprise, url, message, abandon_on_cancel=True):
        raise SendFailed("Apprise could not deliver the message", is_transient=True)


def _get_url(channel: Channel) -> str:
    return os.environ.get(channel.url_env, "").strip()


def _is_http_url(url: str) -> bool:
    with suppress(httpx.InvalidURL, ValueError):
        parsed_url = httpx.URL(url)
        return parsed_url.scheme in ("http", "https") and bool(parsed_url.host)
    return False


async def _send_json(url: str, body: object, *, read_body: bool = False) -> bytes:
    try:
        async with httpx.AsyncClient(timeout=None) as client, client.stream("POST", url, json=body) as response:
            if not response.is_success:
                code = response.status_code
                raise SendFailed(f"HTTP {code}", is_transient=code >= 500 or code in (408, 429))
            response_body = b""
            if read_body:
                async for chunk in response.aiter_bytes():
                    response_body = (response_body + chunk)[:MAX_RESPONSE_BYTES]
            return response_body
    except httpx.TransportError as error:
        raise SendFailed(type(error).__name__, is_transient=True) from None


def _check_dingtalk_response(response_body: bytes) -> None:
    """Raise SendFailed if `response_body` has an error code. DingTalk reports errors with HTTP status 200."""
    try:
        code = msgspec.json.decode(response_body, type=_DingTalkResponse).errcode
    except msgspec.DecodeError:
        raise SendFailed("invalid DingTalk response") from None
    if code:
        raise SendFailed(f"DingTalk errcode {code}", is_transient=code == -1)


def _send_with_apprise(url: str, message: Message) -> bool:
    from apprise import Apprise, NotifyFormat

    return bool(Apprise(url).notify(message.body, message.title, body_format=NotifyFormat.TEXT))

"""The keys of `.buildbeat/notify.yaml`."""

import re
from pathlib import Path
from typing import Annotated, Literal, get_args

from msgspec import Meta

from buildbeat.common.errors import BadInput
from buildbeat.common.record import Record
from buildbeat.config.model import NotificationKind, Text
from buildbeat.config.yaml.document import ValidationErrors, load_document


class Channel(Record, frozen=True):
    id: Text
    type: Literal["webhook", "dingtalk", "apprise"]
    url_env: str
    events: Annotated[tuple[NotificationKind, ...], Meta(min_length=1)] = get_args(NotificationKind)
    keyword: str = "BuildBeat"


class NotifySettings(Record, frozen=True):
    kind: Literal["notify"]
    version: Literal[1]
    channels: Annotated[tuple[Channel, ...], Meta(min_length=1)]


def load_channels(path: Path) -> tuple[Channel, ...]:
    try:
        return load_document(path, NotifySettings, _iter_errors).channels
    except BadInput as error:  # the message quotes the invalid value, which may be a secret URL
        raise BadInput(re.sub(r"://\S*[^\s'\"]", "://…", str(error)), *error.hints) from None


def _iter_errors(settings: NotifySettings) -> ValidationErrors:
    for index, channel in enumerate(settings.channels):
        # A pattern on the type would quote the value, which is likely to be the secret URL itself.
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", channel.url_env):
            yield ("channels", index, "urlEnv"), "must be the name of the environment variable that contains the URL"

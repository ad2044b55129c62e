"""The `commit:` key: the message and trailers of the commits that buildbeat creates."""

import re
from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta

from buildbeat.common.record import Record
from buildbeat.config.yaml.conversion import Key, format_suggestion

PLACEHOLDER = r"\{(\w+)\}"
_PLACEHOLDER_NAMES = ("subject", "title", "work", "run", "step")

Message = Annotated[str, Meta(pattern=r"\S", description="text that is not blank")]
Trailer = Annotated[str, Meta(pattern=r"^[\w-]+: \S.*\Z", description="a trailer such as `Refs: PROJ-1`")]


class CommitSettings(Record, frozen=True):
    sign_off: bool = False
    trailers: tuple[Trailer, ...] = ()
    message: Message = "{subject}\n\nWork: {work}\nRun: {run}\nStep: {step}"

    def iter_errors(self) -> Iterator[tuple[Key, str]]:
        for name in re.findall(PLACEHOLDER, self.message):
            if name not in _PLACEHOLDER_NAMES:
                yield (
                    ("commit", "message"),
                    f"{{{name}}} is not a placeholder; {format_suggestion(name, _PLACEHOLDER_NAMES)}",
                )

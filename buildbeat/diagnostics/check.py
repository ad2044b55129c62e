"""One entry of the `doctor` report."""

from typing import Literal

from msgspec import Struct

from buildbeat.common.errors import BuildbeatError, Hint

#: `fail` means that `start` would be refused, or that its Run could not reach the final decision.
Level = Literal["ok", "warn", "fail"]


class Diagnostic(Struct, frozen=True):
    topic: str
    level: Level
    text: str
    hints: tuple[Hint, ...] = ()


def convert_error(topic: str, error: BuildbeatError) -> Diagnostic:
    return Diagnostic(topic, "fail", str(error), error.hints)

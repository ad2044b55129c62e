"""Styled lines of text, independent of the renderer. Text is never interpreted as markup."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

Style = Literal["", "bold", "dim", "red", "green", "yellow", "cyan"]


class Span(Struct, frozen=True):
    text: str
    style: Style = ""


Line = str | Sequence[str | Span]


def split_spans(line: Line) -> list[Span]:
    parts = [line] if isinstance(line, str) else line
    return [Span(part) if isinstance(part, str) else part for part in parts]


def make_bold(text: str) -> Span:
    return Span(text, "bold")


def make_dim(text: str) -> Span:
    return Span(text, "dim")

"""Shortens output to the terminal's size, so that its first line stays visible. Piped output is never shortened."""

import os
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import TextIO

from msgspec import Struct

from buildbeat.cli.output import is_terminal, render_hints
from buildbeat.cli.rendering.table import measure_width
from buildbeat.common.errors import BuildbeatError, Hint, Refused
from buildbeat.common.styled_text import Line, Span, make_dim, split_spans
from buildbeat.common.text import strip_control_sequences

#: A smaller terminal gets the layout of this size.
_MIN_COLUMNS = 80
_MIN_ROWS = 24
#: The rows that remain free for the shell prompt.
_PROMPT_ROWS = 2
_OPTIONAL_COMMANDS = (("git", "diff"), ("buildbeat", "revise"))
_ERROR_STAGES = (("commands", 3), ("message", 8), ("commands", 1), ("message", 2))

#: Each stage reduces the sections of one kind, as far as needed but not below the given item count.
Stages = Sequence[tuple[str, int]]


class Section(Struct, frozen=True):
    kind: str
    item_count: int
    #: Takes the number of items to show, and the column count to truncate to (None for no truncation).
    render: Callable[[int, int | None], Sequence[Line]]


def get_terminal_size(stream: TextIO) -> os.terminal_size | None:
    """Return the size that output to `stream` must fit, or None if `stream` is not a terminal."""
    if not is_terminal(stream):
        return None
    size = shutil.get_terminal_size()
    if stream is not sys.stdout:
        with suppress(OSError):
            size = os.get_terminal_size(stream.fileno())
    return os.terminal_size((max(size.columns, _MIN_COLUMNS), max(size.lines, _MIN_ROWS)))


def create_section(kind: str, lines: Sequence[Line], *, label: str | None = None, rows_per_line: int = 1) -> Section:
    """Return a section with one item per line. A `label` goes into a column to the left of the first line."""

    def render_lines(count: int, columns: int | None) -> list[Line]:
        rendered_lines: list[Line] = []
        for index, line in enumerate(lines[:count]):
            spans = split_spans(line if label is None else add_label("" if index else label, line))
            suffix = f" (+{len(lines) - count} more)" if index + 1 == count < len(lines) else ""
            if columns:
                spans = _truncate_spans(spans, columns * rows_per_line - len(suffix) - 1)
            rendered_lines.append([*spans, make_dim(suffix)])
        return rendered_lines

    return Section(kind, len(lines), render_lines)


def create_block(kind: str, lines: Sequence[Line]) -> Section:
    """Return a section whose `lines` are shown together, untruncated, or not at all."""
    return Section(kind, 1, lambda count, _: lines if count else [])


def create_hint_sections(hints: Iterable[Hint]) -> list[Section]:
    """Return one section for each run of hints with the same subcommand. A command is never truncated."""

    def create_group(kind: str, group: list[Hint]) -> Section:
        return Section(kind, len(group), lambda count, _: render_hints(group[:count]))

    return [
        create_group("optional commands" if prefix in _OPTIONAL_COMMANDS else "commands", list(group))
        for prefix, group in groupby(hints, key=lambda hint: hint.argv[:2])
    ]


def add_label(label: str, line: Line) -> Line:
    return [make_dim(f"  {label:9}  "), *split_spans(line)]


def render_sections(
    sections: Sequence[Section], stages: Stages, size: os.terminal_size | None, footer: str
) -> list[Line]:
    """Return all lines of `sections` if they fit `size`. Otherwise apply `stages` in order, and append `footer`."""
    lines = [line for section in sections for line in section.render(section.item_count, None)]
    if size is None or _count_rows(lines, size.columns) <= size.lines - _PROMPT_ROWS:
        return lines
    counts = [min(section.item_count, size.lines) for section in sections]
    blocks = [section.render(count, size.columns) for section, count in zip(sections, counts, strict=True)]
    footer_line = [make_dim(footer)]
    row_limit = size.lines - _PROMPT_ROWS - _count_rows([footer_line], size.columns)
    row_counts = [_count_rows(block, size.columns) for block in blocks]
    for kind, minimum in stages:
        for index, section in enumerate(sections):
            while section.kind == kind and counts[index] > minimum and sum(row_counts) > row_limit:
                counts[index] -= 1
                blocks[index] = section.render(counts[index], size.columns)
                row_counts[index] = _count_rows(blocks[index], size.columns)
    return [*(line for block in blocks for line in block), footer_line]


def render_error(error: BuildbeatError) -> list[Line]:
    """Return the message and the hints of `error`. A refusal is shortened to fit the terminal."""
    first_line, *detail_lines = str(error).split("\n")
    sections = [
        create_section("heading", [[Span("error: ", "red"), first_line]], rows_per_line=4),
        create_section("message", detail_lines, rows_per_line=2),
        *create_hint_sections(error.hints),
    ]
    size = get_terminal_size(sys.stderr) if isinstance(error, Refused) else None
    return render_sections(sections, _ERROR_STAGES, size, "Shortened. To read all of it, append: 2>&1 | less")


def _count_rows(lines: Iterable[Line], columns: int) -> int:
    texts = (strip_control_sequences("".join(span.text for span in split_spans(line))) for line in lines)
    widths = (measure_width(row.expandtabs()) for text in texts for row in text.split("\n"))
    return sum(max(1, -(-width // columns)) for width in widths)


def _truncate_spans(spans: list[Span], max_width: int) -> list[Span]:
    if sum(measure_width(span.text) for span in spans) <= max_width:
        return spans
    truncated_spans = []
    remaining_width = max_width - 1
    for span in spans:
        text = span.text[:remaining_width]
        while measure_width(text) > remaining_width:
            text = text[:-1]
        truncated_spans.append(Span(text, span.style))
        remaining_width -= measure_width(text)
        if text != span.text:
            break
    return [*truncated_spans, make_dim("…")]

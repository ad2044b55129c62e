"""Renders rows of cells as aligned lines."""

from collections.abc import Iterable, Sequence

from buildbeat.common.styled_text import Line, Span, make_dim, split_spans
from buildbeat.common.text import strip_control_sequences

Rows = Iterable[Sequence[str | Span]]


def render_table(header: Sequence[str], rows: Rows, indent: str = "") -> list[Line]:
    return align_rows([[*map(make_dim, header)], *rows], indent)


def align_rows(rows: Rows, indent: str = "") -> list[Line]:
    cells = [[Span(strip_control_sequences(cell.text), cell.style) for cell in split_spans(row)] for row in rows]
    padded_columns = list(zip(*cells, strict=True))[:-1]
    widths = [max(measure_width(cell.text) for cell in column) + 2 for column in padded_columns]
    return [[indent, *_pad_row(row, widths)] for row in cells]


def measure_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _pad_row(row: list[Span], widths: list[int]) -> list[str | Span]:
    """Trailing empty cells are omitted, so that no line ends in spaces."""
    last_index = max((index for index, cell in enumerate(row) if cell.text), default=0)
    parts: list[str | Span] = []
    for cell, width in zip(row[:last_index], widths, strict=False):
        parts += [cell, " " * (width - measure_width(cell.text))]
    return [*parts, row[last_index]]

"""Locates the status cell of one card in a Markdown table, without parsing the whole backlog."""

import re
from collections.abc import Iterator

#: The header names of each column, in order of preference.
ID_HEADERS = ("id", "story id", "card id", "key", "story", "card", "编号", "編號", "故事")
STATUS_HEADERS = ("status", "state", "状态", "狀態")

_DELIMITER_ROW = re.compile(r"\s*\|?(\s*:?-+:?\s*\|)+(\s*:?-+:?)?\s*\Z")
_CELL = re.compile(r"(?:\\\||[^|])+|(?<=\|)(?=\|)")
_CODE_SPAN = re.compile(r"`[^`]*`")
#: A code fence or an HTML comment, whose tables are only examples.
_IGNORED_BLOCK = re.compile(r"^[ \t]*(?:(`{3,}|~{3,})[^`\n]*\n.*?^[ \t]*\1|<!--.*?-->)", re.MULTILINE | re.DOTALL)


def find_status_cell(text: str, card_id: str) -> slice | None:
    """Return the range of `text` between the pipes of the status cell. Return None unless one row has `card_id`."""
    id_pattern = re.compile(rf"[*_`\[]*{re.escape(card_id)}[*_`]*(\].*)?")
    cells = [status for id_cell, status in _iter_rows(text) if id_pattern.fullmatch(text[id_cell].strip())]
    return cells[0] if len(cells) == 1 else None


def _iter_rows(text: str) -> Iterator[tuple[slice, slice]]:
    """Yield the ranges of the ID cell and the status cell of each row."""
    lines = _IGNORED_BLOCK.sub(lambda block: " " * len(block[0]), text).split("\n")
    headers: list[str] = []
    offset = 0
    for line, next_line in zip(lines, [*lines[1:], ""], strict=True):
        cells = _split_row(line, offset)
        if _DELIMITER_ROW.match(next_line) and "|" in line:
            headers = [" ".join(re.findall(r"[^\W_]+", text[cell].lower())) for cell in cells]
        elif "|" in line:
            if len(cells) > len(headers):  # a code span contains a pipe
                cells = _split_row(_CODE_SPAN.sub(lambda span: "x" * len(span[0]), line), offset)
            row = dict(zip(headers, cells, strict=False))
            id_cell = next((row[name] for name in ID_HEADERS if name in row), None)
            status_cell = next((row[name] for name in STATUS_HEADERS if name in row), None)
            if id_cell and status_cell:
                yield id_cell, status_cell
        offset += len(line) + 1


def _split_row(line: str, offset: int) -> list[slice]:
    start = len(line) - len(line.lstrip("\ufeff \t"))
    matches = _CELL.finditer(line, start, len(line.rstrip()))
    return [slice(offset + match.start(), offset + match.end()) for match in matches]

"""Parses the backlog's Markdown tables.

Markdown libraries report no position for a cell, which an edit needs, and take seconds to parse a large backlog.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from buildbeat.backlog.dependencies import DEPENDENCY_TAG, find_unparsed_tag, parse_dependency_cell
from buildbeat.backlog.model import Card, Problem, find_card_problems
from buildbeat.common.card_table import ID_HEADERS, STATUS_HEADERS
from buildbeat.common.text import truncate_line

CARD_ID_PATTERN = r"[A-Za-z][A-Za-z0-9]{0,19}(?:[-.][A-Za-z0-9]{1,20}){1,4}"

#: The accepted headers of each field, in order of preference.
_FIELD_HEADERS = {
    "id": ID_HEADERS,
    "status": STATUS_HEADERS,
    "title": ("title", "description", "summary", "name", "story", "标题", "描述"),
    "dependencies": (
        *("depends on", "dependson", "depends", "dependencies", "deps", "依赖"),
        *("dependency", "depends upon", "blocked by", "prerequisites", "依賴"),
    ),
    "tags": ("tags", "labels"),
    "paths": ("paths",),
}
_UNESCAPED_PIPE = re.compile(r"(?<!\\)\|")
_DELIMITER_ROW = re.compile(r"\s*\|?(\s*:?-+:?\s*\|)+(\s*:?-+:?)?\s*\Z")
_HEADING = re.compile(r"\s{0,3}(#{1,6})\s+(.*)")
_ID_CELL = re.compile(
    rf"[*_`]*(?:\[[*_`]*(?P<linked_id>{CARD_ID_PATTERN})[*_`]*\](?:\(\s*(?P<link><[^>]*>|\S*)[^)]*\)|\[[^\]]*\])?"
    rf"|(?P<plain_id>{CARD_ID_PATTERN}))[*_`]*\Z"
)
_CODE_SPAN = re.compile(r"(?<!`)(`+)(?!`).*?(?<!`)\1(?!`)")
_BUILTIN_TAG = re.compile(
    rf"{DEPENDENCY_TAG}"
    r"|`?(?<![\w-])(?P<tag>paths:[^\s`]+|(?:profile|needs|manual-(?:merge|only)):[^\s`)]*[^\s`).,;]"
    r"|manual-(?:merge|only)(?![\w-]|:`))`?",
    re.IGNORECASE,
)
#: A cheap precondition for a tag, since most cells have none.
_TAG_PREFILTER = re.compile(r"[:：]|manual-", re.IGNORECASE)
_CUSTOM_TAG = re.compile(r"`([a-z][a-z-]*:[^\s`]+)`", re.IGNORECASE)


class Table(Struct):
    headers: list[str]
    #: The column index of each field in `_FIELD_HEADERS` that the table has.
    columns: dict[str, int]
    epic: str | None
    feature: str | None
    last_line_number: int


class Backlog(Struct):
    cards: list[Card] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    #: The table of each card, by `Card.line`.
    tables_by_line: dict[int, Table] = field(default_factory=dict)
    tables: list[Table] = field(default_factory=list)


class TaggedText(NamedTuple):
    #: The text without the built-in tags.
    text: str
    dependencies: list[str]
    #: Every tag except `depends-on:`.
    tags: list[str]


def parse_backlog(lines: Sequence[str]) -> Backlog:
    backlog = Backlog()
    table: Table | None = None
    epic: str | None = None
    feature: str | None = None
    for line_number, line in _iter_content_lines(lines):
        if heading := _HEADING.match(line):
            table = None
            epic, feature = _apply_heading(len(heading[1]), heading[2], epic, feature)
        elif "|" not in line or _DELIMITER_ROW.match(line):
            continue
        elif line_number < len(lines) and _DELIMITER_ROW.match(lines[line_number]) and not _has_leading_id(line):
            table = _parse_header(_split_row(line), epic, feature, line_number + 1)
            if table:
                backlog.tables.append(table)
        elif table and (line_number == table.last_line_number + 1 or _has_leading_id(line)):
            table.last_line_number = line_number
            _add_row(backlog, table, line_number, line)
        elif _has_leading_id(line) and line.lstrip().startswith("|"):
            backlog.problems.append(Problem(line_number, "this row is not in a table with ID and Status columns"))
    backlog.cards = _normalize_dependency_ids(backlog.cards)
    backlog.problems.extend(find_card_problems(backlog.cards))
    backlog.problems.sort(key=lambda problem: problem.line)
    return backlog


def replace_status_cell(line: str, table: Table, cell: str) -> str:
    """Return `line` with `cell` as its status cell, preserving the surrounding whitespace."""
    parts = _UNESCAPED_PIPE.split(line)
    index = _get_status_index(table, len(_split_cells(line, table)))
    if not parts[0].strip():  # the row has a leading pipe
        index += 1
    old_cell = parts[index].strip()
    new_cell = escape_cell(cell)
    parts[index] = parts[index].replace(old_cell, new_cell, 1) if old_cell else f" {new_cell} "
    return "|".join(parts)


def escape_cell(text: str) -> str:
    return " ".join(text.splitlines()).replace("|", "\\|")


def split_tags(text: str) -> TaggedText:
    if not _TAG_PREFILTER.search(text):
        return TaggedText(text, [], [])
    matches = list(_BUILTIN_TAG.finditer(text))
    remainder = _BUILTIN_TAG.sub("", text)
    raw_tags = [match["tag"] for match in matches if match["tag"]] + _CUSTOM_TAG.findall(remainder)
    tags = [key.lower() + colon + value for key, colon, value in (tag.partition(":") for tag in raw_tags)]
    dependencies = [card_id for match in matches for card_id in parse_dependency_cell(match["dependencies"] or "").ids]
    if matches and "()" not in text:
        remainder = " ".join(remainder.replace("()", "").split())
    return TaggedText(remainder.strip(), dependencies, tags)


def _iter_content_lines(lines: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each line outside code fences and HTML comments."""
    terminator = None
    for line_number, raw_line in enumerate(lines, 1):
        line = raw_line.removeprefix("\ufeff")
        stripped = line.lstrip()
        if terminator:
            if stripped.startswith(terminator) or (terminator == "-->" and terminator in line):
                terminator = None
        elif stripped.startswith(("```", "~~~")) and stripped.count("```") < 2:
            fence_length = len(stripped) - len(stripped.lstrip(stripped[0]))
            terminator = stripped[:fence_length]
        elif stripped.startswith("<!--"):
            terminator = None if "-->" in line else "-->"
        else:
            yield line_number, line


def _apply_heading(level: int, text: str, epic: str | None, feature: str | None) -> tuple[str | None, str | None]:
    """Return the epic and feature that apply after a heading."""
    text = text.strip().rstrip("#").strip()
    label_match = re.match(r"(?i)[\W_]*(epic|feature)\s*[:：](.*)", text)
    name = label_match[2].strip(" *") if label_match else text
    if label_match and label_match[1].lower() == "feature":
        return epic, name
    if label_match or level == 2:
        return name, None
    return (epic, feature) if level > 2 else (None, None)


def _split_row(line: str) -> list[str]:
    parts = _UNESCAPED_PIPE.split(line.strip()) if "\\" in line else line.strip().split("|")
    start = 0 if parts[0] else 1
    end = None if parts[-1] else -1
    return [part.strip().replace("\\|", "|") for part in parts[start:end]]


def _split_cells(line: str, table: Table) -> list[str]:
    """Split a row, ignoring surplus trailing pipes. Otherwise its status would be parsed as empty."""
    cells = _split_row(line)
    while len(cells) > len(table.headers) and not cells[-1]:
        cells.pop()
    return cells


def _has_leading_id(line: str) -> bool:
    return any(_ID_CELL.match(cell) and re.search(r"-.*\d", cell) for cell in _split_row(line)[:1])


def _parse_header(headers: list[str], epic: str | None, feature: str | None, last_line_number: int) -> Table | None:
    """Return None for a table without an id column or a status column."""
    names = [" ".join(re.findall(r"[^\W_]+", header.lower())) for header in headers]
    columns: dict[str, int] = {}
    for field_name, spellings in _FIELD_HEADERS.items():
        matching_indexes = (names.index(spelling) for spelling in spellings if spelling in names)
        index = next((index for index in matching_indexes if index not in columns.values()), None)
        if index is not None:
            columns[field_name] = index
    if "id" not in columns or "status" not in columns:
        return None
    if unused_indexes := [index for index in range(len(names)) if index not in columns.values()]:
        columns.setdefault("title", unused_indexes[0])
    return Table(headers, columns, epic, feature, last_line_number)


def _get_status_index(table: Table, cell_count: int) -> int:
    """Return the index of the status cell. Pipes in a code span of the title shift the columns after it."""
    index = table.columns["status"]
    is_after_title = index > table.columns.get("title", index)
    return index + max(cell_count - len(table.headers), 0) if is_after_title else index


def _add_row(backlog: Backlog, table: Table, line_number: int, line: str) -> None:
    """Append the row's card and problems to `backlog`."""
    cells = _join_title_cells(_split_cells(line, table), table)
    if not any(cells) or cells == table.headers:
        return
    id_index = table.columns["id"]
    id_match = _ID_CELL.match(cells[id_index]) if id_index < len(cells) else None
    card_ids = (id_match["linked_id"] or id_match["plain_id"],) if id_match else ()
    if len(cells) > len(table.headers):
        message = f"this row has {len(cells)} cells, but its table has {len(table.headers)} columns"
        message += "; remove a cell, or write a literal pipe as \\|"
    elif len(cells) <= max(id_index, table.columns["status"]):
        message = f"this row has {len(cells)} of its table's {len(table.headers)} cells"
    elif not id_match:
        message = f"{cells[id_index][:60]!r} is not an id such as US-001"
    else:
        backlog.tables_by_line[line_number] = table
        card = _parse_card(table, line_number, id_match, cells)
        backlog.cards.append(card)
        unparsed = _find_unparsed_dependencies(table, cells)
        if not unparsed:
            return
        message = f"cannot parse the dependencies of {card.id}, {truncate_line(unparsed, 60)!r}"
        message += "; list each id in full, as in US-1, US-2"
    backlog.problems.append(Problem(line_number, message, card_ids))


def _join_title_cells(cells: list[str], table: Table) -> list[str]:
    """Join surplus cells into the title if each pipe between them is inside a code span."""
    surplus_count = len(cells) - len(table.headers)
    start = table.columns.get("title")
    if surplus_count <= 0 or start is None:
        return cells
    end = start + surplus_count + 1
    if "\0" in _CODE_SPAN.sub("", "\0".join(cells[start:end])):
        return cells
    return [*cells[:start], "|".join(cells[start:end]), *cells[end:]]


def _find_unparsed_dependencies(table: Table, cells: list[str]) -> str | None:
    for index, cell in enumerate(cells):
        if index == table.columns.get("dependencies"):
            unparsed = parse_dependency_cell(cell).unparsed
        else:
            unparsed = find_unparsed_tag(cell) if ":" in cell or "：" in cell else None
        if unparsed:
            return unparsed
    return None


def _parse_card(table: Table, line_number: int, id_match: re.Match[str], cells: list[str]) -> Card:
    row = {field_name: cells[index] for field_name, index in table.columns.items() if index < len(cells)}
    notes = tuple(
        f"{header}: {cell}"
        for index, (header, cell) in enumerate(zip(table.headers, cells, strict=False))
        if cell and index not in table.columns.values()
    )
    title, dependencies, tags = split_tags(row.get("title", ""))
    has_extra_cells = len(cells) > (3 if "title" in row else 2)
    if has_extra_cells or _TAG_PREFILTER.search(row["status"]):
        extra = split_tags(" ".join((*notes, row.get("tags", ""), row["status"])))
        dependencies += [*extra.dependencies, *parse_dependency_cell(row.get("dependencies", "")).ids]
        tags += extra.tags + re.findall(r"[^\s`]*[^\s`,]", _BUILTIN_TAG.sub("", row.get("tags", "")))
        tags += [f"paths:{path}" for path in re.findall(r"[^\s`,]+", row.get("paths", ""))]
    return Card(
        id=id_match["linked_id"] or id_match["plain_id"],
        line=line_number,
        title=title,
        status_cell=row["status"],
        epic=table.epic,
        feature=table.feature,
        link=id_match["link"].strip("<>") if id_match["link"] else None,
        depends_on=tuple(dependencies),
        tags=tuple(tags),
        notes=notes,
    )


def _normalize_dependency_ids(cards: list[Card]) -> list[Card]:
    """Replace each dependency, which is case-insensitive, with the id as its own row spells it."""
    canonical_ids = {card.id.upper(): card.id for card in reversed(cards)}

    def normalize_card(card: Card) -> Card:
        card_ids = (canonical_ids.get(card_id.upper(), card_id) for card_id in card.depends_on)
        return replace(card, depends_on=tuple(dict.fromkeys(card_ids)))

    return [normalize_card(card) if card.depends_on else card for card in cards]

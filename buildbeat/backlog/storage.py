"""Reads and writes the backlog file, which users can edit at any time, and the loop's log."""

import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from buildbeat.backlog.circuit_breakers import LoopEvent
from buildbeat.backlog.markdown import Backlog, Table, escape_cell, parse_backlog, replace_status_cell
from buildbeat.backlog.model import STATUS_LABELS, Card
from buildbeat.common.errors import BadInput, Busy, Refused, create_hint
from buildbeat.store.json_lines import append_rows, read_rows
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.chain import get_current_timestamp
from buildbeat.store.locks import wait_for_lock

T = TypeVar("T")

_MAX_FILE_BYTES = 32 * 1024 * 1024
#: The patterns that parse a row take quadratic time in its length.
_MAX_ROW_LENGTH = 10_000
_MAX_WRITE_ATTEMPTS = 20
_LOOP_LOG = "delivery/loop.jsonl"


def read_backlog(repo: Repo, path: Path) -> Backlog:
    if not path.exists():
        raise Refused(
            f"there is no backlog at {repo.get_relative_path(path)}; to use another file, set `backlog:` in the config",
            create_hint("backlog", "add", "what to build", why="create the backlog with its first card"),
        )
    return parse_backlog(_decode_lines(repo, path, _read_content(path)))


def write_cells(repo: Repo, path: Path, cells: Mapping[Card, str]) -> list[Card]:
    """Write status `cells` and return the updated cards. Skip a card whose cell has changed since it was read."""
    if not cells:
        return []
    new_cells = {(card.id, card.status_cell): cell for card, cell in cells.items()}

    def replace_cells(lines: list[str]) -> list[Card]:
        backlog = parse_backlog(lines)
        matching_cards = [card for card in backlog.cards if (card.id, card.status_cell) in new_cells]
        for card in matching_cards:
            table = backlog.tables_by_line[card.line]
            lines[card.line - 1] = replace_status_cell(
                lines[card.line - 1], table, new_cells[card.id, card.status_cell]
            )
        return matching_cards

    return update_backlog_file(repo, path, replace_cells)


def add_card(repo: Repo, path: Path, allocate_id: Callable[[Backlog], str], title: str, epic: str | None) -> str:
    """Append a row to the table that `_select_table` returns, or to a new table. Return the card's id."""

    def insert_row(lines: list[str]) -> str:
        backlog = parse_backlog(lines)
        card_id = allocate_id(backlog)
        cells = {"id": card_id, "title": escape_cell(title), "status": STATUS_LABELS["todo"]}
        if table := _select_table(backlog, card_id, epic):
            cells_by_index = {table.columns[field_name]: cell for field_name, cell in cells.items()}
            row = [cells_by_index.get(index, "") for index in range(len(table.headers))]
            _insert_lines(lines, table.last_line_number, [f"| {' | '.join(row)} |"])
        else:
            preamble = [""] if lines else ["# Backlog", ""]
            heading = [f"## Epic: {' '.join(epic.split())}", ""] if epic else []
            header = ["| ID | Description | Status |", "|---|---|---|"]
            _insert_lines(lines, len(lines), [*preamble, *heading, *header, f"| {' | '.join(cells.values())} |"])
        return card_id

    return update_backlog_file(repo, path, insert_row)


def update_backlog_file(repo: Repo, path: Path, edit_lines: Callable[[list[str]], T]) -> T:
    """Apply `edit_lines`, replace the file atomically and return the result of `edit_lines`.

    Text editors take no lock, so the edit is retried if the file changes in the meantime.
    """
    path = path.resolve()
    temporary_path = path.with_name(f".{path.name}.draft")
    with wait_for_lock(repo, "backlog"):
        try:
            for _ in range(_MAX_WRITE_ATTEMPTS):
                original_content = _read_content(path)
                lines = _decode_lines(repo, path, original_content)
                result = edit_lines(lines)
                _validate_row_lengths(repo, path, lines)
                _write_file(temporary_path, "".join(lines).encode(), mode_source=path)
                if _read_content(path) == original_content:
                    temporary_path.replace(path)
                    return result
        finally:
            temporary_path.unlink(missing_ok=True)
    raise Busy(
        f"cannot update {repo.get_relative_path(path)}: it changed during each of {_MAX_WRITE_ATTEMPTS} attempts"
    )


def read_loop_events(repo: Repo) -> list[LoopEvent]:
    return sorted(read_rows(repo, repo.root / _LOOP_LOG, LoopEvent), key=lambda note: note.ts)


def record_loop_event(repo: Repo, note: LoopEvent) -> None:
    """Append `note` to the loop's log, with a timestamp after that of every existing record."""
    with wait_for_lock(repo, "work-files"):
        latest_timestamp = max((existing_note.ts for existing_note in read_loop_events(repo)), default="")
        if note.ts <= latest_timestamp:
            note = replace(note, ts=get_current_timestamp(latest_timestamp))
        append_rows(repo.root / _LOOP_LOG, [note])


def _read_content(path: Path) -> bytes:
    """Return at most one byte more than the size limit. A missing file is empty."""
    try:
        with path.open("rb") as file:
            return file.read(min(os.fstat(file.fileno()).st_size, _MAX_FILE_BYTES) + 1)
    except FileNotFoundError:
        return b""


def _decode_lines(repo: Repo, path: Path, content: bytes) -> list[str]:
    if len(content) > _MAX_FILE_BYTES:
        limit = f"{_MAX_FILE_BYTES // 2**20} MiB"
        raise BadInput(f"{repo.get_relative_path(path)} is larger than {limit}; move old cards to another file")
    try:
        lines = re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", content.decode())
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{repo.get_relative_path(path)}:{line_number}: invalid UTF-8; save the file as UTF-8") from None
    _validate_row_lengths(repo, path, lines)
    return lines


def _validate_row_lengths(repo: Repo, path: Path, lines: list[str]) -> None:
    for line_number, line in enumerate(lines, 1):
        if len(line) > _MAX_ROW_LENGTH and "|" in line:
            location = f"{repo.get_relative_path(path)}:{line_number}"
            raise BadInput(f"{location}: the row is over {_MAX_ROW_LENGTH:,} characters; link to a file instead")


def _write_file(path: Path, content: bytes, mode_source: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    if mode_source.exists():
        shutil.copymode(mode_source, path)


def _select_table(backlog: Backlog, card_id: str, epic: str | None) -> Table | None:
    """Return the last table of `epic` that has a title column, preferring one with a card of the same kind."""
    kind = card_id.partition("-")[0].upper()
    same_kind_tables = [backlog.tables_by_line[card.line] for card in backlog.cards if card.kind == kind]
    for table in reversed([*backlog.tables, *same_kind_tables]):
        if "title" in table.columns and (not epic or (table.epic or "").casefold() == epic.casefold()):
            return table
    return None


def _insert_lines(lines: list[str], index: int, new_lines: Sequence[str]) -> None:
    newline = "\r\n" if lines and lines[0].endswith("\r\n") else "\n"
    if index and not lines[index - 1].endswith(("\n", "\r")):
        lines[index - 1] += newline
    lines[index:index] = [line + newline for line in new_lines]

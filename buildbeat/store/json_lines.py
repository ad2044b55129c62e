"""JSON Lines files that are committed to Git, where users merge and edit them."""

import codecs
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from buildbeat.common.errors import Damaged
from buildbeat.common.files import append_lines
from buildbeat.store.layout import Repo

T = TypeVar("T")


def read_rows(repo: Repo, path: Path, value_type: type[T]) -> list[T]:
    try:
        lines = path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
    except FileNotFoundError:
        return []
    rows = []
    for line_number, line in enumerate(lines, 1):
        try:
            if line.strip():
                rows.append(decode_json(line, value_type))
        except (ValueError, RecursionError) as error:
            raise Damaged(
                f"{repo.get_relative_path(path)}:{line_number}: invalid JSON record ({error}); fix or delete this line"
            ) from None
    return rows


def append_rows(path: Path, rows: Sequence[object]) -> None:
    if rows:
        append_lines(path, b"".join(msgspec.json.encode(row) + b"\n" for row in rows))


def decode_json(data: bytes, value_type: type[T]) -> T:
    """Decode JSON written by this tool or the npm tool. Raise `ValueError` if it is not a valid `value_type`."""
    try:
        return msgspec.json.decode(data, type=value_type)
    except ValueError:
        import json

        from buildbeat.common.canonical_json import replace_lone_surrogates, strip_unknown_fields

        value: Any = replace_lone_surrogates(json.loads(data.decode("utf-8-sig"), object_hook=strip_unknown_fields))
        return msgspec.convert(value, value_type)

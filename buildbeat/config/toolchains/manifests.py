"""Reads a project's manifests. A missing or malformed one is treated as empty; its own tool reports the error."""

import configparser
import json
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct


class Toolchain(Struct, frozen=True):
    """The setup and test commands derived from one kind of manifest."""

    name: str
    #: The program that must be on PATH.
    program: str
    setup: tuple[str, ...]
    test: str | None


def read_text(path: Path) -> str:
    return path.read_text("utf-8-sig", errors="replace") if path.is_file() else ""


def read_table(path: Path, *keys: str) -> dict[str, Any]:
    """Return the mapping under `keys` in a JSON, TOML or INI file."""
    table: Any = None
    with suppress(ValueError, RecursionError, configparser.Error):
        table = {".json": json.loads, ".toml": tomllib.loads}.get(path.suffix, _parse_ini)(read_text(path))
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table if isinstance(table, dict) else {}


def split_words(value: object) -> list[str]:
    """Return the items of a setting that is either a list or a whitespace-separated string."""
    return [str(item) for item in value] if isinstance(value, list) else str(value or "").split()


def _parse_ini(text: str) -> dict[str, dict[str, str]]:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.read_string(text)
    return {name: dict(parser[name]) for name in parser.sections()}

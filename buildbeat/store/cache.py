"""Disposable cache files in the runtime directory. A missing or corrupt file affects only speed."""

import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from buildbeat.common.files import replace_file
from buildbeat.store.layout import Repo

T = TypeVar("T")

#: Changes whenever a cached value might: the size and change time of its files, and any other input.
Stamp = tuple[int | str | None, ...]
#: The stamp of a single file that does not exist.
MISSING_STAMP: Stamp = (None,)


class _Entry(Struct, Generic[T], array_like=True, gc=False):
    stamp: Stamp
    value: T


def compute_stamp(paths: Iterable[str]) -> Stamp:
    """Return the size and ctime of each of `paths`. Unlike the mtime, the ctime cannot be set to an earlier value."""
    fields: list[int | str | None] = []
    for path in paths:
        try:
            stat = os.stat(path)  # noqa: PTH116
            fields += stat.st_size, stat.st_ctime_ns
        except (FileNotFoundError, NotADirectoryError):
            fields += MISSING_STAMP
        except (OSError, ValueError) as error:  # the code that reads the file reports the error
            fields.append(type(error).__name__)
    return tuple(fields)


def get_cached(
    repo: Repo,
    name: str,
    value_type: type[T],
    stamps: Mapping[str, Stamp],
    read_value: Callable[[str], T],
    should_cache: Callable[[T], object] = lambda _: True,
) -> dict[str, T]:
    """Return a value for each key of `stamps`, calling `read` unless the cache `name` has one with that stamp.

    A value is cached only if `keep` returns true for it.
    """
    cached_entries: dict[str, _Entry[T]] | None = repo.loaded_caches.get(name)
    if cached_entries is None:
        cached_entries = load_cache(repo, name, dict[str, _Entry[value_type]]) or {}  # type: ignore[valid-type]
    values = {}
    entries = {}
    has_new_entries = False
    for key, stamp in stamps.items():
        entry = cached_entries.get(key)
        if entry is not None and entry.stamp == stamp:
            entries[key] = entry
        else:
            entry = _Entry(stamp, read_value(key))
            if should_cache(entry.value):
                entries[key] = entry
                has_new_entries = True
        values[key] = entry.value
    if has_new_entries or len(entries) != len(cached_entries):
        save_cache(repo, name, entries)
    repo.loaded_caches[name] = entries
    return values


def load_cache(repo: Repo, name: str, value_type: type[T]) -> T | None:
    """Return the content of the cache `name`, or None if it is missing or corrupt."""
    try:
        data = memoryview((repo.runtime / "index" / name).read_bytes())
        return msgspec.msgpack.decode(data[4:], type=value_type) if data[:4] == _compute_checksum(data[4:]) else None
    except (OSError, ValueError):
        return None


def save_cache(repo: Repo, name: str, value: object) -> None:
    """Store `value` if possible. `name` ends with a version, which must change whenever the content's meaning does."""
    with suppress(OSError, OverflowError, UnicodeEncodeError):  # msgpack rejects some numbers and file names
        data = msgspec.msgpack.encode(value)
        repo.create_directories()
        replace_file(repo.runtime / "index" / name, _compute_checksum(data) + data, durable=False)


def _compute_checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(4)

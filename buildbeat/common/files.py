"""Crash-safe writes: a file is replaced atomically, and lines are appended completely or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def replace_file(path: Path, data: bytes, *, durable: bool = True) -> None:
    with open_atomic(path, os.urandom(6).hex(), durable=durable) as file:
        file.write(data)


@contextmanager
def open_atomic(path: Path, suffix: str, *, durable: bool, private: bool = False) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the block exits without an exception.

    The temporary file's name ends in `suffix`, so a fixed `suffix` reuses the file that a killed writer left.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{suffix}")
    try:
        with open(temporary_path, "wb", opener=open_private if private else None) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise


def open_private(path: str, flags: int) -> int:
    """An opener for files that only their owner may read."""
    return os.open(path, flags, 0o600)


def append_lines(path: Path, data: bytes) -> None:
    """Append `data` with one O_APPEND write and an fsync. The caller must hold the file's write lock."""
    if not path.exists():
        replace_file(path, data)
        _sync_directory(path.parent)
        return
    with path.open("a+b", buffering=0) as file:
        original_size = file.tell()
        if original_size and os.pread(file.fileno(), 1, original_size - 1) != b"\n":
            data = b"\n" + data
        try:
            while data:  # a short write means a full disk, which the next write reports
                data = data[file.write(data) :]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(original_size)
            raise


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

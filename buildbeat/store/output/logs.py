"""Sealed logs: a header followed by a step's complete stdout and stderr."""

import hashlib
import mmap
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import msgspec

from buildbeat.common.files import open_atomic
from buildbeat.common.text import Redactor, strip_control_sequences
from buildbeat.store.output.excerpt import OMISSION_MARKER, select_excerpt
from buildbeat.store.output.lines import TAIL_SIZE, select_tails, split_last_lines
from buildbeat.store.output.live import LiveFiles

STDOUT = b"--- stdout ---\n"
STDERR = b"\n--- stderr ---\n"
CHUNK_SIZE = 1024 * 1024
MAX_SEARCH_BYTES = 8 * 1024 * 1024  # how far from either end an excerpt searches for the start of stderr
FAILURE_SEARCH_BYTES = 512 * 1024  # how far from the start of each stream an excerpt searches for failures


def seal_log(live: LiveFiles, log: Path, header: Mapping[str, object], redactor: Redactor) -> str:
    """Write `log` atomically and return its digest. The `live` files remain until `discard_live_files`."""
    from concurrent.futures import ThreadPoolExecutor

    digest = hashlib.sha256()
    with open_atomic(log, "tmp", durable=True, private=True) as file, ThreadPoolExecutor(1) as executor:
        for chunk in _iter_log_content(live, header, redactor):
            if len(chunk) < CHUNK_SIZE // 2:
                file.write(chunk)
                digest.update(chunk)
            else:
                pending_write = executor.submit(_write_through, file, chunk)
                digest.update(chunk)
                pending_write.result()
    return f"sha256:{digest.hexdigest()}"


def _write_through(file: BinaryIO, chunk: bytes) -> None:
    """Write `chunk` and make Linux start flushing it, so that the final fsync is short."""
    start = file.tell()
    file.write(chunk)
    if sys.platform == "linux":
        os.posix_fadvise(file.fileno(), start, len(chunk), os.POSIX_FADV_DONTNEED)


def discard_live_files(live: LiveFiles) -> None:
    for path in live.paths:
        path.unlink(missing_ok=True)


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def read_excerpt(log: Path, max_lines: int = 30) -> str:
    """Return the first failures and the ends of the stdout and stderr in `log`, in at most `max_lines` lines.

    Each omission is marked. The result is empty if `log` does not exist.
    """
    if not log.is_file() or not log.stat().st_size:
        return ""
    with log.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        stdout, stderr = (_read_stream_lines(data, start, end) for start, end in _locate_streams(data))
    stdout_tail, stderr_tail = select_tails(stdout, stderr, max_lines)
    return "\n".join([*select_excerpt(stdout, len(stdout_tail)), *select_excerpt(stderr, len(stderr_tail))])


def _read_stream_lines(data: mmap.mmap, start: int, end: int) -> list[str]:
    """Return the printable lines of `data[start:end]`, with a marker in place of the middle of a large stream."""
    if end - start <= FAILURE_SEARCH_BYTES + TAIL_SIZE:
        return split_last_lines(data[start:end], is_truncated=False)
    head = data[start : start + FAILURE_SEARCH_BYTES].rpartition(b"\n")[0]
    tail_lines = split_last_lines(data[end - TAIL_SIZE : end], is_truncated=True)
    return [*split_last_lines(head, is_truncated=False), OMISSION_MARKER, *tail_lines]


def _locate_streams(data: mmap.mmap) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the byte ranges of stdout and stderr. If the separator is not found, treat all output as stderr."""
    header_end = data.find(STDOUT, 0, MAX_SEARCH_BYTES)
    start = header_end + len(STDOUT) if header_end >= 0 else 0
    separator_offset = data.rfind(STDERR, max(len(data) - MAX_SEARCH_BYTES, start))
    if separator_offset < 0:
        separator_offset = data.find(STDERR, start, MAX_SEARCH_BYTES)
    if separator_offset < 0:
        return (start, start), (start, len(data))
    return (start, separator_offset), (separator_offset + len(STDERR), len(data))


def _iter_log_content(live: LiveFiles, header: Mapping[str, object], redactor: Redactor) -> Iterator[bytes]:
    for key, value in header.items():
        text = msgspec.json.encode(value).decode() if isinstance(value, bool | None) else str(value)
        yield f"{key}: {strip_control_sequences(redactor.redact_text(text))}".replace("\n", "\\n").encode() + b"\n"
    for heading, path in zip((STDOUT, STDERR), live.paths, strict=True):
        yield heading
        yield from redactor.redact_stream(_iter_chunks(path))


def _iter_chunks(path: Path) -> Iterator[bytes]:
    if path.exists():
        with path.open("rb", buffering=0) as file:
            while chunk := file.read(CHUNK_SIZE):
                yield chunk

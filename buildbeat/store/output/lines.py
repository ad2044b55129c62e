"""Extracts printable lines from output of any size, in constant memory."""

import os
from pathlib import Path
from typing import BinaryIO

from buildbeat.common.text import LINE_WIDTH, Redactor, strip_control_sequences, truncate_line

TAIL_SIZE = 64 * 1024  # the bytes read from the end of a file, and the maximum length of a followed line
_READ_SIZE = 256 * 1024
MAX_UNREAD_BYTES = 4 * 1024 * 1024

_WORD_BYTES = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+/"


def split_last_lines(data: bytes, is_truncated: bool) -> list[str]:
    """Return the printable lines of `data`. If `is_truncated`, omit the start, which may be a partial secret."""
    text = strip_control_sequences(data.decode(errors="replace")).rstrip()
    if is_truncated and "\n" in text:
        text = text.partition("\n")[2]
    elif is_truncated and len(text) > LINE_WIDTH:
        text = "…" + text[1 - LINE_WIDTH :]
    return [truncate_line(line) for line in text.split("\n")] if text else []


def strip_partial_word(data: bytes) -> bytes:
    """Remove an incomplete last word from `data`, because a partial secret matches no redaction pattern."""
    return data[: max(len(data.rstrip(_WORD_BYTES)), len(data) - 256)]


def select_tails(first: list[str], second: list[str], count: int) -> tuple[list[str], list[str]]:
    """Return the ends of `first` and `second`, `count` lines in total. Each gets at least half if it needs them."""
    second_count = min(len(second), max(count - len(first), (count + 1) // 2))
    first_count = min(len(first), count - second_count)
    return first[len(first) - first_count :], second[len(second) - second_count :]


class LineReader:
    """Reads a growing file, which may not exist yet. It skips ahead if more than `MAX_UNREAD_BYTES` are unread."""

    def __init__(self, path: Path, redactor: Redactor) -> None:
        self._path = path
        self._redactor = redactor
        self._file: BinaryIO | None = None
        self._partial_line = b""
        self._is_skipping_line = False

    def read(self) -> list[str]:
        try:
            file = self._file = self._file or self._path.open("rb")
        except FileNotFoundError:
            return []
        return self._skip_ahead(file) + self._split_complete_lines(file.read(_READ_SIZE))

    def close(self) -> list[str]:
        lines = self.read()
        if self._file:
            with self._file as file:
                lines += self._split_complete_lines(file.read(MAX_UNREAD_BYTES))
        return lines + self._decode_lines(self._partial_line)

    def _skip_ahead(self, file: BinaryIO) -> list[str]:
        size = os.fstat(file.fileno()).st_size
        if size < file.tell():  # the writer truncated the file
            file.seek(0)
        unread_size = size - file.tell()
        if unread_size <= MAX_UNREAD_BYTES:
            return []
        file.seek(unread_size - TAIL_SIZE, os.SEEK_CUR)
        self._partial_line = b""
        self._is_skipping_line = True
        return [f"… {unread_size - TAIL_SIZE:,} bytes not shown; the log contains them"]

    def _split_complete_lines(self, data: bytes) -> list[str]:
        if self._is_skipping_line:
            _, newline, data = data.partition(b"\n")
            self._is_skipping_line = not newline
        complete_lines, newline, self._partial_line = (self._partial_line + data).rpartition(b"\n")
        lines = self._decode_lines(complete_lines + newline)
        if len(self._partial_line) > TAIL_SIZE:
            lines += [line[: LINE_WIDTH - 1] + "…" for line in self._decode_lines(self._partial_line)]
            self._partial_line = b""
            self._is_skipping_line = True
        return lines

    def _decode_lines(self, data: bytes) -> list[str]:
        text = strip_control_sequences(self._redactor.redact_bytes(data).decode(errors="replace"))
        return text.removesuffix("\n").split("\n") if text else []

"""Writes pages. The first line holds the digest of the rest, which distinguishes a generated page from other files."""

import os
import re
from contextlib import suppress
from pathlib import Path

from buildbeat.common.errors import Refused
from buildbeat.common.files import replace_file
from buildbeat.common.record import compute_digest

_HEADER_PATTERN = re.compile(r"<!doctype html><!-- buildbeat report (\S+) (\S+) -->\n")


def write_page(path: Path, html: str, stamp: str | None = None) -> None:
    body = html.encode(errors="replace")
    header = f"<!doctype html><!-- buildbeat report {compute_digest(body)} {stamp or '-'} -->\n"
    replace_file(path, header.encode() + body, durable=False)


def read_page_stamp(path: str) -> str | None:
    header = _read_header(path)
    return header[2] if header else None


def require_overwritable(path: Path) -> None:
    """Raise Refused unless `path` is missing, empty (as `mktemp` creates it) or an unmodified generated page."""
    if not path.is_symlink() and (not path.exists() or (path.is_file() and not path.stat().st_size)):
        return
    header = _read_header(path)
    if header is None or compute_digest(path.read_bytes()[header.end() :]) != header[1]:
        reason = "has been edited since `report` wrote it" if header else "was not written by `report`"
        raise Refused(f"cannot overwrite {path}: it {reason}; move it or choose another --output")


def _read_header(path: Path | str) -> re.Match[str] | None:
    """Return None unless `path` is a regular file: symbolic links are not followed, and a pipe does not block."""
    with suppress(OSError, ValueError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            return _HEADER_PATTERN.match(os.pread(descriptor, 300, 0).decode("latin-1"))
        finally:
            os.close(descriptor)
    return None

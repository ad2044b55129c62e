"""Reads the observe ledger in constant memory, starting from a snapshot of its verified part.

The snapshot is used directly while the file's size and change time are unchanged. Otherwise the bytes that it covers
are checksummed first, so that the result is the same with and without a snapshot.
"""

import os
import zlib
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct, field

from buildbeat.common.errors import Damaged, create_hint
from buildbeat.kernel.events import Event
from buildbeat.observe.events import OBSERVE_EVENTS, ObserveState, apply_observe_event
from buildbeat.store.cache import load_cache, save_cache
from buildbeat.store.layout import Repo
from buildbeat.store.ledger import chain
from buildbeat.store.ledger.reader import LedgerCursor, read_events
from buildbeat.store.locks import is_held

REPAIR_HINT = create_hint(
    "repair", "--observe", why="back up the damaged ledger and continue from the last valid event"
)

_SNAPSHOT_CACHE_NAME = "observe-1"
_CHUNK_SIZE = 256 * 1024


class ObserveLedger(Struct, frozen=True):
    state: ObserveState = field(default_factory=ObserveState)
    position: chain.ChainPosition = field(default_factory=lambda: chain.ChainPosition("OBSERVE", "OBSERVE"))
    #: The length in bytes of the verified part, and its CRC.
    size: int = 0
    checksum: int = 0
    stamp: tuple[int, ...] = ()
    damage: str | None = None

    def require_valid(self) -> "ObserveLedger":
        if self.damage:
            raise Damaged(self.damage, REPAIR_HINT)
        return self


def get_observe_directory(repo: Repo) -> Path:
    return repo.runtime / "observe"


def get_ledger_path(repo: Repo) -> Path:
    return get_observe_directory(repo) / "events.jsonl"


def get_write_marker_path(repo: Repo) -> Path:
    """Return the path of the write marker.

    While it exists, an incomplete last line is a pending or killed write, not damage.
    """
    return get_observe_directory(repo) / "writing"


def get_live_directory(repo: Repo, probe: str = "") -> Path:
    return get_observe_directory(repo) / "live" / probe


def get_probe_lock(probe_id: str) -> str:
    """Return the name of the lock that a cycle holds from selecting the probe until its result is recorded."""
    return f"observe-probe-{probe_id}"


def is_probe_running(repo: Repo, probe_id: str) -> bool:
    return is_held(repo, get_probe_lock(probe_id))


def read_observe(repo: Repo, start_ledger: ObserveLedger | None = None) -> ObserveLedger:
    """Return the current ledger.

    Reading continues from `start_ledger` without verifying it, or else from the snapshot.
    """
    try:
        file = get_ledger_path(repo).open("rb")
    except FileNotFoundError:
        return ObserveLedger()
    with file:
        stat = os.fstat(file.fileno())
        stamp = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        start = start_ledger or _load_snapshot(repo, file, stamp)
        ledger = _read_new_events(repo, file, start, stamp)
    if ledger != start:
        save_cache(repo, _SNAPSHOT_CACHE_NAME, ledger)
    return ledger


def replay_observe(repo: Repo) -> ObserveLedger:
    """Verify the whole chain."""
    return read_observe(repo, ObserveLedger())


def _load_snapshot(repo: Repo, file: BinaryIO, stamp: tuple[int, ...]) -> ObserveLedger:
    snapshot = load_cache(repo, _SNAPSHOT_CACHE_NAME, ObserveLedger)
    if snapshot and (snapshot.stamp == stamp or _compute_checksum(file, snapshot.size) == snapshot.checksum):
        return snapshot
    return ObserveLedger()


def _compute_checksum(file: BinaryIO, size: int) -> int:
    checksum = 0
    while chunk := file.read(min(_CHUNK_SIZE, size - file.tell())):
        checksum = zlib.crc32(chunk, checksum)
    return checksum


def _read_new_events(repo: Repo, file: BinaryIO, start: ObserveLedger, stamp: tuple[int, ...]) -> ObserveLedger:
    checksum = start.checksum

    def update_checksum(_event: Event, line: bytes) -> None:
        nonlocal checksum
        checksum = zlib.crc32(line, checksum)

    cursor = read_events(
        repo,
        file,
        LedgerCursor(start.state, start.position, start.size),
        OBSERVE_EVENTS,
        apply_observe_event,
        is_write_pending=get_write_marker_path(repo).exists,
        on_event=update_checksum,
    )
    return ObserveLedger(cursor.state, cursor.position, cursor.size, checksum, stamp, cursor.damage)

"""The pool of verification checkouts. Each slot has a fixed path, which keeps its virtual environment valid.

    <pool root>/<name>-<hash>/repository              a link to the main checkout
    <pool root>/<name>-<hash>/<N>/checkout/<name>/    the checkout of slot N

The root is outside the main checkout and HOME, because Node and Cargo search parent directories.
"""

import fcntl
import os
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from hashlib import sha256
from itertools import chain, count
from pathlib import Path
from typing import BinaryIO

import msgspec
from anyio.to_thread import run_sync
from msgspec import Struct

from buildbeat.common.files import replace_file
from buildbeat.execution.local.termination import terminate_orphan_processes
from buildbeat.git.worktree.standalone import StandaloneCheckout
from buildbeat.runner.verification.untracked import ENVIRONMENTS_DIRECTORY, remove_path
from buildbeat.store.output.live import LiveFiles

ROOT_VARIABLE = "BUILDBEAT_CHECKOUTS"


class SetupRecord(Struct, frozen=True):
    """Describes the completed setup whose output a slot holds."""

    #: The digest of the setup commands and the included files.
    key: str
    commit: str
    #: The only Run that may reuse the output. None if no worker wrote `commit`.
    owner: str | None
    #: The tracked files that setup read. None if the file system records no access times.
    read_paths: frozenset[str] | None
    #: The tracked files that setup rewrote.
    rewritten_paths: tuple[str, ...] = ()


class Slot(Struct, frozen=True):
    directory: Path
    checkout: StandaloneCheckout

    @property
    def environments_directory(self) -> Path:
        return Path(os.path.normpath(self.checkout.path / ENVIRONMENTS_DIRECTORY))

    def read_setup_record(self) -> SetupRecord | None:
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.msgpack.decode((self.directory / "setup").read_bytes(), type=SetupRecord)
        return None

    def write_setup_record(self, record: SetupRecord) -> None:
        replace_file(self.directory / "setup", msgspec.msgpack.encode(record), durable=False)

    def record_command(self, files: LiveFiles) -> None:
        """Let the next holder of the slot find the command's processes if this runner is killed."""
        (self.directory / "command").write_bytes(os.fsencode(files.stem))

    def clear(self) -> None:
        """Empty the checkout. Renaming it first works even if a container left files that cannot be deleted."""
        (self.directory / "setup").unlink(missing_ok=True)
        for path in (self.checkout.index, self.checkout.index.with_suffix(".lock")):
            path.unlink(missing_ok=True)
        for directory in (self.checkout.path, self.environments_directory):
            if os.path.lexists(directory):
                discarded_path = directory.rename(self.directory / f"discarded.{os.urandom(6).hex()}")
                with suppress(OSError):
                    remove_path(discarded_path)
            directory.mkdir()


def get_pool_root() -> Path:
    return Path(os.environ.get(ROOT_VARIABLE) or f"/var/tmp/buildbeat-{os.geteuid()}").expanduser().resolve()


def reserve_pool_root() -> Path:
    """Create the root before a sandbox starts, since only an existing directory can be mounted read-only."""
    with suppress(OSError):  # `acquire_slot` reports the error
        get_pool_root().mkdir(mode=0o700, parents=True, exist_ok=True)
    return get_pool_root()


@asynccontextmanager
async def acquire_slot(root: Path, owner: str) -> AsyncIterator[Slot]:
    """Lock a slot of the repository at `root`, preferring one whose setup output `owner` may reuse."""
    slot, lock = await run_sync(_lock_free_slot, root, owner)
    marker = slot.directory / "command"
    with lock:
        if marker.exists():
            await terminate_orphan_processes(LiveFiles(Path(os.fsdecode(marker.read_bytes()))))
        try:
            yield slot
        finally:
            marker.unlink(missing_ok=True)


def _lock_free_slot(root: Path, owner: str) -> tuple[Slot, BinaryIO]:
    name = re.sub(r"[^A-Za-z0-9_-]", "-", root.name).strip("-") or "project"
    pool = _create_pool(root, name)

    def get_slot(directory: Path) -> Slot:
        return Slot(directory, StandaloneCheckout(root, directory / "checkout" / name, directory / "index"))

    def rank_slot(slot: Slot) -> tuple[int, Path]:
        record = slot.read_setup_record()
        return 2 if record is None else {owner: 0, None: 1}.get(record.owner, 3), slot.directory

    existing_slots = sorted(map(get_slot, pool.glob("[0-9]*")), key=rank_slot)
    for slot in chain(existing_slots, (get_slot(pool / str(index)) for index in count(1))):
        slot.checkout.path.parent.mkdir(parents=True, exist_ok=True)
        if lock := _try_lock(slot.directory):
            slot.environments_directory.mkdir(exist_ok=True)
            return slot, lock
    raise AssertionError("count() is infinite")


def _try_lock(directory: Path) -> BinaryIO | None:
    lock = (directory / "lock").open("ab")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    return lock


def _create_pool(root: Path, name: str) -> Path:
    pool_root = get_pool_root()
    advice = f"set {ROOT_VARIABLE} to a directory of your own outside the repository"
    try:
        pool_root.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"cannot create {pool_root} for verification checkouts: {error.strerror}; {advice}") from None
    if pool_root.stat().st_uid != os.geteuid():
        raise OSError(f"{pool_root}, the directory for verification checkouts, belongs to another user; {advice}")
    if pool_root.is_relative_to(root):
        raise OSError(f"{pool_root}, the directory for verification checkouts, is inside the repository; {advice}")
    pool = pool_root / f"{name}-{sha256(os.fsencode(root)).hexdigest()[:12]}"
    if not (pool / "repository").is_symlink():
        pool.mkdir(mode=0o700, exist_ok=True)
        with suppress(FileExistsError):
            (pool / "repository").symlink_to(root)
        for abandoned_pool in _iter_abandoned_pools(pool_root):
            with suppress(OSError):
                remove_path(abandoned_pool)
    return pool


def _iter_abandoned_pools(pool_root: Path) -> Iterator[Path]:
    """Yield the pools whose repository was moved or deleted."""
    for pool in pool_root.glob("*-" + "[0-9a-f]" * 12):
        if (pool / "repository").is_symlink() and not (pool / "repository").exists():
            yield pool

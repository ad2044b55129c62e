"""Exclusive access to the observe ledger and the drafts. The lock is never held while a probe runs."""

import os
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec import Struct

from buildbeat.common.errors import Refused, create_hint
from buildbeat.kernel.events import LedgerRepaired
from buildbeat.observe.drafts.storage import get_drafts_directory
from buildbeat.observe.events import OBSERVE_EVENTS, ObserveState, apply_observe_event
from buildbeat.observe.ledger import get_ledger_path, get_write_marker_path, read_observe, replay_observe
from buildbeat.runner.user import identify_user
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.chain import get_current_timestamp
from buildbeat.store.ledger.writer import LedgerWriter
from buildbeat.store.locks import wait_for_lock_async

Journal = LedgerWriter[ObserveState]

_LOCK = "observe-ledger"


class ObserveRepair(Struct, frozen=True, rename="camel"):
    problem: str
    damaged_ref: str
    kept_events: int


@asynccontextmanager
async def open_journal(repo: Repo) -> AsyncIterator[Journal]:
    """Lock and read the observe ledger, and yield its writer. Other tasks continue while this one waits."""
    path = get_ledger_path(repo)
    marker = get_write_marker_path(repo)
    async with wait_for_lock_async(repo, _LOCK):
        ledger = read_observe(repo).require_valid()
        if marker.exists():
            _discard_partial_writes(repo, ledger.size)
        marker.parent.mkdir(exist_ok=True)
        marker.touch()
        writer = Journal(path, ledger.position, OBSERVE_EVENTS, ledger.state, apply_observe_event)
        try:
            async with writer.run_writer_task() as journal:
                yield journal
        finally:
            read_observe(repo, ledger)  # updates the snapshot
            marker.unlink(missing_ok=True)


async def repair_observe_ledger(repo: Repo, *, by: str | None = None) -> ObserveRepair:
    """Back up the damaged observe ledger, truncate it to its verified events and record the repair."""
    user = identify_user(repo, by)
    path = get_ledger_path(repo)
    backup_path = path.with_name(f"events.damaged-{get_current_timestamp().replace(':', '')}.jsonl")
    async with wait_for_lock_async(repo, _LOCK):
        ledger = replay_observe(repo)
        if not ledger.damage:
            raise Refused("the observe ledger is not damaged", create_hint("observe", "status"))
        with path.open("rb") as source, backup_path.open("xb") as backup:
            shutil.copyfileobj(source, backup)
            backup.flush()
            os.fsync(backup.fileno())
        os.truncate(path, ledger.size)
    async with open_journal(repo) as journal:
        await journal.append_events(
            LedgerRepaired(repo.get_relative_path(backup_path), ledger.damage, user.via), actor=user.actor
        )
    return ObserveRepair(ledger.damage, repo.get_relative_path(backup_path), ledger.position.seq)


def _discard_partial_writes(repo: Repo, verified_size: int) -> None:
    """Remove the partial ledger line and the temporary draft files that a killed process left."""
    path = get_ledger_path(repo)
    if path.exists():
        os.truncate(path, verified_size)
    for temporary_file in get_drafts_directory(repo).glob(".*.md." + "[0-9a-f]" * 12):
        temporary_file.unlink()

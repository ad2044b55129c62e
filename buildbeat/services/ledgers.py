"""Lists, verifies and repairs the ledger of a Run."""

from __future__ import annotations

from itertools import islice
from typing import TYPE_CHECKING

from msgspec import Struct

from buildbeat.common.errors import Damaged
from buildbeat.kernel.events import Event
from buildbeat.kernel.run.state import RunState
from buildbeat.queries.selection import select_run
from buildbeat.services.context import RequestContext
from buildbeat.store.ledger.run_ledger import read_ledger
from buildbeat.store.runs.history import list_runs

if TYPE_CHECKING:
    from buildbeat.runner.repair import LedgerRepair as LedgerRepair


class EventListing(Struct, frozen=True):
    """The valid prefix of a ledger."""

    events: tuple[Event, ...]
    #: The stored JSON line of each event.
    lines: list[bytes]
    #: Why the rest of the ledger is invalid.
    error: Damaged | None


def list_events(context: RequestContext, run_id: str | None) -> EventListing:
    repository = context.repository
    run_id = select_run(repository, run_id, is_decision=False)
    ledger = read_ledger(repository, run_id)
    with repository.get_ledger_path(run_id).open("rb") as file:
        lines = list(islice(file, len(ledger.events)))
    try:
        ledger.require_valid_state()
    except Damaged as error:
        return EventListing(ledger.events, lines, error)
    return EventListing(ledger.events, lines, None)


def replay_ledger(context: RequestContext, run_id: str | None) -> RunState:
    """Verify the chain from its first event and return the final state. Raise Damaged if it is invalid."""
    run_id = select_run(context.repository, run_id, is_decision=False)
    return read_ledger(context.repository, run_id).require_valid_state()


async def repair_ledger(context: RequestContext, run_id: str | None) -> LedgerRepair:
    """Back up a damaged ledger and truncate it to its valid events. None selects the only damaged Run."""
    from anyio.to_thread import run_sync

    from buildbeat.runner import repair

    run_id = await run_sync(_select_damaged_run, context, run_id)
    return await repair.repair_ledger(context.repository, run_id, by=context.user)


def _select_damaged_run(context: RequestContext, run_id: str | None) -> str:
    damaged_ids = [run.id for run in list_runs(context.repository) if run.status == "DAMAGED" and run.has_ledger]
    if run_id is None and len(damaged_ids) == 1:
        return damaged_ids[0]
    return select_run(context.repository, run_id, is_decision=True)

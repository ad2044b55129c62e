"""The reader of every ledger. It verifies and reduces one line at a time, and stops at the first invalid line."""

from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, Generic, TypeVar

from msgspec import Struct

from buildbeat.common.errors import Damaged
from buildbeat.kernel.events import Event
from buildbeat.store.layout import Repo
from buildbeat.store.ledger import chain

S = TypeVar("S")


class LedgerCursor(Struct, Generic[S], frozen=True):
    """The end of the verified part of a ledger."""

    state: S
    position: chain.ChainPosition
    #: The length in bytes of the verified part.
    size: int = 0
    #: The location and the cause, if the next line is invalid.
    damage: str | None = None


def read_events(
    repo: Repo,
    file: BinaryIO,
    start: LedgerCursor[S],
    event_types: chain.EventTypes,
    apply_event: Callable[[S, Event], S],
    *,
    is_write_pending: Callable[[], bool] | None = None,
    on_event: Callable[[Event, bytes], object] | None = None,
) -> LedgerCursor[S]:
    """Apply the events of `file` that follow `start`, and return the cursor after the last valid one.

    `apply_event` raises `Damaged` to reject an event. `on_event` receives each accepted event and its line.

    Pass `is_write_pending` if a writer may be active. An incomplete last line is then not damage if that function
    returns True or the file has grown in the meantime.
    """
    state = start.state
    size = start.size
    last_event = None
    damage = None
    file.seek(size)
    for line in file:
        if not line.endswith(b"\n") and is_write_pending and (is_write_pending() or file.read(1)):
            break
        previous = last_event or start.position
        try:
            event = chain.decode_event(line, previous, event_types)
            state = apply_event(state, event)
        except Damaged as error:
            location = f"{repo.get_relative_path(Path(file.name))}:{previous.seq + 1}"
            damage = f"{location}: damaged after seq {previous.seq}: {error}"
            break
        last_event = event
        size += len(line)
        if on_event:
            on_event(event, line)
    position = chain.ChainPosition.advance_past(last_event) if last_event else start.position
    return LedgerCursor(state, position, size, damage)

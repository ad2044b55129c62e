"""Reads a Run's ledger: the verified events, the resulting state, and the location of any damage."""

from functools import partial

from msgspec import Struct

from buildbeat.common.errors import Damaged, Refused, create_hint
from buildbeat.kernel.events import RUN_EVENTS, Event
from buildbeat.kernel.run import reducer
from buildbeat.kernel.run.state import RunState
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.chain import ChainPosition
from buildbeat.store.ledger.reader import LedgerCursor, read_events
from buildbeat.store.locks import has_active_runner


class Ledger(Struct, frozen=True):
    run: str
    events: tuple[Event, ...] = ()
    state: RunState | None = None
    #: The length in bytes of the verified part.
    size: int = 0
    damage: str | None = None

    def require_valid_state(self) -> RunState:
        """Return the state. Raise `Damaged` if the ledger is damaged or empty."""
        if self.damage or self.state is None:
            reason = "back up the damaged ledger and continue from the last valid event"
            repair_hint = create_hint("repair", "--run", self.run, why=reason)
            raise Damaged(self.damage or f"the ledger of {self.run} is empty", repair_hint)
        return self.state


def read_ledger(repo: Repo, run: str, previous: Ledger | None = None, *, locked: bool = False) -> Ledger:
    """Verify the whole chain of `run`, or only the lines appended since `previous` was read.

    Pass `locked` if the caller holds the Run's lock. Otherwise an incomplete last line may be a write in progress.
    """

    def apply_event(state: RunState | None, event: Event) -> RunState | None:
        if event.run != run:
            raise Damaged(f"the line belongs to {event.run}")
        return reducer.apply_event(state, event)

    previous = previous or Ledger(run)
    events = list(previous.events)
    position = ChainPosition.advance_past(events[-1]) if events else ChainPosition(run, "")
    try:
        file = repo.get_ledger_path(run).open("rb")
    except FileNotFoundError:
        raise Refused(f"there is no ledger of a Run {run} in this repository", create_hint("overview")) from None
    with file:
        cursor = read_events(
            repo,
            file,
            LedgerCursor(previous.state, position, previous.size),
            RUN_EVENTS,
            apply_event,
            is_write_pending=None if locked else partial(has_active_runner, repo, run),
            on_event=lambda event, _: events.append(event),
        )
    return Ledger(run, tuple(events), cursor.state, cursor.size, cursor.damage)

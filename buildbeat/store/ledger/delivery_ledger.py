"""`deliveries.jsonl`: the delivery events of a Work's candidates. It is hash-chained, and committed to Git."""

from functools import partial

from msgspec.structs import replace

from buildbeat.common.errors import Damaged, Hint
from buildbeat.common.files import append_lines
from buildbeat.common.record import Record
from buildbeat.kernel.delivery_events import DELIVERY_EVENTS, DeliveryState, apply_delivery_event
from buildbeat.kernel.events import Actor, Event
from buildbeat.store.cache import MISSING_STAMP, compute_stamp, get_cached
from buildbeat.store.layout import Repo
from buildbeat.store.ledger import chain
from buildbeat.store.ledger.reader import LedgerCursor, read_events
from buildbeat.store.runs.history import list_directory

_FILE_NAME = "deliveries.jsonl"
_CACHE_NAME = "deliveries-3"
_ACTOR = Actor("kernel", "delivery")


class DeliveryLedger:
    """Reads and verifies the whole chain. A caller of `append_event` must hold the Work's delivery lock."""

    def __init__(self, repo: Repo, work: str) -> None:
        self.repo = repo
        self.work = work
        self._path = repo.works / work / _FILE_NAME
        cursor = LedgerCursor(DeliveryState(), chain.ChainPosition("", work))
        if self._path.is_file():
            with self._path.open("rb") as file:
                cursor = read_events(repo, file, cursor, DELIVERY_EVENTS, self._apply_event)
        if cursor.damage:
            raise Damaged(cursor.damage, *list_repair_hints(repo, work))
        self.delivery_state = cursor.state
        self._position = cursor.position

    def append_event(self, run: str, data: Record) -> None:
        timestamp = chain.get_current_timestamp()
        line = chain.encode_event(replace(self._position, run=run), data, _ACTOR, timestamp, DELIVERY_EVENTS)
        event = chain.decode_event(line, self._position, DELIVERY_EVENTS)
        self.delivery_state = self._apply_event(self.delivery_state, event)
        self._position = chain.ChainPosition.advance_past(event)
        append_lines(self._path, line)

    def _apply_event(self, state: DeliveryState, event: Event) -> DeliveryState:
        if event.work != self.work:
            raise Damaged(f"the line belongs to {event.work}")
        return apply_delivery_event(state, event)


def read_delivery_states(repo: Repo) -> dict[str, DeliveryState]:
    """Return the state of each Work that has a delivery ledger. For a damaged ledger, only `damage` is set."""
    works_directory = str(repo.works)
    stamps = {
        work: stamp
        for work in list_directory(works_directory)
        if (stamp := compute_stamp([f"{works_directory}/{work}/{_FILE_NAME}"])) != MISSING_STAMP
    }
    return get_cached(repo, _CACHE_NAME, DeliveryState, stamps, partial(read_delivery_state, repo))


def is_published(repo: Repo, work: str) -> bool:
    return (repo.works / work / _FILE_NAME).exists()


def list_repair_hints(repo: Repo, work: str) -> list[Hint]:
    path = repo.works / work / _FILE_NAME
    return [
        Hint(("git", "restore", repo.get_relative_path(path)), "if it was committed"),
        Hint(("mv", str(path), f"{path}.damaged"), "or rename it; `deliver` finds the open pull request again"),
    ]


def read_delivery_state(repo: Repo, work: str) -> DeliveryState:
    try:
        return DeliveryLedger(repo, work).delivery_state
    except Damaged as error:
        return DeliveryState(ledger_error=str(error))

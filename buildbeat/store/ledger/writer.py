"""The single task that appends to a ledger. Other tasks send it a batch and wait until the batch is durable."""

import errno
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Generic, TypeVar

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream
from msgspec import Struct, field

from buildbeat.common.files import append_lines
from buildbeat.common.record import Record
from buildbeat.common.tasks import open_task_group
from buildbeat.kernel.events import KERNEL, Actor, Event
from buildbeat.store.ledger import chain

S = TypeVar("S")


class _Batch(Struct):
    events: Sequence[Record]
    actor: Actor
    after: str
    done: anyio.Event = field(default_factory=anyio.Event)
    error: Exception | None = None


class LedgerWriter(Generic[S]):
    """Appends events and keeps `state` equal to their reduction. The caller must hold the ledger's lock."""

    def __init__(
        self,
        path: Path,
        position: chain.ChainPosition,
        event_types: chain.EventTypes,
        state: S,
        apply_event: Callable[[S, Event], S],
    ) -> None:
        self.path = path
        self.position = position
        self.state = state
        self._event_types = event_types
        self._apply_event = apply_event

    @asynccontextmanager
    async def run_writer_task(self) -> AsyncIterator["LedgerWriter[S]"]:
        self._send_stream, receive_stream = anyio.create_memory_object_stream[_Batch](1)
        async with open_task_group() as group:
            group.start_soon(self._process_batches, receive_stream)
            with self._send_stream:
                yield self

    async def append_events(self, *events: Record, actor: Actor = KERNEL, after: str = "") -> None:
        """Append all of `events` or none. The call is shielded, so a cancelled caller still gets the result."""
        batch = _Batch(events, actor, after)
        with anyio.CancelScope(shield=True):
            await self._send_stream.send(batch)
            await batch.done.wait()
        if batch.error:
            raise batch.error

    async def _process_batches(self, receive_stream: MemoryObjectReceiveStream[_Batch]) -> None:
        # Shielded, because a cancelled Run must still record its interruption.
        with anyio.CancelScope(shield=True), receive_stream:
            async for batch in receive_stream:
                try:
                    await anyio.to_thread.run_sync(self._write_batch, batch)
                except Exception as error:
                    batch.error = error
                batch.done.set()

    def _write_batch(self, batch: _Batch) -> None:
        """Decode and reduce each line before writing, so that no stored line is one that a reader would reject."""
        if self.position.seq and not self.path.exists():
            message = "the ledger was deleted while in use; the commits remain in Git"
            raise FileNotFoundError(errno.ENOENT, message, self.path)
        position = self.position
        state = self.state
        timestamp = chain.get_current_timestamp(batch.after)
        lines = []
        for data in batch.events:
            line = chain.encode_event(position, data, batch.actor, timestamp, self._event_types)
            event = chain.decode_event(line, position, self._event_types)
            state = self._apply_event(state, event)
            position = chain.ChainPosition.advance_past(event)
            lines.append(line)
        append_lines(self.path, b"".join(lines))
        self.position = position
        self.state = state

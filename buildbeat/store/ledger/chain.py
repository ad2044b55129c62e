"""The hash-chained line format of every ledger."""

import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
from msgspec import Struct

from buildbeat.common.errors import Damaged
from buildbeat.common.record import Record, compute_json_digest
from buildbeat.kernel.events import Actor, Event

GENESIS = "sha256:GENESIS"

EventTypes = Mapping[str, type[Record]]


class ChainPosition(Struct, frozen=True):
    """The sequence number and digest that the next line of a chain must follow."""

    run: str
    work: str
    seq: int = 0
    digest: str = GENESIS

    @staticmethod
    def advance_past(event: Event) -> "ChainPosition":
        return ChainPosition(event.run, event.work, event.seq, event.digest)


class _Envelope(Struct):
    v: Literal[1]
    seq: int
    ts: str
    run: str
    work: str
    type: str
    actor: Actor
    data: dict[str, Any]
    prev: str


_decode_fields = msgspec.json.Decoder(dict[str, Any]).decode


def get_current_timestamp(after: str = "") -> str:
    """Return the current time, or a time just past `after` if the clock was set back, to preserve record order."""
    timestamp = format_timestamp(time.time())
    with suppress(ValueError):  # an invalid `after`, edited by hand, is ignored
        return timestamp if timestamp > after else format_timestamp(datetime.fromisoformat(after).timestamp() + 0.0015)
    return timestamp


def format_timestamp(epoch: float) -> str:
    return datetime.fromtimestamp(epoch, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def encode_event(previous: ChainPosition, data: Record, actor: Actor, timestamp: str, event_types: EventTypes) -> bytes:
    name = next(name for name, event_class in event_types.items() if event_class is type(data))
    line = msgspec.to_builtins(
        _Envelope(
            1,
            previous.seq + 1,
            timestamp,
            previous.run,
            previous.work,
            name,
            actor,
            msgspec.to_builtins(data),
            previous.digest,
        )
    )
    try:
        line["digest"] = compute_json_digest(line)
    except UnicodeEncodeError:  # a file name or an argument that is not UTF-8
        from buildbeat.common.canonical_json import replace_lone_surrogates

        line = replace_lone_surrogates(line)
        line["digest"] = compute_json_digest(line)
    return msgspec.json.encode(line) + b"\n"


def decode_event(line: bytes, previous: ChainPosition | Event | None, event_types: EventTypes) -> Event:
    """Verify and decode the `line` that follows `previous`, or that starts a chain. Raise `Damaged` with the cause."""
    if not line.endswith(b"\n"):
        raise Damaged("the line is incomplete")
    try:
        try:
            return _build_event(*_verify_line(line), previous, event_types)
        except ValueError:
            return _build_event(*_verify_npm_line(line), previous, event_types)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"the line is not a valid event ({error})") from None


def _verify_line(line: bytes) -> tuple[dict[str, Any], str]:
    fields = _decode_fields(line)
    stored_digest = fields.pop("digest", None)
    if compute_json_digest(fields) != stored_digest:
        raise ValueError("its digest does not match")
    return fields, stored_digest


def _verify_npm_line(line: bytes) -> tuple[dict[str, Any], str]:
    import json

    from buildbeat.common.canonical_json import compute_javascript_digest, replace_lone_surrogates, strip_unknown_fields

    fields = json.loads(line.decode())
    stored_digest = fields.pop("digest", None) if isinstance(fields, dict) else None
    if compute_javascript_digest(fields) != stored_digest:
        raise Damaged("the line does not match its digest")
    strip_unknown_fields(fields.get("data"))
    return replace_lone_surrogates(fields), stored_digest


def _build_event(
    fields: dict[str, Any], digest: str, previous: ChainPosition | Event | None, event_types: EventTypes
) -> Event:
    envelope = msgspec.convert(fields, _Envelope)
    previous = previous or ChainPosition(envelope.run, envelope.work)
    if envelope.seq != previous.seq + 1 or envelope.prev != previous.digest:
        raise Damaged("the line's `seq` or `prev` does not match the previous line")
    if datetime.fromisoformat(envelope.ts).tzinfo is None:
        raise Damaged("the line's timestamp has no time zone")
    data = msgspec.convert(envelope.data, event_types[envelope.type]) if envelope.type in event_types else None
    return Event(envelope.seq, envelope.ts, envelope.run, envelope.work, envelope.type, envelope.actor, data, digest)

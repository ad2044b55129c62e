"""The base struct and field types of stored records and config files, and their digests."""

import hashlib
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

UNVERIFIED = "UNVERIFIED"

Grade = Literal["L0", "L1", "L2", "L3", "L4"]
Positive = Annotated[int, Meta(ge=1, le=2**53 - 1)]
Name = Annotated[
    str,
    Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}\Z", description="letters, digits, - and _"),
]


class Record(Struct, frozen=True, rename="camel", omit_defaults=True):
    """Immutable, and stored with camelCase keys. Readers ignore unknown keys."""


def compute_digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def compute_json_digest(value: object) -> str:
    """Return the digest of the canonical JSON of `value`. Its keys must be ASCII and its numbers safe integers."""
    return compute_digest(msgspec.json.encode(value, order="sorted"))

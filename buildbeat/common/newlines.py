"""Digests of text files in Git, whose line endings `core.autocrlf` and the `eol` attribute convert at checkout."""

from buildbeat.common.record import compute_digest


def normalize_newlines(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n")


def matches_text_digest(data: bytes, expected: str | None) -> bool:
    """Return whether `expected` is the digest of `data` as it is, with LF line endings, or with CRLF line endings."""
    if compute_digest(data) == expected:
        return True
    normalized = normalize_newlines(data)
    return expected in (compute_digest(normalized), compute_digest(normalized.replace(b"\n", b"\r\n")))


def compute_text_digest(data: bytes, recorded: str | None = None) -> str:
    """Return `recorded` if `data` matches it. Mixed line endings are hashed as LF, since Git does not restore them."""
    if recorded and matches_text_digest(data, recorded):
        return recorded
    is_all_crlf = data.count(b"\r\n") == data.count(b"\n")
    return compute_digest(data if is_all_crlf else normalize_newlines(data))

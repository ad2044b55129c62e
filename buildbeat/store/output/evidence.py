"""Verify evidence files against the digests that the ledger recorded."""

from pathlib import Path

from buildbeat.kernel.events import EvidenceRecorded
from buildbeat.store.output.logs import compute_file_digest


def is_intact(root: Path, item: EvidenceRecorded) -> bool:
    """Return whether the file of `item`, and the file that it reuses, exist under `root` and match their digests."""
    if item.reused and not _matches_file_digest(root / item.reused.evidence_ref, item.reused.digest):
        return False
    path = root / item.evidence_ref
    if _matches_file_digest(path, item.digest):
        return True
    return item.kind == "review" and _matches_npm_review_digest(path, item.digest)


def _matches_file_digest(path: Path, digest: str) -> bool:
    return path.is_file() and compute_file_digest(path) == digest


def _matches_npm_review_digest(path: Path, digest: str) -> bool:
    """Return whether `path` holds a successful review envelope whose parsed JSON has `digest`.

    The npm tool stores the reviewer's output verbatim and treats it as a pass regardless of its `status`.
    """
    import json

    from buildbeat.common.canonical_json import compute_javascript_digest

    try:
        text = path.read_text("utf-8-sig", errors="replace").strip()
        envelope = json.loads(text.removeprefix("```json").removeprefix("```").removesuffix("```"))
    except (OSError, ValueError, RecursionError):
        return False
    return compute_javascript_digest(envelope) == digest and envelope.get("status", "succeeded") == "succeeded"

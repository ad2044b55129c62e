"""A Run's evidence in its current state on disk. A file that does not match its digest is never shown."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Literal

from msgspec import Struct

from buildbeat.common.errors import BadInput
from buildbeat.common.record import compute_digest
from buildbeat.execution.results import junit
from buildbeat.kernel.events import EvidenceRecorded
from buildbeat.kernel.workflow import Step
from buildbeat.queries.candidate import CheckView
from buildbeat.store.output.evidence import is_intact
from buildbeat.store.output.logs import read_excerpt
from buildbeat.store.runs.run_record import EvidenceRow, RunRecord

MAX_SCREENSHOT_BYTES = 2**24
_MEDIA_TYPES = {b"\x89PN": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF": "image/gif", b"RIF": "image/webp"}


class EvidenceItem(Struct, frozen=True):
    row: EvidenceRow
    state: Literal["intact", "gone", "changed"]
    #: Whether the evidence belongs to the current candidate.
    is_current: bool

    @property
    def name(self) -> str:
        return PurePosixPath(self.row.ref).name


class Screenshot(Struct, frozen=True):
    name: str
    #: The status of the check that captured it.
    status: str
    media_type: str = ""
    data: bytes = b""
    #: The reason that the image is not shown.
    problem: str | None = None


def list_evidence_items(root: Path, record: RunRecord, current_refs: Collection[str]) -> list[EvidenceItem]:
    return [
        EvidenceItem(row, _check_file_state(root, row), row.ref in current_refs)
        for row in record.evidence
        if not row.is_void
    ]


def iter_screenshots(root: Path, items: Sequence[EvidenceItem]) -> Iterator[Screenshot]:
    remaining_bytes = MAX_SCREENSHOT_BYTES
    for item in items:
        if item.is_current and item.row.kind == "screenshot":
            screenshot = _read_screenshot(root, item, remaining_bytes)
            remaining_bytes -= len(screenshot.data)
            yield screenshot


def _read_screenshot(root: Path, item: EvidenceItem, max_bytes: int) -> Screenshot:
    path = root / item.row.ref
    if item.state == "gone":
        return Screenshot(item.name, item.row.status, problem="the file does not exist")
    if item.state == "intact":
        if path.stat().st_size > max_bytes:
            return Screenshot(item.name, item.row.status, problem=f"it is too large for this page; see {item.row.ref}")
        data = path.read_bytes()
        if compute_digest(data) == item.row.digest:
            return Screenshot(item.name, item.row.status, _MEDIA_TYPES.get(data[:3], "image/png"), data)
    return Screenshot(item.name, item.row.status, problem="the file no longer matches its digest")


def read_log_excerpts(root: Path, items: Sequence[EvidenceItem]) -> dict[str, str]:
    """Return an excerpt of each intact log, keyed by `<step>-<attempt>`."""
    logs = (item for item in items if item.row.kind == "command" and item.state == "intact")
    return {item.name.removesuffix(".log"): read_excerpt(root / item.row.ref, 15) for item in logs}


def list_passed_tests(root: Path, items: Sequence[EvidenceItem]) -> list[str]:
    names: set[str] = set()
    for item in items:
        if item.is_current and item.row.kind == "test" and item.state == "intact":
            with suppress(BadInput):  # the test counts remain valid without the names
                names |= {name for name, passed in junit.read_test_outcomes(root / item.row.ref).items() if passed}
    return sorted(names)


def list_recorded_checks(record: RunRecord, items: Sequence[EvidenceItem]) -> list[CheckView]:
    """A run-record has no workflow, so a check is identified by its worker, or by its name in an npm tool record."""
    attempts_by_log = {f"{row.step}-{row.attempt}.log": row for row in record.steps}
    checks_by_step = {}
    for item in items:
        row = item.row
        if not (item.is_current and row.kind == "command"):
            continue
        step = item.name.rpartition("-")[0]
        attempt = attempts_by_log.get(item.name)
        is_check = Step(step, attempt.worker).kind == "check" if attempt else step == "verify"
        if row.tests or is_check:
            result = "failed" if attempt and attempt.status != "succeeded" else row.status
            checks_by_step[step] = CheckView(step, "check", result, row.tests, row.reused.run if row.reused else None)
    return list(checks_by_step.values())


def _check_file_state(root: Path, row: EvidenceRow) -> Literal["intact", "gone", "changed"]:
    if not (root / row.ref).is_file():
        return "gone"
    item = EvidenceRecorded(row.ref, row.kind, row.subject, row.digest, "unverified", "L0", reused=row.reused)
    return "intact" if is_intact(root, item) else "changed"

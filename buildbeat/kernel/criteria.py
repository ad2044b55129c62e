"""Extracts acceptance criteria from a plan, and evaluates a reviewer's claims about each."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal

from buildbeat.common.record import Record
from buildbeat.kernel.criteria_format import parse_criteria

CriterionStatus = Literal["met", "failed", "missing", "claimed", "unverified"]

#: These texts are part of stored finding fingerprints, so rewording them would invalidate dismissals.
_SHORTFALLS = {"failed": "is not met", "missing": "has no evidence", "claimed": "is only claimed"}


class Reference(Record, frozen=True):
    """A test in the report, a line of the candidate, or a screenshot."""

    test: str | None = None
    file: str | None = None
    line: int | None = None
    screenshot: str | None = None

    def __str__(self) -> str:
        """Return the part whose existence is checked, if several are set."""
        location = f"{self.file}:{self.line}"
        return location if self.file and self.line else self.test or self.screenshot or location


class Claim(Record, frozen=True):
    id: str
    status: str
    evidence: tuple[Reference, ...] = ()


class Criterion(Record, frozen=True):
    id: str
    text: str
    status: CriterionStatus
    #: The cited references that exist, and those that do not.
    evidence: tuple[Reference, ...] = ()
    unfounded: tuple[Reference, ...] = ()

    @property
    def failure_summary(self) -> str | None:
        description = _SHORTFALLS.get(self.status)
        return description and f"Acceptance criterion {self.id} {description}: {self.text}"


def extract_criteria(documents: Iterable[str]) -> list[Criterion]:
    """Return the criteria, numbered across `documents`. Each is unverified until a review evaluates it."""
    texts = dict.fromkeys(text for document in documents for text in parse_criteria(document).texts)
    return [Criterion(f"AC-{number}", text, "unverified") for number, text in enumerate(texts, 1)]


def describe_empty_sections(documents: Mapping[str, str]) -> list[str]:
    """Return a message for each criteria heading under which no criterion was found. `documents` is by file name."""
    return [
        f"{name}:{line}: no acceptance criterion was found under this heading, so none is checked; "
        "write each as a list item, a table row or a Gherkin scenario"
        for name, document in documents.items()
        for line in parse_criteria(document).empty_section_lines
    ]


def evaluate_criterion(criterion: Criterion, claims: Sequence[Claim], exists: Callable[[Reference], bool]) -> Criterion:
    """Return `criterion` with its status. It is met only if every claim is `met` and every cited reference exists."""
    matching_claims = [claim for claim in claims if re.sub(r"\D", "", claim.id).lstrip("0") == criterion.id[3:]]
    cited_references = [reference for claim in matching_claims for reference in claim.evidence]
    valid_references = tuple(filter(exists, cited_references))
    missing_references = tuple(reference for reference in cited_references if reference not in valid_references)
    status: CriterionStatus = "met" if valid_references and not missing_references else "claimed"
    if not matching_claims or any(claim.status != "met" for claim in matching_claims):
        status = "failed" if any(claim.status == "failed" for claim in matching_claims) else "missing"
    return Criterion(criterion.id, criterion.text, status, valid_references, missing_references)

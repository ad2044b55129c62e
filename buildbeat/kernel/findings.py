"""Review findings: their identity, their severity and their similarity across rounds."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

from buildbeat.common.record import Record
from buildbeat.kernel.criteria import Claim

Severity = Literal["P0", "P1", "P2", "P3"]
Adjudication = Literal["accept", "dismiss"]

_STOP_WORDS = "a an and are as at be but by can does for from has in is it its of on or that the this to when with"
_WORD = r"[\u3040-\u30ff\u3400-\u9fff]+|[^\W_\u3040-\u30ff\u3400-\u9fff]+"


class Finding(Record, frozen=True):
    severity: Severity
    summary: str
    file: str | None = None
    line: int | None = None

    @property
    def fingerprint(self) -> str:
        text = " ".join(f"{self.severity}|{self.summary}".lower().split())
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @property
    def normalized_summary(self) -> str:
        """The severity and the summary without case and punctuation. An adjudication applies to this key."""
        characters = (
            " " if unicodedata.category(character)[0] == "P" else character
            for character in self.summary
            if character not in "'’"
        )
        return " ".join([self.severity, *"".join(characters).casefold().split()])

    def __str__(self) -> str:
        return f"[{self.severity} {self.fingerprint}] {self.summary[:300]}{format_location(self.file, self.line)}"


class Verdict(Record, frozen=True):
    status: Literal["succeeded", "failed", "blocked"] = "succeeded"
    findings: tuple[Finding, ...] = ()
    criteria: tuple[Claim, ...] = ()


def format_location(file: str | None, line: int | None) -> str:
    """Return ` (file:line)`, to append to a finding's summary, or "" without a `file`."""
    return f" ({file}{f':{line}' if line else ''})" if file else ""


def filter_above_severity(
    max_severity: Severity, findings: Iterable[Finding], dismissed: frozenset[str]
) -> list[Finding]:
    """Return the `findings` that are more severe than `max_severity` and are not in `dismissed`."""
    return [
        finding
        for finding in findings
        if finding.severity < max_severity and finding.normalized_summary not in dismissed
    ]


def filter_blocking(findings: Iterable[Finding], dismissed: frozenset[str]) -> list[Finding]:
    return filter_above_severity("P2", findings, dismissed)


def is_similar(finding: Finding, other_finding: Finding) -> bool:
    """Return whether two findings describe the same problem, regardless of wording and severity."""
    if finding.file and other_finding.file and finding.file != other_finding.file:
        return False
    terms = extract_terms(finding.summary)
    other_terms = extract_terms(other_finding.summary)
    if terms == other_terms:
        return True
    shared_count = len(terms & other_terms)
    threshold = 0.4 if finding.file and other_finding.file else 0.55
    return shared_count >= 3 and 2 * shared_count / (len(terms) + len(other_terms)) >= threshold


def extract_terms(text: str) -> set[str]:
    """Return the word stems of `text`, and character pairs for scripts that are written without spaces."""
    terms: set[str] = set()
    for word in re.findall(_WORD, text.casefold()):
        if "\u3040" <= word[0] <= "\u9fff":
            terms.update(word[index : index + 2] for index in range(max(1, len(word) - 1)))
        elif word not in _STOP_WORDS.split():
            terms.add(re.sub(r"(?<=...)(ing|ed|es|e|s)$", "", word)[:6] if word.isalpha() else word)
    return terms

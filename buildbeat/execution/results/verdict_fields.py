"""Converts a verdict's JSON fields to a `Verdict`.

A malformed optional field is normalized or dropped, so that the finding still reaches the fixer. A status or severity
with no known meaning is an error, because a guess could turn a blocking verdict into a pass.
"""

import re
from typing import Any

import msgspec

from buildbeat.kernel.findings import Verdict

_SEVERITY_BY_NAME = {
    **dict.fromkeys(("critical", "blocker"), "P0"),
    **dict.fromkeys(("high", "major"), "P1"),
    "medium": "P2",
    **dict.fromkeys(("low", "minor", "nit"), "P3"),
}
#: In order of preference.
_SUMMARY_KEYS = ("summary", "title", "message", "description")


def convert_verdict(fields: dict[str, Any], *, with_criteria: bool) -> Verdict:
    """Raise ValueError or msgspec.ValidationError if a required field is invalid."""
    normalized: dict[str, Any] = {}
    if "status" in fields:
        normalized["status"] = _normalize_keyword(fields["status"])
    findings = fields.get("findings")
    if isinstance(findings, list):
        normalized["findings"] = [_normalize_finding(finding) for finding in findings]
    elif findings is not None or "status" not in fields:
        raise ValueError('"findings" is not a list')
    if with_criteria:
        normalized["criteria"] = [_normalize_claim(claim) for claim in _list_objects(fields.get("criteria"))]
    return msgspec.convert(normalized, Verdict)


def normalize_severity(value: object) -> object:
    """Map "p1", "[P1]", 1 and "high" to "P1". Of several severities return the highest; if there is none, `value`."""
    text = str(value).strip().lower()
    levels = re.findall(r"\bp([0-3])\b", text) or re.findall(r"\A([0-3])\Z", text)
    return f"P{min(levels)}" if levels else _SEVERITY_BY_NAME.get(text, value)


def _normalize_finding(finding: object) -> object:
    if not isinstance(finding, dict):
        return finding
    texts = (finding.get(key) for key in _SUMMARY_KEYS)
    summary = next((text for text in texts if isinstance(text, str) and text.strip()), None)
    if summary is None:
        raise ValueError("a finding has an empty summary")
    return {
        "severity": normalize_severity(finding.get("severity")),
        "summary": summary,
        "file": _normalize_name(finding.get("file")),
        "line": _normalize_line(finding.get("line")),
    }


def _normalize_claim(claim: dict[str, Any]) -> dict[str, object]:
    """A dropped claim or reference leaves its criterion without evidence, which blocks the merge."""
    references = [
        {key: _normalize_name(reference.get(key)) for key in ("test", "file", "screenshot")}
        | {"line": _normalize_line(reference.get("line"))}
        for reference in _list_objects(claim.get("evidence"))
    ]
    status = _normalize_keyword(claim.get("status") or "missing")
    return {"id": str(claim.get("id")), "status": status, "evidence": references}


def _list_objects(value: object) -> list[dict[str, Any]]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, dict)]


def _normalize_keyword(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _normalize_name(value: object) -> str | None:
    """Return a non-empty string, or the first element of a list of strings."""
    if isinstance(value, list) and value:
        value = value[0]
    return value if isinstance(value, str) and value.strip() else None


def _normalize_line(value: object) -> int | None:
    """Return the first line number in 12, "12-14", "L12", [12, 14] or {"start": 12}."""
    match = re.search(r"-?\d+", str(value), re.ASCII)
    return int(match[0]) if match and re.fullmatch(r"[1-9]\d{0,8}", match[0]) else None

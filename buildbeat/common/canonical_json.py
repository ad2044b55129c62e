"""Serializes JSON as JavaScript does, for records of the npm tool that msgspec cannot reproduce or read.

Those contain floats, non-ASCII keys or lone surrogates. Records that this package writes never do.
"""

import json
import math
import re
from decimal import Decimal
from typing import Any

from buildbeat.common.record import compute_digest

_SURROGATE = "[\ud800-\udfff]"


def compute_javascript_digest(value: object) -> str:
    """Return the digest of `JSON.stringify(value)` with keys sorted by UTF-16 code unit."""
    return compute_digest(_serialize_value(value).encode())


def replace_lone_surrogates(value: Any) -> Any:
    """Return a copy of `value` that msgspec can encode, with U+FFFD in place of each lone surrogate."""
    if isinstance(value, str):
        return re.sub(_SURROGATE, "\ufffd", value)
    if isinstance(value, dict):
        return {replace_lone_surrogates(key): replace_lone_surrogates(item) for key, item in value.items()}
    return [replace_lone_surrogates(item) for item in value] if isinstance(value, list | tuple) else value


def strip_unknown_fields(evidence: Any) -> Any:
    """Remove each finding's `file` and `line` if it has the wrong type. The npm tool stores them unvalidated."""
    findings = evidence.get("findings") if isinstance(evidence, dict) else None
    for finding in findings if isinstance(findings, list) else ():
        for key, expected_type in (("file", str), ("line", int)):
            if isinstance(finding, dict) and type(finding.get(key)) is not expected_type:
                finding.pop(key, None)
    return evidence


def _serialize_value(value: object) -> str:
    if isinstance(value, dict):
        keys = sorted(value, key=lambda key: key.encode("utf-16-be", "surrogatepass"))
        return "{" + ",".join(f"{_serialize_value(key)}:{_serialize_value(value[key])}" for key in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_serialize_value, value)) + "]"
    if isinstance(value, int | float) and not isinstance(value, bool):
        return _format_number(float(Decimal(value)))
    return re.sub(_SURROGATE, lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False))


def _format_number(value: float) -> str:
    if not math.isfinite(value):
        return "null"
    shortest = Decimal(repr(value + 0.0)).normalize()
    return format(shortest, "f" if value == 0 or 1e-6 <= abs(value) < 1e21 else "e")

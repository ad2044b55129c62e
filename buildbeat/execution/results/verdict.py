"""Finds the verdict in a reviewer's output.

The verdict is the last JSON object with verdict keys that occupies whole lines. JSON inside a sentence is a quotation.
Two guards apply only to a passing verdict, because misreading one is a false pass: if the output has other text, it
must have both `status` and `findings`; and no other part of the output may look like a blocking verdict.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from buildbeat.common.errors import BuildbeatError
from buildbeat.common.text import strip_control_sequences
from buildbeat.execution.results.verdict_fields import convert_verdict, normalize_severity
from buildbeat.kernel.findings import Verdict, filter_blocking

MAX_SIZE = 2 * 1024 * 1024
#: In bytes. It exceeds MAX_SIZE, so that an oversized verdict is rejected instead of truncated.
READ_LIMIT = 4 * MAX_SIZE
MAX_DEPTH = 64
MAX_MALFORMED_OBJECTS = 500  # each costs a pass over the text
MAX_QUOTE_LENGTH = 300

#: The number of characters before an object that `_LINE_PREFIX` examines.
_MAX_PREFIX_LENGTH = 200
_OBJECT_START = re.compile(r'\{\s*"')
#: Markdown code markers and a "Verdict:" label may share a line with the verdict.
_LINE_PREFIX = re.compile(r"(?i)[ \t\ufeff]*+(?:[#*_ ]*+(?:(?:my|final) )*verdict[*_]*:[*_ ]*)?(?:`+(?:json)? *)?")
_LINE_SUFFIX = re.compile(r"[ \t`]*(?:\n|\Z)")
_FENCE = re.compile(r"(?i)[\s\ufeff]*(?:```+(?:json)?\s*)?")
_VERDICT_KEY = re.compile(r'"(?:status|findings)"\s*:')
_FINDINGS_KEY = re.compile(r'"findings"\s*:')
_FINDING_KEY = re.compile(r'[{,]\s*"(?:severity|findings)"\s*:')
_FAILED_STATUS = re.compile(r'(?i)"status"\s*:\s*"\s*(?:failed|blocked)')
_SEVERITY_VALUE = re.compile(r'"severity"\s*:\s*"?([^",}]{1,40})')


class InvalidVerdict(BuildbeatError):
    """The output contains no unambiguous, well-formed verdict."""


class _JsonObject(msgspec.Struct, frozen=True):
    start: int
    end: int
    #: The key-value pairs, with duplicate keys preserved. None if the text at `start` is not valid JSON.
    pairs: tuple[tuple[str, Any], ...] | None
    starts_line: bool
    ends_line: bool


def read_verdict(
    text: str,
    *,
    with_criteria: bool = False,
    is_review: bool = True,
    sanitize_text: Callable[[str], str] = strip_control_sequences,
) -> Verdict:
    """Return the verdict in `text`, or raise InvalidVerdict.

    Parse the `criteria` key only if `criteria` is true. `sanitize_text` is applied to a quotation before truncation.
    If `judging` is false, the worker may list findings under any key, such as those that it fixed.
    """
    try:
        return _parse_verdict(text, with_criteria, is_review)
    except (ValueError, msgspec.ValidationError) as error:
        start = sanitize_text(text[: 20 * MAX_QUOTE_LENGTH]).strip()[:MAX_QUOTE_LENGTH]
        quote = f" The output starts: {start}" if start else ""
        raise InvalidVerdict(f"No valid verdict: {sanitize_text(str(error))[:MAX_QUOTE_LENGTH]}.{quote}") from None


def _parse_verdict(text: str, with_criteria: bool, judging: bool) -> Verdict:
    if len(text) > MAX_SIZE:
        raise ValueError(f"the output is longer than the limit of {MAX_SIZE:,} characters")
    # A carriage return must not overwrite one verdict with another.
    text = strip_control_sequences(text.replace("\r", "\n"))
    if not text.strip():
        raise ValueError("the output is empty")
    objects = list(_scan_objects(text))
    is_only_content = len(objects) == 1 and _is_only_content(text, objects[0])
    needs_both_keys = judging and not is_only_content
    selected = next((item for item in reversed(objects) if _is_verdict(text, item, needs_both_keys)), None)
    if selected is None:
        raise ValueError('the output has no valid JSON object with "status" and "findings" on lines of its own')
    fields = _convert_pairs(selected.pairs)
    if judging and fields.get("findings") is None and _has_misplaced_findings(fields):
        raise ValueError('the output has findings, but not as a list under "findings" beside "status"')
    verdict = convert_verdict(fields, with_criteria=with_criteria)
    if verdict.status == "succeeded" and not filter_blocking(verdict.findings, frozenset()):
        _reject_contradiction(text, objects, selected)
    return verdict


def _scan_objects(text: str) -> Iterator[_JsonObject]:
    """Yield the outermost JSON objects in `text`, including those that fail to parse."""
    decoder = json.JSONDecoder(object_pairs_hook=tuple)
    position = 0
    malformed_count = 0
    while match := _OBJECT_START.search(text, position):
        start = match.start()
        try:
            pairs, position = decoder.raw_decode(text, start)
        except RecursionError:
            raise ValueError(f"JSON is nested more than {MAX_DEPTH} deep") from None
        except json.JSONDecodeError as error:
            pairs = None
            position = max(error.pos, match.end())
            malformed_count += 1
            if malformed_count > MAX_MALFORMED_OBJECTS:
                raise ValueError(f"the output has over {MAX_MALFORMED_OBJECTS} malformed JSON objects") from None
        prefix = text[max(0, start - _MAX_PREFIX_LENGTH) : start].rpartition("\n")[2]
        starts_line = len(prefix) < _MAX_PREFIX_LENGTH and bool(_LINE_PREFIX.fullmatch(prefix))
        yield _JsonObject(start, position, pairs, starts_line, bool(_LINE_SUFFIX.match(text, position)))


def _is_verdict(text: str, item: _JsonObject, needs_both_keys: bool) -> bool:
    if item.pairs is None or not (item.starts_line and item.ends_line):
        return False
    keys = {key for key, _ in item.pairs}
    if "findings" not in keys and ("status" not in keys or "severity" in keys):
        return False
    if {"status", "findings"} <= keys or not needs_both_keys:
        return True
    source = text[item.start : item.end]
    return bool(_FAILED_STATUS.search(source)) or _contains_blocking_finding(source)


def _is_only_content(text: str, item: _JsonObject) -> bool:
    return bool(_FENCE.fullmatch(text, 0, item.start) and _FENCE.fullmatch(text, item.end))


def _has_misplaced_findings(fields: dict[str, Any]) -> bool:
    remaining_fields = {key: value for key, value in fields.items() if key != "findings"}
    return bool(_FINDING_KEY.search(json.dumps(remaining_fields)))


def _reject_contradiction(text: str, objects: Sequence[_JsonObject], passing: _JsonObject) -> None:
    """Raise ValueError if `passing` could be a quotation next to the real, blocking verdict."""
    if _contains_blocking_verdict(text[passing.end :]):
        raise ValueError("a blocking verdict follows the passing one")
    boundaries = [*(item.start for item in objects if item.starts_line), len(text)]
    for item in objects:
        if item.pairs is None:
            if not item.starts_line:
                continue
            source = text[item.start : boundaries[bisect_right(boundaries, item.start)]]
            if item.start > passing.start and _VERDICT_KEY.search(source):
                raise ValueError("the last verdict is truncated or is not valid JSON")
            is_blocking = _contains_blocking_verdict(source)
        else:
            is_at_line_boundary = item.starts_line or item.ends_line
            is_blocking = is_at_line_boundary and _contains_blocking_verdict(text[item.start : item.end])
        if is_blocking and item is not passing:
            raise ValueError("the output has both a blocking verdict and a passing one")


def _contains_blocking_verdict(source: str) -> bool:
    """Match on the text, because a blocking verdict that is not valid JSON must also prevent a pass."""
    has_failed_status = bool(_FAILED_STATUS.search(source) and _FINDINGS_KEY.search(source))
    return has_failed_status or _contains_blocking_finding(source)


def _contains_blocking_finding(source: str) -> bool:
    return any(normalize_severity(value) in ("P0", "P1") for value in _SEVERITY_VALUE.findall(source))


def _convert_pairs(value: Any, depth: int = 0) -> Any:
    """Convert tuples of pairs to dicts, and make strings printable."""
    if depth > MAX_DEPTH:
        raise ValueError(f"JSON is nested more than {MAX_DEPTH} deep")
    if isinstance(value, list):
        return [_convert_pairs(item, depth + 1) for item in value]
    if isinstance(value, tuple):
        fields = {strip_control_sequences(key): _convert_pairs(item, depth + 1) for key, item in value}
        if len(fields) < len(value):
            raise ValueError("the verdict has a duplicate key")
        return fields
    return strip_control_sequences(value.replace("\r\n", "\n").replace("\r", "\n")) if isinstance(value, str) else value

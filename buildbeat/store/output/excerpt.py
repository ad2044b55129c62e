"""Selects the lines of a command's output that explain a failure: the first failures, and the end."""

import re
from collections.abc import Collection, Sequence
from itertools import islice

from buildbeat.common.text import LINE_WIDTH, truncate_line

OMISSION_MARKER = "[… lines omitted]"
MAX_STREAM_CHARACTERS = 6000

#: The share of the line budget for one failure: an omission marker, the failure and the lines after it.
_LINES_PER_FAILURE = 5
_FAILURE_PATTERN = re.compile(
    r"^\s*(?:not ok\b|[✖✗✘●] |E {3}|(?:--- )?FAIL\b|Traceback \(|panic:|fatal:|ERROR\b)"
    r"|(?:Error|Exception)(?: \[\w+\])?:|\berror(?: TS\d+|\[\w+\])?:|\bFAILED\b|\bpanicked at\b"
)
#: The name of a passing or pending test may contain any of the words above.
_PASS_PATTERN = re.compile(r"^\s*(?:ok\b|# Subtest:|[✔✓]|(?:--- )?PASS\b)|\bPASSED\b|# (?:TODO|SKIP)\b")


def select_excerpt(lines: Sequence[str], max_lines: int) -> list[str]:
    """Return at most `max_lines` lines, including an `OMISSION_MARKER` for each omitted range.

    The first failures get up to half of `max_lines`, and the end of `lines` gets the remainder.
    """
    if len(lines) <= max_lines or max_lines < 2:
        return _limit_characters(lines[max(len(lines) - max_lines, 0) :])
    indexes = _select_failure_indexes(lines, max_lines) | {len(lines) - 1}
    for index in reversed(range(len(lines))):
        if len(_join_lines(lines, indexes | {index})) > max_lines:
            break
        indexes.add(index)
    return _limit_characters(_join_lines(lines, indexes))


def _select_failure_indexes(lines: Sequence[str], max_lines: int) -> set[int]:
    """Return the indexes of the first failure lines and of the lines that follow each."""
    line_budget = max_lines // 2
    failure_count = max(line_budget // _LINES_PER_FAILURE, 1)
    lines_per_failure = line_budget // failure_count - 1
    failures = (index for index, line in enumerate(lines) if _is_failure(line))
    return {
        index
        for failure in islice(failures, failure_count)
        for index in range(failure, min(failure + lines_per_failure, len(lines)))
    }


def _is_failure(line: str) -> bool:
    return bool(_FAILURE_PATTERN.search(line)) and not _PASS_PATTERN.search(line)


def _join_lines(lines: Sequence[str], indexes: Collection[int]) -> list[str]:
    """Return the `lines` at `indexes`, with one marker for each gap."""
    selected_lines: list[str] = []
    next_index = 0
    for index in sorted(indexes):
        if index > next_index and OMISSION_MARKER not in (lines[index], *selected_lines[-1:]):
            selected_lines.append(OMISSION_MARKER)
        selected_lines.append(lines[index])
        next_index = index + 1
    return selected_lines


def _limit_characters(lines: Sequence[str]) -> list[str]:
    """Truncate the longest `lines` until their total length is at most `MAX_STREAM_CHARACTERS`."""
    width = LINE_WIDTH
    while width > len(OMISSION_MARKER) and sum(min(len(line), width) + 1 for line in lines) > MAX_STREAM_CHARACTERS:
        width = width * 9 // 10
    return [truncate_line(line, width) for line in lines]

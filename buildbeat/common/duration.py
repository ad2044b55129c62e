"""Parses durations such as `90m`, `1h30m`, `2.5s` and `1 day, 2 hours`."""

import re

_SECONDS_BY_UNIT_PATTERN = {
    "ms|msecs?|milliseconds?": 0.001,
    "s|secs?|seconds?": 1,
    "m|mins?|minutes?": 60,
    "h|hrs?|hours?": 3600,
    "d|days?": 86400,
    "w|weeks?": 7 * 86400,
}
_COMPONENT = rf"([0-9]{{1,9}}(?:\.[0-9]+)?) ?({'|'.join(_SECONDS_BY_UNIT_PATTERN)})(?![a-z])"
#: The pattern of a duration, for searching in longer text.
DURATION = rf"(?:{_COMPONENT},? ?)+"


def parse_duration(text: str) -> float | None:
    """Return the duration in seconds, or None unless all of `text` is a duration."""
    if not re.fullmatch(DURATION, text):
        return None
    return sum(float(amount) * _get_unit_seconds(unit) for amount, unit in re.findall(_COMPONENT, text))


def _get_unit_seconds(unit: str) -> float:
    return next(seconds for pattern, seconds in _SECONDS_BY_UNIT_PATTERN.items() if re.fullmatch(pattern, unit))

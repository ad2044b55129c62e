"""Parses an agent's output stream, which has one JSON event per line."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from buildbeat.common.duration import DURATION, parse_duration
from buildbeat.kernel.usage import Fault, Usage

#: A longer line is skipped, and a longer final message is truncated.
LINE_LIMIT = 8 * 1024**2

#: Bounded, so that their sums stay within the numeric range of the ledger.
Count = Annotated[int, Meta(ge=0, lt=10**11)]
Amount = Annotated[float, Meta(ge=0, lt=10**8)]

_INCOMPLETE_OUTPUT = "its output ended before it finished"


class StreamSummary(Struct):
    """The state accumulated from a stream. `problem` stays set until an event reports success."""

    #: The agent's final message.
    message: str | None = None
    usage: Usage | None = None
    #: Why the agent did not finish, regardless of its exit code. Always set when `fault` is.
    problem: str | None = _INCOMPLETE_OUTPUT
    fault: Fault | None = None
    #: The retry delay that the service requested.
    retry_after_ms: int | None = None
    #: The timestamp of the agent's last progress, if its events have timestamps.
    last_progress_ms: int = 0
    conversation_id: str | None = None
    #: Whether `usage` covers the whole conversation, including earlier attempts.
    is_usage_cumulative: bool = False
    #: The ids of the calls of tools that read or search files.
    read_call_ids: set[str] = field(default_factory=set)
    has_successful_read: bool = False
    last_read_error: str | None = None

    def record_read(self, error: str | None) -> None:
        """Record the result of a tool call that reads files. `error` is None if it succeeded."""
        if error is None:
            self.has_successful_read = True
        else:
            self.last_read_error = format_single_line(error, 300) or "no error message"

    def get_read_failure(self) -> str | None:
        """Return the last error if the agent tried to read files and every attempt failed."""
        return None if self.has_successful_read else self.last_read_error

    def record_success(self) -> None:
        self.problem = None
        self.fault = None
        self.retry_after_ms = None

    def clear_error(self) -> None:
        """Discard the recorded error, because the agent has made progress since."""
        self.problem = _INCOMPLETE_OUTPUT
        self.fault = None
        self.retry_after_ms = None

    def record_failure(self, problem: str, fault: Fault | None = None, retry_after_ms: int | None = None) -> None:
        self.problem = format_single_line(problem, 500) or "it reported an error"
        self.fault = fault
        self.retry_after_ms = retry_after_ms or parse_retry_delay_ms(problem)

    def add_usage(self, increment: Usage) -> None:
        total = self.usage or Usage(micro_dollars=0)
        micro_dollars = None
        if total.micro_dollars is not None and increment.micro_dollars is not None:
            micro_dollars = total.micro_dollars + increment.micro_dollars
        self.usage = Usage(
            total.input_tokens + increment.input_tokens,
            total.cached_tokens + increment.cached_tokens,
            total.output_tokens + increment.output_tokens,
            micro_dollars,
        )


def iter_lines(path: Path) -> Iterator[str]:
    """Yield the lines of `path`, except those that exceed LINE_LIMIT. Yield nothing if it does not exist."""
    with suppress(FileNotFoundError), path.open(encoding="utf-8", errors="replace", newline="\n") as file:
        is_line_start = True
        while line := file.readline(LINE_LIMIT):
            is_line_end = line.endswith("\n") or len(line) < LINE_LIMIT
            if is_line_start and is_line_end:
                yield line
            is_line_start = is_line_end


def try_decode(line: str, event_type: Any) -> object:
    """Return `line` decoded as `event_type`, or None if it is not valid JSON of that type."""
    try:
        return msgspec.json.decode(line, type=event_type)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None


def format_single_line(text: str, width: int = 200) -> str:
    collapsed = " ".join(text[: 4 * width].split())
    return collapsed if len(collapsed) <= width else collapsed[: width - 1] + "…"


def classify_status(status: int | None) -> Fault | None:
    if status in (401, 403):
        return "login"
    if status == 402:
        return "quota"
    if status == 429:
        return "rate-limit"
    return "service" if status and (status >= 500 or status == 408) else None


def classify_error_text(error: str, patterns: dict[Fault, str]) -> Fault | None:
    """Return the fault of the first of `patterns` that matches `error`, for events without an HTTP status."""
    return next((fault for fault, pattern in patterns.items() if re.search(pattern, error, re.IGNORECASE)), None)


def parse_retry_delay_ms(error: str) -> int | None:
    """Return the delay that `error` requests with a phrase such as "try again in 1m30s", or None."""
    match = re.search(rf"(?:again in|retry in|retry after|reset after) ({DURATION})", error[:4000])
    return round(1000 * (parse_duration(match[1]) or 0)) if match else None

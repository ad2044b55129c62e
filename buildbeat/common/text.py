"""Sanitizes workers' output for storage and display: removes control sequences and redacts secrets."""

import hashlib
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from buildbeat.common.errors import BadInput

REDACTED = "<REDACTED>"
LINE_WIDTH = 2000
MAX_MATCH_LENGTH = 32 * 1024  # a stream is redacted as if read at once, for matches up to this length

# One leading character class lets the regex engine skip ordinary text quickly.
_CONTROL_SEQUENCE = (
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    r"(?:(?:(?<=\x1b)\[|(?<=\x9b))[0-?]*[ -/]*[@-~]?"  # colours and cursor movement
    r"|(?:(?<=\x1b)[\]PX^_]|(?<=[\x90\x98\x9d-\x9f]))[^\x07\x1b\x9c\n]*"  # titles, links, clipboard
    r"|(?<=\x1b)[ -/]*[0-~])?"
)
_ASCII_CONTROLS = dict.fromkeys({*range(32), 127} - set(b"\t\n\r"))
_JAVASCRIPT_REGEX_TOKEN = r"\\k<(\w+)>|\\.|\[\^\]|\[(?:\\.|[^\]\\])*\]|\(\?<(?![=!])"

_Span = tuple[int, int]


def strip_control_sequences(text: str) -> str:
    """Return `text` without terminal control sequences. A line redrawn with `\\r` keeps its last version."""
    text = _remove_control_sequences(text)
    if "\r" not in text:
        return text
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))


def truncate_line(line: str, width: int = LINE_WIDTH) -> str:
    """Return `line`, with its middle replaced by an ellipsis if it is longer than `width`."""
    return line if len(line) <= width else f"{line[: width // 2]}…{line[1 - width // 2 :]}"


class SecretDigest(Struct, frozen=True):
    """Identifies a secret without storing it. `initial`, its first character, avoids hashing at every position."""

    initial: str
    length: int
    digest: str

    def find_spans(self, text: str) -> Iterator[_Span]:
        start = -1
        while (start := text.find(self.initial, start + 1)) >= 0:
            if _hash_text(text[start : start + self.length]) == self.digest:
                yield start, start + self.length


def hash_secrets(secrets: Sequence[str]) -> tuple[SecretDigest, ...]:
    return tuple(SecretDigest(part[0], len(part), _hash_text(part)) for part in split_secrets(secrets))


class Redactor:
    """Replaces matches of JavaScript-style patterns, and secrets, even where colour codes split them."""

    def __init__(
        self, patterns: Sequence[str] = (), secrets: Sequence[str] = (), digests: Sequence[SecretDigest] = ()
    ) -> None:
        self._patterns = [_compile_pattern(pattern) for pattern in patterns]
        self._patterns += [re.compile(re.escape(part)) for part in split_secrets(secrets)]
        self._digests = digests

    def __bool__(self) -> bool:
        return bool(self._patterns or self._digests)

    def redact_text(self, text: str) -> str:
        return _replace_spans(text, self._find_secret_spans(text)) if self else text

    def redact_lines(self, text: str) -> str:
        """Like `redact_text`, but preserve line numbers."""
        return _replace_spans(text, self._find_secret_spans(text), keep_lines=True) if self else text

    def redact_bytes(self, data: bytes) -> bytes:
        return _encode_text(self.redact_text(_decode_bytes(data))) if self else data

    def redact_stream(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Redact in constant memory, buffering the end of each chunk in case a match continues in the next."""
        if not self:
            yield from chunks
            return
        pending = b""
        for chunk in chunks:
            redacted_prefix, remainder = self._redact_prefix(_decode_bytes(pending + chunk))
            pending = _encode_text(remainder)
            yield _encode_text(redacted_prefix)
        yield self.redact_bytes(pending)

    def _redact_prefix(self, text: str) -> tuple[str, str]:
        """Return the redacted prefix of `text` that more input cannot change, and the unredacted remainder."""
        limit = max(len(text) - MAX_MATCH_LENGTH, 0)
        split_index = text.rfind("\n", max(limit - MAX_MATCH_LENGTH, 0), limit) + 1 or limit
        spans = [span for span in self._find_secret_spans(text) if span[0] < split_index]
        if not spans or spans[-1][1] < split_index:
            return _replace_spans(text[:split_index], spans), text[split_index:]
        start = spans.pop()[0]
        # The middle of a very long match would be replaced anyway, so it is not buffered.
        match_head = text[start : min(start + MAX_MATCH_LENGTH, split_index)]
        return _replace_spans(text[:start], spans), match_head + text[split_index:]

    def _find_secret_spans(self, text: str) -> list[_Span]:
        spans = self._find_matches(text)
        visible_text = _remove_control_sequences(text)
        if len(visible_text) < len(text) and (visible_spans := self._find_matches(visible_text)):
            spans += _map_spans_to_raw_text(visible_spans, text)
        return _merge_spans(spans)

    def _find_matches(self, text: str) -> list[_Span]:
        spans = [match.span() for pattern in self._patterns for match in pattern.finditer(text) if match[0]]
        return spans + [span for digest in self._digests for span in digest.find_spans(text)]


def _remove_control_sequences(text: str) -> str:
    # Most output is plain ASCII, which `translate` detects several times faster than a regular expression.
    if text.isascii() and len(text.translate(_ASCII_CONTROLS)) == len(text):
        return text
    return re.sub(_CONTROL_SEQUENCE, "", text)


def translate_regex(pattern: str) -> str:
    """Convert JavaScript's named groups and `[^]` in `pattern` to Python's, as configs for the npm tool use them."""

    def translate_token(token: re.Match[str]) -> str:
        return f"(?P={token[1]})" if token[1] else {"[^]": r"[\s\S]", "(?<": "(?P<"}.get(token[0], token[0])

    return re.sub(_JAVASCRIPT_REGEX_TOKEN, translate_token, pattern)


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(translate_regex(pattern), re.ASCII | re.MULTILINE)
    except re.error as error:
        raise BadInput(f"redact pattern {pattern!r} is not a valid regular expression: {error}") from None


def split_secrets(secrets: Sequence[str]) -> list[str]:
    """Return each secret and its lines of 8 or more characters, since output is also redacted line by line."""
    lines = [line.strip() for secret in secrets for line in secret.splitlines() if len(line.strip()) >= 8]
    return [part for part in dict.fromkeys([*secrets, *lines]) if part]


def _map_spans_to_raw_text(spans: list[_Span], raw_text: str) -> list[_Span]:
    """Convert `spans` from offsets in the visible text to offsets in `raw_text`, which has control sequences."""
    positions = []
    removed_lengths = [0]
    for match in re.finditer(_CONTROL_SEQUENCE, raw_text):
        positions.append(match.start() - removed_lengths[-1])
        removed_lengths.append(removed_lengths[-1] + len(match[0]))
    return [
        (
            start + removed_lengths[bisect_right(positions, start)],
            end + removed_lengths[bisect_right(positions, end - 1)],
        )
        for start, end in spans
    ]


def _merge_spans(spans: list[_Span]) -> list[_Span]:
    merged_spans: list[_Span] = []
    for start, end in sorted(spans):
        if merged_spans and start < merged_spans[-1][1]:
            merged_spans[-1] = merged_spans[-1][0], max(end, merged_spans[-1][1])
        else:
            merged_spans.append((start, end))
    return merged_spans


def _replace_spans(text: str, spans: list[_Span], *, keep_lines: bool = False) -> str:
    parts = []
    position = 0
    for start, end in spans:
        parts += [text[position:start], REDACTED, "\n" * text.count("\n", start, end) if keep_lines else ""]
        position = end
    return "".join([*parts, text[position:]])


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _decode_bytes(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _encode_text(text: str) -> bytes:
    return text.encode(errors="surrogateescape")

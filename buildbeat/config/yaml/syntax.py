"""Parses YAML into a tree of strings with line numbers.

Only the parser's events are used. A scalar is interpreted later, according to its expected type, so `on`, `off`,
`3.10` and `007` are never converted implicitly.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from msgspec import Struct

MAX_BYTES = 1 << 20
MAX_DEPTH = 64
#: These limits apply with every alias expanded.
MAX_VALUES = 100_000
MAX_CHARACTERS = 8 * MAX_BYTES

_QUOTING_ADVICE = "put the value in quotes"
_NO_BREAK_SPACE_MESSAGE = f"contains a no-break space (U+00A0); replace it with a plain space, or {_QUOTING_ADVICE}"
_ADVICE_BY_PARSER_MESSAGE = {
    "mapping values are not allowed": f"check the indentation; if a value contains ': ', {_QUOTING_ADVICE}",
    "cannot start any token": f"indent with spaces, not tabs; if a value starts with @, ` or %, {_QUOTING_ADVICE}",
    "tab character": "indent with spaces, not tabs",
    "escape": "inside double quotes a backslash is an escape; use single quotes",
    "hexdecimal": "inside double quotes a backslash is an escape; use single quotes",
    "alphabetic or numeric": f"if a value starts with * or &, {_QUOTING_ADVICE}",
    "nesting depth": f"nested more than {MAX_DEPTH} levels deep",
    "quoted scalar": "a quote is not closed",
    "expected ':'": "write `key: value`, with a space after the colon",
    "": f"check the indentation; if a value starts with a quote or other punctuation, {_QUOTING_ADVICE} as a whole",
}
_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map")}


class Node(Struct, frozen=True):
    value: "str | list[Node] | dict[str, Node]"
    #: For the value of a key, the key's line.
    line: int
    quoted: bool = False

    @property
    def is_blank(self) -> bool:
        return self.value == "" and not self.quoted

    @property
    def is_null(self) -> bool:
        return self.value in ("null", "Null", "NULL", "~") and not self.quoted


class YamlSyntaxError(Exception):
    """An error after which the file cannot be parsed further."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


@lru_cache(maxsize=16)  # one command reads the same files and presets several times
def parse_yaml(data: bytes) -> tuple[Node, list[tuple[int, str, str]]]:
    """Return the tree, and the line, name and error of each duplicate key. The result is cached: do not mutate it."""
    import yaml

    if len(data) > MAX_BYTES:
        raise YamlSyntaxError(0, f"the file is larger than {MAX_BYTES >> 20} MiB")
    try:
        builder = _TreeBuilder(yaml.parse(data, yaml.CBaseLoader))
        return builder.build_document(), builder.duplicate_keys
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise YamlSyntaxError(line, f"{error.reason}; save the file as UTF-8 text") from None
    except yaml.MarkedYAMLError as error:
        raise _translate_parser_error(error, data) from None


def _translate_parser_error(error: Any, data: bytes) -> YamlSyntaxError:
    parser_message = f"{error.problem} {error.context or ''}".strip()
    is_scanner_error = "scanning" in (error.context or "") or "flow" in (error.context or "")
    mark = error.context_mark if is_scanner_error else error.problem_mark
    advice = next(text for fragment, text in _ADVICE_BY_PARSER_MESSAGE.items() if fragment in parser_message)
    line = mark.line + 1 if mark else 0
    text = b"".join(data.splitlines()[line - 1 : line])
    if text.startswith(b"```"):
        advice = "remove the Markdown code fence"
    elif "\xa0".encode() in text:
        advice = f"the line {_NO_BREAK_SPACE_MESSAGE}"
    return YamlSyntaxError(line, f"not valid YAML ({parser_message}): {advice}")


def create_node(value: object) -> Node:
    """Return the tree for a Python `value` that does not come from a file."""
    if isinstance(value, Mapping):
        return Node({str(key): create_node(item) for key, item in value.items()}, 0)
    if isinstance(value, list | tuple):
        return Node([create_node(item) for item in value], 0)
    return Node("null" if value is None else str(value), 0, quoted=isinstance(value, str))


class _Anchor(Struct, frozen=True):
    """An anchored node, and the size that each alias of it adds to the document."""

    node: Node
    value_count: int
    character_count: int
    height: int


class _TreeBuilder:
    def __init__(self, events: Iterator[Any]) -> None:
        self.events = events
        self.duplicate_keys: list[tuple[int, str, str]] = []
        self.anchors: dict[str, _Anchor] = {}
        self.value_count = 0
        self.character_count = 0
        self.max_depth = 0

    def build_document(self) -> Node:
        root = Node("", 1)
        for event in self.events:
            if _get_event_kind(event) == "DocumentStart":
                node = self._build_node(next(self.events), 1)
                if not (root.is_blank or node.is_blank):
                    raise YamlSyntaxError(
                        _get_line_number(event), "a second YAML document starts here; a file may contain only one"
                    )
                root = root if node.is_blank else node
        return root

    def _build_node(self, event: Any, depth: int) -> Node:
        line = _get_line_number(event)
        if _get_event_kind(event) == "Alias":
            if event.anchor not in self.anchors:
                raise YamlSyntaxError(
                    line, f"*{event.anchor} refers to no anchor above it; if it is text, {_QUOTING_ADVICE}"
                )
            anchor = self.anchors[event.anchor]
            self._enforce_limits(line, anchor.value_count, anchor.character_count, depth + anchor.height)
            return anchor.node
        if event.tag and event.tag not in _PLAIN_TAGS:
            raise YamlSyntaxError(line, f"YAML reads {event.tag} as a tag, which is not supported; {_QUOTING_ADVICE}")
        previous_value_count = self.value_count
        previous_character_count = self.character_count
        previous_max_depth = self.max_depth
        self.max_depth = 0
        self._enforce_limits(line, 1, len(getattr(event, "value", "")), depth)
        if _get_event_kind(event) == "Scalar":
            node = _build_scalar(event)
        else:
            items = list(self._build_children(depth + 1))
            node = Node(items if _get_event_kind(event) == "SequenceStart" else self._build_mapping(items), line)
        if event.anchor:
            self.anchors[event.anchor] = _Anchor(
                node,
                value_count=self.value_count - previous_value_count,
                character_count=self.character_count - previous_character_count,
                height=self.max_depth - depth,
            )
        self.max_depth = max(self.max_depth, previous_max_depth)
        return node

    def _build_children(self, depth: int) -> Iterator[Node]:
        while not _get_event_kind(event := next(self.events)).endswith("End"):
            yield self._build_node(event, depth)

    def _build_mapping(self, items: list[Node]) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        merged_entries: dict[str, Node] = {}
        for key, node in zip(items[::2], items[1::2], strict=True):
            if not isinstance(key.value, str):
                raise YamlSyntaxError(
                    key.line, f"a key must be text; if this is a value with braces, {_QUOTING_ADVICE}"
                )
            if key.value == "<<" and not key.quoted:
                for source in node.value[::-1] if isinstance(node.value, list) else [node]:
                    if not isinstance(source.value, dict):
                        raise YamlSyntaxError(key.line, "<< merges maps only")
                    merged_entries |= source.value
            elif first_entry := entries.get(key.value):
                self.duplicate_keys.append((key.line, key.value, f"repeats the key on line {first_entry.line}"))
            else:
                entries[key.value] = Node(node.value, key.line, node.quoted)
        return merged_entries | entries

    def _enforce_limits(self, line: int, value_count: int, character_count: int, depth: int) -> None:
        """Add a node's size to the totals, and raise YamlSyntaxError if a total exceeds its limit."""
        self.value_count += value_count
        self.character_count += character_count
        self.max_depth = max(self.max_depth, depth)
        if depth > MAX_DEPTH:
            raise YamlSyntaxError(line, f"nested more than {MAX_DEPTH} levels deep")
        if self.value_count > MAX_VALUES or self.character_count > MAX_CHARACTERS:
            limits = f"{MAX_VALUES:,} values or {MAX_CHARACTERS >> 20} MiB of text"
            raise YamlSyntaxError(line, f"more than {limits}, with aliases expanded")


def _build_scalar(event: Any) -> Node:
    if event.style or str(event.tag).endswith(":str"):
        return Node(event.value, _get_line_number(event), quoted=True)
    # The parser strips only ASCII whitespace, but input methods can insert invisible full-width spaces.
    text = event.value.strip()
    if "\xa0" in text:
        raise YamlSyntaxError(_get_line_number(event), _NO_BREAK_SPACE_MESSAGE)
    return Node(text, _get_line_number(event))


def _get_event_kind(event: object) -> str:
    return type(event).__name__.removesuffix("Event")


def _get_line_number(event: Any) -> int:
    return int(event.start_mark.line) + 1

"""Parses a card's dependencies. Text that is not a list of ids is returned as unparsed, never dropped."""

import re

from msgspec import Struct

_ID = r"[a-z]\w*(?:-[\w.-]*\w|\.[\w.-]*\d\w*)"
_LINK_TARGET = r"\]\([^)]*\)"
_REFERENCE = rf"\[?{_ID}(?:{_LINK_TARGET})?"
_LABEL = r"\bdepends[-_\s]on[:：]"
_NO_DEPENDENCY = r"none|no|nothing|n/?a|[-–—]+|[无無]"
_SEPARATOR = r"[,，、;；&+/]|\band\b|<br\s*/?>"
#: The connectors of the lists and ranges that the tag syntax does not support.
_CONNECTOR = rf"{_SEPARATOR}|[-–—~～…→至到]|->|\.\.+|\b(?:to|through|thru|until|or)\b"

#: A `depends-on:A,B` tag, whose group `dependencies` is the list of ids.
DEPENDENCY_TAG = rf"`?{_LABEL}\s*`?(?P<dependencies>{_REFERENCE}(?:`?\s*[,，、]\s*`?{_REFERENCE})*)`?"


class Dependencies(Struct, frozen=True, gc=False):
    ids: tuple[str, ...] = ()
    #: The source text, if any part of it cannot be parsed.
    unparsed: str | None = None


def parse_dependency_cell(cell: str) -> Dependencies:
    """Parse a `Depends on` cell, which contains ids and separators, or a word for "none"."""
    text = re.sub(rf"(?i){_LINK_TARGET}|{_LABEL}|[*`\[\]()]|\b_+|_+\b", " ", cell).strip().removesuffix(".")
    if not text or re.fullmatch(_NO_DEPENDENCY, text, re.IGNORECASE):
        return Dependencies()
    remainder = re.sub(rf"(?i){_ID}|{_SEPARATOR}", "", text).strip()
    return Dependencies(tuple(re.findall(_ID, text, re.IGNORECASE)), cell if remainder else None)


def find_unparsed_tag(text: str) -> str | None:
    """Return the first `depends-on:` tag in `text` that has no id, or continues in an unsupported syntax."""
    for label in re.finditer(rf"(?i)`?{_LABEL}", text):
        source = text[label.start() :]
        if tag := re.match(DEPENDENCY_TAG, source, re.IGNORECASE):
            is_valid = not _is_list_continued(tag, source[tag.end() :])
        else:  # a code span with only the label is prose about the tag
            is_valid = bool(re.match(rf"(?i)`{_LABEL}`|`?{_LABEL}\s*(?:{_NO_DEPENDENCY})?\s*(?:[`.)]?$|`\s)", source))
        if not is_valid:
            return source
    return None


def _is_list_continued(tag: re.Match[str], suffix: str) -> bool:
    if tag[0].count("`") % 2:
        # The tag's code span is still open, so it may only contain other tags.
        return any(not re.match(r"(?i)[a-z-]+:|manual-", word) for word in suffix.partition("`")[0].split())
    id_prefix = re.escape(re.split(r"[-.]", tag["dependencies"].lstrip("["))[0])
    next_item = rf"(?:{_CONNECTOR})\s*)+[`\[]*(?:[a-z][\w-]*-)?\d"
    return bool(re.match(rf"(?i)\s*(?:(?:{next_item}|[`\[]*{id_prefix}-\w)", suffix))

"""Extracts the title of a Work, for commit subjects, reports and pull requests."""

import re
from collections.abc import Iterator

_MAX_LENGTH = 160
#: Headings that name only the kind of document.
_GENERIC_TITLES = ("intent", "spec", "plan", "goal")
#: The first line must be a key, since `---` is also a thematic break.
_FRONT_MATTER = re.compile(r"(---|\+\+\+) *\n((?:#.*\n)*[\w-]+ *[:=].*\n(?:.*\n)*?)(?:\1|\.\.\.) *(?:\n|\Z)")
_TITLE_KEY = re.compile(r"""^title[ \t]*[:=][ \t]*(["']?)([^\s|>].*?)\1[ \t]*$""", re.MULTILINE)
_COMMENT_OR_CODE = re.compile(r"(`[^`\n]*`)|<!--.*?(?:-->|\Z)", re.DOTALL)
_HEADING_MARKERS = re.compile(r"^#+(?!\d)|\s#+$")


def extract_title(*documents: str | None) -> str:
    """Return the first title in the Markdown `documents`, or "". Redact them first: truncation can split a secret."""
    lines = (line for document in documents for line in _iterate_text_lines(document or ""))
    title = next((line for line in lines if line.lower() not in _GENERIC_TITLES), "")
    return title if len(title) <= _MAX_LENGTH else f"{title[: _MAX_LENGTH - 1]}…"


def _iterate_text_lines(document: str) -> Iterator[str]:
    """Yield the front matter's `title`, then each line with a letter or digit, without comments or heading markers."""
    text = document.removeprefix("\ufeff").replace("\r\n", "\n").lstrip()
    if front_matter := _FRONT_MATTER.match(text):
        if title_key := _TITLE_KEY.search(front_matter[2]):
            yield title_key[2]
        text = text[front_matter.end() :]
    for line in _COMMENT_OR_CODE.sub(r"\1", text).splitlines():
        if any(map(str.isalnum, line)):
            yield _HEADING_MARKERS.sub("", line.strip()).strip()

"""Intent drafts: Markdown files in Git whose first line is a header. The header stores the triage decision."""

import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from buildbeat.common.files import replace_file
from buildbeat.observe.drafts.model import Header
from buildbeat.store.json_lines import decode_json
from buildbeat.store.layout import Repo

_HEADER_PATTERN = re.compile(rb"(?:\xef\xbb\xbf)?<!-- buildbeat-intent (.*) -->\s*")


class Draft(Struct, frozen=True):
    path: Path
    header: Header
    body: str
    #: Header keys that this version does not define. They are preserved when the draft is rewritten.
    unknown_fields: dict[str, Any] = field(default_factory=dict)


class Drafts(Struct, frozen=True):
    valid: list[Draft]
    problems: list[str]

    def find_draft(self, fingerprint: str) -> Draft | None:
        return next((draft for draft in self.valid if draft.header.fingerprint == fingerprint), None)


def get_drafts_directory(repo: Repo) -> Path:
    return repo.root / "delivery/observe/intents"


def read_drafts(repo: Repo) -> Drafts:
    """Return the valid drafts, and an error message for each invalid file."""
    drafts = Drafts([], [])
    for path in sorted(get_drafts_directory(repo).glob("[!.]*.md")):
        try:
            drafts.valid.append(_read_draft(path))
        except (OSError, ValueError, RecursionError) as error:
            drafts.problems.append(f"{repo.get_relative_path(path)}:1: invalid draft ({error}); fix or delete the file")
    return drafts


def write_draft(draft: Draft) -> None:
    header = msgspec.json.encode(msgspec.to_builtins(draft.header) | draft.unknown_fields)
    line = b"<!-- buildbeat-intent %b -->\n" % header.replace(b">", rb"\u003e")  # a note must not end the comment
    replace_file(draft.path, line + draft.body.encode(errors="surrogateescape"))


def _read_draft(path: Path) -> Draft:
    first_line, _, body = path.read_bytes().partition(b"\n")
    match = _HEADER_PATTERN.fullmatch(first_line)
    if not match:
        raise ValueError("its first line is not a buildbeat-intent header")
    fields = decode_json(match[1], dict[str, Any])
    unknown_fields = {key: value for key, value in fields.items() if key not in Header.__struct_encode_fields__}
    return Draft(path, msgspec.convert(fields, Header), body.decode(errors="surrogateescape"), unknown_fields)

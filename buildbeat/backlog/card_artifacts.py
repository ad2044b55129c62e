"""Generates a Work's intent and plan from its card: the row without its status, and the linked specification."""

import re
from pathlib import Path
from urllib.parse import unquote

from buildbeat.backlog.model import Card
from buildbeat.common.newlines import normalize_newlines
from buildbeat.common.record import compute_digest
from buildbeat.store.layout import Repo
from buildbeat.store.works.work import read_artifacts

#: This header and the generated text are stored formats: rewording them would invalidate accepted plans.
_HEADER = b"<!-- Written from the backlog, and again whenever the card changes, unless it is edited here. %s -->\n"


def build_card_artifacts(repo: Repo, backlog_path: Path, card: Card, *, with_intent: bool) -> dict[str, bytes]:
    """Return the expected content of each artifact, by name. An artifact that a user wrote or edited is unchanged."""
    row_text = _format_row(card)
    texts = {"intent": row_text, "plan": row_text + _format_spec(repo, backlog_path, card)}
    existing = read_artifacts(repo, card.id, texts)
    if not (with_intent or is_generated(existing.get("intent", b""))):
        del texts["intent"]
    edited = {name: content for name, content in existing.items() if name in texts and not is_generated(content)}
    return {name: _add_header(text.encode()) for name, text in texts.items()} | edited


def is_generated(content: bytes) -> bool:
    """Return whether `content` was generated from a card and has not been edited since."""
    content = normalize_newlines(content)
    return content == _add_header(content.partition(b"\n")[2])


def _find_spec_path(repo: Repo, backlog_path: Path, link: str) -> Path | None:
    """Resolve `link` against the backlog's directory, then the repository root. Ignore a file outside both."""
    relative_path = unquote(link.partition("#")[0]).lstrip("/").replace("\0", "")
    allowed_directories = (repo.root, backlog_path.resolve().parent)
    for directory in (backlog_path.parent, repo.root):
        path = (directory / relative_path).resolve()
        if any(map(path.is_relative_to, allowed_directories)) and path.is_file():
            return path
    return None


def _add_header(body: bytes) -> bytes:
    short_digest = compute_digest(body).removeprefix("sha256:")[:12]
    return _HEADER % short_digest.encode() + body


def _format_row(card: Card) -> str:
    fields = {"Epic": card.epic, "Feature": card.feature, "Builds on": ", ".join(card.depends_on)}
    lines = [*(f"{name}: {value}" for name, value in fields.items() if value), *card.notes]
    return f"# {card.id}: {card.title}\n\n" + "".join(f"- {line}\n" for line in lines)


def _format_spec(repo: Repo, backlog_path: Path, card: Card) -> str:
    if not card.link:
        return ""
    path = _find_spec_path(repo, backlog_path, card.link)
    if path is None:
        return f"\nThe card links to {card.link}, which is not a file in this repository.\n"
    anchor = unquote(card.link.partition("#")[2]).lower()
    section = _extract_section(path.read_text("utf-8-sig", errors="replace"), anchor)
    return f"\nFrom {repo.get_relative_path(path)}:\n\n{section.strip()}\n"


def _extract_section(text: str, anchor: str) -> str:
    """Return the section that `anchor` names, or else all of `text`. One file often specifies many cards."""
    if not anchor:
        return text
    from markdown_it import MarkdownIt

    lines = text.split("\n")
    tokens = MarkdownIt().parse(text)
    heading_tags = {token.map[0]: token.tag for token in tokens if token.type == "heading_open" and token.map}
    anchor_pattern = re.compile(rf"""<a\s[^>]*(id|name)=["']?{re.escape(anchor)}["'\s>]""", re.IGNORECASE)
    anchor_index = next((index for index, line in enumerate(lines) if anchor_pattern.search(line)), len(lines))
    matching_indexes = [index for index in heading_tags if index >= anchor_index]
    if not matching_indexes:
        matching_indexes = [index for index in heading_tags if f"{_make_slug(lines[index])}-".startswith(f"{anchor}-")]
    if not matching_indexes:
        return text
    start = matching_indexes[0]
    end = next((index for index, tag in heading_tags.items() if index > start and tag <= heading_tags[start]), None)
    return "\n".join(lines[start:end])


def _make_slug(heading: str) -> str:
    return re.sub(r"[^\w -]", "", heading.lower()).strip().replace(" ", "-")

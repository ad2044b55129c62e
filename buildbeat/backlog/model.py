"""A card is a Work's row in the backlog. This module parses its status cell and validates cards against each other."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from buildbeat.kernel.scope import format_list

Status = Literal["todo", "in-progress", "done", "hold", "cut", "unknown"]

#: The kinds of card that the loop builds, highest priority first.
BUILDABLE_KINDS = ("FIX", "US", "REFACTOR")
STATUS_LABELS: dict[Status, str] = {
    "todo": "📋 Todo",
    "in-progress": "🔨 In Progress",
    "done": "✅ Done",
    "hold": "🚫 Hold",
}

#: For each status, a pattern of its keywords and a string of its emoji.
_STATUS_SPELLINGS: dict[Status, tuple[str, str]] = {
    "todo": ("to[\\s_-]?do|open|ready|planned|backlog|not started|待办|待辦", "📋⬜"),
    "in-progress": ("in[\\s_-]?progress|in review|doing|wip|进行中|進行中", "🔨🚧🔄"),
    "done": ("done|completed?|merged|shipped|已?完成", "✅✔☑"),
    "hold": ("(?:on[\\s_-]?)?hold|blocked|deferred|paused|暂缓|暫緩", "🚫⏸⛔🔒"),
    "cut": ("cut|cancell?ed|dropped|won['’]?t (?:do|fix)|已?取消", "✂🗑❌"),
}
_MAX_CYCLE_IDS_SHOWN = 20


class Card(Struct, frozen=True, gc=False):
    id: str
    line: int
    title: str
    #: The raw text of the status cell.
    status_cell: str
    epic: str | None = None
    feature: str | None = None
    #: The link target of the id cell.
    link: str | None = None
    depends_on: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    #: The remaining cells, each as `header: text`.
    notes: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        return self.id.partition("-")[0].upper()

    @property
    def declared_status(self) -> Status:
        """The status in the cell, which can differ from the status that `derive_card_status` returns."""
        return parse_status_cell(self.status_cell)[0]


class Problem(Struct, frozen=True):
    line: int
    message: str
    cards: tuple[str, ...] = ()
    #: Whether the cards share an id, which makes the row of a Run ambiguous.
    is_duplicate: bool = False


@lru_cache(maxsize=1024)
def parse_status_cell(cell: str) -> tuple[Status, str]:
    """Return the status and the comment after it. A keyword overrides an emoji, and an empty cell means `todo`."""
    for status, (keywords, _) in _STATUS_SPELLINGS.items():
        if match := re.match(rf"[\W_]*(?:{keywords})(?![a-z0-9])[*_`]*(.*)", cell, re.IGNORECASE):
            return status, match[1]
    for status, (_, emoji) in _STATUS_SPELLINGS.items():
        if match := re.match(rf"[*_` ]*[{emoji}]\ufe0f?[*_`]*(.*)", cell):
            return status, match[1]
    return "unknown" if cell else "todo", ""


def replace_status_label(cell: str, status: Status, reason: str | None = None) -> str:
    """Return `cell` with the label of `status`. Keep a user's comment, but remove the reason of a previous hold."""
    previous_status, comment = parse_status_cell(cell)
    if previous_status == "hold":
        comment = re.sub(r"^\s*\([^)]*\)", "", comment)
    if status == "hold" and comment.lstrip().startswith("("):  # otherwise the comment would be parsed as the reason
        reason = reason or "no reason given"
    reason_suffix = f" ({reason.replace('(', '[').replace(')', ']')})" if reason else ""
    return STATUS_LABELS[status] + reason_suffix + comment


def find_card_problems(cards: Sequence[Card]) -> Iterator[Problem]:
    cards_by_id: dict[str, Card] = {}
    for card in cards:
        first_card = cards_by_id.setdefault(card.id.upper(), card)
        if first_card is not card:
            message = f"duplicate id: {card.id} is also on line {first_card.line}"
            yield Problem(card.line, message, (first_card.id, card.id), is_duplicate=True)
        if card.declared_status == "unknown":
            message = f"{card.id} has the unknown status {card.status_cell!r}; use Todo, In Progress, Done, Hold or Cut"
            yield Problem(card.line, message, (card.id,))
    for card in cards:
        if unknown_ids := [card_id for card_id in card.depends_on if card_id.upper() not in cards_by_id]:
            yield Problem(card.line, f"{card.id} has an unknown dependency: {format_list(unknown_ids)}", (card.id,))
    for cycle in _find_cycles({card.id: card.depends_on for card in cards_by_id.values() if card.depends_on}):
        shown_ids = cycle[:_MAX_CYCLE_IDS_SHOWN]
        if len(cycle) > _MAX_CYCLE_IDS_SHOWN:
            shown_ids.append("...")
        message = f"dependency cycle: {' -> '.join([*shown_ids, cycle[0]])}"
        yield Problem(cards_by_id[cycle[0].upper()].line, message, tuple(cycle))


def _find_cycles(dependencies: dict[str, tuple[str, ...]]) -> Iterator[list[str]]:
    """Yield cycles, each starting at a card that no earlier cycle contains.

    The depth-first search is iterative, because a chain can be as long as the backlog.
    """
    visited_ids: set[str] = set()
    reported_ids: set[str] = set()
    for start_id in dependencies:
        stack = {} if start_id in visited_ids else {start_id: iter(dependencies[start_id])}
        while stack:
            dependency = next(stack[next(reversed(stack))], None)
            if dependency is None:
                visited_ids.add(stack.popitem()[0])
            elif dependency in stack and dependency not in reported_ids:
                path = list(stack)
                cycle = path[path.index(dependency) :]
                reported_ids.update(cycle)
                yield cycle
            elif dependency in dependencies and dependency not in visited_ids and dependency not in stack:
                stack[dependency] = iter(dependencies[dependency])

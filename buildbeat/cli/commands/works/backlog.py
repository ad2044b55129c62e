"""`backlog list`, `add`, `hold` and `release`."""

from typing import Annotated

from buildbeat.backlog.model import Status
from buildbeat.backlog.snapshot import CardView
from buildbeat.cli.options import ConfigOption, ContextOption, EpicOption, JsonOption, UserContextOption
from buildbeat.cli.output import print_hints, print_json, print_lines
from buildbeat.cli.rendering.table import align_rows
from buildbeat.common.errors import create_hint
from buildbeat.common.styled_text import Line, Span, Style, make_bold, make_dim
from buildbeat.services import backlog

CardArgument = Annotated[str, "the id of the card", "CARD"]

_STATUS_STYLES: dict[Status, Style] = {
    "done": "green",
    "in-progress": "cyan",
    "hold": "yellow",
    "cut": "dim",
    "unknown": "red",
}


def list_cards(
    *, context: ContextOption, epic: EpicOption = None, config: ConfigOption = None, json: JsonOption = False
) -> None:
    """List the cards, each with the status that is derived from its Runs and Git."""
    listing = backlog.list_cards(context, epic=epic, config_path=config)
    if json:
        print_json(listing.cards)
    elif listing.cards:
        print_lines(*_render_cards(listing.cards))
    else:
        print_lines(f"{listing.backlog_path} has no table with ID and Status columns, or no card")


def add_card(
    title: Annotated[str, "what to build", "TITLE"],
    *,
    context: ContextOption,
    kind: Annotated[str, "US (the default), FIX, REFACTOR or IDEA", "KIND"] = "US",
    id_: Annotated[str | None, "the id of the card (default: the next id of its kind)", "ID"] = None,
    epic: Annotated[str | None, "the epic of the card; a new name creates an epic", "NAME"] = None,
    depends_on: Annotated[list[str] | None, "comma-separated cards that must be merged first", "IDS"] = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Add a card to the backlog. The backlog file is created if it does not exist."""
    update = backlog.add_card(
        context, title, kind=kind, card_id=id_, epic=epic, depends_on=depends_on or (), config_path=config
    )
    _print_update(update, f"added {update.card_id} to {update.backlog_path}", json)


def hold_card(
    card: CardArgument,
    *,
    context: ContextOption,
    reason: Annotated[str | None, "the reason to write in the status cell", "TEXT"] = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Prevent the loop from selecting a card. An existing Run of the card continues."""
    update = backlog.hold_card(context, card, reason=reason, config_path=config)
    _print_update(update, f"{update.card_id} is on hold", json)


def release_card(
    card: CardArgument, *, context: UserContextOption, config: ConfigOption = None, json: JsonOption = False
) -> None:
    """Take a card off hold, and reset its failure count."""
    update = backlog.release_card(context, card, config_path=config)
    _print_update(update, f"{update.card_id} is released", json)
    if update.blocking_run_id and not json:
        reason = "the loop skips the card until this Run is resolved"
        print_hints([create_hint("status", "--run", update.blocking_run_id, why=reason)])


def _render_cards(cards: list[CardView]) -> list[Line]:
    rows = align_rows((card.id, Span(card.status, _STATUS_STYLES.get(card.status, "")), card.title) for card in cards)
    lines: list[Line] = []
    current_epic = None
    for card, row in zip(cards, rows, strict=True):
        if card.epic != current_epic:
            current_epic = card.epic
            if lines:
                lines.append("")
            lines.append([make_bold(current_epic or "(no epic)")])
        lines.append([*row, make_dim(f"  after {', '.join(card.depends_on)}")] if card.depends_on else row)
    return lines


def _print_update(update: backlog.CardUpdate, message: str, json: bool) -> None:
    if json:
        print_json({"id": update.card_id})
    else:
        print_lines(message)

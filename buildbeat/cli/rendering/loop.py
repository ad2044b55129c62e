"""Renders the loop's status and the cards that it skipped."""

from collections.abc import Sequence

from buildbeat.backlog.circuit_breakers import LoopEvent
from buildbeat.cli.output import render_hints
from buildbeat.cli.rendering.table import align_rows
from buildbeat.common.styled_text import Line, Span, make_dim
from buildbeat.kernel.scope import format_list
from buildbeat.scheduler.eligibility import SkippedCard
from buildbeat.scheduler.status import LoopView

_MAX_HINTS = 10


def render_pause(pause: LoopEvent) -> list[Line]:
    cause = f" by {pause.by}" + (f": {pause.reason}" if pause.reason else "")
    return [[Span("PAUSED", "yellow"), cause], *(f"  {detail}" for detail in pause.details)]


def render_loop_status(view: LoopView) -> list[Line]:
    rows = {
        "loop go": "is running" if view.running else "is not running",
        "cards": ", ".join(f"{count} {status}" for status, count in view.cards.items()),
        "in flight": format_list(view.in_flight),
        "interrupted": format_list(view.interrupted),
        "waiting": format_list(view.waiting),
        "consecutive failures": format_list(view.streak),
        "failed Runs": format_list([f"{card} ({count})" for card, count in view.failures.items()]),
    }
    return [
        *(render_pause(view.pause) if view.pause else [[Span("ACTIVE", "green")]]),
        *align_rows(((name, value) for name, value in rows.items() if value), "  "),
        *render_hints(view.next),
    ]


def render_skipped_cards(cards: Sequence[SkippedCard], max_cards: int | None = None) -> list[Line]:
    """List up to `most` open cards with their reasons. Done cards share one line, and so do cut cards."""
    open_cards = [card for card in cards if card.kind not in ("done", "cut")]
    visible_cards = open_cards[:max_cards]
    lines = align_rows(((card.id, card.reason) for card in visible_cards), "  ")
    if len(visible_cards) < len(open_cards):
        lines.append(f"  and {len(open_cards) - len(visible_cards)} more")
    for kind in ("done", "cut"):
        if card_ids := [card.id for card in cards if card.kind == kind]:
            lines.append([make_dim(f"  {kind}: {format_list(card_ids)}")])
    if not lines:
        return []
    hints = [hint for card in visible_cards for hint in card.next]
    return ["", "not picked:", *lines, *render_hints(hints[:_MAX_HINTS])]

"""Lists and edits the cards of the backlog."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from buildbeat.backlog.snapshot import (
    BacklogSnapshot,
    CardView,
    build_card_views,
    format_problems,
    read_backlog_snapshot,
)
from buildbeat.config.loop import load_loop
from buildbeat.services.context import RequestContext


class CardListing(Struct, frozen=True):
    cards: list[CardView]
    #: Relative to the repository root.
    backlog_path: str


class CardUpdate(Struct, frozen=True):
    card_id: str
    #: Relative to the repository root.
    backlog_path: str
    #: After a release, the Run that still prevents the loop from selecting the card.
    blocking_run_id: str | None = None


def list_cards(context: RequestContext, *, epic: str | None = None, config_path: Path | None = None) -> CardListing:
    snapshot = load_backlog_snapshot(context, config_path)
    card_filter = snapshot.create_filter(epic=epic)
    cards = build_card_views([status for status in snapshot.card_statuses if card_filter.matches_card(status.card)])
    return CardListing(cards, context.repository.get_relative_path(snapshot.config.backlog))


def add_card(
    context: RequestContext,
    title: str,
    *,
    kind: str = "US",
    card_id: str | None = None,
    epic: str | None = None,
    depends_on: Sequence[str] = (),
    config_path: Path | None = None,
) -> CardUpdate:
    """Add a card, and create the backlog if needed. An item of `depends_on` may hold several comma-separated ids."""
    from buildbeat.backlog import operations

    repository = context.repository
    config = load_loop(repository.root, config_path)
    dependency_ids = " ".join(depends_on).replace(",", " ").split()
    card_id = operations.create_card(
        repository, config, title, requested_id=card_id, kind=kind, dependencies=dependency_ids, epic=epic
    )
    return CardUpdate(card_id, repository.get_relative_path(config.backlog))


def hold_card(
    context: RequestContext, card_id: str, *, reason: str | None = None, config_path: Path | None = None
) -> CardUpdate:
    from buildbeat.backlog import operations

    repository = context.repository
    config = load_loop(repository.root, config_path)
    status = operations.hold_card(repository, config, card_id, reason)
    return CardUpdate(status.card.id, repository.get_relative_path(config.backlog))


def release_card(context: RequestContext, card_id: str, *, config_path: Path | None = None) -> CardUpdate:
    from buildbeat.backlog import operations

    repository = context.repository
    config = load_loop(repository.root, config_path)
    status = operations.release_card(repository, config, card_id, context.user)
    blocking_run_id = status.run.id if status.run else None
    return CardUpdate(status.card.id, repository.get_relative_path(config.backlog), blocking_run_id)


def load_backlog_snapshot(
    context: RequestContext, config_path: Path | None, *, is_optional: bool = False
) -> BacklogSnapshot:
    """Report each invalid row as a warning, because it blocks only its own card."""
    repository = context.repository
    snapshot = read_backlog_snapshot(repository, load_loop(repository.root, config_path), missing_ok=is_optional)
    for problem in format_problems(repository, snapshot.config.backlog, snapshot.problems):
        context.listener.on_warning(problem)
    return snapshot

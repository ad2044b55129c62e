"""Edits the backlog: the user's commands, and the loop's updates of the status cells."""

import re

from buildbeat.backlog.card_status import CardStatus
from buildbeat.backlog.circuit_breakers import FAILURE_HOLD_REASON, FAILURES_TO_HOLD, LOOP_AUTHOR, LoopEvent
from buildbeat.backlog.markdown import CARD_ID_PATTERN, Backlog, split_tags
from buildbeat.backlog.model import Card, Status, replace_status_label
from buildbeat.backlog.snapshot import BacklogSnapshot, read_backlog_snapshot
from buildbeat.backlog.storage import add_card, record_loop_event, write_cells
from buildbeat.common.errors import BadInput, Busy, Refused, create_hint
from buildbeat.config.loop import LoopConfig
from buildbeat.config.profiles import get_requested_profile
from buildbeat.runner.user import identify_user
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.chain import get_current_timestamp
from buildbeat.store.runs.history import list_directory


def create_card(
    repo: Repo,
    config: LoopConfig,
    title: str,
    *,
    requested_id: str | None,
    kind: str,
    dependencies: list[str],
    epic: str | None,
) -> str:
    """Add a card and return its id. The default is the next id of `kind` that no card or Work has used."""
    identify_user(repo)
    title = " ".join(title.encode(errors="replace").decode().split())
    if not title:
        raise BadInput('the title is empty; describe the change, as in `buildbeat backlog add "add a date filter"`')
    if not re.fullmatch(CARD_ID_PATTERN, requested_id or f"{kind}-1"):
        raise BadInput(f"{requested_id or kind!r} does not form a valid card id, such as US-001")
    get_requested_profile(requested_id or kind, split_tags(title).tags, ())  # raises for an invalid profile tag

    def allocate_id(backlog: Backlog) -> str:
        line_numbers = {card_id.upper(): problem.line for problem in backlog.problems for card_id in problem.cards}
        line_numbers |= {card.id.upper(): card.line for card in backlog.cards}
        if unknown_ids := [card_id for card_id in dependencies if card_id.upper() not in line_numbers]:
            raise Refused(f"unknown dependency: {', '.join(unknown_ids)}", create_hint("backlog", "list"))
        if requested_id and requested_id.upper() in line_numbers:
            location = f"{repo.get_relative_path(config.backlog)}:{line_numbers[requested_id.upper()]}"
            raise Refused(f"card {requested_id} already exists at {location}")
        return requested_id or _get_next_id(kind.upper(), [*line_numbers, *list_directory(repo.works)])

    dependency_tag = f" `depends-on:{','.join(dependencies)}`" if dependencies else ""
    return add_card(repo, config.backlog, allocate_id, title + dependency_tag, epic)


def hold_card(repo: Repo, config: LoopConfig, card_id: str, reason: str | None) -> CardStatus:
    identify_user(repo)
    card_status = _find_unique_card(read_backlog_snapshot(repo, config), card_id)
    card = card_status.card
    if card_status.status in ("done", "cut"):
        raise Refused(f"cannot hold {card.id}: its status is {card_status.status}")
    if reason or card.declared_status != "hold":
        _write_status(repo, config, card, "hold", reason and reason.encode(errors="replace").decode())
    return card_status


def release_card(repo: Repo, config: LoopConfig, card_id: str, by: str | None) -> CardStatus:
    """End the hold and reset the card's failure count. A reverted card may then be built again."""
    user = identify_user(repo, by)
    card_status = _find_unique_card(read_backlog_snapshot(repo, config), card_id)
    card = card_status.card
    if card_status.status != "hold":
        raise Refused(f"cannot release {card.id}: its status is {card_status.status}, not hold")
    revert_commits = (card_status.reverted_by,) if card_status.reverted_by else ()
    record_loop_event(repo, LoopEvent(get_current_timestamp(), "release", user.name, card.id, details=revert_commits))
    if card_status.is_settled:
        _write_status(repo, config, card, "done")
    else:
        _write_status(repo, config, card, "in-progress" if card_status.run else "todo")
    return card_status


def sync_status_cells(repo: Repo, snapshot: BacklogSnapshot) -> list[tuple[Card, str]]:
    """Rewrite each status cell that differs from the derived status. Return those cards with their new cells."""
    duplicate_ids = {card_id for problem in snapshot.problems if problem.is_duplicate for card_id in problem.cards}
    new_cells: dict[Card, str] = {}
    for card_status in snapshot.card_statuses:
        card = card_status.card
        if card_status.status != card.declared_status and card.id not in duplicate_ids:
            reason = card_status.hold_reason if card_status.status == "hold" else None
            new_cells[card] = replace_status_label(card.status_cell, card_status.status, reason)
    written_ids = {card.id for card in write_cells(repo, snapshot.config.backlog, new_cells)}
    for card_status in snapshot.card_statuses:
        card = card_status.card
        # This record resets the failure count. The cell alone then holds the card, so editing it releases the card.
        if card_status.failure_count >= FAILURES_TO_HOLD and (card.id in written_ids or card.declared_status == "hold"):
            record_loop_event(
                repo, LoopEvent(get_current_timestamp(), "hold", LOOP_AUTHOR, card.id, FAILURE_HOLD_REASON)
            )
    return [(card, cell) for card, cell in new_cells.items() if card.id in written_ids]


def _get_next_id(kind: str, used_ids: list[str]) -> str:
    matches = (re.fullmatch(rf"{re.escape(kind)}-([0-9]+)", used_id) for used_id in used_ids)
    last_number = max((int(match[1]) for match in matches if match), default=0)
    return f"{kind}-{last_number + 1:03}"


def _find_unique_card(snapshot: BacklogSnapshot, card_id: str) -> CardStatus:
    card_status = snapshot.find_card(card_id)
    line_numbers = [str(row.card.line) for row in snapshot.card_statuses if row.card.id == card_status.card.id]
    if len(line_numbers) > 1:
        raise Refused(f"{card_status.card.id} is on lines {' and '.join(line_numbers)}; give each row a unique id")
    return card_status


def _write_status(repo: Repo, config: LoopConfig, card: Card, status: Status, reason: str | None = None) -> None:
    if not write_cells(repo, config.backlog, {card: replace_status_label(card.status_cell, status, reason)}):
        hint = create_hint("backlog", "list", why="show its current status")
        raise Busy(f"the row of {card.id} was modified concurrently, so it was not updated", hint)

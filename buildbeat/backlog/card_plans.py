"""Writes a card's row as the plan of its Work, for `loop go`, `start` and `accept`."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from buildbeat.backlog.card_artifacts import build_card_artifacts, is_generated
from buildbeat.backlog.model import Card
from buildbeat.backlog.storage import read_backlog
from buildbeat.common.errors import BadInput
from buildbeat.common.files import replace_file
from buildbeat.config.loop import load_loop
from buildbeat.config.model import RunConfig
from buildbeat.runner.decisions.work_decisions import write_accepted_artifacts
from buildbeat.runner.user import identify_user
from buildbeat.store.layout import Repo
from buildbeat.store.runs.history import list_runs
from buildbeat.store.works.work import read_artifacts


class _CardEntry(NamedTuple):
    backlog_path: Path
    card: Card


def get_card_tags(repo: Repo, config: RunConfig) -> tuple[str, ...]:
    entry = _find_card(repo, config.path, config.work)
    return entry.card.tags if entry else ()


def write_plan(repo: Repo, backlog_path: Path, card: Card, *, is_controlled: bool, by: str | None = None) -> None:
    """Write and accept the artifacts of `card`. If `is_controlled`, a user has to accept them instead."""
    artifacts = build_card_artifacts(repo, backlog_path, card, with_intent=is_controlled)
    _write_artifacts(repo, card.id, artifacts, is_controlled=is_controlled, by=by)


def write_card_plan_if_any(repo: Repo, config: RunConfig, *, plan_first: bool, by: str | None) -> None:
    """Write the artifacts for `start`, which accepts only generated ones. With `plan_first`, write only the intent."""
    entry = _find_card(repo, config.path, config.work)
    if entry is None:
        return
    identify_user(repo, by)
    is_controlled = config.risk_preset == "controlled"
    artifacts = build_card_artifacts(repo, entry.backlog_path, entry.card, with_intent=is_controlled or plan_first)
    if plan_first:
        del artifacts["plan"]
    generated = {name: content for name, content in artifacts.items() if is_generated(content)}
    _write_artifacts(repo, entry.card.id, generated, is_controlled=is_controlled, by=by)


def refresh_card_plan(repo: Repo, work: str) -> None:
    """Regenerate the plan of `work` so that `accept` sees the current row. An open Run keeps its plan."""
    entry = _find_card(repo, None, work)
    if entry and not any(run.work == work and run.is_open for run in list_runs(repo)):
        identify_user(repo)
        write_plan(repo, entry.backlog_path, entry.card, is_controlled=True)


def _find_card(repo: Repo, config_path: Path | None, work: str | None) -> _CardEntry | None:
    """Return the card of `work`. An invalid backlog must not block a Work; `backlog list` reports the error."""
    if not work:
        return None
    with suppress(BadInput):
        backlog_path = load_loop(repo.root, config_path).backlog
        cards = read_backlog(repo, backlog_path).cards if backlog_path.is_file() else []
        return next((_CardEntry(backlog_path, card) for card in cards if card.id == work), None)
    return None


def _write_artifacts(
    repo: Repo, work: str, artifacts: dict[str, bytes], *, is_controlled: bool, by: str | None
) -> None:
    if is_controlled:
        for name, content in artifacts.items() - read_artifacts(repo, work).items():
            replace_file(repo.get_artifact_path(work, name), content)
    else:
        write_accepted_artifacts(repo, work, artifacts, by)

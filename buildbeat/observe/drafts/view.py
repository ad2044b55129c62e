"""Views of intent drafts, with the triage commands that apply to each."""

from collections.abc import Sequence

from msgspec import Struct

from buildbeat.common.errors import Hint
from buildbeat.observe.drafts.model import Header, list_triage_hints
from buildbeat.observe.drafts.storage import Draft, read_drafts
from buildbeat.store.layout import Repo


class DraftView(Struct, frozen=True):
    file: str
    header: Header
    next: Sequence[Hint]


def build_draft_view(repo: Repo, draft: Draft) -> DraftView:
    header = draft.header
    hints: Sequence[Hint] = ()
    if header.is_open:
        hints = list_triage_hints(header)
    elif header.status == "scheduled" and not header.recovered:
        hints = list_triage_hints(header)[:1]  # only `fix_now`
    return DraftView(repo.get_relative_path(draft.path), header, hints)


def list_open_drafts(repo: Repo) -> tuple[list[DraftView], list[str]]:
    """Return the drafts that need triage, and an error message for each invalid file."""
    drafts = read_drafts(repo)
    return [build_draft_view(repo, draft) for draft in drafts.valid if draft.header.is_open], drafts.problems

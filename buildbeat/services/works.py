"""Accepts and closes Works, and lists and adjudicates their findings.

Where `work_id` is optional, None selects the Work of the only open Run.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from buildbeat.common.errors import Hint, require_choice
from buildbeat.kernel.findings import Adjudication
from buildbeat.queries import findings
from buildbeat.queries.selection import select_work
from buildbeat.services.context import RequestContext

if TYPE_CHECKING:
    from buildbeat.store.works.findings_log import FindingRow
    from buildbeat.store.works.work import DecisionRow


class AcceptanceResult(Struct, frozen=True, kw_only=True):
    decisions: list[DecisionRow]
    #: The accepted files, relative to the repository root.
    paths: list[str]
    hints: Sequence[Hint]
    #: What to do next, for a Work without `hints`.
    advice: str


class FindingListing(Struct, frozen=True):
    work_id: str
    findings: list[findings.FindingStatus]


class AdjudicationResult(Struct, frozen=True):
    work_id: str
    finding: FindingRow


def accept_artifacts(context: RequestContext, work_id: str | None, artifact_names: Sequence[str]) -> AcceptanceResult:
    """Accept the current content of `artifact_names`. A card's plan is first regenerated from its backlog row."""
    from buildbeat.backlog.card_plans import refresh_card_plan
    from buildbeat.reporting.overview import build_overview
    from buildbeat.runner.decisions import work_decisions

    repository = context.repository
    artifact_names = list(dict.fromkeys(artifact_names))
    work_id = select_work(repository, work_id)
    refresh_card_plan(repository, work_id)
    decisions = work_decisions.accept_artifacts(repository, work_id, artifact_names, by=context.user)
    paths = [repository.get_relative_path(repository.get_artifact_path(work_id, name)) for name in artifact_names]
    [view] = build_overview(repository, work_id)
    return AcceptanceResult(decisions=decisions, paths=paths, hints=view.hints, advice=view.advice)


def close_work(context: RequestContext, work_id: str, result: str, *, is_cancelled: bool = False) -> DecisionRow:
    from buildbeat.runner.decisions import work_decisions

    return work_decisions.close_work(context.repository, work_id, result, cancelled=is_cancelled, by=context.user)


def list_findings(context: RequestContext, work_id: str | None) -> FindingListing:
    work_id = select_work(context.repository, work_id)
    return FindingListing(work_id, findings.list_findings(context.repository, work_id))


def adjudicate_finding(
    context: RequestContext, work_id: str | None, fingerprint: str, action: Adjudication, *, note: str | None = None
) -> AdjudicationResult:
    """Accept or dismiss the finding whose fingerprint starts with `fingerprint`."""
    from buildbeat.runner.decisions import work_decisions

    require_choice("action", action, Adjudication)
    repository = context.repository
    work_id = select_work(repository, work_id)
    finding = work_decisions.adjudicate_finding(repository, work_id, fingerprint, action, by=context.user, note=note)
    return AdjudicationResult(work_id, finding)

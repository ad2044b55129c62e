"""Formats a pull request's title and body. Worker output is escaped: no mentions, issue references or markup."""

import re
from collections.abc import Callable, Iterator, Sequence

from buildbeat.common.text import strip_control_sequences, truncate_line
from buildbeat.kernel.title import extract_title
from buildbeat.queries.candidate import CandidateView, CheckView, FindingView
from buildbeat.queries.formatting import format_cost, pluralize
from buildbeat.queries.redaction import create_public_redactor, get_redact_patterns, read_secret_patterns
from buildbeat.queries.run_view import RunView, build_run_view
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.run_ledger import read_ledger
from buildbeat.store.runs.history import list_runs
from buildbeat.store.works.work import read_artifacts

#: Four sections of this size stay under GitHub's limit of 65,536 characters.
_MAX_SECTION_ITEMS = 40
_MAX_ITEM_LENGTH = 350


def format_title(repo: Repo, work: str, run_id: str) -> str:
    redact = _create_redactor(repo, run_id)
    texts = read_artifacts(repo, work, ("intent", "spec", "plan")).values()
    heading = extract_title(*(redact(text.decode("utf-8-sig", "replace")) for text in texts))
    return truncate_line(_neutralize_references(heading if work in heading else f"{work}: {heading}".rstrip(": ")), 120)


def format_body(repo: Repo, run_id: str) -> str:
    view = build_run_view(repo, run_id)
    assert view.candidate
    return "\n".join(_iter_body_lines(view, view.candidate, _create_redactor(repo, run_id))) + "\n"


def _create_redactor(repo: Repo, run_id: str) -> Callable[[str], str]:
    summary = next(summary for summary in list_runs(repo) if summary.id == run_id)
    state = read_ledger(repo, run_id).state if summary.has_ledger else None
    patterns = (*get_redact_patterns(repo, summary.work, summary.config, state), *read_secret_patterns(repo))
    return create_public_redactor(repo, patterns)


def _iter_body_lines(view: RunView, candidate: CandidateView, redact: Callable[[str], str]) -> Iterator[str]:
    yield f"Candidate {candidate.commit} of `{view.run}`, Work `{view.work}`. The results apply only to that commit."
    yield "\n### Evidence\n"
    if candidate.checks is None:
        yield "- The Run was approved. Its ledger no longer exists."
    elif all(check.kind == "review" for check in candidate.checks):
        yield "- **Nothing was verified.**"
    yield from map(_format_check, candidate.checks or ())
    if cost := view.cost:
        yield f"- Cost: {format_cost(cost.worker_ms, cost.spend)}"
    changes = [
        f"{'binary' if change.added is None else f'+{change.added} -{change.removed}'} {change.path}"
        for change in candidate.changes or ()
    ]
    criteria = [f"{criterion.id} {criterion.status}: {criterion.text}" for criterion in candidate.criteria]
    yield from _iter_section_lines(redact, "Acceptance criteria", criteria)
    yield from _iter_section_lines(redact, "Flags", candidate.flags)
    yield from _iter_section_lines(
        redact, "Open findings", [_format_finding(finding) for finding in candidate.findings or ()]
    )
    yield from _iter_section_lines(redact, "Changed files", changes)


def _format_check(check: CheckView) -> str:
    tests = check.tests
    counts = f" ({pluralize(tests.total, 'test')}, {tests.failed} failed, {tests.skipped} skipped)" if tests else ""
    return f"- `{check.step}`: {check.result}{counts}"


def _format_finding(finding: FindingView) -> str:
    line_suffix = f":{finding.line}" if finding.line else ""
    location = f" {finding.file}{line_suffix}" if finding.file else ""
    return f"{finding.severity}{location}: {finding.summary}"


def _iter_section_lines(redact: Callable[[str], str], heading: str, items: Sequence[str]) -> Iterator[str]:
    """Each item starts with a dash, so that none can close the code fence."""
    if items:
        lines = (
            f"- {truncate_line(_neutralize_references(redact(item)), _MAX_ITEM_LENGTH)}"
            for item in items[:_MAX_SECTION_ITEMS]
        )
        yield from (f"\n### {heading}\n", "```text", *lines, "```")
    if len(items) > _MAX_SECTION_ITEMS:
        yield f"\nand {len(items) - _MAX_SECTION_ITEMS} more"


def _neutralize_references(text: str) -> str:
    """Insert a zero-width space into each mention and issue reference.

    A code fence is insufficient: a title has none, and a squash merge can turn the body into a commit message.
    """
    return re.sub(
        r"(?i)(@|#(?=\d)|\bGH-(?=\d)|/(?:issues|pull)/(?=\d))",
        "\\1\u200b",
        " ".join(strip_control_sequences(text).split()),
    )

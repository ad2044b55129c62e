"""`findings list` and `findings adjudicate`."""

from collections.abc import Iterator
from typing import Annotated

from buildbeat.cli.options import ContextOption, JsonOption, NoteOption, OpenWorkOption, UserContextOption
from buildbeat.cli.output import print_json, print_lines, render_hints
from buildbeat.common.errors import create_hint
from buildbeat.common.styled_text import Line, Span, make_dim
from buildbeat.kernel.findings import Adjudication, Finding, format_location
from buildbeat.kernel.run.hints import suggest_dismiss
from buildbeat.queries.findings import FindingStatus
from buildbeat.services import works


def list_findings(*, context: ContextOption, work: OpenWorkOption = None, json: JsonOption = False) -> None:
    """List every finding of a Work as open, accepted, dismissed or resolved."""
    listing = works.list_findings(context, work)
    if json:
        print_json({"work": listing.work_id, "findings": listing.findings})
    elif listing.findings:
        print_lines(*(line for finding in listing.findings for line in _render_finding(listing.work_id, finding)))
    else:
        print_lines(f"{listing.work_id} has no findings")


def adjudicate_finding(
    *,
    context: UserContextOption,
    work: OpenWorkOption = None,
    fingerprint: Annotated[str, "the fingerprint of the finding, or a unique prefix of it", "FINGERPRINT"],
    action: Annotated[Adjudication, "accept the finding as valid, or dismiss it so that it no longer blocks"],
    note: NoteOption = None,
    json: JsonOption = False,
) -> None:
    """Accept or dismiss a finding. The latest adjudication applies to every Run of the Work."""
    result = works.adjudicate_finding(context, work, fingerprint, action, note=note)
    if json:
        print_json({"work": result.work_id, "action": action, "finding": result.finding})
    else:
        hint = create_hint("overview", "--work", result.work_id, why="show the next command")
        print_lines(f"{action}ed {result.finding.finding}", *render_hints([hint]))


def _render_finding(work_id: str, finding: FindingStatus) -> Iterator[Line]:
    location = format_location(finding.file, finding.line)
    state = Span(f"{finding.state:9}", "yellow" if finding.state in ("open", "accepted") else "dim")
    yield [state, f"  {finding.severity}  {finding.fingerprint}  {' '.join(finding.summary.split())}{location}"]
    if adjudication := finding.adjudication:
        note = f": {adjudication.note}" if adjudication.note else ""
        yield [make_dim(f"  {adjudication.action}ed by {adjudication.by}{note}")]
    if finding.state == "open":
        yield from render_hints([suggest_dismiss(work_id, Finding(finding.severity, finding.summary))])

"""The `audit` command."""

from collections.abc import Iterator
from typing import Annotated

from buildbeat.cli.options import ContextOption, JsonOption
from buildbeat.cli.output import print_json, print_lines, print_warning, render_hints
from buildbeat.common.styled_text import Line, Span, make_bold
from buildbeat.queries.formatting import pluralize
from buildbeat.reporting.audit import Audit
from buildbeat.services.reports import run_audit


def show_audit(
    *,
    context: ContextOption,
    since: Annotated[str | None, "audit only what came after this release", "TAG"] = None,
    json: JsonOption = False,
) -> int:
    """Find Done cards that are not merged, merges without a decision, and modified records. Exits 1 if any exist."""
    result = run_audit(context, since)
    print_warning(*result.problems)
    if json:
        print_json(result)
    else:
        print_lines(*_render_audit(result))
    return int(bool(result.drift))


def _render_audit(result: Audit) -> Iterator[Line]:
    for drift in result.drift:
        yield [make_bold(drift.work or "(unknown Work)"), "  ", Span(drift.kind, "red"), f": {drift.message}"]
        yield from render_hints(drift.next)
    scope = pluralize(result.works, "Work") + (f" since {result.since}" if result.since else "")
    drifted_works = {drift.work for drift in result.drift}
    yield f"drift in {len(drifted_works)} of {scope}" if drifted_works else f"no drift in {scope}"

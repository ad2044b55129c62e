"""The `inbox` command."""

from collections.abc import Iterator
from itertools import groupby

from buildbeat.cli.options import ContextOption, JsonOption
from buildbeat.cli.output import print_json, print_lines, render_hints
from buildbeat.cli.rendering.observe import render_drafts
from buildbeat.cli.rendering.run import render_flags, render_heading, render_pull_request, render_reasons
from buildbeat.common.styled_text import Line, make_bold, make_dim
from buildbeat.queries.descriptions import format_merge, format_phase
from buildbeat.queries.formatting import format_duration
from buildbeat.reporting.inbox import Inbox, InboxItem
from buildbeat.services.reports import get_inbox


def show_inbox(*, context: ContextOption, json: JsonOption = False) -> None:
    """List every Run that is blocked on you, grouped by Work, longest wait first."""
    view = get_inbox(context)
    if json:
        print_json(view)
    else:
        print_lines(*_render_inbox(view))


def _render_inbox(view: Inbox) -> Iterator[Line]:
    if not (view.items or view.drafts or view.problems):
        yield "Nothing is waiting for you."
    for index, (work, items) in enumerate(groupby(view.items, key=lambda item: item.work)):
        if index:
            yield ""
        yield [make_bold(work or "Work unknown")]
        for item in items:
            yield from _render_item(item)
    if view.drafts or view.problems:
        if view.items:
            yield ""
        yield [make_bold("Drafts from observe")]
        yield from render_drafts(view.drafts, view.problems)
    if view.running:
        yield f"\nRunning: {', '.join(view.running)}"


def _render_item(item: InboxItem) -> Iterator[Line]:
    wait_time = "" if item.waited_ms is None else f"  waiting for {format_duration(item.waited_ms, whole_seconds=True)}"
    state = format_phase(item.phase, item.request, flag_count=len(item.flags))
    yield from render_heading([make_bold(f"  {item.run}")], [state, make_dim(wait_time)])
    reasons = item.request.reasons if item.request else [item.reason or ""]
    yield from render_reasons([reason for reason in reasons if reason not in item.flags])
    yield from render_flags(item.flags)
    if item.merge and (item.merge.moved or item.merge.is_blocked):
        yield ["  ", format_merge(item.merge)]
    yield from render_pull_request(item.pull_request)
    yield from render_hints(item.next)

"""`deliver` and `reconcile`."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated

import msgspec
from msgspec.structs import replace

from buildbeat.cli.options import ContextOption, JsonOption, WorkOption
from buildbeat.cli.output import print_json, print_lines, render_hints
from buildbeat.cli.request import TerminalListener
from buildbeat.common.errors import create_hint
from buildbeat.common.styled_text import Line, Span, Style, make_bold, make_dim
from buildbeat.delivery.pending import ReconcileResult
from buildbeat.queries.deliveries import DeliveryView
from buildbeat.queries.formatting import pluralize
from buildbeat.services import delivery
from buildbeat.services.context import RequestContext

_STATE_STYLES: dict[str, Style] = {"awaiting-merge": "cyan", "degraded": "yellow", "superseded": "yellow"}


def deliver_run(
    *,
    context: ContextOption,
    run: Annotated[str | None, "the Run (default: the only Run that is ready and not merged)", "RUN"] = None,
    work: WorkOption = None,
    json: JsonOption = False,
) -> None:
    """Push the verified candidate of a Run, and open or update the pull request of its Work. Requires `gh`."""
    from buildbeat.services.hooks import run_with_signal_handling

    published = run_with_signal_handling(context, partial(delivery.deliver_run, run_id=run, work_id=work))
    hints = [create_hint("reconcile", why="check its status, and record its merge")]
    if json:
        print_json(msgspec.to_builtins(published) | {"next": hints})
    else:
        print_lines(f"{published.candidate[:12]} of {published.run} is in {published.url}", *render_hints(hints))


def reconcile_deliveries(
    *,
    context: ContextOption,
    work: WorkOption = None,
    fix: Annotated[bool, "start a fix-forward Run for failed CI, a conflict or a failed merge check"] = False,
    recheck: Annotated[bool, "repeat a merge check that has already failed"] = False,
    offline: Annotated[bool, "do not query GitHub, and change nothing"] = False,
    json: JsonOption = False,
) -> int:
    """Show the delivery status of each Work. GitHub is queried only for open pull requests that `deliver` created."""
    report = delivery.list_deliveries(context, work_id=work)
    if report.has_pending and not offline:  # otherwise no event loop is needed
        from buildbeat.services.hooks import run_with_signal_handling

        service = partial(delivery.reconcile_deliveries, work_id=work, fix=fix, recheck=recheck)
        report = run_with_signal_handling(replace(context, listener=_FixForwardListener()), service)
    if json:
        print_json(
            [_build_json_row(view, report.results.get(view.work, ReconcileResult())) for view in report.deliveries]
        )
    else:
        print_lines(*_render_report(report, show_all=work is not None))
    is_damaged = any(view.state == "damaged" for view in report.deliveries)
    has_error = any(result.error for result in report.results.values())
    return 1 if is_damaged or has_error else 0


class _FixForwardListener(TerminalListener):
    def on_run_started(self, context: RequestContext, run_id: str) -> None:
        hints = [create_hint("watch", "--run", run_id, why="follow its output")]
        print_lines(f"{run_id} is fixing its pull request", *render_hints(hints), err=True)


def _build_json_row(view: DeliveryView, result: ReconcileResult) -> dict[str, object]:
    fields: dict[str, object] = msgspec.to_builtins(view) | msgspec.to_builtins(result)
    return fields | {"next": result.next or view.next}


def _render_report(report: delivery.DeliveryReport, *, show_all: bool) -> Iterator[Line]:
    """Unless `show_all`, previously delivered Works are only counted, so that a long history hides nothing."""
    visible_views = [
        view for view in report.deliveries if show_all or view.work in report.results or not _is_delivered(view)
    ]
    for view in visible_views:
        yield from _render_delivery(view, report.results.get(view.work, ReconcileResult()))
    hidden_count = len(report.deliveries) - len(visible_views)
    if hidden_count:
        yield f"{pluralize(hidden_count, 'other Work' if visible_views else 'Work')} delivered"
    elif not visible_views:
        yield "nothing is ready to be delivered"


def _render_delivery(view: DeliveryView, result: ReconcileResult) -> Iterator[Line]:
    style = "green" if _is_delivered(view) else _STATE_STYLES.get(view.state, "red")
    yield [make_bold(view.work), "  ", Span(view.description, style)]
    if view.url:
        yield [make_dim(f"  {view.url}")]
    yield from (f"  {action}" for action in result.actions)
    if result.waiting:
        yield [Span(f"  deferred to the next reconcile: {result.waiting}", "yellow")]
    if result.error:
        yield [Span("  error: ", "red"), result.error]
    yield from render_hints(result.next or view.next)


def _is_delivered(view: DeliveryView) -> bool:
    return view.state.startswith("delivered")

"""`events`, `replay` and `repair`."""

from typing import Annotated

import msgspec

from buildbeat.cli.options import ContextOption, JsonOption, RunOption, UserContextOption
from buildbeat.cli.output import get_output_settings, print_hints, print_json, print_lines
from buildbeat.common.errors import create_hint
from buildbeat.common.styled_text import Line, make_bold, make_dim
from buildbeat.common.text import truncate_line
from buildbeat.kernel.events import Event
from buildbeat.queries.formatting import pluralize
from buildbeat.services import ledgers
from buildbeat.services.context import RequestContext

ObserveOption = Annotated[bool, "use the observe ledger instead of a Run's"]

_MAX_VALUE_LENGTH = 120


def list_events(*, context: ContextOption, run: RunOption = None, json: JsonOption = False) -> None:
    """List the events of a Run, up to the first invalid line of its ledger."""
    listing = ledgers.list_events(context, run)
    if json:
        from json import loads

        print_json([loads(line) for line in listing.lines])
        get_output_settings().has_json_errors = False  # stdout must contain only one JSON document
    else:
        print_lines(*map(_render_event, listing.events))
    if listing.error:
        raise listing.error


def replay_ledger(
    *, context: ContextOption, run: RunOption = None, observe: ObserveOption = False, json: JsonOption = False
) -> None:
    """Verify the hash chain of a Run's ledger from its first event, and show the resulting state."""
    if observe:
        _replay_observe_ledger(context, json)
        return
    state = ledgers.replay_ledger(context, run)
    if json:
        print_json(
            {
                "run": state.id,
                "work": state.work,
                "status": state.status,
                "position": state.position,
                "candidate": state.candidate,
                "events": state.seq,
                "lastDigest": state.digest,
            }
        )
        return
    print_lines(
        [make_bold(state.id), f": chain OK, {pluralize(state.seq, 'event')}, ending in {state.digest}"],
        f"  {state.status} at {state.position}, candidate {(state.candidate or 'none')[:12]}",
        f"  {pluralize(len(state.attempts), 'attempt')}, {pluralize(len(state.decisions), 'decision')}",
    )


def repair_ledger(
    *, context: UserContextOption, run: RunOption = None, observe: ObserveOption = False, json: JsonOption = False
) -> None:
    """Back up a damaged ledger in the same directory, and truncate it after its last valid event."""
    import anyio

    if observe:
        _repair_observe_ledger(context, json)
        return
    repair = anyio.run(ledgers.repair_ledger, context, run)
    if json:
        print_json(repair)
        return
    print_lines(_format_repair(repair.run, repair.kept_events, repair.damaged_ref))
    if repair.kept_events:
        print_hints([create_hint("status", "--run", repair.run, why="show its status")])


def _replay_observe_ledger(context: RequestContext, json: bool) -> None:
    from buildbeat.services.observe import replay_observe_ledger

    summary = replay_observe_ledger(context)
    if json:
        print_json(summary)
    else:
        counts = f"{pluralize(summary.events, 'event')} of {pluralize(summary.cycles, 'cycle')}"
        print_lines(f"observe: chain OK, {counts}, ending in {summary.last_digest}")


def _repair_observe_ledger(context: RequestContext, json: bool) -> None:
    import anyio

    from buildbeat.services.observe import repair_observe_ledger

    repair = anyio.run(repair_observe_ledger, context)
    if json:
        print_json(repair)
    else:
        print_lines(_format_repair("observe", repair.kept_events, repair.damaged_ref))


def _format_repair(ledger_name: str, event_count: int, backup_path: str) -> str:
    return f"{ledger_name} keeps {pluralize(event_count, 'valid event')}; the damaged file is {backup_path}"


def _render_event(event: Event) -> Line:
    fields = msgspec.to_builtins(event.data) or {}
    return [
        make_dim(f"{event.seq:4} {event.ts} "),
        make_bold(event.type),
        make_dim(f" {event.actor.kind}:{event.actor.id} "),
        " ".join(f"{key}={_format_value(value)}" for key, value in fields.items() if key != "frozen"),
    ]


def _format_value(value: object) -> str:
    """Return `value` as truncated JSON. A string without spaces is not quoted."""
    text = msgspec.json.encode(value).decode()
    if isinstance(value, str) and value and " " not in value:
        text = text[1:-1]
    return truncate_line(text, _MAX_VALUE_LENGTH)

"""`gc`."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated

from buildbeat.cleanup.plan import CleanupItem
from buildbeat.cli.options import ContextOption, JsonOption
from buildbeat.cli.output import print_json, print_lines, render_hints
from buildbeat.common.errors import create_hint
from buildbeat.common.styled_text import Line, Span, make_dim
from buildbeat.services import cleanup

_PAST_TENSE_ACTIONS = {"write": "wrote", "remove": "removed", "keep": "kept"}
#: Every rejected Run leaves a branch, and their hints differ only in the branch name.
_MAX_BRANCHES_WITH_HINTS = 50


def collect_garbage(
    *,
    context: ContextOption,
    apply: Annotated[bool, "apply the plan; by default it is only printed"] = False,
    force: Annotated[bool, "also remove worktrees with uncommitted files"] = False,
    json: JsonOption = False,
) -> None:
    """Remove the worktrees and branches of Runs that have ended. A commit with no other reference is always kept."""
    if apply:
        import anyio

        on_item = None if json else _print_processed_item
        items = anyio.run(partial(cleanup.apply_cleanup, context, force=force, on_item=on_item))
    else:
        items = cleanup.plan_cleanup(context, force=force)
    if json:
        print_json({"applied": apply, "items": items})
    elif not items:
        print_lines("there is nothing to remove")
    elif not apply:
        print_lines(*_render_plan(items, force))


def _render_plan(items: list[CleanupItem], force: bool) -> Iterator[Line]:
    branch_names = [item.name for item in items if item.kind == "branch" and item.hints]
    abbreviated_names = set(branch_names[:-_MAX_BRANCHES_WITH_HINTS])
    for item in items:
        yield _render_item(item, item.action)
        if item.name not in abbreviated_names:
            yield from render_hints(item.hints)
    if abbreviated_names:
        yield ""
        yield f"Only the last {_MAX_BRANCHES_WITH_HINTS} kept branches show their commands; --json has all."
    if any(item.action != "keep" for item in items):
        flags = ["--apply", "--force"] if force else ["--apply"]
        yield ""
        yield "This is only the plan."
        yield from render_hints([create_hint("gc", *flags, why="apply it")])


def _print_processed_item(item: CleanupItem) -> None:
    print_lines(_render_item(item, _PAST_TENSE_ACTIONS[item.action]), *render_hints(item.hints))


def _render_item(item: CleanupItem, action_label: str) -> Line:
    action = Span(f"{action_label:8}", "yellow" if item.action == "keep" else "green")
    return [action, f"{item.kind} {item.name.removeprefix('refs/heads/')}", make_dim(f": {item.why}")]

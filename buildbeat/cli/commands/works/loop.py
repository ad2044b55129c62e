"""`next`, and `loop go`, `pause`, `resume` and `status`."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Annotated

from buildbeat.cli.detach import ChildProcess, ParentProcess, fork_process
from buildbeat.cli.options import ConfigOption, ContextOption, EpicOption, JsonOption, ReasonOption, UserContextOption
from buildbeat.cli.output import print_json, print_lines, render_hints
from buildbeat.cli.rendering.loop import render_loop_status, render_pause, render_skipped_cards
from buildbeat.common.duration import parse_duration
from buildbeat.common.errors import BadInput, Hint, create_hint
from buildbeat.common.styled_text import Line, make_bold, make_dim
from buildbeat.queries.formatting import pluralize
from buildbeat.scheduler.options import LoopOptions, LoopSummary, RunOutcome
from buildbeat.scheduler.status import LoopView
from buildbeat.services import loop
from buildbeat.services.context import RequestContext

CardsOption = Annotated[list[str] | None, "only these cards, separated by commas", "IDS"]
JobsOption = Annotated[int | None, "the number of concurrent Runs (default: loop.jobs, or 1)", "N"]

_EXIT_STATUSES = {"paused": 3, "requirements": 3, "infra": 3, "error": 1}
_LOG_PATH = ".buildbeat/runtime/loop/loop.log"
_MAX_SKIPPED_CARDS = 20


def preview_selection(
    *,
    context: ContextOption,
    cards: CardsOption = None,
    epic: EpicOption = None,
    jobs: JobsOption = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Show which cards `loop go` would select, and why it would skip each other card. Changes nothing."""
    preview = loop.preview_selection(context, card_ids=cards or (), epic=epic, jobs=jobs, config_path=config)
    if json:
        picks = [
            {"id": selected.card.id, "title": selected.card.title, "resume": selected.resumed_run_id}
            for selected in preview.selected_cards
        ]
        print_json({"picks": picks, "pause": preview.pause, "others": preview.skipped_cards, "next": preview.hints})
    else:
        print_lines(
            *_render_selection(preview), *render_skipped_cards(preview.skipped_cards), *render_hints(preview.hints)
        )


def run_loop(
    *,
    context: UserContextOption,
    cards: CardsOption = None,
    epic: EpicOption = None,
    max_cycles: Annotated[int | None, "stop after this many Runs", "N"] = None,
    for_: Annotated[str | None, "start no Run after this duration, such as 90m or 8h", "DURATION"] = None,
    jobs: JobsOption = None,
    detach: Annotated[bool, "continue the loop in the background"] = False,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> int:
    """Run each ready card up to its merge decision, until no card is ready. --cards also runs while PAUSED.

    Exits with 0 when it completes, and with 3 if it is paused, a requirement is unmet or the infrastructure fails.
    """
    from buildbeat.services.hooks import Interrupted, run_with_signal_handling

    duration_seconds = None if for_ is None else _parse_duration_option(for_)
    process = fork_process() if detach else None
    if isinstance(process, ParentProcess):
        if process.message:
            _print_detached_loop(json)
        return process.exit_status
    with ExitStack() as exit_stack:
        display = _LoopDisplay(context, exit_stack, process, has_board=detach or not json)
        service = partial(
            loop.run_loop,
            card_ids=cards,
            epic=epic,
            jobs=jobs,
            max_cycles=max_cycles,
            duration_seconds=duration_seconds,
            config_path=config,
            on_started=display.start,
            on_message=display.print_message,
        )
        try:
            summary = run_with_signal_handling(context, service)
        except Interrupted as error:
            error.hints = display.restart_hints
            raise
    with suppress(OSError):
        _print_summary(summary, json)
    return _EXIT_STATUSES.get(summary.termination.kind, 0)


def pause_loop(
    *, context: UserContextOption, reason: ReasonOption = None, config: ConfigOption = None, json: JsonOption = False
) -> None:
    """Prevent the loop from starting Runs. Active Runs continue until they stop."""
    _print_status(loop.pause_loop(context, reason=reason, config_path=config), json)


def resume_loop(*, context: UserContextOption, config: ConfigOption = None, json: JsonOption = False) -> None:
    """Remove a pause. No Run starts until `loop go`."""
    _print_status(loop.resume_loop(context, config_path=config), json)


def show_loop_status(*, context: ContextOption, config: ConfigOption = None, json: JsonOption = False) -> None:
    """Show whether the loop is ACTIVE or PAUSED, and its active, interrupted and waiting Runs."""
    _print_status(loop.get_loop_status(context, config_path=config), json)


class _LoopDisplay:
    """Starts a thread that prints the loop's progress, so blocked or closed output cannot delay a Run."""

    def __init__(
        self, context: RequestContext, exit_stack: ExitStack, child_process: ChildProcess | None, *, has_board: bool
    ) -> None:
        self._context = context
        self._exit_stack = exit_stack
        self._child_process = child_process
        self._has_board = has_board
        self._enqueue_message: Callable[[str], None] = context.listener.on_progress
        self.restart_hints: tuple[Hint, ...] = ()

    def start(self, options: LoopOptions) -> None:
        from buildbeat.cli.rendering.active_runs import show_active_runs

        self.restart_hints = (options.suggest_restart("continue from the interrupted steps"),)
        if self._child_process:
            self._child_process.detach_from_terminal(self._context.repository.root / _LOG_PATH, "loop")
        printer = show_active_runs(self._context) if self._has_board else _open_stderr_printer()
        self._enqueue_message = self._exit_stack.enter_context(printer)

    def print_message(self, message: str) -> None:
        self._enqueue_message(message)


@contextmanager
def _open_stderr_printer() -> Iterator[Callable[[str], None]]:
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as executor:

        def enqueue_message(message: str) -> None:
            executor.submit(print_lines, message, err=True)

        yield enqueue_message


def _parse_duration_option(text: str) -> float:
    seconds = parse_duration(text.lower())
    if seconds is None:
        raise BadInput(f"--for takes a duration with its unit, such as 45s, 90m, 1h30m or 2d, not {text!r}")
    return seconds


def _render_selection(preview: loop.SelectionPreview) -> list[Line]:
    if preview.pause:
        return render_pause(preview.pause)
    lines: list[Line] = []
    for selected in preview.selected_cards:
        suffix = f" (resumes {selected.resumed_run_id})" if selected.resumed_run_id else ""
        lines.append(["next: ", make_bold(selected.card.id), f" {selected.card.title}", make_dim(suffix)])
    return lines or ["nothing is ready"]


def _print_status(view: LoopView, json: bool) -> None:
    if json:
        print_json(view)
    else:
        print_lines(*render_loop_status(view))


def _print_summary(summary: LoopSummary, json: bool) -> None:
    if json:
        print_json(summary)
        return
    counts = [pluralize(len(summary.runs), "Run")]
    counts += [f"{count} {label}" for label, count in Counter(map(_get_outcome_label, summary.runs)).items()]
    hints = list(summary.termination.next)
    if any(run.waiting for run in summary.runs):
        hints.insert(0, create_hint("inbox", why="list the pending decisions"))
    print_lines([make_bold(f"{', '.join(counts)}. "), f"The loop ended: {summary.termination.reason}"])
    print_lines(*render_hints(hints), *render_skipped_cards(summary.remaining_cards, _MAX_SKIPPED_CARDS))


def _get_outcome_label(outcome: RunOutcome) -> str:
    if outcome.waiting == "final-decision":
        return "at the merge decision"
    return "waiting for another decision" if outcome.waiting else "ended"


def _print_detached_loop(json: bool) -> None:
    hints = [
        create_hint("watch", why="follow its Runs"),
        create_hint("loop", "pause", why="stop it after the active Runs"),
    ]
    if json:
        print_json({"detached": True, "log": _LOG_PATH, "next": hints})
    else:
        print_lines(f"the loop is running in the background, and writes to {_LOG_PATH}", *render_hints(hints))

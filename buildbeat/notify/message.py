"""The content of a notification: ids, reasons and the next commands. It contains no candidate file and no log."""

import shlex
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from buildbeat.common.errors import BuildbeatError, Hint, create_hint
from buildbeat.common.text import strip_control_sequences, truncate_line
from buildbeat.config.model import NotificationKind
from buildbeat.kernel.run.facts import Facts
from buildbeat.kernel.run.hints import list_next_commands
from buildbeat.kernel.run.state import RunState
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.chain import get_current_timestamp
from buildbeat.store.output.live import format_part, read_live
from buildbeat.store.runs.facts import read_stored_facts

MAX_REASONS = 12
MAX_REASON_LENGTH = 300


class Message(Struct, frozen=True, rename="camel"):
    """These fields and `text` form the JSON body of a webhook request."""

    kind: NotificationKind
    repo: str
    at: str
    title: str
    reasons: tuple[str, ...]
    next_reply: tuple[str, ...]
    run: str | None = None
    work: str | None = None
    status: str | None = None
    candidate: str | None = None

    @property
    def body(self) -> str:
        fields = {"repo": self.repo, "work": self.work, "status": self.status, "candidate": self.candidate}
        lines = ["  ".join(f"{name}: {value}" for name, value in fields.items() if value)]
        lines += [f"- {reason}" for reason in self.reasons]
        if self.next_reply:
            lines.append("In the repository, run:")
            lines += [f"  {command}" for command in self.next_reply]
        return "\n".join(lines)

    @property
    def text(self) -> str:
        return f"{self.title}\n{self.body}"


def create_message(
    repo: Repo, kind: NotificationKind, title: str, reasons: Iterable[str], hints: Iterable[Hint]
) -> Message:
    """Omit the repository's path and all but the first line of each reason, since later lines quote a log."""
    lines = [truncate_line(strip_control_sequences(reason).partition("\n")[0], MAX_REASON_LENGTH) for reason in reasons]
    if len(lines) > MAX_REASONS:
        lines[MAX_REASONS:] = [f"and {len(lines) - MAX_REASONS} more"]
    commands = tuple(shlex.join(hint.argv) for hint in hints)
    return Message(
        kind,
        strip_control_sequences(repo.root.name),
        get_current_timestamp(),
        f"[BuildBeat] {title}",
        tuple(lines),
        commands,
    )


def create_run_message(repo: Repo, kind: NotificationKind, state: RunState) -> Message:
    title, reasons, hints = _describe_run(repo, state)
    message = create_message(repo, kind, f"{state.id} {title}", reasons, hints)
    candidate = state.request.subject.candidate if state.request else state.candidate
    return replace(message, run=state.id, work=state.work, status=state.status, candidate=candidate)


def _describe_run(repo: Repo, state: RunState) -> tuple[str, Iterable[str], list[Hint]]:
    """Return the title, reasons and hints for a Run that has ended, is waiting or has stalled."""
    if state.terminal:
        return f"ended: {state.terminal.status}", filter(None, [state.terminal.reason]), []
    if state.request:
        hints = list_next_commands(state, _read_facts(repo, state), is_runner_active=False)
        return f"is waiting for a decision: {state.request.transition}", state.request.reasons, hints
    start_text = f", started at {state.running_attempt.started_at}," if state.running_attempt else ""
    live = read_live(repo.get_run_directory(state.id))
    step_name = format_part(live.step if live else state.position)
    reason = f"{step_name}{start_text} is still running but has produced no output or file changes recently"
    status_hint = create_hint("status", "--run", state.id)
    return (
        f"appears stalled in {step_name}",
        [reason],
        [status_hint, *list_next_commands(state, Facts(state.head), is_runner_active=True)],
    )


def _read_facts(repo: Repo, state: RunState) -> Facts:
    """Return the stored facts, or empty ones if a file of the Work is damaged, so that the user is still notified."""
    try:
        return read_stored_facts(repo, state)
    except BuildbeatError:
        return Facts(state.head)

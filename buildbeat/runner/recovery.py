"""Finishes the attempt that was running when a runner was interrupted or killed."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path

from anyio.to_thread import run_sync
from msgspec.structs import replace

from buildbeat.common.files import replace_file
from buildbeat.common.record import Record
from buildbeat.common.text import Redactor
from buildbeat.execution.local.termination import terminate_orphan_processes
from buildbeat.execution.results.verdict import READ_LIMIT
from buildbeat.git.command import GitFailed
from buildbeat.git.main_checkout import list_modified_after
from buildbeat.kernel import events as ev
from buildbeat.kernel.run.state import Attempt
from buildbeat.kernel.scope import format_list
from buildbeat.runner.session import Session
from buildbeat.store.output import logs
from buildbeat.store.output.live import clear_live, list_live_files, read_live

RUNNER_KILLED = "the runner was killed, or its machine shut down"


async def record_interruption(session: Session, cause: str) -> None:
    """Terminate the running attempt's processes, seal its logs and record `cause`.

    Its edits stay in the worktree for the next attempt.
    """
    state = session.state
    attempt = state.running_attempt
    events: list[Record] = [] if state.interruption else [ev.RunInterrupted(cause)]
    if attempt is None:
        await session.append_events(*events)
        return
    live = read_live(session.directory)
    redactor = live.create_redactor() if live else Redactor(state.redact)
    live_files = list_live_files(session.directory, attempt.step, attempt.number)
    for name, files in live_files.items():
        await terminate_orphan_processes(files)
        log_path = session.repo.get_log_path(state.id, name, attempt.number)
        header = {"command": attempt.started.command, "interrupted": cause}
        digest = await run_sync(logs.seal_log, files, log_path, header, redactor)
        events.append(
            ev.EvidenceRecorded(
                session.repo.get_relative_path(log_path), "command", state.head, digest, "unverified", "L0"
            )
        )
    await run_sync(_redact_file, session.directory / "outputs" / f"{attempt.step}-{attempt.number}.json", redactor)
    finished_event = ev.StepFinished(
        attempt.step, attempt.number, "crashed", infra=True, interrupted=True, problem=cause
    )
    flags = await run_sync(_list_main_checkout_flags, session, attempt)
    await session.append_events(*events, replace(finished_event, flags=flags))
    for files in live_files.values():
        logs.discard_live_files(files)
    clear_live(session.directory)


def _redact_file(path: Path, redactor: Redactor) -> None:
    if redactor and path.is_file():
        with path.open("rb") as file:
            replace_file(path, redactor.redact_bytes(file.read(READ_LIMIT)))


def _list_main_checkout_flags(session: Session, attempt: Attempt) -> tuple[str, ...]:
    """Return a flag if files in the main checkout changed after an unsandboxed `attempt` started."""
    if attempt.started.sandbox == "bubblewrap":
        return ()
    start_time = datetime.fromisoformat(attempt.started_at).timestamp()
    with suppress(GitFailed):
        if changed_paths := list_modified_after(session.repo.root, start_time):
            paths = format_list(changed_paths)
            return (f"files in the main checkout changed after an interrupted {attempt.step} started: {paths}",)
    return ()

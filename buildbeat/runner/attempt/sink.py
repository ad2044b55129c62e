"""Publishes the output of an attempt in the Run's directory, where `watch` and `status` read it."""

from collections.abc import Awaitable, Callable, Sequence

from msgspec import Struct

from buildbeat.runner.session import Session
from buildbeat.store.output import logs
from buildbeat.store.output.live import LiveFiles, LiveStep, clear_live, list_live_files, write_live


class SessionSink(Struct, frozen=True):
    """The `OutputSink` of a Run."""

    session: Session
    #: Receives the arguments of `report_start`. None for a command that has no `StepStarted` event.
    on_start: Callable[[str, str], Awaitable[None]] | None = None

    async def report_start(self, command: str, sandbox: str) -> None:
        if self.on_start:
            await self.on_start(command, sandbox)

    def open_output(self, live: LiveStep, secrets: Sequence[str]) -> LiveFiles:
        files = live.get_files(self.session.directory)
        logs.discard_live_files(files)
        write_live(self.session.directory, live, secrets)
        return files

    async def report_stall(self) -> None:
        await self.session.send_notification("STALLED")


def discard_live_output(session: Session, step_id: str, attempt_number: int) -> None:
    """Delete the raw output files of every command of one attempt. Its sealed logs remain."""
    for files in list_live_files(session.directory, step_id, attempt_number).values():
        logs.discard_live_files(files)
    clear_live(session.directory)

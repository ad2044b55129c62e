"""Repairs a damaged ledger: back up the file, then truncate it to its verified events."""

import msgspec
from msgspec import Struct

from buildbeat.common.errors import Refused, create_hint
from buildbeat.common.files import replace_file
from buildbeat.common.record import compute_json_digest
from buildbeat.execution.local.termination import terminate_orphan_processes
from buildbeat.kernel.events import LedgerRepaired, RunCompacted, RunTerminal
from buildbeat.runner.session import Session, open_run
from buildbeat.runner.user import identify_user
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.chain import get_current_timestamp
from buildbeat.store.ledger.run_ledger import read_ledger
from buildbeat.store.locks import lock_run
from buildbeat.store.output.live import clear_live, read_live
from buildbeat.store.runs.run_record import read_record


class LedgerRepair(Struct, frozen=True, rename="camel"):
    run: str
    problem: str
    #: The path of the unmodified copy of the damaged file.
    damaged_ref: str
    kept_events: int
    by: str
    via: str
    ts: str


async def repair_ledger(repo: Repo, run: str, *, by: str | None = None) -> LedgerRepair:
    user = identify_user(repo, by)
    path = repo.get_ledger_path(run)
    with lock_run(repo, run):
        ledger = read_ledger(repo, run, locked=True)
        if ledger.state and not ledger.damage:
            raise Refused(f"the ledger of {run} is not damaged", create_hint("status", "--run", run))
        if live := read_live(path.parent):
            await terminate_orphan_processes(live.get_files(path.parent))
            clear_live(path.parent)
        content = path.read_bytes()
        timestamp = get_current_timestamp()
        backup_path = path.with_name(f"events.damaged-{timestamp.replace(':', '')}.jsonl")
        repair = LedgerRepair(
            run=run,
            problem=ledger.damage or "the ledger is empty",
            damaged_ref=repo.get_relative_path(backup_path),
            kept_events=len(ledger.events),
            by=user.name,
            via=user.via,
            ts=timestamp,
        )
        replace_file(backup_path, content)
        replace_file(backup_path.with_suffix(".repair.json"), msgspec.json.encode(repair) + b"\n")
        if ledger.state is None:
            path.unlink()
            return repair
        replace_file(path, content[: ledger.size])
    async with open_run(repo, run) as session:
        if not session.state.terminal:
            await session.append_events(LedgerRepaired(repair.damaged_ref, repair.problem, user.via), actor=user.actor)
        await _restore_termination(session)
    return repair


async def _restore_termination(session: Session) -> None:
    """If the run-record exists, append the terminal events that truncation removed, so that the Run stays closed."""
    state = session.state
    repo = session.repo
    path = repo.get_run_record_path(state.work, state.id)
    if state.compacted or not path.exists():
        return
    record = read_record(repo, path)
    compacted_event = RunCompacted(repo.get_relative_path(path), compute_json_digest(record))
    if state.terminal:
        await session.append_events(compacted_event)
    else:
        terminal_event = record.terminal or RunTerminal("CANCELLED", "its ledger was damaged")
        await session.append_events(terminal_event, compacted_event)

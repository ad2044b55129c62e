"""One cycle: probes run concurrently, and each result goes through the bands as soon as it is available.

Cycles may overlap. Each probe has its own lock, so a slow probe delays only its own next run.
"""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import anyio
from msgspec import Struct, field
from msgspec.structs import replace

from buildbeat import notify
from buildbeat.common.errors import BadInput, BuildbeatError, Busy, create_hint
from buildbeat.common.tasks import open_task_group
from buildbeat.kernel.events import Actor
from buildbeat.observe import events as ev
from buildbeat.observe.config import ObserveConfig, Probe
from buildbeat.observe.drafts.model import CAUSE_DESCRIPTIONS, compute_fingerprint, list_triage_hints
from buildbeat.observe.drafts.storage import read_drafts
from buildbeat.observe.drafts.writing import DraftChange, mark_recovered, update_draft
from buildbeat.observe.events import OBSERVER, Band, ProbeEvidence, Severity
from buildbeat.observe.journal import Journal, open_journal
from buildbeat.observe.ledger import get_observe_directory, get_probe_lock, is_probe_running, read_observe
from buildbeat.observe.probe import prune_logs, run_diagnosis, run_probe, terminate_orphan_probes
from buildbeat.store.layout import Repo
from buildbeat.store.locks import acquire_lock, acquire_observable_lock, wait_for_lock_async

#: Held while a cycle selects and locks its probes.
_SELECTION_LOCK = "observe-selection"
_SLOT_POLL_SECONDS = 0.1


class ProbeResult(Struct, kw_only=True, rename="camel"):
    evidence: ProbeEvidence
    #: The number of consecutive results that did not pass.
    streak: int
    #: The value of `streak` from which the diagnose and intent bands apply.
    failure_threshold: int = field(name="patience")
    #: Whether the probe's state or one of its drafts changed.
    changed: bool
    severity: Severity | None = None
    bands: tuple[Band, ...] = ()
    diagnosis: ProbeEvidence | None = None
    drafts: list[DraftChange] = field(default_factory=list)


class CycleReport(Struct):
    #: None when no probe was due.
    cycle: int | None = None
    results: list[ProbeResult] = field(default_factory=list)
    #: Errors other than probe failures: skipped probes, invalid drafts and unsent notifications.
    problems: list[str] = field(default_factory=list)


async def run_cycle(
    config: ObserveConfig, *, due: bool = False, on_result: Callable[[ProbeResult], None] | None = None
) -> CycleReport:
    """Run every probe, or only the due ones if `due` is true, and call `show` with each result.

    Probes that another cycle is running are skipped. Raise Busy if that applies to all the selected probes.
    """
    repo = Repo(config.root)
    cycle = _Cycle(repo, config, on_result)
    with ExitStack() as cleanup:
        async with wait_for_lock_async(repo, _SELECTION_LOCK):
            await terminate_orphan_probes(repo)
            # Locks are read before the ledger, so that a probe that ends in between is not run twice.
            running_ids = [probe.id for probe in config.settings.providers if is_probe_running(repo, probe.id)]
            state = read_observe(repo).require_valid().state
            now = time.time()
            selected = [probe for probe in config.settings.providers if not due or _is_due(repo, probe, state, now)]
            probes = [probe for probe in selected if probe.id not in running_ids]
            busy_error = Busy(
                f"another cycle is still running {', '.join(running_ids)}", create_hint("observe", "status")
            )
            if selected and not probes:
                raise busy_error
            for probe in probes:
                cycle.locks[probe.id] = cleanup.enter_context(ExitStack())
                cycle.locks[probe.id].enter_context(acquire_observable_lock(repo, get_probe_lock(probe.id), busy_error))
        if running_ids and not due:
            cycle.report.problems.append(f"{busy_error}, so this cycle skips those probes")
        for fingerprint in state.unannounced:
            await cycle.notify_draft(fingerprint)
        if probes:
            await cycle.run_probes(probes)
        return cycle.report


def _is_due(repo: Repo, probe: Probe, state: ev.ObserveState, now: float) -> bool:
    probe_state = state.probes.get(probe.id)
    if probe_state and probe_state.streak and _get_unfinished_marker(repo, probe).exists():
        probe_state = None  # its cycle was killed, possibly before it created the draft
    due_time = probe.get_due_time(probe_state, now)
    return due_time is not None and due_time <= now


def _get_unfinished_marker(repo: Repo, probe: Probe) -> Path:
    """Return the file that exists from the start of `probe` until its result has gone through every band."""
    return get_observe_directory(repo) / "unfinished" / probe.id


@asynccontextmanager
async def _hold_slot(repo: Repo, slot_count: int) -> AsyncIterator[None]:
    """Hold one of `slot_count` file locks, which apply `concurrency` across overlapping cycles."""
    with ExitStack() as stack:
        while True:
            for index in range(slot_count):
                try:
                    stack.enter_context(acquire_lock(repo, f"observe-slot-{index}"))
                except Busy:
                    continue
                yield
                return
            await anyio.sleep(_SLOT_POLL_SECONDS)


class _Cycle:
    def __init__(self, repo: Repo, config: ObserveConfig, show: Callable[[ProbeResult], None] | None) -> None:
        self.repo = repo
        self.config = config
        self.show = show
        self.report = CycleReport()
        self.number = 0
        #: Tasks queue here, so that at most one thread of this cycle waits for the journal's file lock.
        self._journal_lock = anyio.Lock()
        self._slots = anyio.Semaphore(config.settings.concurrency)
        #: By probe id. Each is released as soon as its probe has finished.
        self.locks: dict[str, ExitStack] = {}
        self._started_at: str | None = None

    @asynccontextmanager
    async def _open_journal(self) -> AsyncIterator[Journal]:
        async with self._journal_lock, open_journal(self.repo) as journal:
            yield journal

    async def run_probes(self, probes: Sequence[Probe]) -> None:
        async with self._open_journal() as journal:
            self.report.cycle = self.number = journal.state.cycles + 1
            started_event = ev.CycleStarted(
                self.number, self.config.digest, self.repo.get_relative_path(self.config.path)
            )
            await journal.append_events(started_event, actor=OBSERVER)
            self._started_at = journal.state.started_at
        await self._run_concurrently(probes)
        async with self._open_journal() as journal:
            if journal.state.cycles == self.number:  # the ledger's format lets only the newest cycle finish
                await journal.append_events(ev.CycleFinished(self.number, len(probes)), actor=OBSERVER)
        probe_ids = [probe.id for probe in probes]
        self.report.results.sort(key=lambda result: probe_ids.index(result.evidence.provider))
        self.report.problems += read_drafts(self.repo).problems

    def _prune_logs(self, probe: Probe, state: ev.ProbeState) -> None:
        drafts = read_drafts(self.repo)
        if not drafts.problems:  # an invalid draft may cite any log
            draft_text = "".join(draft.body for draft in drafts.valid)
            # The latest logs are included, because they sort last only if the clock was never set back.
            latest_refs = "".join(evidence.evidence_ref for evidence in (state.last, state.diagnosis) if evidence)
            prune_logs(self.repo, probe.id, self.config.settings.keep_logs, draft_text + latest_refs)

    async def notify_draft(self, fingerprint: str) -> None:
        """Notify of the draft with `fingerprint`, unless another cycle is doing so or has done so."""
        with suppress(Busy), acquire_lock(self.repo, f"observe-announce-{fingerprint}"):
            if cause := read_observe(self.repo).require_valid().state.unannounced.get(fingerprint):
                await self._send_notification(fingerprint, cause)

    async def _send_notification(self, fingerprint: str, cause: str) -> None:
        """Send the notification and record the attempt, so that a later cycle repeats it only if this one is killed."""
        draft = read_drafts(self.repo).find_draft(fingerprint)
        if draft and draft.header.is_open:
            header = draft.header
            title = f"the probe {header.provider} needs triage: {header.kind} of {header.subject}"
            reasons = (
                f"{CAUSE_DESCRIPTIONS.get(cause, cause)}; severity {header.severity}",
                self.repo.get_relative_path(draft.path),
            )
            try:
                failures = await notify.send_notification(self.repo, title, reasons, list_triage_hints(header))
            except BadInput as error:
                failures = [str(error)]
            self.report.problems += [f"notification not sent: {line}" for line in failures]
        async with self._open_journal() as journal:
            await journal.append_events(ev.IntentAnnounced(fingerprint), actor=OBSERVER)

    async def _run_concurrently(self, probes: Sequence[Probe]) -> None:
        try:
            async with open_task_group() as group:
                for probe in probes:
                    group.start_soon(self._process_probe, probe)
        except ExceptionGroup as error_group:  # a full disk or a damaged ledger stops several probes at once
            first_error = error_group.exceptions[0]
            raise (first_error if isinstance(first_error, BuildbeatError | OSError) else error_group) from None

    async def _process_probe(self, probe: Probe) -> None:
        marker = _get_unfinished_marker(self.repo, probe)
        marker.parent.mkdir(exist_ok=True)
        marker.touch()
        async with self._slots, _hold_slot(self.repo, self.config.settings.concurrency):
            evidence = await run_probe(self.config, probe, self.number)
            result = await self._record_result(probe, replace(evidence, cycle_started_at=self._started_at))
            if "diagnose" in result.bands and probe.diagnose:
                result.diagnosis = await run_diagnosis(self.config, probe, probe.diagnose, self.number)
        await self._record_diagnosis_and_draft(probe, result)
        marker.unlink(missing_ok=True)
        async with self._open_journal() as journal:
            self._prune_logs(probe, journal.state.probes[probe.id])
        self.locks[probe.id].close()
        for change in result.drafts:
            if change.outcome in CAUSE_DESCRIPTIONS:
                await self.notify_draft(change.header.fingerprint)
        result.changed |= any(change.outcome in (*CAUSE_DESCRIPTIONS, "recovered") for change in result.drafts)
        self.report.results.append(result)
        if self.show:
            self.show(result)

    async def _record_result(self, probe: Probe, evidence: ProbeEvidence) -> ProbeResult:
        """Append `evidence` and the bands that it triggers to the ledger. A pass marks the drafts as recovered."""
        failure_threshold = probe.consecutive_failures
        async with self._open_journal() as journal:
            changed = ev.is_state_change(journal.state.probes.get(probe.id), evidence.status, failure_threshold)
            await journal.append_events(evidence, actor=Actor("provider", probe.id))
            streak = journal.state.probes[probe.id].streak
            result = ProbeResult(evidence=evidence, streak=streak, failure_threshold=failure_threshold, changed=changed)
            if evidence.status == "passed":
                result.drafts = await mark_recovered(self.repo, journal, evidence)
                return result
            severity = probe.severity.failed if evidence.status == "failed" else probe.severity.unverified
            severity_bands = self.config.settings.get_bands(severity)
            result.severity = severity
            result.bands = tuple(band for band in severity_bands if band == "log" or streak >= failure_threshold)
            band_events = [
                ev.BandTriggered(probe.id, band, severity, compute_fingerprint(evidence)) for band in result.bands
            ]
            await journal.append_events(*band_events, actor=OBSERVER)
        return result

    async def _record_diagnosis_and_draft(self, probe: Probe, result: ProbeResult) -> None:
        if not result.severity:
            return
        async with self._open_journal() as journal:
            if result.diagnosis:
                await journal.append_events(result.diagnosis, actor=Actor("provider", probe.id))
            if "intent" in result.bands:
                result.drafts = await update_draft(self.repo, journal, journal.state.probes[probe.id], result.severity)

"""The events of the observe ledger and their reducer. The size of the state is independent of the event count."""

from typing import Literal, get_args

from msgspec import Struct, field
from msgspec.structs import replace

from buildbeat.common.errors import Damaged
from buildbeat.common.record import Grade, Record
from buildbeat.kernel.events import Actor, Event, EvidenceStatus, LedgerRepaired, Via

Severity = Literal["info", "warn", "error", "critical"]
Band = Literal["log", "diagnose", "intent"]
Action = Literal["fix_now", "schedule", "dismiss"]

OBSERVER = Actor("kernel", "observe")
DIAGNOSIS = "diagnosis"
MAX_RECENT_RESULTS = 30


def rank_severity(severity: Severity) -> int:
    return get_args(Severity).index(severity)


class CycleStarted(Record, frozen=True):
    cycle: int
    config_digest: str
    config_ref: str | None = None


class CycleFinished(Record, frozen=True):
    cycle: int
    providers_run: int


class ProbeEvidence(Record, frozen=True):
    evidence_ref: str
    kind: str
    subject: str
    digest: str
    status: EvidenceStatus
    grade: Grade
    provider: str = ""
    cycle: int = 0
    #: How the command ended, unless it passed.
    ending: str | None = None
    #: The files of the checkout that changed while a diagnosis ran.
    changed: tuple[str, ...] = ()
    #: Later cycles may start while a probe runs, so the newest start in the ledger need not be its own.
    cycle_started_at: str | None = None


class BandTriggered(Record, frozen=True):
    provider: str
    band: Band
    severity: Severity
    fingerprint: str


class IntentDrafted(Record, frozen=True):
    intent_ref: str
    provider: str
    severity: Severity
    fingerprint: str
    #: The reason to notify the user. The npm tool records none and sends no notification.
    cause: str | None = None


class IntentAnnounced(Record, frozen=True):
    fingerprint: str


class IntentRecovered(Record, frozen=True):
    intent_ref: str
    fingerprint: str


class TriageRecorded(Record, frozen=True):
    intent_ref: str
    action: Action
    fingerprint: str
    via: Via | None = None
    work: str | None = None


OBSERVE_EVENTS: dict[str, type[Record]] = {
    "OBSERVE_CYCLE_STARTED": CycleStarted,
    "OBSERVE_CYCLE_FINISHED": CycleFinished,
    "EVIDENCE_RECORDED": ProbeEvidence,
    "BAND_TRIGGERED": BandTriggered,
    "INTENT_DRAFTED": IntentDrafted,
    "INTENT_ANNOUNCED": IntentAnnounced,
    "INTENT_RECOVERED": IntentRecovered,
    "TRIAGE_RECORDED": TriageRecorded,
    "LEDGER_REPAIRED": LedgerRepaired,
}


class ProbeState(Struct, frozen=True):
    last: ProbeEvidence
    at: str
    #: The start time of the last result's cycle. Schedules count from it, so that a slow probe does not drift.
    called_at: str
    #: Oldest first.
    recent: tuple[EvidenceStatus, ...]
    #: The number of consecutive results that did not pass.
    streak: int
    diagnosis: ProbeEvidence | None = None


class ObserveState(Struct, frozen=True):
    cycles: int = 0
    started_at: str | None = None
    #: None while the last cycle is running, or if it was interrupted.
    finished_at: str | None = None
    config_ref: str | None = None
    probes: dict[str, ProbeState] = field(default_factory=dict)
    #: The cause of each draft whose notification has not been attempted, by fingerprint.
    unannounced: dict[str, str] = field(default_factory=dict)


def apply_observe_event(state: ObserveState, event: Event) -> ObserveState:
    match event.data:
        case CycleStarted(cycle=cycle, config_ref=config):
            if cycle != state.cycles + 1:
                raise Damaged(f"cycle {cycle} cannot follow cycle {state.cycles}")
            return replace(state, cycles=cycle, started_at=event.ts, finished_at=None, config_ref=config)
        case CycleFinished(cycle=cycle):
            if cycle != state.cycles or state.finished_at or not state.started_at:
                raise Damaged(f"cycle {cycle} is not running, so it cannot finish")
            return replace(state, finished_at=event.ts)
        case ProbeEvidence(provider=probe) as evidence if probe:
            return replace(state, probes={**state.probes, probe: _apply_evidence(state, evidence, event.ts)})
        case IntentDrafted(fingerprint=fingerprint, cause=str(cause)):
            return replace(state, unannounced={**state.unannounced, fingerprint: cause})
        case IntentAnnounced(fingerprint=fingerprint):
            unannounced = {key: cause for key, cause in state.unannounced.items() if key != fingerprint}
            return replace(state, unannounced=unannounced)
    return state


def is_state_change(previous: ProbeState | None, status: EvidenceStatus, failure_threshold: int) -> bool:
    """Return whether `status` changes the probe's state. Failures below `failure_threshold` do not count."""
    failure_count = previous.streak if previous else 0
    if previous and failure_count >= failure_threshold:
        return status != previous.last.status
    return status != "passed" and failure_count + 1 == failure_threshold


def _apply_evidence(state: ObserveState, evidence: ProbeEvidence, timestamp: str) -> ProbeState:
    previous = state.probes.get(evidence.provider)
    if previous and evidence.kind == DIAGNOSIS and evidence.cycle == previous.last.cycle:
        return replace(previous, diagnosis=evidence)
    recent = previous.recent if previous else ()
    streak = previous.streak if previous else 0
    recent = (*recent, evidence.status)[-MAX_RECENT_RESULTS:]
    called_at = evidence.cycle_started_at or state.started_at or timestamp
    return ProbeState(evidence, timestamp, called_at, recent, 0 if evidence.status == "passed" else streak + 1)

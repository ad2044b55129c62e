"""Benchmarks a cycle and `observe status` after 100 and 100,000 cycles, and eight concurrent probes."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.measure import (
    BUILDBEAT,
    Measurement,
    Trial,
    format_boolean,
    measure_command,
    measure_medians,
    prepare_environment,
    print_row,
    print_table,
)
from buildbeat.common.record import Record, compute_digest
from buildbeat.kernel.events import EvidenceStatus
from buildbeat.observe import events as ev
from buildbeat.observe.config import OBSERVE_FILE
from buildbeat.observe.ledger import ObserveLedger, get_ledger_path
from buildbeat.store.layout import Repo
from buildbeat.store.ledger import chain

HISTORIES = (100, 100_000)
TOLERANCE = 1.2
PROBES = {"site": "exit 0", "queue": "exit 0"}


def create_repository(root: Path, probes: dict[str, str]) -> Repo:
    """`probes` maps ids to shell lines. The config uses the subset of YAML that the npm tool reads."""
    config = "kind: workflow\nversion: 1\nname: observe\nproviders:\n"
    for name, line in probes.items():
        config += f"  - id: {name}\n    command: sh\n    args:\n      - -c\n      - {line}\n    schedule: manual\n"
        config += f"    evidence:\n      kind: health\n      subject: {name}\n"
    config += "bands:\n"
    for level, severity in (("log", "info"), ("diagnose", "error"), ("intent", "error")):
        config += f'  - level: {level}\n    when: "severity >= {severity}"\n'
    config += "triage:\n  actions:\n    - fix_now\n    - schedule\n    - dismiss\n  dismissFeedback: bands\n"
    (root / ".buildbeat").mkdir(parents=True)
    (root / OBSERVE_FILE).write_text(config)
    subprocess.run(["git", "init", "-q", root], check=True)
    return Repo(root)


def write_history(repo: Repo, cycles: int) -> None:
    """Write a valid ledger with a cycle every five minutes, in which one result in fifty fails."""
    position, start_time = ObserveLedger().position, time.time() - 300 * cycles
    get_ledger_path(repo).parent.mkdir(parents=True)
    with get_ledger_path(repo).open("wb") as file:
        for cycle in range(1, cycles + 1):
            timestamp = chain.format_timestamp(start_time + 300 * cycle)
            for event in _iter_cycle_events(cycle):
                file.write(line := chain.encode_event(position, event, ev.OBSERVER, timestamp, ev.OBSERVE_EVENTS))
                position = chain.ChainPosition(
                    position.run, position.work, position.seq + 1, json.loads(line)["digest"]
                )


def _iter_cycle_events(cycle: int) -> Iterator[Record]:
    yield ev.CycleStarted(cycle, compute_digest(b"config"), OBSERVE_FILE)
    for name in PROBES:
        log = f".buildbeat/runtime/observe/logs/{name}/{cycle:06}.log"
        status: EvidenceStatus = "passed" if cycle % 50 else "failed"
        yield ev.ProbeEvidence(log, "health", name, compute_digest(log.encode()), status, "L2", name, cycle)
        if cycle % 50 == 0:
            yield ev.BandTriggered(name, "log", "error", "0" * 16)
    yield ev.CycleFinished(cycle, len(PROBES))


def create_trial(repo: Repo, line: str, expected_output: str) -> Trial:
    return partial(measure_command, repo.root, BUILDBEAT, *line.split(), expected_output=expected_output)


def main() -> None:
    prepare_environment()
    print_table("Observe", "Command", *(f"After {cycles:,} cycles" for cycles in HISTORIES), "The same within 20%")
    with tempfile.TemporaryDirectory() as scratch:
        repos = [create_repository(Path(scratch, str(cycles)), PROBES) for cycles in HISTORIES]
        for repo, cycles in zip(repos, HISTORIES, strict=True):
            write_history(repo, cycles)
        # The first read of a ledger creates its snapshot, so it precedes the other measurements.
        print_row(
            "`replay --observe`",
            *(_format_measurement(create_trial(repo, "replay --observe", "chain OK")()) for repo in repos),
            "",
        )
        os.sync()
        for line in ("observe run", "observe status"):
            short, long = measure_medians(*(create_trial(repo, line, "site.*passed") for repo in repos), rounds=15)
            growth = max(long.seconds / short.seconds, long.megabytes / short.megabytes)
            print_row(
                f"`{line}`", _format_measurement(short), _format_measurement(long), format_boolean(growth <= TOLERANCE)
            )
        slow_repository = create_repository(
            Path(scratch, "eight"), dict.fromkeys((f"p{n}" for n in range(8)), "sleep 1")
        )
        (eight,) = measure_medians(create_trial(slow_repository, "observe run", "p7.*passed"), rounds=3)
        print(
            f"\nEight one-second probes take {eight} together. Under two seconds: {format_boolean(eight.seconds < 2)}."
        )


def _format_measurement(measurement: Measurement) -> str:
    return f"{measurement}, {measurement.megabytes:.0f} MB"


if __name__ == "__main__":
    main()

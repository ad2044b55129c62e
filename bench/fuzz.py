"""Fuzzes the parsers: `python -m bench.fuzz [READER ...] [--cases N] [--seed N]`. Exits with 1 if any case fails.

A case is a valid input with a few mutations. It must be parsed or refused with a BuildbeatError, within the limits.
"""

import argparse
import json
import os
import random
import re
import resource
import signal
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import psutil
import yaml

from buildbeat.agents import load_profile
from buildbeat.backlog.storage import read_backlog, write_cells
from buildbeat.common.errors import BuildbeatError
from buildbeat.common.record import compute_json_digest
from buildbeat.config.model import list_agent_names
from buildbeat.config.pool import load_pool
from buildbeat.config.run import load_config
from buildbeat.execution.results.verdict import read_verdict
from buildbeat.notify.config import load_channels
from buildbeat.observe.config import load_observe_config
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.run_ledger import read_ledger
from buildbeat.store.runs.run_record import build_run_record
from buildbeat.store.runs.summary import summarize_run
from tests.support.project import RUN, Project, make_reviewer

CPU_SECONDS, MEMORY_BYTES = 5, 512 * 1024**2
_ROOT = Path(__file__).parents[1]
_FRAGMENTS = [
    *(bytes([byte]) for byte in b"\0\r\n\t \"'\\`|[]{}():,-#&*!%<>\xff"),
    *(b"\xef\xbb\xbf", b"\x1b[", b"\x1b]0;", b"\\ud800", b"\xed\xa0\x80", b"1e999", b"NaN", b"null", b"9", b"../"),
    *(b'{"a":', b"&a ", b"*a ", b"<<: ", b"!!binary ", b"---\n", b"```\n", b"<!--", b"depends-on:US-1,", b"\\0"),
]
_VALUES = [None, True, -1, 0, 2**70, 1.5, "", "x", "../x", "\0", "9999-12-31T23:59:59-23:59", [], {}, [[]], [None]]
_BACKLOG = """# Backlog\n\n## Epic: Export\n\n| ID | Description | Tags | Status |\n|---|:--|---|---|
| [US-1](cards/US-1.md) | Write a \\| b `paths:src` | ui | ✅ Done |
| **US-2** | Read it `depends-on:US-1` | manual-only | 📋 Todo |\n"""
_CONFIG = """workers:\n  builder: &a {agent: claude, model: m}\n  fixer: *a\n  reviewer: {command: r, args: ["{step}"]}
  verifier:\n    run: pytest -q  # fast\n    env: {CI: 1}\n    timeoutMs: 5000\nallowedPaths: [src, "tests/**"]
budgets: {dollars: 5, maxAttempts: {review: 2}}\nredact: ["sk-[a-z]+"]\nstopAt: [fix]\nriskPreset: fast
requires:\n  - {command: python3, min: 3.10}\n  - {probe: up, expect: ok}\nworkflow: ../flow.yaml\n"""

FuzzTarget = Callable[[random.Random], object]


def mutate_bytes(data: bytes, rng: random.Random) -> bytes:
    """Truncate, splice and repeat parts of `data`. Long repetitions find deep nesting and slow patterns."""
    for _ in range(rng.choice([1, 1, 2, 4])):
        index = rng.randrange(len(data) + 1)
        end = index + rng.choice([0, 0, 1, 3, 20, 200])
        fragment = rng.choice(
            [b"", rng.choice(_FRAGMENTS), rng.choice(_FRAGMENTS), rng.randbytes(1), data[index:end] * 2]
        )
        size = max(1, len(fragment))
        fragment *= rng.choices([1, 3, 9_000 // size, 100_000 // size], [85, 10, 2, 3])[0]
        data = data[:index] + fragment + data[end:] * (rng.random() < 0.95)
    return data


def mutate_structure(value: Any, rng: random.Random) -> Any:
    """Return `value` with one element removed or replaced by a value of another type."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
        return rng.choice(_VALUES)
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = mutate_structure(copy[key], rng)
    if rng.random() < 0.1:
        del copy[key]
    return copy


def create_ledger_target(project: Project) -> FuzzTarget:
    """Mutated bytes must not parse as different events. Half of the cases are rechained to reach the reducer."""
    project.write_config({"verifier": "grep -q fixed src/app.txt", "reviewer": make_reviewer("P3 A name")})
    project.start_run()
    project.run_cli("approve")
    repo = Repo(project.root)
    valid_bytes, events = repo.get_ledger_path(RUN).read_bytes(), read_ledger(repo, RUN).events

    def run_case(rng: random.Random) -> None:
        is_rechained = rng.random() < 0.5
        repo.get_ledger_path(RUN).write_bytes(
            _mutate_and_rechain(valid_bytes, rng) if is_rechained else mutate_bytes(valid_bytes, rng)
        )
        result = read_ledger(repo, RUN, locked=True)
        assert is_rechained or result.events == events[: len(result.events)], "a changed event was accepted"
        if result.state:
            summarize_run(build_run_record(result.state), result.state.status, has_ledger=True, waiting=None)
        result.require_valid_state()

    return run_case


def _mutate_and_rechain(valid_bytes: bytes, rng: random.Random) -> bytes:
    rows, previous = [json.loads(line) for line in valid_bytes.splitlines()], "sha256:GENESIS"
    index = rng.randrange(len(rows))
    rows[index : index + 1] = rng.choice(
        [
            [],
            [rows[index], dict(rng.choice(rows))],
            *[[rows[index] | {"data": mutate_structure(rows[index]["data"], rng)}]] * 4,
        ]
    )
    for seq, row in enumerate(rows, 1):
        row |= {"seq": seq, "prev": previous}
        row["digest"] = previous = compute_json_digest({key: value for key, value in row.items() if key != "digest"})
    return b"".join(msgspec.json.encode(row) + b"\n" for row in rows)


def create_verdict_target(project: Project) -> FuzzTarget:
    """A blocking finding that the mutation left intact must be in the verdict."""
    finding = {"severity": "P1", "summary": "It loses data", "file": "a.py", "line": 3}
    envelope = {"status": "succeeded", "findings": [finding], "criteria": []}

    def run_case(rng: random.Random) -> None:
        text = json.dumps(mutate_structure(envelope, rng) if rng.random() < 0.3 else envelope)
        text = rng.choice(["%s", "I looked.\n```json\n%s\n```\n", "\x1b[32m%s\x1b[0m"]) % text
        text = mutate_bytes(text.encode(), rng).decode(errors="replace") if rng.random() < 0.8 else text
        result = read_verdict(text, with_criteria=rng.random() < 0.5)
        msgspec.json.encode(result)
        if f'"findings": [{json.dumps(finding)}]' in text:
            assert [item.severity for item in result.findings] == ["P1"], "a blocking finding was dropped"

    return run_case


def create_backlog_target(project: Project) -> FuzzTarget:
    """Writing a card's status must change no other line, and must not add or remove a card."""
    repo, path = Repo(project.root), project.root / "backlog.md"

    def run_case(rng: random.Random) -> None:
        path.write_bytes(before := mutate_bytes(_BACKLOG.encode(), rng))
        cards = read_backlog(repo, path).cards
        written = write_cells(repo, path, dict.fromkeys(cards[-1:], "🔨 In Progress"))
        pairs = zip(before.split(b"\n"), path.read_bytes().split(b"\n"), strict=True)
        assert sum(old != new for old, new in pairs) <= len(written), "another line changed"
        assert [card.id for card in read_backlog(repo, path).cards] == [card.id for card in cards], "the cards changed"

    return run_case


def create_stream_target(project: Project) -> FuzzTarget:
    """Any agent output must give a summary that the ledger can encode."""
    recordings = _ROOT / "tests/agents/recordings"
    samples = [
        (name, path.read_bytes())
        for name in list_agent_names()
        for path in sorted((recordings / name).glob("*.stdout"))
    ]

    def run_case(rng: random.Random) -> None:
        name, data = rng.choice(samples)
        if (events := re.findall(rb'(?m)^\{".*\}$', data)) and rng.random() < 0.5:
            event = rng.choice(events)
            data = data.replace(event, json.dumps(mutate_structure(json.loads(event), rng)).encode())
        else:
            data = mutate_bytes(data, rng)
        path, agent = project.write_file("stream", data), load_profile(name)
        outcome = agent.read_summary(path, path)
        msgspec.json.encode(outcome)
        assert outcome.problem or not outcome.fault, "a fault has no cause"
        for line in data.decode(errors="replace").split("\n")[:200]:
            agent.describe_line(line)
            agent.is_retry_limit_exceeded(line)

    return run_case


def create_config_target(project: Project) -> FuzzTarget:
    root, directory = project.root, project.root / ".buildbeat"
    files = {
        ".buildbeat/project.yaml": (_CONFIG, lambda: load_config(root, None)),
        "flow.yaml": (
            (_ROOT / "presets/workflows/software-delivery.yaml").read_text(),
            lambda: load_config(root, None),
        ),
        ".buildbeat/observe.yaml": (
            (_ROOT / "presets/observe.yaml").read_text(),
            lambda: load_observe_config(directory / "observe.yaml"),
        ),
        ".buildbeat/agents.yaml": (
            "agents:\n  a: {agent: claude}\n  b: ./work\nroles:\n  builder: {select: least-recent}\n",
            lambda: load_pool(root),
        ),
        ".buildbeat/notify.yaml": (
            "kind: notify\nversion: 1\nchannels:\n  - {id: team, type: webhook, urlEnv: TEAM_URL}\n",
            lambda: load_channels(directory / "notify.yaml"),
        ),
    }
    for name, (text, _) in files.items():
        project.write_file(name, text)
    for _, load in files.values():
        load()

    def run_case(rng: random.Random) -> None:
        name, (text, load) = rng.choices(list(files.items()), [4, 2, 2, 1, 1])[0]
        restructured_text = rng.random() < 0.4 and yaml.safe_dump(mutate_structure(yaml.safe_load(text), rng))
        project.write_file(name, restructured_text or mutate_bytes(text.encode(), rng))
        try:
            load()
        finally:
            project.write_file(name, text)

    return run_case


TARGETS = {
    "ledger": create_ledger_target,
    "verdict": create_verdict_target,
    "backlog": create_backlog_target,
    "streams": create_stream_target,
    "config": create_config_target,
}


class CpuLimitExceeded(BaseException):
    """Not an Exception, so that no parser's `except Exception` catches it."""


@contextmanager
def _enforce_limits() -> Iterator[None]:
    """Limit memory and CPU time. Wall time would fail cases on a loaded machine."""

    def raise_limit_exceeded(*_: object) -> None:
        raise CpuLimitExceeded

    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGPROF, raise_limit_exceeded)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY_BYTES, limits[1]))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def run_fuzzer(directory: Path, name: str, case_count: int, seed: int) -> dict[str, int]:
    run_case, summary, slowest = TARGETS[name](Project(directory / name)), Counter(read=0, refused=0, failed=0), 0.0
    with _enforce_limits():
        for number in range(case_count):
            start_time = time.process_time()
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            try:
                run_case(random.Random(f"{seed} {name} {number}"))
                summary["read"] += 1
            except BuildbeatError:
                summary["refused"] += 1
            except (Exception, CpuLimitExceeded) as error:
                summary["failed"] += 1
                frame = traceback.extract_tb(error.__traceback__)[-1 - isinstance(error, CpuLimitExceeded)]
                print(f"FAILED {name}, case {number}: {error!r:.200} at {frame.filename}:{frame.lineno}", flush=True)
            slowest = max(slowest, time.process_time() - start_time)
    return {**summary, "slowest ms": round(slowest * 1000)}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.fuzz")
    parser.add_argument("readers", nargs="*", help=" ".join(TARGETS))
    parser.add_argument("--cases", type=int, default=5000, help="for each reader")
    parser.add_argument("--seed", type=int, default=1)
    options, failed = parser.parse_args(argv), 0
    if unknown := set(options.readers) - set(TARGETS):
        parser.error(f"unknown: {', '.join(unknown)}")
    for role in ("AUTHOR", "COMMITTER"):
        os.environ |= {f"GIT_{role}_NAME": "bench", f"GIT_{role}_EMAIL": "bench@example.invalid"}
    for name in options.readers or TARGETS:
        with tempfile.TemporaryDirectory() as directory:
            summary = run_fuzzer(Path(directory), name, options.cases, options.seed)
        print(name, json.dumps(summary), flush=True)
        failed += summary["failed"]
    return int(failed > 0)


if __name__ == "__main__":
    raise SystemExit(main())

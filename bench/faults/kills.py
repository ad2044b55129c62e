"""Sends SIGKILL at a seeded point of each command, and then recovers with the commands that buildbeat prints."""

import json
import os
import random
import shlex
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from bench.faults.fixture import ORPHAN_COMMAND, Command, FaultFixture, kill_orphans
from tests.support import fake_github
from tests.support.project import RUN, WORK

START = f"buildbeat start --work {WORK}"
_EFFECTS = {"subprocess.Popen", "os.rename", "os.remove", "fcntl.flock"}


class Scenario(NamedTuple):
    line: str
    #: Its share of the kills, in twentieths.
    share: int
    arrange: Callable[[FaultFixture], object]
    #: Recovers as a user would, and asserts that the command's work is complete.
    recover: Callable[[FaultFixture], object]


def resume_to_decision(fixture: FaultFixture) -> None:
    output = fixture.require_status("buildbeat status")
    if "no Run yet" in output:
        assert not fixture.run_git("branch", "--list", "run/*"), "a branch was left without its Run"
        output = fixture.run_line(START).output
    fixture.follow_hints(output)
    fixture.check_candidate(RUN)
    step_counts = Counter(item["step"] for item in fixture.list_events("STEP_FINISHED") if not item.get("infra"))
    assert step_counts["build"] == step_counts["review"] == 1, "a finished step was repeated"


def interrupt_builder(fixture: FaultFixture) -> None:
    fixture.sandbox, sandbox = "off", fixture.sandbox
    fixture.write_config({"builder": "echo half > src/app.txt; kill -KILL $PPID"})
    fixture.require_status(START, -signal.SIGKILL)
    fixture.sandbox = sandbox
    fixture.write_config()


def finish_approving(fixture: FaultFixture) -> None:
    fixture.follow_hints(fixture.require_status("buildbeat status"), should_approve=True)
    assert [item["status"] for item in fixture.list_events("RUN_TERMINAL")] == ["SUCCEEDED"], "the Run did not end"
    transitions = [item["transition"] for item in fixture.list_events("DECISION_RECORDED")]
    assert transitions.count(transitions[-1]) == 1, "the decision was recorded twice"


def create_ended_runs(fixture: FaultFixture) -> None:
    """The first Run is rejected and has commits that exist nowhere else. The second is merged."""
    fixture.require_status(START)
    fixture.require_status("buildbeat reject")
    fixture.write_file("README", "Later")
    fixture.commit_paths("README")
    fixture.write_config({"builder": "echo other > src/other.txt"})
    fixture.require_status(START)
    fixture.require_status("buildbeat approve")
    fixture.run_git("merge", "-q", "run/RUN-1-02")


def finish_collecting(fixture: FaultFixture) -> None:
    output = fixture.require_status("buildbeat gc")
    for _ in range(4):
        if line := next(
            (line for line in fixture.list_hints(output) if line.startswith(("rm ", "buildbeat gc"))), None
        ):
            output = fixture.require_status(line) or fixture.require_status("buildbeat gc")
    assert fixture.run_git("branch", "--list", "run/*").split() == [f"run/{RUN}"], "the wrong branches are left"
    assert not list(fixture.get_worktree().parent.glob("RUN-*")), "a worktree is left"


def write_backlog(fixture: FaultFixture) -> None:
    rows = "".join(f"| US-{number} | Build part {number} | 📋 Todo |\n" for number in (1, 2))
    fixture.write_file("delivery/backlog.md", f"| ID | Description | Status |\n|---|---|---|\n{rows}")


def finish_looping(fixture: FaultFixture) -> None:
    fixture.run_line("buildbeat loop go --jobs 2")
    runs = sorted(path.parent.name for path in fixture.get_run_directory().parent.glob("*/events.jsonl"))
    assert runs == ["RUN-US-1-01", "RUN-US-2-01"], f"the cards got {runs}"
    for run in runs:
        if fixture.get_request(run)["kind"] != "final-decision":
            fixture.follow_hints(fixture.require_status(f"buildbeat status --run {run}"))
        fixture.check_candidate(run)
    assert fixture.root.joinpath("delivery/backlog.md").read_text().count("| Build part") == 2, "a card is lost"


def write_probes(fixture: FaultFixture) -> None:
    failing = {
        "id": "api",
        "run": f"{ORPHAN_COMMAND} & exit 1",
        "diagnose": {"run": "echo the cause"},
        "consecutiveFailures": 1,
    }
    fixture.write_file(".buildbeat/observe.yaml", json.dumps({"providers": [failing, {"id": "web", "run": "true"}]}))


def finish_observing(fixture: FaultFixture) -> None:
    fixture.require_status("buildbeat observe status")
    fixture.run_line("buildbeat observe run")
    inbox = json.loads(fixture.require_status("buildbeat inbox --json"))
    assert (len(inbox["drafts"]), inbox["problems"]) == (1, []), "the failure does not have exactly one draft"


def open_green_pull_request(fixture: FaultFixture) -> None:
    hub = fake_github.FakeGitHub(fixture.home / "hub").add_as_origin(fixture)
    program = shlex.join([sys.executable, "-S", fake_github.__file__, str(hub.directory)])
    # Like a server, the fake finishes a request even if its caller is killed, and handles one at a time.
    fixture.write_file("../bin/gh", f'#!/bin/sh\nexec flock {shlex.quote(str(hub.directory))} {program} "$@"\n', 0o755)
    os.environ["PATH"] = f"{fixture.home / 'bin'}{os.pathsep}{os.environ['PATH']}"
    fixture.write_config(delivery={"autoMerge": True})
    fixture.require_status(START)
    fixture.require_status("buildbeat deliver")
    hub.report_checks("success")


def finish_reconciling(fixture: FaultFixture) -> None:
    (row,) = json.loads(fixture.require_status("buildbeat reconcile --json"))
    assert row["delivered"], "the merge was not seen"
    assert fake_github.FakeGitHub(fixture.home / "hub").run_git("rev-list", "--count", "main") == "2", (
        "it was not merged once"
    )
    finish_approving(fixture)


SCENARIOS = {
    "start": Scenario(START, 4, lambda fixture: None, resume_to_decision),
    "resume": Scenario("buildbeat resume", 2, interrupt_builder, resume_to_decision),
    "approve": Scenario("buildbeat approve", 5, lambda fixture: fixture.require_status(START), finish_approving),
    "gc": Scenario("buildbeat gc --apply", 3, create_ended_runs, finish_collecting),
    "loop": Scenario("buildbeat loop go --jobs 2", 1, write_backlog, finish_looping),
    "observe": Scenario("buildbeat observe run", 4, write_probes, finish_observing),
    "reconcile": Scenario("buildbeat reconcile", 1, open_green_pull_request, finish_reconciling),
}


def kill_command(
    fixture: FaultFixture, line: str, event_index: int, delay: float, *, with_children: bool
) -> tuple[bool, int]:
    """Kill `delay` seconds after write, lock or spawn number `event_index`. Return whether it died, and the count."""
    reader, writer = os.pipe()

    def report_event(event: str, args: tuple[object, ...]) -> None:
        if event in _EFFECTS or (event == "open" and isinstance(args[2], int) and args[2] & (os.O_WRONLY | os.O_RDWR)):
            os.write(writer, b".")
            if next(counter) == event_index and not delay:
                os.kill(os.getpid(), signal.SIGKILL)

    counter, event_count = iter(range(1, sys.maxsize)), 0
    command = Command(fixture.root, shlex.split(line)[1:], lambda: sys.addaudithook(report_event))
    os.close(writer)
    while event_count < event_index and os.read(reader, 1):
        event_count += 1
    if event_count == event_index and delay:
        time.sleep(delay)
        for process in [target := psutil.Process(command.pid), *(target.children(recursive=True) * with_children)]:
            with suppress(psutil.Error):
                process.kill()
    result = command.wait()
    os.close(reader)
    fixture.transcript.append(f"$ {line}\n{result.output}[{result.status}]")
    return result.status == -signal.SIGKILL, event_count


def run_soak(directory: Path, name: str, kills: int, seed: int, sandbox: str) -> Counter[str]:
    """A kill after the command has exited is counted as late and retried."""
    scenario, fixture, summary = SCENARIOS[name], FaultFixture(directory, sandbox), Counter[str]()
    scenario.arrange(fixture)
    fixture.save()
    before, effect_count = (
        fixture.capture_records(),
        kill_command(fixture, scenario.line, sys.maxsize, 0, with_children=False)[1],
    )
    while summary["kills"] < kills:
        rng = random.Random(f"{seed} {name} {sandbox} {summary['kills'] + summary['late']}")
        mode = rng.choice(["exact", "alone", "with its children"] if name != "reconcile" else ["exact", "alone"])
        event_index, delay = rng.randint(1, effect_count), rng.uniform(0.0001, 0.008) * (mode != "exact")
        fixture.restore()
        if not kill_command(fixture, scenario.line, event_index, delay, with_children=mode == "with its children")[0]:
            summary["late"] += 1
            continue
        summary.update(["kills", mode])
        try:
            after_kill = fixture.capture_records()
            scenario.recover(fixture)
            fixture.check_invariants(before, after_kill)
        except (AssertionError, OSError, LookupError, ValueError) as error:
            summary["failed"] += 1
            print(
                f"FAILED {name}, {mode} at {event_index} of {effect_count}: {error!r}",
                *fixture.transcript,
                sep="\n",
                file=sys.stderr,
            )
            kill_orphans()
    return summary

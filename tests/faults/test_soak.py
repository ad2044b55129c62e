"""The short form of `python -m bench.faults` and `python -m bench.fuzz`, each in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def run_soak(module, *args):
    command = [sys.executable, "-m", f"bench.{module}", *args]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
    return {name: json.loads(summary) for name, summary in (line.split(" ", 1) for line in process.stdout.splitlines())}


def test_killed_commands_recover():
    summaries = run_soak("faults", "start", "resume", "approve", "gc", "observe", "--kills", "8")
    assert [summary["kills"] for summary in summaries.values()] == [1, 1, 2, 1, 1]


def test_runs_recover_from_environment_faults():
    names = ["stale-locks", "deleted-runtime", "copied-repository", "clock-set-back", "race"]
    assert run_soak("faults", *names, "--rounds", "1") == {name: {"failed": 0, "rounds": 1} for name in names}


def test_runs_recover_from_full_disk_and_read_only_directory():
    summaries = run_soak("faults", "full-disk", "read-only-directory", "--rounds", "1")
    if summaries["full-disk"].get("skipped"):
        pytest.skip("this machine allows no mount namespace")
    assert [summary["rounds"] for summary in summaries.values()] == [1, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
def test_parsers_accept_or_refuse_mutated_input():
    summaries = run_soak("fuzz", "--cases", "40")
    assert len(summaries) == 5 and all(summary["read"] and not summary["failed"] for summary in summaries.values())

import os
import pty
import shutil
import signal
import subprocess
import time
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from buildbeat.observe.config import OBSERVE_FILE
from buildbeat.observe.schedule import Schedule, parse_schedule
from buildbeat.observe.status import build_observe_view

BERLIN = ZoneInfo("Europe/Berlin")


def parse_timestamp(text):
    return datetime.fromisoformat(text).timestamp()


def simulate_cron(text, last_run_time, call_times):
    """Return the Berlin wall-clock times among `call_times` at which a probe with the schedule `text` runs."""
    schedule = parse_schedule(text)
    run_times = []
    for now in call_times:
        if schedule.get_due_time(last_run_time, now, lambda: BERLIN) <= now:
            last_run_time = now
            run_times.append(datetime.fromtimestamp(now, BERLIN).strftime("%H:%M"))
    return run_times


def list_call_times(start, count):
    """Return `count` call times after `start`, one per minute, each with a different delay."""
    return [start + 60 * minute + (minute * 7 % 10) / 5 for minute in range(1, count + 1)]


@pytest.mark.parametrize(
    ("text", "expected_schedule"),
    [
        *((text, Schedule(seconds=300)) for text in ("5m", "5 min", "every 5 minutes", "300s")),
        *((text, Schedule(seconds=5400)) for text in ("1h30m", "1.5h", "1 hour, 30 mins")),
        ("@daily", Schedule(cron="0 0 * * *")),
        ("0  9 * * mon-fri", Schedule(cron="0 9 * * mon-fri")),
        ("manual", Schedule()),
    ],
)
def test_valid_schedule_is_parsed(text, expected_schedule):
    assert parse_schedule(text) == expected_schedule


@pytest.mark.parametrize(
    "text", ["5", "0m", "-5m", "999999w", "1M", "500ms", "* * * *", "* * * * * *", "0 0 30 2 *", ""]
)
def test_invalid_schedule_is_rejected(text):
    with pytest.raises(ValueError, match=r"schedule|interval|cron"):
        parse_schedule(text)


@pytest.mark.parametrize(
    ("text", "start", "minute_count", "expected"),
    [
        ("5m", "2026-06-01T12:00+02:00", 20, ["12:05", "12:10", "12:15", "12:20"]),
        ("30 2 * * *", "2026-03-29T01:00+01:00", 240, ["03:00"]),
        ("30 2 * * *", "2026-10-25T01:00+02:00", 240, ["02:30"]),
        ("30 2 * * *", "2026-10-25T02:10+01:00", 60, []),
        ("*/30 * * * *", "2026-10-25T01:45+02:00", 140, ["02:00", "02:30", "02:00", "02:30", "03:00"]),
        ("1h", "2026-03-29T00:30+01:00", 120, ["01:30", "03:30"]),
    ],
)
def test_jitter_and_daylight_saving_neither_skip_nor_repeat_a_run(text, start, minute_count, expected):
    assert (
        simulate_cron(text, parse_timestamp(start) + 1.9, list_call_times(parse_timestamp(start), minute_count))
        == expected
    )


@pytest.mark.parametrize("text", ["10m", "*/10 * * * *"])
@pytest.mark.parametrize("clock_offset", [7 * 86400, -7 * 86400])
def test_missed_ticks_or_clock_set_back_cause_one_run(text, clock_offset):
    start = parse_timestamp("2026-06-10T11:59+02:00")
    assert simulate_cron(text, start, list_call_times(start + clock_offset, 12)) == ["12:00", "12:10"]


def test_due_runs_only_due_probes_and_status_reports_overdue_probes(observed, monkeypatch):
    def run_due_probes(seconds):
        monkeypatch.setattr(time, "time", lambda: parse_timestamp("2020-06-01T12:00Z") + seconds)
        return [result.evidence.provider for result in observed.run_cycle(due=True).results]

    schedules = {"often": "5m", "hourly": "0 * * * *", "never": "manual"}
    observed.configure(*({"id": name, "run": "true", "schedule": text} for name, text in schedules.items()))
    assert run_due_probes(0) == ["often", "hourly"]
    size = observed.ledger.stat().st_size
    assert run_due_probes(240) == [] and observed.ledger.stat().st_size == size
    assert build_observe_view(observed.repo).probes[0].due_at == "2020-06-01T12:05:00.000Z"
    assert run_due_probes(300) == ["often"]
    assert not any(probe.overdue for probe in build_observe_view(observed.repo).probes)
    status = observed.project.run_cli("observe", "status")
    assert "often, hourly" in status
    probes = observed.project.run_json("observe", "status")["probes"]
    assert [probe["id"] for probe in probes if probe["overdue"]] == ["often", "hourly"]
    assert observed.run_hint(status, "cron").startswith("* * * * * ")
    assert "never: passed" in observed.run_hint(status, "run")


def test_status_shows_last_result_and_recent_history(observed):
    observed.run_cycles(0, 75, 1)
    row = observed.project.run_cli("observe", "status").splitlines()[1].split()
    assert (row[:2], row[-2:]) == (["api", "failed"], [".?X", "manual"])


def test_watch_redraws_on_terminal(observed):
    observed.run_cycle()
    master_fd, slave_fd = pty.openpty()
    watcher = observed.project.spawn_cli("observe", "status", "--watch", stdout=slave_fd, env={"TERM": "xterm"})
    os.close(slave_fd)
    output = b""
    while b"1 cycle" not in output:
        output += os.read(master_fd, 4096)
    observed.run_cycle(1)
    while b"failed" not in output:
        output += os.read(master_fd, 4096)
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait(60) == 130 and b"\x1b[2K" in output
    os.close(master_fd)


def test_crontab_line_works_with_empty_environment_from_any_directory(observed, tmp_path):
    tool = observed.project.write_file("100% tools/own-probe", "#!/bin/sh\necho found; exit 1\n", 0o755)
    observed.configure_probe(run="own-probe", schedule="1m")
    line = observed.project.run_cli(
        "observe", "cron", env={"PATH": f"{tool.parent}:{os.defpath}"}, stderr=subprocess.DEVNULL
    )
    assert line.count("\n") == 1 and line.count("%") == line.count("\\%") == 1
    command = line.removeprefix("* * * * * ").replace("\\%", "%")
    process = subprocess.run(["/bin/sh", "-c", command], env={}, cwd="/", capture_output=True, text=True, check=False)
    assert process.returncode == 3 and "    found" in observed.draft.body
    observed.run_hint(process.stdout, "schedule", cwd=tmp_path)
    assert observed.draft.header.status == "scheduled"


def test_missing_config_suggests_copying_example(project):
    shutil.rmtree(project.root / ".buildbeat")
    output = project.run_cli("observe", "status", expected_status=2)
    for program in ("mkdir ", "cp "):
        project.run_hint(output, program)
    assert (project.root / OBSERVE_FILE).exists()
    assert project.run_json("observe", "status")["probes"][0]["last"] is None

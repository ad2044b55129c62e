import json
import os
import pty
import re
import subprocess

import pytest

from buildbeat.cli.output import render_text
from buildbeat.cli.rendering.active_runs import render_frame
from buildbeat.queries.active_runs import ActiveRun
from buildbeat.queries.in_flight import InFlight
from tests.support.project import wait_until


@pytest.fixture
def release_file(project, tmp_path):
    """Start two Runs whose builders print a line and block. Yield the path of the file that releases them."""
    path = tmp_path / "release"
    agent = f"printf 'thinking \\033[2J[red]\\n'; until [ -e {path} ]; do sleep 0.05; done; echo x > src/app.txt"
    project.write_config(parallel=True)
    project.write_file(".buildbeat/agents.yaml", json.dumps({"agents": {"slow": agent}, "roles": {"builder": "slow"}}))
    runners = [project.spawn_cli("start", goal, "--profile", "quick") for goal in ("one", "two")]
    wait_until(lambda: project.spawn_cli("watch", "--once").communicate()[0].count("ago: thinking") == 2, 60)
    yield path
    path.touch()
    for runner in runners:
        runner.communicate(timeout=60)


def test_single_frame_shows_every_active_run_with_agent_and_stall(project, release_file):
    assert re.search(
        r"WORK-two +build +slow +\d+s +\? +\d+s ago: thinking \[red\]\n", project.run_cli("watch", "--once")
    )
    assert project.run_cli("watch", "--once", "--stall-after", "0.0001").count("STALLED") == 2
    assert [row["agent"] for row in project.run_json("watch", "--once")["active"]] == ["slow", "slow"]
    single_run_output = project.run_cli("watch", "--once", "--run", "RUN-one-01")
    assert set(re.findall(r"WORK-\w+", single_run_output)) == {"WORK-one"}


def test_piped_watch_prints_plain_lines_until_all_runs_stop(project, release_file):
    watcher = project.spawn_cli("watch")
    first_line = watcher.stdout.readline()
    release_file.touch()
    output = first_line + watcher.stdout.read()
    assert (watcher.wait(), "\x1b" in output) == (0, False)
    for run in ("RUN-one-01", "RUN-two-01"):
        assert f"{run} verify #1 passed" in output
        assert f"{run} is ready for your merge decision" in output


def test_watch_draws_table_on_terminal_and_restores_cursor(project, release_file):
    master_fd, slave_fd = pty.openpty()
    watcher = project.spawn_cli(
        "watch", env={"TERM": "xterm", "COLUMNS": "100", "LINES": "24"}, stdout=slave_fd, stderr=subprocess.DEVNULL
    )
    output = b""
    while b"Ctrl-C" not in output:
        output += os.read(master_fd, 65536)
    release_file.touch()
    while b"\x1b[?25h" not in output:
        output += os.read(master_fd, 65536)
    assert watcher.wait(60) == 0
    assert all(text in output for text in (b"last activity", b"WORK-one", b"WORK-two", b"merge decision"))
    assert b"\x1b[2J" not in output
    os.close(master_fd)
    os.close(slave_fd)


def test_stalled_runs_stay_visible_in_short_terminal():
    steps = (InFlight("build", 1, "", 0, stalled=index == 7) for index in range(8))
    runs = [
        ActiveRun(f"RUN-{index}", f"US-{index}", "build", None, None, step, None) for index, step in enumerate(steps)
    ]
    lines = render_text(render_frame(runs, 3), colour=False).splitlines()
    assert [line.split()[0] for line in lines] == ["card", "US-7", "US-0", "and"]

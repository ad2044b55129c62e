import fcntl
import json
import os
import pty
import re
import signal
import subprocess
import time
from contextlib import suppress

import pytest

from tests.support.project import RUN, WORK, make_reviewer, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def release_file(project, tmp_path):
    """Yield the path of a file that a worker waits for. Teardown creates it and stops the Run."""
    yield tmp_path / "release"
    (tmp_path / "release").touch()
    project.spawn_cli("stop").communicate()


def make_wait_command(path):
    return f"until [ -e '{path}' ]; do sleep 0.02; done"


def read_until(process, expected_text):
    output = ""
    while expected_text not in output:
        line = process.stdout.readline()
        assert line, output
        output += line
    return output


def test_watch_prints_every_line_once_and_reports_stall(project, release_file):
    first_wait = make_wait_command(release_file)
    second_wait = make_wait_command(f"{release_file}2")
    builder = f"echo first; {first_wait}; echo again; {second_wait}; seq 50000; echo x > src/app.txt"
    project.write_config({"builder": builder, "verifier": "echo quick; printf unended >&2"})
    assert f"buildbeat watch --run {RUN}" in project.start_run("--detach")
    watcher = project.spawn_cli("watch", "--stall-after", "0.01")
    output = read_until(watcher, "build #1 | first") + read_until(watcher, "STALLED")
    release_file.touch()
    output += read_until(watcher, "build #1 resumed")
    release_file.with_name("release2").touch()
    output += watcher.stdout.read()
    worker_lines = re.findall(r"^\w+ #1 \| (.*)$", output, re.MULTILINE)
    assert worker_lines == ["first", "again", *map(str, range(1, 50001)), "quick", "unended"]
    assert watcher.wait() == 0 and "buildbeat approve" in output


def test_watch_exits_without_writing_when_runner_is_killed(project, release_file):
    project.write_config({"builder": f"echo here; {make_wait_command(release_file)}"})
    runner = project.spawn_cli("start", "--work", WORK)
    wait_until((project.get_run_directory() / "live.json").exists)
    watcher = project.spawn_cli("watch", "--json")
    read_until(watcher, "here")
    ledger_before = (project.get_run_directory() / "events.jsonl").read_bytes()
    assert "last output" in project.run_cli("watch", "--once", "true")
    runner.kill()
    runner.communicate()
    assert json.loads(watcher.communicate()[0].splitlines()[-1])["view"]["phase"] == "runner-gone"
    assert (project.get_run_directory() / "events.jsonl").read_bytes() == ledger_before


def test_detached_start_reports_refusal(project, release_file):
    project.write_config({"builder": make_wait_command(release_file)})
    assert project.run_json("start", "--work", WORK, "--detach")["run"] == RUN
    assert "--wait" in project.start_run("--detach", expected_status=1)
    assert project.run_json("stop")["status"] == "CANCELLED"


def create_full_pipe():
    read_fd, write_fd = os.pipe()
    fcntl.fcntl(write_fd, fcntl.F_SETFL, os.O_NONBLOCK)
    with suppress(BlockingIOError):
        while True:
            os.write(write_fd, b"x" * 512)
    fcntl.fcntl(write_fd, fcntl.F_SETFL, 0)
    return read_fd, write_fd


def test_blocked_then_closed_stdout_does_not_stall_or_fail_run(project):
    read_fd, write_fd = create_full_pipe()
    runner = project.spawn_cli("start", "--work", WORK, stdout=write_fd, stderr=subprocess.PIPE)
    os.close(write_fd)
    wait_until(
        lambda: (project.get_run_directory() / "events.jsonl").exists() and project.list_events("HUMAN_REQUESTED")
    )
    os.close(read_fd)
    assert (runner.communicate(timeout=30)[1], runner.returncode) == ("", 0)


def test_signal_is_handled_while_stdout_is_blocked(project, release_file):
    project.write_config({"builder": make_wait_command(release_file)})
    read_fd, write_fd = create_full_pipe()
    runner = project.spawn_cli("start", "--work", WORK, stdout=write_fd)
    wait_until((project.get_run_directory() / "live.json").exists)
    runner.terminate()
    assert runner.wait(30) == 128 + signal.SIGTERM and project.list_events("RUN_INTERRUPTED")
    os.close(read_fd)
    os.close(write_fd)


@pytest.mark.parametrize("no_color", ["", "1"])
def test_live_view_shows_tail_stall_and_summary(project, release_file, no_color):
    builder = rf"printf '\033]0;title\007[red]plain\n'; {make_wait_command(release_file)}; echo x > src/app.txt"
    project.write_config({"builder": builder, "reviewer": make_reviewer()}, stallAfterMs=300)
    master_fd, slave_fd = pty.openpty()
    env = {"TERM": "xterm", "NO_COLOR": no_color, "COLUMNS": "80", "LINES": "24"}
    runner = project.spawn_cli("start", "--work", WORK, stdout=slave_fd, env=env)
    os.close(slave_fd)
    output = b""
    with suppress(OSError), os.fdopen(master_fd, "rb", buffering=0) as terminal:
        while data := terminal.read(4096):
            output += data
            if b"STALLED" in output and b"[red]plain\r" in output:
                release_file.touch()
    assert runner.wait() == 0 and "✓".encode() in output and b"buildbeat approve" in output
    assert b"\x1b]" not in output and bool(re.search(rb"\x1b\[[0-9;]*m", output)) != bool(no_color)


def test_rate_limit_is_shown_with_countdown_and_cost(project, release_file):
    usage = {"total_cost_usd": 0.25, "modelUsage": {"m": {"inputTokens": 1500}}}
    rate_limit_event = {
        "type": "rate_limit_event",
        "rate_limit_info": {"status": "rejected", "resetsAt": int(time.time()) + 600},
    }
    result_event = {"type": "result", "is_error": True, "api_error_status": 429, "result": "slow down", **usage}
    script = (
        f"#!/bin/sh\ncat >/dev/null\necho '{json.dumps(rate_limit_event)}'\necho '{json.dumps(result_event)}'\nexit 1\n"
    )
    bin_directory = project.write_file("bin/claude", script, 0o755).parent
    project.write_config({"builder": {"agent": "claude", "model": "m"}})
    runner = project.spawn_cli(
        "start", "--work", WORK, env={"PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}"}
    )
    output = read_until(runner, "build retries in")
    assert "started, claude (m)" in output and "1.5k tokens, $0.25" in output
    assert re.search(r"rate-limit: build retries in \d+m", project.run_cli("status"))
    runner.terminate()
    runner.communicate()

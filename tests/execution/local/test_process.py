import os
import shlex
import subprocess
import sys

import anyio
import psutil
import pytest

from buildbeat.execution.environment import build_worker_environment
from buildbeat.execution.local import process, termination
from buildbeat.execution.local.process import Command, ExitStatus, run_command
from buildbeat.store.output.live import LiveFiles

pytestmark = pytest.mark.anyio
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

PYTHON = f"{shlex.quote(sys.executable)} -S"
NEW_SESSION = f"{PYTHON} -c 'import os, sys; os.setsid(); os.execvp(sys.argv[1], sys.argv[1:])'"
SLEEP_WITH_PID_FILE = "/bin/sh -c 'echo $$ > pid; exec /bin/sleep 60'"
WAIT_FOR_PID_FILE = "until [ -s pid ]; do sleep 0.01; done"
DISCARD_OUTPUT = ">/dev/null 2>&1"


@pytest.fixture
def live(tmp_path, monkeypatch):
    monkeypatch.setattr(termination, "GRACE_SECONDS", 0.2)
    return LiveFiles(tmp_path / "runtime" / "build-1")


def create_shell_command(directory, script, **options):
    return Command(("sh", "-c", script), directory, {"PATH": os.environ["PATH"]}, **options)


async def wait_for_pid(directory):
    with anyio.fail_after(30):
        while not ((directory / "pid").exists() and (directory / "pid").read_text()):
            await anyio.sleep(0.01)
    return int((directory / "pid").read_text())


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def test_output_goes_to_private_files_and_is_appended(tmp_path, live):
    (tmp_path / "input").write_text("typed\n")
    assert await run_command(
        create_shell_command(tmp_path, "cat; echo $BUILDBEAT_WORKER >&2; exit 3"), live
    ) == ExitStatus(3)
    assert (await run_command(create_shell_command(tmp_path, "cat", stdin=tmp_path / "input"), live)).problem is None
    assert (live.stdout.read_text(), live.stderr.read_text()) == ("typed\n", f"{live.marker}\n")
    assert {path.stat().st_mode & 0o777 for path in live.paths} == {0o600}


async def test_debug_log_has_the_start_and_exit_but_no_arguments_or_variables(tmp_path, live, caplog):
    caplog.set_level("DEBUG", logger="buildbeat")
    await run_command(Command(("/bin/sh", "-c", "exit 3 # hunter2"), tmp_path, {"API_KEY": "hunter2"}), live)
    start_message, exit_message = caplog.messages
    assert "/bin/sh" in start_message and str(tmp_path) in start_message
    assert exit_message.endswith(" 3")
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("program", ["tool", "./bin/tool"])
@pytest.mark.parametrize("first_line", ["#!/bin/sh\n", ""])
async def test_program_is_resolved_with_the_commands_path_and_cwd(tmp_path, live, program, first_line):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/tool").write_text(f"{first_line}exit $1\n")
    (tmp_path / "bin/tool").chmod(0o755)
    assert await run_command(Command((program, "7"), tmp_path, {"PATH": "bin"}), live) == ExitStatus(7)


@pytest.mark.parametrize(
    ("argv", "problem"),
    [
        (("no-such-tool",), "could not start: no-such-tool"),
        (("sh", "\0"), "could not start"),
        (("sh", "-c", "kill -9 $$"), "SIGKILL"),
        (("sh", "-c", "exit 75"), "exit 75"),
    ],
)
async def test_infrastructure_failure_has_a_reason(tmp_path, live, argv, problem):
    assert problem in (await run_command(Command(argv, tmp_path, {}), live)).problem


async def test_timeout_fails_even_if_the_command_exits_zero(tmp_path, live):
    exit_status = await run_command(
        create_shell_command(tmp_path, "trap 'exit 0' TERM; sleep 60 & wait", timeout_ms=100), live
    )
    assert (exit_status.code, exit_status.problem) == (None, "timed out")


async def test_output_overflow_terminates_the_command(tmp_path, live, monkeypatch):
    monkeypatch.setattr(process, "OUTPUT_LIMIT", 3)
    assert (await run_command(create_shell_command(tmp_path, "echo flood; sleep 600"), live)).overflowed


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(f"{SLEEP_WITH_PID_FILE} &", id="background"),
        pytest.param(f"trap '' TERM; {SLEEP_WITH_PID_FILE} &", id="ignores TERM"),
        pytest.param(f"({NEW_SESSION} {SLEEP_WITH_PID_FILE} {DISCARD_OUTPUT} &);", id="daemon"),
        pytest.param(f"(env -i {SLEEP_WITH_PID_FILE} {DISCARD_OUTPUT} &);", id="no environment"),
        pytest.param(
            f"({NEW_SESSION} env -i {SLEEP_WITH_PID_FILE} &);", id="daemon without environment", marks=requires_linux
        ),
    ],
)
async def test_descendants_are_terminated_when_the_command_exits(tmp_path, live, script):
    assert await run_command(create_shell_command(tmp_path, f"{script} {WAIT_FOR_PID_FILE}"), live) == ExitStatus(0)
    assert not is_running(await wait_for_pid(tmp_path))


async def test_cancellation_terminates_a_detached_child_but_no_unrelated_process(tmp_path, live):
    script = f"(trap '' TERM; exec {NEW_SESSION} env -i {SLEEP_WITH_PID_FILE} {DISCARD_OUTPUT}) & wait"
    async with anyio.create_task_group() as group:
        group.start_soon(run_command, create_shell_command(tmp_path, script), live)
        pid = await wait_for_pid(tmp_path)
        with live.stdout.open() as log_file:
            env = {"BUILDBEAT_WORKER": f"{live.marker}0"}
            unrelated_process = subprocess.Popen(["/bin/sleep", "60"], cwd=tmp_path, stdin=log_file, env=env)
        group.cancel_scope.cancel()
    has_survived = unrelated_process.poll() is None
    unrelated_process.kill()
    unrelated_process.wait()
    assert has_survived
    assert not is_running(pid)


async def test_orphan_processes_of_a_dead_runner_are_terminated(tmp_path, live):
    env = {"BUILDBEAT_WORKER": live.marker, "PATH": os.environ["PATH"]}
    script = f"(env -i {SLEEP_WITH_PID_FILE} &); exec sleep 60"
    worker = subprocess.Popen(["sh", "-c", script], cwd=tmp_path, env=env, start_new_session=True)
    pid = await wait_for_pid(tmp_path)
    assert await termination.terminate_orphan_processes(live) >= 2
    assert worker.wait() < 0
    assert not is_running(pid)
    assert await termination.terminate_orphan_processes(live) == 0


async def test_a_worker_is_recognised_through_a_cleared_environment(tmp_path, live):
    code = (
        "from pathlib import Path; from buildbeat.execution.local.termination import is_called_by_worker;"
        "print(is_called_by_worker(Path('runtime')), is_called_by_worker(Path('run')))"
    )
    await run_command(create_shell_command(tmp_path, f"env -i {shlex.join([sys.executable, '-c', code])}; true"), live)
    assert live.stdout.read_text() == "True False\n"
    assert not termination.is_called_by_worker(tmp_path / "runtime")


def test_a_worker_gets_only_the_allowlist_unless_it_inherits(monkeypatch):
    monkeypatch.setattr(os, "environ", dict.fromkeys(["HOME", "TOKEN", "GIT_DIR", "BUILDBEAT_OUTPUT"], "x"))
    assert build_worker_environment({"A": "1"}, inherit=False) == {"HOME": "x", "A": "1"}
    assert build_worker_environment({"HOME": "1"}, inherit=True) == {"HOME": "1", "TOKEN": "x"}


async def test_system_error_from_environ_does_not_crash_cleanup(tmp_path, live, monkeypatch):
    def raise_system_error(_):
        raise SystemError("<built-in function proc_environ> returned a result with an exception set")

    monkeypatch.setattr(psutil.Process, "environ", raise_system_error)
    assert await run_command(
        create_shell_command(tmp_path, f"{SLEEP_WITH_PID_FILE} {DISCARD_OUTPUT} & {WAIT_FOR_PID_FILE}"), live
    ) == ExitStatus(0)
    assert not is_running(await wait_for_pid(tmp_path))
    assert not termination.is_called_by_worker(tmp_path)


@requires_linux
async def test_command_writes_directly_to_its_live_files(tmp_path, live):
    await run_command(
        create_shell_command(tmp_path, "cd /proc/$$/fd; readlink 1 2", pipe_marker=tmp_path / "marker"), live
    )
    assert live.stdout.read_text().splitlines() == [str(path) for path in live.paths]
    assert not (tmp_path / "marker").exists()


@requires_linux
@pytest.mark.parametrize("is_inline", [True, False])
@pytest.mark.parametrize(
    ("line", "stream"),
    [
        ("echo FAILED x >&2; echo done > /dev/stderr", "stderr"),
        ("echo FAILED x; echo done > /dev/stdout", "stdout"),
        ("echo FAILED x >&2; echo done | tee /dev/stderr", "stderr"),
    ],
)
async def test_output_survives_reopening_a_stream(tmp_path, live, line, stream, is_inline):
    script = f"echo >> runs; {line}; exit 3"
    (tmp_path / "check.sh").write_text(script)
    command = create_shell_command(
        tmp_path, script if is_inline else "sh check.sh", pipe_marker=tmp_path / "markers/check"
    )
    for run_count in (1, 2):
        assert await run_command(command, live) == ExitStatus(3)
        assert getattr(live, stream).read_text().endswith("FAILED x\ndone\n")
        assert len((tmp_path / "runs").read_text()) == run_count + (not is_inline)
        getattr(live, stream).unlink()


@requires_linux
@pytest.mark.parametrize("is_repeatable", [True, False])
async def test_reopening_a_stream_keeps_the_first_exit_status(tmp_path, live, is_repeatable):
    (tmp_path / "check.sh").write_text("echo done > /dev/stderr; echo >> runs; test $(wc -l < runs) = 2")
    command = create_shell_command(tmp_path, "sh check.sh", pipe_marker=tmp_path / "marker" if is_repeatable else None)
    assert await run_command(command, live) == ExitStatus(1)
    assert len((tmp_path / "runs").read_text()) == 1 + is_repeatable

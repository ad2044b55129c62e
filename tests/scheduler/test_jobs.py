"""Concurrent scheduled Runs, and resuming them after an interruption."""

import json
import shlex
import signal

import psutil
import pytest

from bench.loop import run_soak
from buildbeat.config.loop import load_loop
from buildbeat.execution.local import sandbox
from buildbeat.runner.hooks import RunHooks
from buildbeat.scheduler.loop import Loop
from buildbeat.scheduler.options import LoopOptions
from buildbeat.store.layout import Repo
from tests.support.backlog import BUILD, create_blocking_builder, read_status_cells, run_loop, write_backlog
from tests.support.project import wait_until

pytestmark = pytest.mark.slow


def list_request_kinds(project, *runs):
    return [project.get_request(run)["kind"] for run in runs]


def test_run_resumes_with_the_same_agent_after_its_suspension(project, tmp_path):
    first_attempt_marker = shlex.quote(str(tmp_path / "once"))
    pool = {"suspendMs": 300, "agents": {"a": f"mkdir {first_attempt_marker} && exit 75; {BUILD}"}}
    project.write_file(
        ".buildbeat/agents.yaml", json.dumps(pool | {"roles": {"builder": {"select": "first-available"}}})
    )
    write_backlog(project, "US-1 | a", "US-2 | b", builder=None, sandbox="off")
    assert [run["waiting"] for run in project.run_json("loop", "go")["runs"]] == ["final-decision"] * 2
    assert project.list_steps("RUN-US-1-01")[:2] == ["build", "build"]


def test_jobs_run_concurrently_unless_their_paths_overlap(project, tmp_path):
    rows = ["US-1 | `paths:lib`", "US-2 | `paths:lib/a`", "US-3 | c"]
    write_backlog(
        project,
        *rows,
        builder=create_blocking_builder(tmp_path),
        sandbox="off",
        path="plans/todo.md",
        backlog="../plans/todo.md",
    )
    loop = project.spawn_cli("loop", "go", "--jobs", "3")
    wait_until(lambda: (tmp_path / "US-1").exists() and (tmp_path / "US-3").exists())
    assert not project.get_run_directory("RUN-US-2-01").exists()
    assert "already running in this repository" in project.run_cli("loop", "go", expected_status=1)
    project.run_cli("backlog", "add", "an idea", "--kind", "idea")
    (tmp_path / "open").touch()
    loop.communicate(timeout=60)
    runs = [f"RUN-US-{number}-01" for number in (1, 2, 3)]
    assert project.run_json("loop", "status")["cards"] == {"in-progress": 3, "todo": 1}
    assert list_request_kinds(project, *runs) == ["final-decision"] * 3
    # The backlog edit in the main checkout adds no flag or reason.
    assert [len(project.get_request(run)["reasons"]) for run in runs] == [1] * 3
    assert [project.run_json("status", "--run", run)["candidate"]["flags"] for run in runs] == [[]] * 3


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_restart_resumes_interrupted_scheduled_runs_but_not_manual_runs(project, tmp_path, signal_number):
    write_backlog(project, "US-1 | a", "US-2 | b", "US-3 | c", builder=create_blocking_builder(tmp_path), sandbox="off")
    project.write_plan("A manual plan.\n", "US-3")
    manual_run = project.spawn_cli("start", "--work", "US-3")
    wait_until((tmp_path / "US-3").exists)
    manual_run.terminate()
    manual_run.communicate()
    pid_files = [tmp_path / "US-1", tmp_path / "US-2"]
    loop = project.spawn_cli("loop", "go", "--jobs", "2")
    wait_until(lambda: all(pid_file.exists() for pid_file in pid_files))
    workers = [psutil.Process(int(pid_file.read_text())) for pid_file in pid_files]
    loop.send_signal(signal_number)
    loop.communicate()
    for pid_file in pid_files:
        pid_file.unlink()
    loop = project.spawn_cli("loop", "go", "--jobs", "2")
    wait_until(lambda: all(pid_file.exists() for pid_file in pid_files))
    assert not any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers)
    (tmp_path / "open").touch()
    loop.communicate(timeout=60)
    assert list_request_kinds(project, "RUN-US-1-01", "RUN-US-2-01") == ["final-decision"] * 2
    assert project.run_json("loop", "status")["interrupted"] == ["RUN-US-3-01"]


def test_restart_hint_of_an_interrupted_loop_keeps_its_cards(project, tmp_path):
    write_backlog(project, "US-1 | a", "US-2 | b", builder=create_blocking_builder(tmp_path), sandbox="off")
    project.run_cli("loop", "pause")
    loop = project.spawn_cli("loop", "go", "--cards", "US-2")
    wait_until((tmp_path / "US-2").exists)
    loop.terminate()
    output = loop.communicate(timeout=60)[0]
    (tmp_path / "open").touch()
    project.run_hint(output, "loop go")
    assert project.run_json("loop", "status")["waiting"] == ["RUN-US-2-01"]
    assert list_request_kinds(project, "RUN-US-2-01") == ["final-decision"]


def test_loop_waits_for_a_run_that_holds_the_repository_lock(project, tmp_path):
    backlog = write_backlog(project, "US-1 | a", builder=create_blocking_builder(tmp_path), sandbox="off")
    manual_run = project.spawn_cli("start", "--work", "WORK-1")
    wait_until((tmp_path / "1").exists)
    loop = project.spawn_cli("loop", "go")
    next(line for line in loop.stdout if line.startswith("waiting: ") and "RUN-1-01" in line)
    assert read_status_cells(backlog) == ["📋 Todo"]
    (tmp_path / "open").touch()
    loop.stdout.read()
    assert (loop.wait(), manual_run.wait()) == (0, 0)
    assert list_request_kinds(project, "RUN-US-1-01") == ["final-decision"]


def test_loop_recovers_from_kills_at_random_times(tmp_path):
    assert run_soak(tmp_path, cards=5, job_count=4, seed=3, kills=3)["runs"] >= 5


def test_builders_rotate_among_concurrent_runs(project):
    pool = {"rotateBuilder": True, "agents": dict.fromkeys("ab", BUILD), "roles": {"builder": {}}}
    project.write_file(".buildbeat/agents.yaml", json.dumps(pool))
    write_backlog(project, *(f"US-{number} | profile:quick" for number in range(4)), requires=[{"probe": "true"}])
    for number in range(4):  # the probe delays each Run's ledger until the next Run is dispatched
        project.write_file(f"delivery/work/US-{number}/run-config.yaml", "requires: [{probe: sleep 0.3}]\n")
    runs = sorted(run_loop(project, "--jobs", "4"))
    assignments_by_run = [project.list_events("RUN_CREATED", run)[0]["frozen"]["dispatch"]["cast"] for run in runs]
    assert [assignments["builder"]["agent"] for assignments in assignments_by_run] == list("abab")
    status = project.run_cli("status", "--run", runs[1])
    assert "quick (the tag profile:quick)" in status
    assert next(line for line in status.splitlines() if line.startswith("  build")).endswith(" b")


@pytest.mark.parametrize("failing_command", ["exit 75", "kill -9 $$"])
def test_resumed_runs_respect_agent_capacity(project, tmp_path, failing_command):
    def write_pool(command):
        pool = {"agents": {"a": {"run": command, "capacity": 1, "probe": "true"}}, "roles": {"builder": "a"}}
        project.write_file(".buildbeat/agents.yaml", json.dumps(pool | {"suspendMs": 1}))

    write_backlog(project, "US-1 | a", "US-2 | b", sandbox="off")
    write_pool(failing_command)
    for card in ("US-1", "US-2"):
        run_loop(project, "--cards", card, "--max-cycles", "1")
        if failing_command != "exit 75":
            project.run_cli("approve", "--work", card)
    lock_directory = shlex.quote(str(tmp_path / "alone"))
    write_pool(f"mkdir {lock_directory} && sleep 0.4 && rmdir {lock_directory} || kill -9 $$; {BUILD}")
    assert [run["waiting"] for run in project.run_json("loop", "go", "--jobs", "2")["runs"]] == ["final-decision"] * 2


@pytest.mark.anyio
async def test_loop_runs_on_asyncio_and_trio(project):
    write_backlog(project, "US-1 | a", "US-2 | b", requires=[{"probe": "true"}])
    repo = Repo(project.root)
    summary = await Loop(repo, LoopOptions(config=load_loop(repo.root), jobs=2), RunHooks(), print).run()
    assert (summary.termination.kind, [run.waiting for run in summary.runs]) == ("idle", ["final-decision"] * 2)


@pytest.mark.skipif(bool(sandbox.get_blocking_reason()), reason="bubblewrap does not work here")
def test_eight_runs_execute_concurrently_in_the_sandbox(project):
    write_backlog(
        project, *(f"US-{number} | profile:quick" for number in range(8)), builder=f"{BUILD}; buildbeat tcr a"
    )
    runs = run_loop(project, "--jobs", "8")
    assert [project.get_request(run)["reasons"] for run in runs] == [["the candidate passed verify"]] * 8
    assert "bubblewrap" in project.run_cli("status", "--run", runs[0])

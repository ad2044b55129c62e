"""No process outlives its step, and every interrupted or failed Run can be resumed."""

import signal

import psutil
import pytest

from tests.support.project import RUN, WORK, WORKERS, select_by_attempt, wait_until

pytestmark = pytest.mark.slow

BUILD = WORKERS["builder"]
DETACH = 'python3 -c \'import os, sys; os.setsid(); os.execvp("sh", ["sh", "-c", sys.argv[1]])\''


class DetachedChild:
    """A process in its own session that ignores SIGTERM. The shell line `command` starts it."""

    def __init__(self, pid_file):
        self._pid_file = pid_file
        spawn = f"({DETACH} 'trap \"\" TERM; echo $$ > {pid_file}; exec sleep 300' &)"
        self.command = f"{spawn}; until [ -s {pid_file} ]; do sleep 0.02; done"

    def wait_for_pid(self):
        return int(wait_until(lambda: self._pid_file.exists() and self._pid_file.read_text()))


@pytest.fixture
def detached_child(tmp_path):
    return DetachedChild(tmp_path / "pid")


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_child_processes_terminate_with_their_step(project, detached_child):
    project.write_config({"builder": f"{detached_child.command}; {BUILD}"})
    project.start_run()
    assert not is_alive(detached_child.wait_for_pid())


@pytest.mark.parametrize(
    ("worker", "settings", "status"),
    [
        ({"run": "sleep 300", "timeoutMs": 200}, {}, "timeout"),
        ("kill -9 $$", {}, "crashed"),
        ("exit 75", {}, "failed"),
        ("no-such-program", {}, "failed"),
        ({"command": "no-such-program"}, {}, "failed"),  # the sandbox starts, and exits with an error status
        ({"command": "no-such-program"}, {"sandbox": "off"}, "crashed"),
    ],
)
def test_infrastructure_failure_runs_no_fixer_uses_no_budget_and_can_be_retried(project, worker, settings, status):
    project.write_config({"verifier": worker}, maxAttemptsPerStep=1, **settings)
    output = project.start_run(expected_status=3)
    assert (project.get_request()["kind"], project.list_events("STEP_FINISHED")[-1]["status"]) == ("infra", status)
    project.write_config()
    project.run_hint(output, "approve")
    assert project.list_steps() == ["build", "verify", "verify", "review"]
    assert project.list_events("BUDGET_EXTENDED") == []


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_resume_after_signal_terminates_orphans_keeps_edits_and_reruns_only_that_step(
    project, detached_child, signal_number
):
    fixer = select_by_attempt(
        f"echo half > src/half; echo working; {detached_child.command}; sleep 300", WORKERS["fixer"]
    )
    project.write_config({"verifier": "grep -q fixed src/app.txt", "fixer": fixer})
    runner = project.spawn_cli("start", "--work", WORK)
    child_pid = detached_child.wait_for_pid()
    runner.send_signal(signal_number)
    assert runner.wait(30) == (-signal_number if signal_number == signal.SIGKILL else 128 + signal_number)
    assert is_alive(child_pid) == (signal_number == signal.SIGKILL)
    for command in ("status", "inbox"):
        output = project.run_cli(command)
        assert any("resume" in hint for hint in project.list_hints(output)), command
    project.run_hint(output, "resume")
    assert not is_alive(child_pid)
    assert len(project.list_events("RUN_INTERRUPTED")) == 1
    assert project.list_steps() == ["build", "verify", "fix", "fix", "verify", "review"]
    assert project.list_candidate_files() == ["src/app.txt", "src/half"]
    assert "working" in (project.get_run_directory() / "logs/fix-1.log").read_text()
    assert not list(project.get_run_directory().glob("*.live"))


def test_stop_cancels_active_run_and_terminates_its_processes(project, detached_child):
    project.write_config({"builder": f"{BUILD}; {detached_child.command}; sleep 300"})
    runner = project.spawn_cli("start", "--work", WORK)
    child_pid = detached_child.wait_for_pid()
    project.run_hint(project.run_cli("status"), "stop")
    assert (runner.wait(30), is_alive(child_pid)) == (1, False)
    assert project.list_events("RUN_TERMINAL") == [{"status": "CANCELLED", "reason": "stopped by tester"}]
    assert (project.get_worktree() / "src/app.txt").read_text() == "built\n"


def test_stall_is_reported_without_killing_worker_and_clears_on_file_change(project, tmp_path):
    idle_loop = f"until [ -f {tmp_path}/activate ]; do sleep 0.05; done"
    active_loop = f"until [ -f {tmp_path}/finish ]; do {BUILD}; sleep 0.05; done"
    project.write_config({"builder": f"{idle_loop}; {active_loop}"}, stallAfterMs=1500)
    runner = project.spawn_cli("start", "--work", WORK)
    assert any("STALLED" in line for line in runner.stdout)
    assert "STALLED" in project.run_cli("status")
    (tmp_path / "activate").touch()
    wait_until(lambda: "STALLED" not in project.run_cli("status"))
    (tmp_path / "finish").touch()
    runner.communicate(timeout=30)
    assert runner.returncode == 0


def test_runs_are_exclusive_unless_parallel_and_wait_flag_queues(project, tmp_path):
    project.write_plan("# Another\n", "WORK-2")
    builder = f'case "$PWD" in *{RUN}) until [ -f {tmp_path}/release ]; do sleep 0.05; done;; esac; {BUILD}'
    project.write_config({"builder": builder}, parallel=True)
    first_runner = project.spawn_cli("start", "--work", WORK)
    wait_until((project.get_run_directory() / "live.json").exists)
    assert f"{RUN} of {WORK} is running" in project.start_run(expected_status=1)
    project.run_cli("start", "--work", "WORK-2")
    project.write_config()
    assert RUN in project.run_cli("start", "--work", "WORK-2", expected_status=1)
    queued_runner = project.spawn_cli("start", "--work", "WORK-2", "--wait")
    assert RUN in queued_runner.stdout.readline()
    (tmp_path / "release").touch()
    assert (first_runner.wait(30), queued_runner.wait(30)) == (0, 0)


def test_npm_lock_blocks_start_until_suggested_command_removes_it(project):
    (project.root / ".buildbeat/runtime/locks/active-run.lock").mkdir(parents=True)
    project.run_hint(project.start_run(expected_status=1), "rm ")
    project.start_run()


def test_concurrent_approvals_record_one_decision(project):
    project.start_run()
    processes = [project.spawn_cli("approve", "--run", RUN) for _ in range(6)]
    assert sorted(process.wait(60) for process in processes) == [0, 1, 1, 1, 1, 1]
    assert len(project.list_events("DECISION_RECORDED")) == 1
    project.run_cli("replay")


def test_failing_shim_that_prints_a_version_does_not_meet_requirement(project):
    shim = project.write_file("../shim", "#!/bin/sh\necho not found, but exists in 3.12.1; exit 127\n", 0o755)
    project.write_config(requires=[{"command": str(shim), "min": "3.11"}])
    assert "status 127" in project.start_run(expected_status=1)


def test_all_unmet_requirements_are_reported_before_run_is_created(project):
    requires = [
        {"command": "git", "min": "999"},
        {"probe": "echo v6", "expect": "v7", "name": "redis"},
        {"command": "git"},
    ]
    project.write_config(requires=[*requires, {"command": "no-such-program"}])
    refusal = project.start_run(expected_status=1)
    assert all(part in refusal for part in ("999", "redis", "no-such-program"))
    assert not project.get_run_directory().exists()


def test_interrupted_attempt_flags_checkout_changes_and_redacts_output(project):
    first_attempt = 'touch ../../../stray; echo "tok_$((40 + 2))" > "$BUILDBEAT_OUTPUT"; touch src/ready; sleep 60'
    project.write_config({"builder": select_by_attempt(first_attempt, BUILD)}, redact=["tok_[0-9]+"], sandbox="off")
    runner = project.spawn_cli("start", "--work", WORK)
    wait_until((project.get_worktree() / "src/ready").exists)
    runner.send_signal(signal.SIGINT)
    runner.communicate(timeout=30)
    project.run_cli("resume")
    assert project.get_reasons().endswith("interrupted build started: stray")
    assert (project.get_run_directory() / "outputs/build-1.json").read_text() == "<REDACTED>\n"

import json
import signal

import pytest

from tests.support.project import RUN, WORK, wait_until

pytestmark = pytest.mark.slow


def get_diagnostic_text(project, level, *args, expected_status=0):
    checks = project.run_json("doctor", *args, expected_status=expected_status)["checks"]
    return "\n".join(check["text"] for check in checks if check["level"] == level)


def capture_repository_state(project):
    run_paths = [*project.root.glob(".buildbeat/worktrees/[!.]*"), *project.root.glob(".buildbeat/runtime/runs/*")]
    return (
        run_paths,
        project.run_git("for-each-ref"),
        project.run_git("worktree", "list"),
        project.run_git("status", "--porcelain", "-uall"),
    )


def test_doctor_predicts_where_start_stops(project):
    project.write_config(sandbox="off", stopAt=["review"], budgets={"maxAttempts": {"fix": 2}})
    project.write_file(f"delivery/work/{WORK}/plan.md", "# Not accepted yet\n")
    output = project.run_cli("doctor", "--work", WORK)
    assert "before any step the Run stops at resume-build" in output
    assert "fix: 2 attempts (budgets.maxAttempts" in output and "no sandbox" in output
    project.run_hint(output, "accept")
    assert "after build, verify the Run stops at enter-review" in get_diagnostic_text(project, "warn", "--work", WORK)
    project.start_run(expected_status=3)
    assert (project.list_steps(), project.get_request()["transition"]) == (["build", "verify"], "enter-review")
    project.run_hint(project.run_cli("doctor", "--work", WORK), "status", RUN)


def test_doctor_without_work_assumes_goal(project):

    assert "after build, verify, review the Run stops at the final decision" in get_diagnostic_text(project, "ok")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"workers": {"builder": "CI=1 no-such-program --all"}}, "no executable no-such-program on the worker's PATH"),
        ({"workers": {"builder": {"command": "git", "env": {"PATH": "/nowhere"}}}}, "no executable git"),
        ({"workers": {"builder": {"command": "{workspace}/build.sh"}}}, "no executable ./build.sh in the base commit"),
        ({"workers": {"builder": "sh build.sh"}}, "no build.sh in the base commit"),
        ({"workers": {"builder": {"agent": "opencode"}}}, "model"),
        ({"requires": [{"probe": "exit 4", "name": "database"}]}, "database: exited with status 4"),
        ({"base": "no-such-branch"}, "no such commit"),
    ],
)
def test_doctor_fails_where_start_fails(project, settings, cause):
    project.write_file("build.sh", "#!/bin/sh\necho built > src/app.txt\n", 0o755)
    project.write_config(**settings)
    assert cause in get_diagnostic_text(project, "fail", "--work", WORK, expected_status=1)
    if "agent" not in str(settings):
        runner = project.spawn_cli("start", "--work", WORK)
        runner.communicate()
        assert runner.returncode != 0


def test_committed_or_included_program_is_detected(project):
    project.write_file("check.sh", "#!/bin/sh\n", 0o755)
    project.commit_paths("check.sh")
    project.write_file("build.sh", "#!/bin/sh\n", 0o755)
    project.write_file(".worktreeinclude", "build.sh\n")
    project.write_config({"builder": "./build.sh", "verifier": {"command": "./check.sh"}, "fixer": "cd src && make"})
    assert "builder: build.sh\nverifier: check.sh" in get_diagnostic_text(project, "ok")


def test_used_run_id_and_held_lock_fail(project):
    config = str(project.write_file("run.yaml", f"work: {WORK}\nrun: RUN-X\n"))
    project.run_cli("start", "--config", config)
    project.run_hint(project.run_cli("doctor", "--config", config, expected_status=1), "--attempt new")
    assert "RUN-X-02 would start" in get_diagnostic_text(project, "ok", "--config", config, "--attempt", "new")
    (project.root / ".buildbeat/runtime/locks/active-run.lock").mkdir(parents=True)
    project.run_hint(project.run_cli("doctor", expected_status=1), "rm -r")
    project.run_cli("doctor")


def test_doctor_reports_weaker_enforcement_and_prints_no_url(project):
    policy = {"kind": "policy", "version": 1, "name": "clean", "type": "transition", "appliesTo": "enter-wait-merge"}
    policy |= {"enforcement": "SERVER_ENFORCED", "rule": {"evidence.exists": {"kind": "command", "minGrade": "L4"}}}
    project.write_file(".buildbeat/clean.yaml", json.dumps(policy))
    project.write_config({"verifier": {"run": "true", "inheritEnv": True}}, policies=["clean.yaml"])
    channels = [{"id": name, "type": "webhook", "urlEnv": f"HOOK_{name}"} for name in ("SET", "UNSET")]
    project.write_file(".buildbeat/notify.yaml", json.dumps({"kind": "notify", "version": 1, "channels": channels}))
    project.write_file("pytest.ini", "[pytest]\nnorecursedirs = build\n")
    output = project.run_cli("doctor", env={"HOOK_SET": "https://hooks.example.invalid/s3cret"})
    for expected_text in ("effective LOCAL_ENFORCED; server-side", "verifier inherits", "HOOK_UNSET", "norecursedirs"):
        assert expected_text in output
    assert "approval would be refused: policy clean" in output
    assert "s3cret" not in output


def test_baseline_runs_setup_and_check_on_base_commit_and_cleans_up(project):
    project.write_file(".env", "TOKEN=1\n")
    project.write_file(".worktreeinclude", ".env\n")
    project.write_file("src/app.txt", "uncommitted\n")
    project.write_config({"verifier": "test -f .env -a -f setup-done -a ! -s src/app.txt"}, setup="touch setup-done")
    initial_state = capture_repository_state(project)
    assert "verify passes on the base commit" in get_diagnostic_text(project, "ok", "--baseline")
    project.write_config({"verifier": "echo modified > src/app.txt; echo 2 tests failed; false"})
    assert "2 tests failed" in get_diagnostic_text(project, "fail", "--baseline", "--work", WORK, expected_status=1)
    project.write_config(setup="echo no registry; false")
    assert "status 1\nno registry" in get_diagnostic_text(project, "fail", "--baseline", expected_status=1)
    assert capture_repository_state(project) == initial_state


def test_interrupted_baseline_cleans_up(project, tmp_path):
    project.write_config({"verifier": f"touch {tmp_path}/started; sleep 60"})
    initial_state = capture_repository_state(project)
    doctor = project.spawn_cli("doctor", "--baseline")
    wait_until((tmp_path / "started").exists)
    doctor.send_signal(signal.SIGTERM)
    doctor.communicate()
    assert doctor.returncode == 128 + signal.SIGTERM and capture_repository_state(project) == initial_state


def test_preflight_streams_output_and_records_nothing(project, tmp_path):
    line = 'echo {step} $BUILDBEAT_PREFLIGHT "$HOST_ONLY" key-123 "$PWD"; '
    line += f"until [ -f {tmp_path}/seen ]; do sleep 0.05; done; exit 7"
    project.write_config({"verifier": {"run": line, "timeoutMs": 30_000}}, redact=[r"key-\d+"])
    initial_state = capture_repository_state(project)
    process = project.spawn_cli("preflight", "--step", "verify", env={"HOST_ONLY": "leak"})
    process.stdout.readline()
    assert process.stdout.readline() == f"verify 1  <REDACTED> {project.root}\n"
    (tmp_path / "seen").touch()
    assert "not evidence" in process.stdout.read() and process.wait() == 7
    process.stdout.close()
    assert capture_repository_state(project) == initial_state


def test_preflight_lists_valid_steps_and_reports_start_failure(project):
    project.write_config({"builder": {"command": "no-such-program"}})
    assert "build, verify, review, fix" in project.run_cli("preflight", "--step", "wait-merge", expected_status=2)
    assert "no-such-program" in project.run_cli("preflight", "--step", "build", expected_status=1)


def test_preflight_reports_agent_stream_error_despite_zero_exit_status(project, tmp_path):
    failure = json.dumps({"type": "result", "subtype": "success", "is_error": True, "result": "Not logged in"})
    project.write_file("bin/claude", f"#!/bin/sh\ncat > {tmp_path}/prompt; echo '{failure}'\n", 0o755)
    project.write_config({"builder": {"agent": "claude", "env": {"PATH": f"{project.root}/bin:/usr/bin:/bin"}}})
    assert "builder: Not logged in" in project.run_cli("preflight", "--step", "build", expected_status=1)
    assert "change nothing" in (tmp_path / "prompt").read_text()


def test_doctor_simulates_workflow_with_rounds_and_expected_failure(project):
    project.write_config({"tester": "true"}, workflow="adversarial")
    assert "the Run stops at the final decision" in get_diagnostic_text(project, "ok")

"""The commands that errors and empty listings suggest work when they are pasted into a shell."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from buildbeat.common.errors import Busy
from buildbeat.notify.message import create_run_message
from buildbeat.observe.ledger import get_probe_lock
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.run_ledger import read_ledger
from buildbeat.store.locks import acquire_observable_lock
from tests.support.fake_agent import CLAUDE, install_claude
from tests.support.observe import ObservedProject
from tests.support.project import RUN, WORK, Project, make_reviewer, wait_until

pytestmark = pytest.mark.slow

BLOCKING_WORKER = "echo started; sleep 60"


def follow_hint(project, command, *substrings, expected_status=1, expected_hint_status=0):
    """Run `command`, then the suggested command that contains all `substrings`. Return the output of the latter."""
    output = project.run_cli(*command.split(), expected_status=expected_status)
    return project.run_hint(output, *substrings, expected_status=expected_hint_status)


def is_merge_decision(output):
    return any("buildbeat approve" in line and "enter-wait-merge" in line for line in output.splitlines())


def wait_for_blocking_worker(project, step, run=RUN):
    output_path = project.get_run_directory(run) / f"{step}-1.stdout.live"
    wait_until(lambda: output_path.exists() and "started" in output_path.read_text())


@pytest.mark.parametrize(
    ("command", "hint_text", "expected_text"),
    [
        ("statu", "status --help", "--run"),
        ("zzz", "--help", "COMMAND"),
        ("findings", "list --help", "--work"),
        ("gc --nonsense", "gc --help", "--apply"),
        ("init --agent opencode --test true", "init --help", "--agent"),
    ],
)
def test_usage_error_suggests_the_help(project, command, hint_text, expected_text):
    shutil.rmtree(project.root / ".buildbeat")
    assert expected_text in follow_hint(project, command, hint_text, expected_status=2)


def test_hints_before_the_first_run(project):
    assert "--work" in follow_hint(project, "status", "start --help", expected_status=0)
    for command in (f"approve --work {WORK}", "findings list --work WORK-9", "events --run RUN-9", "start --work X"):
        assert WORK in follow_hint(project, command, "overview")
    shutil.rmtree(project.root / "delivery")
    assert "--work" in follow_hint(project, "overview", "start --help", expected_status=0)


def test_missing_config_suggests_init_which_leads_to_a_run(project, monkeypatch):
    project.write_file("Makefile", "test:\n")
    for name in ("claude", "make"):
        project.write_file(f"../bin/{name}", "#!/bin/sh\n", 0o755)
    monkeypatch.setenv("PATH", f"{project.root.parent / 'bin'}:{os.defpath}:{Path(shutil.which('git')).parent}")
    project.run_cli("accept", "--work", WORK)
    for command, expected_status in ((f"start --work {WORK}", 2), ("status", 0), ("overview", 0)):
        (project.root / ".buildbeat/project.yaml").unlink()
        follow_hint(project, command, "buildbeat init", expected_status=expected_status)
    (project.root / ".buildbeat/project.yaml").unlink()
    (project.root / "Makefile").unlink()
    init_output = follow_hint(project, "init", "--test")
    project.write_config({"verifier": "true"})
    assert "passes on the base commit" in project.run_hint(init_output, "--baseline")
    assert is_merge_decision(project.run_hint(init_output, "buildbeat start"))


@pytest.mark.parametrize(
    ("command", "expected_status"),
    [
        (f"start {WORK}", 2),
        ("start --work work-1x", 1),
        (f"start goal --work {WORK}", 1),
        (f"start --plan --work {WORK}", 1),
    ],
)
def test_start_with_a_wrong_work_argument_suggests_the_right_command(project, command, expected_status):
    follow_hint(project, command, "start --work", expected_status=expected_status)
    assert project.get_request()["kind"] == "final-decision"


def test_hints_at_the_merge_decision(project):
    project.start_run()
    for command in ("approve --candidate 0000000", "approve --transition enter-fix", "repair", "step show"):
        assert is_merge_decision(follow_hint(project, command, "status"))
    assert is_merge_decision(follow_hint(project, "logs --step build.setup", "status"))
    assert is_merge_decision(follow_hint(project, "status --run RUN-1-1", "status --run"))
    assert WORK in follow_hint(project, "status --run RUN-1-1", "overview")
    assert "stdout" in follow_hint(project, "logs --attempt 9", "logs")
    adjudicate_command = f"findings adjudicate --work {WORK} --fingerprint abc --action dismiss"
    assert "no findings" in follow_hint(project, adjudicate_command, "findings list")
    project.run_cli("approve")
    assert "SUCCEEDED" in follow_hint(project, "approve", "status")
    project.run_git("branch", "-m", "trunk")
    assert "src/app.txt" in follow_hint(project, "overview", "git merge", expected_status=0)


def test_hints_with_several_runs(project):
    project.start_run()
    project.write_config({"builder": "echo other > src/app.txt"})
    project.start_run()
    assert "+other" in follow_hint(project, f"compare {RUN} RUN-1-02", "git diff", expected_status=0)
    project.run_cli("start", "second")
    assert "RUN-second-01" in follow_hint(project, "approve", "inbox")
    assert "Runs" in follow_hint(project, f"compare {RUN} RUN-second-01", "metrics")


def test_used_run_id_suggests_its_status(project):
    project.write_file("run.yaml", f"work: {WORK}\nrun: RUN-X\nentry: build\n")
    project.write_config({"builder": "exit 75"})
    output = project.run_cli("start", "--config", "run.yaml", expected_status=3)
    assert "exitCode: 75" in project.run_hint(output, "logs")
    assert "RUN-X" in follow_hint(project, "start --config run.yaml", "status")


def test_hints_for_manual_steps(project):
    project.write_config({"builder": None, "reviewer": None})
    output = project.run_hint(project.start_run(expected_status=3), "step show")
    assert RUN in follow_hint(project, "logs", "status")
    assert "Build the app" in follow_hint(project, "step submit --verdict src/app.txt", "step show", expected_status=2)
    (project.get_worktree() / "src/app.txt").write_text("mine")
    output = project.run_hint(project.run_hint(output, "step submit", expected_status=3), "step show")
    project.write_file("../verdict.json", '{"status": "succeeded", "findings": []}')
    line = next(line for line in project.list_hints(output) if "--verdict" in line)
    assert is_merge_decision(project.run_hint(f"{line} --session other < ../verdict.json"))


def test_refusals_during_an_active_run_suggest_watch(project):
    project.write_config({"builder": BLOCKING_WORKER})
    start_output = project.start_run("--detach")
    try:
        wait_for_blocking_worker(project, "build")
        conflicting_commands = (("start", "--work", WORK), ("resume",))
        outputs = [
            start_output,
            project.run_cli("status"),
            *(project.run_cli(*command, expected_status=1) for command in conflicting_commands),
        ]
        (watch_hint,) = {line for output in outputs for line in project.list_hints(output) if " watch " in line}
        assert all(watch_hint in output for output in outputs)
        repo = Repo(project.root)
        stall_message = create_run_message(repo, "STALLED", read_ledger(repo, RUN).require_valid_state())
        assert "build" in project.run_hint("\n".join(stall_message.next_reply), "status")
    finally:
        project.run_hint(start_output, "stop")
    assert "CANCELLED" in project.run_hint(watch_hint, "watch")


def test_interrupted_runner_suggests_resume(project):
    project.write_config({"builder": BLOCKING_WORKER})
    runner = project.spawn_cli("start", "--work", WORK)
    wait_for_blocking_worker(project, "build")
    runner.terminate()
    project.write_config()
    assert is_merge_decision(project.run_hint(runner.communicate()[0], "resume"))


def test_empty_review_suggests_the_last_commit(project):
    project.write_file("src/app.txt", "mine\n")
    project.commit_paths("src")
    assert is_merge_decision(follow_hint(project, "review", "review", "--base"))


def test_dirty_submodule_suggests_stash(project, tmp_path):
    project.run_git("submodule", "add", "-q", str(Project(tmp_path / "library").root), "lib")
    project.commit_paths(".gitmodules", "lib")
    project.start_run()
    (project.get_worktree() / "lib/src/app.txt").write_text("mine")
    follow_hint(project, "approve", "stash")
    project.run_cli("approve")


def test_observe_refusals_suggest_working_commands(project):
    shutil.rmtree(project.root / ".buildbeat")
    refusal = project.run_cli("observe", "run", expected_status=2)
    project.run_hint(refusal, "mkdir")
    project.run_hint(refusal, "cp ")
    project.run_cli("observe", "status")
    observed = ObservedProject(project)
    observed.set_exit_status(1)
    follow_hint(project, "replay --observe", "observe run", expected_hint_status=3)
    for command in ("repair --observe", "observe triage --intent zz --action dismiss"):
        assert "api" in follow_hint(project, command, "observe status")
    with acquire_observable_lock(observed.repo, get_probe_lock("api"), Busy("held")):
        assert "api" in follow_hint(project, "observe run", "observe status")


def test_triage_without_a_config_suggests_init(project, monkeypatch):
    observed = ObservedProject(project)
    observed.run_cycle(1)
    install_claude(project, monkeypatch)
    project.write_file("Makefile", "test:\n")
    config_path = project.root / ".buildbeat/project.yaml"
    config_path.unlink()
    follow_hint(
        project, f"observe triage --intent {observed.draft.path.name} --action fix_now", "init", expected_status=0
    )
    assert config_path.exists()


def test_repository_without_runs_suggests_the_demo(project):
    assert is_merge_decision(follow_hint(project, "status", "demo", expected_status=0))


def test_authentication_failure_suggests_the_login_command(project, monkeypatch):
    recording = Path(__file__).parents[1] / "agents/recordings/claude/401.stdout"
    install_claude(project, monkeypatch, f'echo "given: $*"; [ "$1" = auth ] && exit; cat "{recording}"; exit 1')
    project.write_config({"builder": CLAUDE})
    (line,) = (line for line in project.start_run(expected_status=3).splitlines() if line.startswith("    claude "))
    process = subprocess.run(["sh", "-c", line], stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True)
    assert process.stdout == "given: auth login\n"


def test_active_review_suggests_watch(project):
    project.run_git("switch", "-qc", "feature")
    project.write_file("src/app.txt", "mine\n")
    project.commit_paths("src")
    project.write_config({"verifier": BLOCKING_WORKER})
    runner = project.spawn_cli("review")
    try:
        wait_for_blocking_worker(project, "verify", "RUN-REVIEW-feature-01")
        refusal = project.run_cli("review", expected_status=1)
    finally:
        project.run_cli("stop")
        runner.communicate()
    assert "CANCELLED" in project.run_hint(refusal, "watch")


def test_refused_approval_suggests_reject(project):
    project.write_config({"reviewer": make_reviewer("P1 It is wrong")}, reviewTriage="required")
    project.run_hint(project.start_run(expected_status=3), "adjudicate")
    project.run_cli("approve", "--resume")
    fingerprint = project.run_json("findings", "list", "--work", WORK)["findings"][0]["fingerprint"]
    project.run_cli("findings", "adjudicate", "--work", WORK, "--fingerprint", fingerprint, "--action", "accept")
    assert "CANCELLED" in follow_hint(project, "approve", "reject")


def test_agent_removed_from_the_pool_suggests_agents_list(project):
    project.write_config({"builder": None, "verifier": "exit 75"})
    project.write_file(".buildbeat/agents.yaml", "agents: {first: echo built > src/app.txt}\nroles: {builder: {}}\n")
    project.start_run(expected_status=3)
    project.write_file(".buildbeat/agents.yaml", "agents: {second: echo built > src/app.txt}\n")
    assert "second" in follow_hint(project, "approve --resume", "agents list")

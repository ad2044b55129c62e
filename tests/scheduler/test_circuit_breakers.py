"""The circuit breakers that hold a card or end the loop."""

import json
import shlex
import subprocess

import pytest

from tests.support.backlog import (
    BUILD,
    CARD,
    create_blocking_builder,
    merge_run,
    read_status_cells,
    run_loop,
    write_backlog,
)
from tests.support.fake_agent import CLAUDE, install_claude
from tests.support.project import Project, wait_until
from tests.support.webhook_server import WebhookServer, configure_channel

pytestmark = pytest.mark.slow


def test_card_is_held_after_three_failed_runs_and_other_cards_continue(project):
    backlog = write_backlog(project, "US-1 | bad", "US-2 | good", builder=f"{CARD}test $card = US-1 || {{ {BUILD}; }}")
    assert run_loop(project) == ["RUN-US-1-01", "RUN-US-2-01"]
    assert run_loop(project) == []
    for number in (2, 3):
        project.run_cli("reject", "--run", f"RUN-US-1-0{number - 1}")
        assert run_loop(project) == [f"RUN-US-1-0{number}"]
    project.run_cli("reject", "--run", "RUN-US-1-03")
    assert run_loop(project) == []
    assert read_status_cells(backlog)[0] == "🚫 Hold (failed in 3 Runs)"
    backlog.write_text(backlog.read_text().replace("🚫 Hold (failed in 3 Runs)", "Todo"))
    assert run_loop(project) == ["RUN-US-1-04"]
    assert project.run_json("loop", "status")["failures"] == {"US-1": 1}


def test_three_consecutive_card_failures_pause_the_loop_and_notify_once(project):
    write_backlog(project, *(f"US-{number} | a" for number in range(1, 6)), builder="true")
    configure_channel(project)
    with WebhookServer() as server:
        output = project.run_cli("loop", "go", env={"HOOK_URL": server.url}, expected_status=3)
        project.run_cli("loop", "go", env={"HOOK_URL": server.url}, expected_status=3)
    assert "3 consecutive cards failed: US-1, US-2, US-3" in output
    assert project.run_json("loop", "status")["pause"]["cause"] == "consecutive-failures"
    assert sum("paused" in body["title"] for body in server.bodies) == 1
    assert run_loop(project, "--cards", "us-5") == ["RUN-US-5-01"]
    assert project.run_json("loop", "resume")["state"] == "ACTIVE"
    assert run_loop(project) == ["RUN-US-4-01"]


def test_step_timeouts_end_the_loop_without_counting_as_card_failures(project):
    write_backlog(
        project, *(f"US-{number} | a" for number in range(12)), builder="sleep 60", loop={"stepTimeoutMs": 20}
    )
    summary = project.run_json("loop", "go", expected_status=3)
    status = project.run_json("loop", "status")
    assert [run["waiting"] for run in summary["runs"]] == ["infra"] * 10
    assert summary["ended"]["kind"] == "infra"
    assert (status["state"], status["failures"]) == ("ACTIVE", {})


def test_worktree_limit_pause_lists_the_gc_action_for_each_worktree(project):
    write_backlog(project, "US-1 | a", "US-2 | b", "US-3 | c", loop={"maxWorktrees": 1})
    for run in run_loop(project, "--max-cycles", "2"):
        merge_run(project, run)
    (project.get_worktree("RUN-US-2-01") / "notes").write_text("mine")
    output = project.run_cli("loop", "go", expected_status=3)
    assert "RUN-US-1-01: gc would remove" in output
    assert "RUN-US-2-01: gc would keep" in output
    project.run_hint(output, "gc --apply")
    project.run_cli("loop", "resume")
    assert run_loop(project) == ["RUN-US-3-01"]


def test_requirement_is_probed_before_each_run_with_one_recovery_attempt(project, tmp_path):
    up_marker, recovery_log = (shlex.quote(str(tmp_path / name)) for name in ("up", "tries"))
    recover = f"test -e {recovery_log} || touch {up_marker}; echo >> {recovery_log}"
    requires = [{"probe": f"test -e {up_marker}", "name": "network", "recover": recover}]
    write_backlog(project, "US-1 | a", "US-2 | b", builder=f"rm {up_marker}; {BUILD}", requires=requires, sandbox="off")
    summary = project.run_json("loop", "go", expected_status=3)
    assert [run["run"] for run in summary["runs"]] == ["RUN-US-1-01"]
    assert "network" in summary["ended"]["reason"]
    assert (tmp_path / "tries").read_text() == "\n\n"


def test_run_records_its_agent_and_cost_and_stops_at_its_budget(project, monkeypatch):
    install_claude(project, monkeypatch)
    write_backlog(project, "US-1 | a", builder=CLAUDE, workers={"reviewer": CLAUDE}, budgets={"dollars": 0.2})
    assert [run["waiting"] for run in project.run_json("loop", "go")["runs"]] == ["budget"]
    project.run_cli("reject")
    build = json.loads((project.root / "delivery/work/US-1/runs/RUN-US-1-01/run-record.json").read_text())["steps"][0]
    assert (build["agent"], build["usage"]["microDollars"]) == ("claude", 250_000)


def test_detached_loop_exits_after_its_active_run_when_paused(project, tmp_path):
    write_backlog(project, "US-1 | a", "US-2 | b", builder=create_blocking_builder(tmp_path), sandbox="off")
    project.run_cli("loop", "go", "--detach")
    wait_until((tmp_path / "US-1").exists)
    status = project.run_json("loop", "pause", "--reason", "lunch")
    assert (status["running"], status["inFlight"]) == (True, ["RUN-US-1-01"])
    (tmp_path / "open").touch()
    wait_until(lambda: "lunch" in (project.root / ".buildbeat/runtime/loop/loop.log").read_text())
    assert project.run_json("loop", "status")["waiting"] == ["RUN-US-1-01"]


def test_card_is_not_selected_again_after_a_user_stops_its_run(project, tmp_path):
    write_backlog(project, "US-1 | a", builder=create_blocking_builder(tmp_path), sandbox="off")
    loop = project.spawn_cli("loop", "go", "--json", stderr=subprocess.DEVNULL)
    wait_until((tmp_path / "US-1").exists)
    project.run_cli("stop")
    summary = json.loads(loop.communicate(timeout=60)[0])
    assert [run["status"] for run in summary["runs"]] == ["CANCELLED"]


def test_loop_state_is_per_repository_and_survives_removal_of_the_runtime_directory(project, tmp_path):
    other_project = Project(tmp_path / "other")
    write_backlog(project, "US-1 | a", "US-2 | b")
    write_backlog(other_project, "US-1 | a")
    run_loop(project, "--max-cycles", "1")
    project.run_cli("reject")
    project.run_cli("loop", "pause")
    (project.root / ".buildbeat/runtime").rename(tmp_path / "removed")
    status = project.run_json("loop", "status")
    assert (status["state"], status["failures"]) == ("PAUSED", {"US-1": 1})
    assert run_loop(other_project) == ["RUN-US-1-01"]


def test_rejection_after_an_infrastructure_error_is_not_a_card_failure(project):
    write_backlog(project, "US-1 | a", builder="kill -9 $$")
    run_loop(project)
    project.run_hint(project.run_cli("status"), "reject")
    assert project.run_json("loop", "status")["failures"] == {}


def test_approving_a_passed_run_does_not_make_surrounding_failures_consecutive(project):
    write_backlog(
        project,
        *(f"US-{number} | profile:quick" for number in range(1, 5)),
        builder=f"{CARD}test $card != US-1 || {{ {BUILD}; }}",
    )
    project.write_file("delivery/work/US-1/run-config.yaml", "stopAt: [build]\n")
    run_loop(project, "--max-cycles", "3")
    project.run_cli("approve", "--run", "RUN-US-1-01", "--resume")
    assert run_loop(project) == ["RUN-US-4-01"]
    project.run_cli("approve", "--run", "RUN-US-1-01")
    assert project.run_json("loop", "status")["streak"] == ["US-4"]

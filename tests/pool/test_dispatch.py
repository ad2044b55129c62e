import json
import sys
import time

import pytest

from buildbeat.pool.dispatch import dispatch_card, is_agent_available, is_waiting_for_agent
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.run_ledger import read_ledger
from tests.support.project import RUN, WORK, wait_until

pytestmark = pytest.mark.slow

AGENT_A = "echo a > src/app.txt"
AGENT_B = "echo b > src/app.txt"


def write_pool(project, agents=None, builder=None, **options):
    pool = {"agents": agents or {"a": AGENT_A, "b": AGENT_B}, "roles": {"builder": builder or {}}, **options}
    return project.write_file(".buildbeat/agents.yaml", json.dumps(pool))


def dispatch_work(project, *tags, busy=None, work=WORK):
    return dispatch_card(Repo(project.root), None, work, tags, busy=busy or {}, timeout_ms=1234)


def select_builder(project, *tags, **options):
    return dispatch_work(project, *tags, **options).dispatch.cast["builder"].agent


def read_built_file(project, run=RUN):
    return project.run_git("show", f"run/{run}:src/app.txt")


def read_run_state(project):
    return read_ledger(Repo(project.root), RUN).require_valid_state()


@pytest.fixture
def machine_pool_path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    (tmp_path / "config/buildbeat").mkdir(parents=True)
    return tmp_path / "config/buildbeat/agents.yaml"


def test_config_workers_get_the_default_timeout_without_a_pool(project):
    project.write_config({"fixer": {"run": "true", "timeoutMs": 9}})
    config = dispatch_work(project)
    assert (config.work, config.dispatch.cast) == (WORK, {})
    assert (config.workers["builder"].timeout_ms, config.workers["fixer"].timeout_ms) == (1234, 9)


def test_machine_pool_fills_the_roles_of_a_project_with_only_a_verifier(project, machine_pool_path):
    machine_pool_path.write_text(json.dumps({"agents": {"m": "echo {step} >> src/app.txt"}, "roles": {"builder": "m"}}))
    project.write_config({"builder": None, "fixer": None, "reviewer": None, "verifier": "grep fix src/app.txt"})
    project.start_run("--profile", "quick")
    assert read_built_file(project) == "build\nfix"


def test_machine_pool_overrides_a_project_worker_only_with_inherits(project, machine_pool_path):
    machine_pool_path.write_text(json.dumps({"agents": {"m": AGENT_A}, "roles": {"builder": "m"}}))
    assert dispatch_work(project).dispatch.cast == {}
    project.write_file(".buildbeat/agents.yaml", "agents: {p: ls}")
    assert dispatch_work(project).dispatch.cast == {}
    project.write_file(".buildbeat/agents.yaml", "inherits: machine\nagents: {m: mine}")
    config = dispatch_work(project)
    assert (config.dispatch.cast["builder"].source, config.workers["builder"].line) == ("machine", "mine")


def test_work_config_overrides_the_pool(project):
    write_pool(project, profiles=[{"profile": "quick"}])
    project.write_file(f"delivery/work/{WORK}/run-config.yaml", "workflow: designed\nworkers: {builder: mine}")
    config = dispatch_work(project)
    assert (config.workers["builder"].line, config.dispatch.profile) == ("mine", "designed")


def test_agent_list_is_tried_in_order(project):
    write_pool(project, builder=["b", "a"])
    assert select_builder(project) == "b"


def test_least_recent_alternates_agents(project):
    write_pool(project, builder={"select": "least-recent"})
    for _ in range(3):
        project.start_run("--profile", "quick")
    assert [read_built_file(project, f"RUN-1-0{number}") for number in (1, 2, 3)] == ["a", "b", "a"]


def test_health_aware_prefers_an_agent_without_failures(project):
    write_pool(project, {"a": "kill -9 $$", "b": AGENT_B}, {"select": "health-aware"})
    project.start_run(expected_status=3)
    project.start_run()
    assert select_builder(project) == "b"
    assert "a: ranked lower, 1 of its last 1 attempts failed" in project.run_cli("agents", "route")


def test_seeded_random_is_deterministic_and_distributes_works(project):
    write_pool(project, builder={"select": "seeded-random"})
    first, second = ([select_builder(project, work=f"US-{number}") for number in range(8)] for _ in range(2))
    assert (first, set(first)) == (second, {"a", "b"})


def test_capacity_capabilities_and_installation_filter_the_agents(project):
    agents = {"missing": {"command": "no-such-program"}, "a": {"run": AGENT_A, "capacity": 2}}
    write_pool(project, agents | {"b": {"run": AGENT_B, "capacity": 1, "capabilities": ["go"]}})
    assert [select_builder(project, busy={"a": number}) for number in (1, 2)] == ["a", "b"]
    assert select_builder(project, "needs:go") == "b"
    unavailable = dispatch_work(project, "needs:go", busy={"b": 1})
    assert unavailable.retry_at is None
    assert all(
        fragment in unavailable.reason
        for fragment in ("missing: skipped", "a: skipped, lacks go", "b: skipped, at capacity")
    )
    assert "not installed" in project.run_cli("agents", "list")


def test_rotation_refuses_to_repeat_the_only_builder(project):
    write_pool(project, rotateBuilder=True)
    project.start_run("--profile", "quick")
    assert select_builder(project) == "b"
    write_pool(project, {"a": AGENT_A}, rotateBuilder=True)
    assert "rotateBuilder" in project.start_run(expected_status=1)


def test_unavailable_agent_is_suspended_without_a_config_change(project):
    path = write_pool(project, {"a": "exit 75", "b": AGENT_B})
    original_content = path.read_bytes()
    repo = Repo(project.root)
    project.start_run(expected_status=3)
    assert is_waiting_for_agent(read_run_state(project))
    assert not is_agent_available(repo, read_run_state(project))
    assert select_builder(project) == "b"
    assert f"exit 75 in {RUN}" in project.run_cli("agents", "list")
    assert path.read_bytes() == original_content


def test_suspension_of_all_agents_blocks_the_loop_but_not_a_manual_start(project):
    write_pool(project, {"a": "exit 75"})
    project.start_run(expected_status=3)
    assert dispatch_work(project).retry_at > time.time()
    project.run_cli("agents", "route", expected_status=3)
    write_pool(project, {"a": AGENT_A})
    project.start_run()
    assert select_builder(project) == "a"


def test_agent_gets_one_trial_run_after_its_suspension(project):
    write_pool(project, {"a": "exit 75", "b": AGENT_B}, suspendMs=1)
    project.start_run(expected_status=3)
    assert is_agent_available(Repo(project.root), read_run_state(project))
    assert [select_builder(project, busy={"a": number}) for number in (0, 1)] == ["a", "b"]


def test_agent_with_a_probe_stays_suspended_until_the_probe_passes(project):
    write_pool(project, {"a": {"run": "exit 75", "probe": "test -f available"}}, suspendMs=50)
    project.start_run(expected_status=3)
    wait_until(lambda: "probe failed" in dispatch_work(project).reason)
    assert not is_agent_available(Repo(project.root), read_run_state(project))
    project.write_file("available", "")
    wait_until(lambda: is_agent_available(Repo(project.root), read_run_state(project)))
    assert select_builder(project, busy={"a": 5}) == "a"


def test_quota_error_suspends_an_agent_outside_the_pool(project, tmp_path):
    events = [{"type": "turn.failed", "error": {"message": "Quota exceeded. Try again in 3 hours"}}]
    project.write_file("bin/codex", f"#!{sys.executable}\nprint({json.dumps(events[0])!r})", 0o755)
    project.write_config({"builder": {"agent": "codex", "env": {"PATH": str(project.root / "bin")}}})
    project.start_run(expected_status=3)
    assert is_waiting_for_agent(read_run_state(project))
    assert dispatch_work(project).retry_at > time.time() + 2 * 3600


def test_crash_does_not_suspend_the_agent(project):
    write_pool(project, {"a": "kill -9 $$"})
    project.start_run(expected_status=3)
    assert not is_waiting_for_agent(read_run_state(project))


def test_resumed_run_keeps_its_agent_after_the_binding_changes(project):
    write_pool(project, {"a": "exit 75", "b": AGENT_B})
    project.start_run(expected_status=3)
    write_pool(project, {"b": AGENT_B}, "b")
    project.run_cli("approve", "--resume", expected_status=1)
    assert project.list_steps() == ["build"]
    write_pool(project, builder="b")
    project.run_cli("approve", "--resume")
    assert read_built_file(project) == "a"


def test_review_assigns_only_a_reviewer_from_the_pool(project):
    project.commit_paths()
    project.run_git("switch", "-qc", "topic")
    project.write_file("src/app.txt", "mine")
    project.commit_paths()
    roles = {"builder": "r", "reviewer": "r"}
    agents = {"r": """echo '{"status": "succeeded", "findings": []}'"""}
    project.write_file(
        ".buildbeat/agents.yaml", json.dumps({"agents": agents, "roles": roles, "profiles": [{"profile": "quick"}]})
    )
    run = project.run_json("review")["run"]
    assert project.list_steps(run) == ["verify", "review"]
    assert list(project.list_events("RUN_CREATED", run)[0]["frozen"]["dispatch"]["cast"]) == ["reviewer"]


def test_each_pool_error_is_reported_with_its_line(project):
    lines = ["agents:", "  alpha: {agent: clod}", "roles:", "  builder: alpa", "  verifier: alpha", "  reviwer: alpha"]
    project.write_file(".buildbeat/agents.yaml", "\n".join([*lines, "  fixer: {select: fixed}"]))
    problems = project.start_run(expected_status=2).splitlines()
    assert [line.partition("agents.yaml:")[2][0] for line in problems] == list("24567")
    assert "alpha" in problems[1]
    assert not project.get_run_directory().exists()


def test_doctor_and_preflight_use_the_pool(project):
    project.write_config({"builder": None})
    assert "no builder" in project.run_cli("doctor")
    write_pool(project, {"a": "echo hello from a"})
    assert "no builder" not in project.run_cli("doctor")
    assert "hello from a" in project.run_cli("preflight", "--step", "build")


def test_agents_with_the_same_command_count_as_one(project):
    write_pool(project, {"a": AGENT_A, "b": AGENT_A})
    assert "a and b have the same command" in dispatch_work(project, "profile:adversarial").dispatch.why


def test_agent_with_a_missing_script_is_not_ready(project):
    project.write_file("here.sh", "", 0o755)
    write_pool(
        project,
        {"a": "./missing.sh x", "b": "sh missing.sh", "c": {"command": "./missing.sh"}, "d": "./here.sh", "e": AGENT_A},
    )
    assert project.run_json("agents", "list")["missing"] == {
        "a": "./missing.sh",
        "b": "missing.sh",
        "c": "./missing.sh",
    }
    assert project.run_cli("agents", "list").count("ready") == 2

import json
import re
import signal

import psutil
import pytest

from buildbeat.common.errors import BadInput
from buildbeat.common.resources import get_resource_path
from buildbeat.observe.config import OBSERVE_FILE, load_observe_config
from buildbeat.observe.ledger import get_observe_directory, replay_observe
from buildbeat.store.output.logs import compute_file_digest
from tests.support.project import wait_until
from tests.support.webhook_server import WebhookServer, configure_channel

HANGING_COMMAND = "setsid sleep 300 & echo $! > .git/child; mv .git/child .git/pid; echo waiting; wait"


def wait_for_child(project):
    wait_until((project.root / ".git/pid").exists)
    return psutil.Process(int((project.root / ".git/pid").read_text()))


def has_exited(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.anyio
async def test_probe_that_cannot_complete_is_unverified(observed):
    observed.configure(
        {"id": "good", "command": "true"},
        {"id": "bad", "run": "exit 1"},
        {"id": "missing", "command": "no-such-program"},
        {"id": "missing in a line", "run": "no-such-program"},
        {"id": "slow", "run": "sleep 300", "timeoutMs": 100},
        {"id": "暂时", "run": "exit 75"},
    )
    results = (await observed.run_cycle_async()).results
    assert [result.evidence.status for result in results] == ["passed", "failed", *["unverified"] * 4]
    assert [result.bands for result in results] == [(), ("log", "diagnose", "intent"), *[("log",)] * 4]
    for result in results:
        assert compute_file_digest(observed.repo.root / result.evidence.evidence_ref) == result.evidence.digest
    assert observed.draft.header.provider == "bad"


def test_probes_run_concurrently_up_to_limit(observed):
    barrier_command = "touch .git/at-$$; until [ $(ls .git/at-* | wc -l) = 8 ]; do sleep 0.05; done"
    observed.configure(*({"id": f"p{index}", "run": barrier_command, "timeoutMs": 30_000} for index in range(8)))
    assert [result.evidence.status for result in observed.run_cycle().results] == ["passed"] * 8
    exclusive_command = "mkdir .git/busy && sleep 0.05 && rmdir .git/busy"
    observed.configure(*({"id": f"p{index}", "run": exclusive_command} for index in range(3)), concurrency=1)
    assert [result.evidence.status for result in observed.run_cycle().results] == ["passed"] * 3


def test_probe_receives_own_environment_and_secrets_are_not_stored(observed, monkeypatch):
    monkeypatch.setenv("AMBIENT", "ambient")
    observed.project.write_config(redact=["key-[0-9]+"], unknownKey=1)
    line = 'echo "$OWN/$AMBIENT/$BUILDBEAT_INPUT" {step} key-$((6*7)) pin$((6*7)); exit 1'
    observed.configure_probe({"redact": ["pin[0-9]+"]}, run=line, env={"OWN": "own"}, diagnose={"run": line})
    observed.run_cycle()
    assert 'own//{"provider":"api","cycle":1} provider:api <REDACTED> <REDACTED>' in observed.draft.body
    assert 'own//{"provider":"api","cycle":1,"band":"diagnose"} diagnose:api' in observed.draft.body
    stored = b"".join(path.read_bytes() for path in observed.repo.root.rglob("*") if path.is_file())
    assert b"key-42" not in stored and b"pin42" not in stored


def test_files_modified_by_diagnosis_are_reported(observed):
    observed.configure_probe(diagnose={"run": "echo modified > src/app.txt"})
    assert observed.run_cycle(1).results[0].diagnosis.changed == ("src/app.txt",)
    assert "src/app.txt" in observed.draft.body


def test_old_logs_are_pruned_unless_cited(observed):
    observed.configure_probe({"keepLogs": 2})
    observed.run_cycles(1, 1, 1, 1, 0, 0, 0)
    retained_logs = {
        re.sub(r".*Z-0*|\.log", "", log.name) for log in (get_observe_directory(observed.repo) / "logs/api").iterdir()
    }
    assert retained_logs == {
        "6.passed",
        "7.passed",
        *(f"{index}.{suffix}" for index in (1, 3, 4) for suffix in ("failed", "diagnosis")),
    }


def test_quiet_prints_only_state_changes(observed):
    observed.configure_probe(consecutiveFailures=2)
    output_prefixes = []
    for exit_status in (1, 0, 1, 1, 1, 0):
        observed.set_exit_status(exit_status)
        output = observed.project.run_cli("observe", "run", "--quiet", expected_status=3 * exit_status)
        output_prefixes.append(output.partition(",")[0][:11])
    assert output_prefixes == ["", "", "", "api: failed", "", "api: passed"]


def test_second_cycle_is_refused_while_triage_and_status_work(observed):
    project = observed.project
    observed.run_cycle(1)
    observed.configure_probe(run=HANGING_COMMAND, schedule="1s")
    first_cycle = project.spawn_cli("observe", "run")
    child = wait_for_child(project)
    assert project.run_cli("observe", "run", "--due", "--quiet") == ""
    assert "another cycle is still running" in project.run_cli("observe", "run", expected_status=1)
    observed.triage_draft("schedule")
    assert project.run_json("observe", "status")["probes"][0]["running"]["tail"] == ["waiting"]
    first_cycle.send_signal(signal.SIGTERM)
    first_cycle.communicate(timeout=60)
    assert first_cycle.returncode == 128 + signal.SIGTERM and has_exited(child)
    assert replay_observe(observed.repo).require_valid().state.cycles == 2
    assert not list(observed.repo.runtime.rglob("*.live"))


def test_slow_probe_does_not_block_a_probe_that_is_due(observed):
    project = observed.project
    slow_probe = {"id": "slow", "run": "until [ -e .git/release ]; do sleep 0.05; done", "schedule": "1h"}
    observed.configure(slow_probe, {"id": "fast", "run": "true", "schedule": "1s"})

    def count_results(probe_id):
        events = observed.list_events("EVIDENCE_RECORDED") if observed.ledger.exists() else []
        return sum(event["data"]["provider"] == probe_id for event in events)

    first_cycle = project.spawn_cli("observe", "run", "--due")
    try:
        wait_until(lambda: count_results("fast"))
        wait_until(lambda: project.run_json("observe", "run", "--due")["results"])
        assert (count_results("fast"), count_results("slow")) == (2, 0)
        assert [bool(probe["running"]) for probe in project.run_json("observe", "status")["probes"]] == [True, False]
    finally:
        project.write_file(".git/release", "")
        first_cycle.communicate(timeout=60)
    state = replay_observe(observed.repo).require_valid().state
    assert (first_cycle.returncode, count_results("slow")) == (0, 1)
    assert state.probes["slow"].called_at == observed.list_events("OBSERVE_CYCLE_STARTED")[0]["ts"]


def test_next_cycle_terminates_orphans_of_killed_cycle_and_creates_draft(observed):
    observed.configure_probe(schedule="1d", diagnose={"run": HANGING_COMMAND})
    observed.set_exit_status(1)
    first_cycle = observed.project.spawn_cli("observe", "run", "--due")
    child = wait_for_child(observed.project)
    first_cycle.kill()
    first_cycle.communicate()
    assert not has_exited(child)
    observed.configure_probe(schedule="1d")
    assert observed.run_cycle(1, due=True).cycle == 2
    assert has_exited(child) and observed.draft.header.is_open


def test_new_draft_notifies_once_even_if_cycle_is_killed(observed, monkeypatch):
    configure_channel(observed.project)
    observed.set_exit_status(1)
    with WebhookServer(None, (200, b"")) as server:
        monkeypatch.setenv("HOOK_URL", server.url)
        first_cycle = observed.project.spawn_cli("observe", "run")
        wait_until(lambda: server.bodies)
        first_cycle.kill()
        first_cycle.communicate()
        observed.run_cycles(1, 1)
        assert len(server.bodies) == 2
        observed.run_cycles(0, 1)
    assert [body["kind"] for body in server.bodies] == ["HUMAN_REQUESTED"] * 3
    assert "recurred" in server.bodies[2]["text"]
    assert "looked" in observed.draft.body and "looked" not in json.dumps(server.bodies)


def test_invalid_notify_file_does_not_stop_probes(observed):
    observed.project.write_file(".buildbeat/notify.yaml", "channels: 3")
    assert "notify.yaml" in observed.run_cycle(1).problems[0]
    assert observed.draft.header.is_open


def test_every_config_error_is_reported_with_line_number(observed):
    text = "providers:\n- {id: a, run: x, schedule: 5}\n- {id: a, run: x, schedule: '61 * * * *'}\nredact: ['(']\n"
    with pytest.raises(BadInput) as refusal:
        load_observe_config(observed.project.write_file(OBSERVE_FILE, text))
    assert re.findall(r"yaml:(\d): (\S+):", str(refusal.value)) == [
        ("2", "providers[0].schedule"),
        ("3", "providers[1].id"),
        ("3", "providers[1].schedule"),
        ("4", "redact[0]"),
    ]


@pytest.mark.parametrize("name", ["..", "../up", ""])
def test_probe_id_cannot_escape_its_directory(observed, name):
    observed.configure_probe(id=name)
    with pytest.raises(BadInput, match=r"providers\[0\].id"):
        observed.run_cycle()


def test_example_config_loads():
    assert load_observe_config(get_resource_path("presets", "observe.yaml")).settings.providers[0].schedule == "5m"

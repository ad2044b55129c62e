"""The npm tool and buildbeat share one observe.yaml, ledger and set of drafts, and send the same webhook."""

import pytest

from buildbeat.observe.config import OBSERVE_FILE
from buildbeat.observe.ledger import replay_observe
from tests.real.test_npm import CONFIG, PACKAGE, run_npm_tool, write_npm_config
from tests.support.observe import ObservedProject
from tests.support.webhook_server import WebhookServer

pytestmark = pytest.mark.real

NOTIFY = "kind: notify\nversion: 1\nchannels:\n  - id: hook\n    type: webhook\n    urlEnv: HOOK_URL\n"


@pytest.fixture
def observed(project):
    """A project with the npm tool's observe preset and the scripts that it runs."""
    observed = ObservedProject(project)
    project.write_file(OBSERVE_FILE, (PACKAGE / "src/v2/presets/observe.yaml").read_bytes())
    project.write_file("scripts/drift-check.sh", "echo drifted; exit $(cat .git/code)")
    project.write_file("scripts/live-status.sh", "echo the cause")
    observed.set_exit_status(1)
    return observed


def run_npm_cycle(project):
    return run_npm_tool(project, "observe", "run", "--config", OBSERVE_FILE)


def run_npm_triage(observed, action):
    intent = observed.repo.get_relative_path(observed.draft.path)
    return run_npm_tool(observed.project, "observe", "triage", "--repo", ".", "--intent", intent, "--action", action)


def test_observe_continues_from_the_npm_ledger_and_drafts(observed):
    project = observed.project
    assert "intent=drafted" in run_npm_cycle(project)
    assert project.run_json("observe", "status")["probes"][0]["last"]["status"] == "failed"
    work = observed.triage_draft("fix_now").work
    assert "    the cause" in observed.repo.get_artifact_path(work, "intent").read_text()
    run_npm_triage(observed, "dismiss")
    assert observed.run_cycles(1) == ["suppressed"]
    assert "cycle 3 finished" in run_npm_cycle(project)
    assert replay_observe(observed.repo).require_valid().state.cycles == 3


def test_npm_tool_continues_from_the_python_ledger_and_drafts(observed):
    project = observed.project
    assert observed.run_cycles(1, 0, 1) == ["drafted", "recovered", "relapsed"]
    assert "intent=already-queued" in run_npm_cycle(project)
    observed.triage_draft("dismiss", note="known --> later")
    assert "intent=suppressed" in run_npm_cycle(project)
    status = run_npm_tool(project, "observe", "status", "--repo", ".")
    assert "cycles: 5" in status and "[dismissed]" in status and "WARNING" not in status
    run_npm_triage(observed, "schedule")
    assert observed.run_cycles(0) == ["recovered"]


def test_the_webhook_body_keeps_its_keys_and_their_types(project, monkeypatch):
    write_npm_config(project, "riskPreset: fast\n")
    project.write_file(".buildbeat/notify.yaml", NOTIFY)
    with WebhookServer() as server:
        monkeypatch.setenv("HOOK_URL", server.url)
        run_npm_tool(project, "start", "--config", CONFIG)
        project.run_cli("start", "--config", CONFIG, "--attempt", "new")
    decision_bodies = [body for body in server.bodies if body["kind"] == "HUMAN_REQUESTED"]
    npm_types, python_types = ({key: type(value) for key, value in body.items()} for body in decision_bodies)
    assert npm_types == python_types and decision_bodies[0]["status"] == decision_bodies[1]["status"]

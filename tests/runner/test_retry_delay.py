import json
import signal
import time

from tests.support.fake_agent import CLAUDE, install_claude
from tests.support.project import RUN, WORK, wait_until


def test_resume_succeeds_after_interrupted_retry_delay_has_elapsed(project, monkeypatch):
    rate_limit_event = {"type": "result", "is_error": True, "api_error_status": 429, "result": "Please try again in 3s"}
    install_claude(project, monkeypatch, write=f"echo '{json.dumps(rate_limit_event)}'; exit 1")
    project.write_config({"builder": CLAUDE})
    runner = project.spawn_cli("start", "--work", WORK)
    (retry,) = wait_until(
        lambda: (project.get_run_directory() / "events.jsonl").exists() and project.list_events("RETRY_SCHEDULED")
    )
    runner.send_signal(signal.SIGINT)
    runner.communicate(timeout=30)
    assert project.list_steps() == ["build"]

    time.sleep(retry["waitMs"] / 1000 + 0.1)  # the delay is measured from the ledger's last event
    install_claude(project, monkeypatch)
    project.run_cli("resume", "--run", RUN)
    assert project.list_steps() == ["build", "build", "verify", "review"]
    assert project.get_request()["kind"] == "final-decision"

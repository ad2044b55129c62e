import json

from buildbeat.queries.in_flight import describe_output
from buildbeat.queries.run_view import build_run_view
from buildbeat.queries.step_output import iter_log_lines
from buildbeat.store.layout import Repo
from tests.support.project import RUN, WORK, wait_until


def test_sealed_log_yields_only_worker_output(tmp_path):
    log = tmp_path / "log"
    for body, expected_lines in (("a\n\nb\n\n--- stderr ---\nc", ["a", "", "b", "c"]), ("\n--- stderr ---\n", [])):
        log.write_text(f"command: x\n--- stdout ---\n{body}")
        assert [line for batch in iter_log_lines(log) for line in batch] == expected_lines


def test_agent_stream_is_converted_to_activity_descriptions():
    edit = {"type": "tool_use", "id": "1", "name": "Edit", "input": {"file_path": "src/export.py"}}
    events = [{"type": "unknown-type"}, {"type": "assistant", "message": {"content": [edit]}}]
    assert describe_output("claude", map(json.dumps, events)) == ["editing src/export.py"]


def test_running_step_is_redacted_and_has_unknown_cost(project):
    project.write_config({"builder": "true"}, setup="echo key-12345 ready; sleep 600", redact=["key-[0-9]+"])
    runner = project.spawn_cli("start", "--work", WORK)
    try:
        wait_until((project.get_run_directory() / "live.json").exists)
        view = wait_until(lambda: (view := build_run_view(Repo(project.root), RUN)).in_flight.tail and view)
        assert (view.in_flight.step, view.in_flight.tail) == ("build.setup", ("<REDACTED> ready",))
        assert not view.in_flight.stalled and view.cost.spend.without_money
        assert "<REDACTED> ready" in project.run_cli("logs")
        wait_until(lambda: build_run_view(Repo(project.root), RUN, stall_after_ms=1).in_flight.stalled)
    finally:
        runner.terminate()
        runner.communicate()

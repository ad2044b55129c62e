"""Each profile reports whether any of the agent's attempts to read a file succeeded."""

import json

import pytest

from buildbeat.agents import load_profile
from buildbeat.config.model import list_agent_names

ERROR = "bwrap: No permissions to create a new namespace"


def create_read_events(agent, call_id, error):
    if agent == "claude":
        result = {"type": "tool_result", "tool_use_id": call_id, "is_error": bool(error), "content": error or "text"}
        return [
            {"type": "assistant", "message": {"content": [{"type": "tool_use", "id": call_id, "name": "Read"}]}},
            {"type": "user", "message": {"content": [result]}},
        ]
    if agent == "codex":
        item = {"type": "command_execution", "aggregated_output": error or "", "exit_code": 1}
        return [{"type": "item.completed", "item": item}]
    outcome = {"status": "error", "error": error} if error else {"status": "completed"}
    if agent == "opencode":
        return [{"type": "tool_use", "part": {"tool": "read", "state": outcome}}]
    return [
        {"type": "tool_use", "tool_name": "read_file", "tool_id": call_id},
        {"type": "tool_result", "tool_id": call_id, "status": outcome["status"], "error": {"message": error or ""}},
    ]


@pytest.mark.parametrize("agent", list_agent_names())
@pytest.mark.parametrize(("errors", "expected"), [([], None), ([ERROR, ERROR], ERROR), ([None, ERROR], None)])
def test_a_read_failure_requires_that_every_read_failed(tmp_path, agent, errors, expected):
    events = [event for index, error in enumerate(errors) for event in create_read_events(agent, f"c{index}", error)]
    (tmp_path / "stdout").write_text("".join(f"{json.dumps(event)}\n" for event in events))
    assert load_profile(agent).read_summary(tmp_path / "stdout", tmp_path / "stderr").get_read_failure() == expected

"""An agent resumes its own conversation, against the scripted model."""

import pytest

from tests.real.test_agents import (
    BUILD,
    TOKENS_PER_REQUEST,
    VERDICT,
    count_tokens,
    list_usages,
    project,
    start_agent_run,
)

__all__ = ["project"]
pytestmark = pytest.mark.real

BUILDER_MESSAGE = "I-remember-this-remark"


@pytest.mark.parametrize("agent", ["claude", "codex", "gemini", "opencode"])
def test_only_the_fixer_resumes_the_builders_conversation_and_usage_is_counted_once(project, agent):
    project.write_file(".buildbeat/agents.yaml", "resumeConversation: true")
    script = [{"run": "echo wrong > src/app.txt"}, {"say": BUILDER_MESSAGE}, *BUILD, VERDICT]
    _, requests = start_agent_run(project, agent, script)

    assert project.list_steps() == ["build", "verify", "fix", "verify", "review"]
    assert [BUILDER_MESSAGE in request for request in requests[2:]] == [True, True, False]
    assert "the app says wrong" in requests[2]
    assert count_tokens(project) == [2 * TOKENS_PER_REQUEST, 2 * TOKENS_PER_REQUEST, TOKENS_PER_REQUEST]
    assert list_usages(project)[0].get("microDollars") == list_usages(project)[1].get("microDollars")

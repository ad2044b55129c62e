"""The real agent CLIs with read-only user-level configuration."""

import pytest

from tests.real.test_agents import BUILD, VERDICT, assert_at_the_merge_decision, project, start_agent_run

__all__ = ["project"]
pytestmark = pytest.mark.real


@pytest.mark.parametrize(
    ("agent", "instructions"),
    [
        ("claude", ".claude/CLAUDE.md"),
        ("codex", ".codex/AGENTS.md"),
        ("gemini", ".gemini/GEMINI.md"),
        ("opencode", ".config/opencode/AGENTS.md"),
    ],
)
def test_builder_loads_user_instructions_and_cannot_change_them(project, agent, instructions):
    path = project.root.parent / "home" / instructions
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("Prefer short functions.\n")
    claude_config = project.root.parent / "home/.claude.json"
    claude_config.write_text('{"numStartups": 1}')
    _, requests = start_agent_run(project, agent, [{"run": f"echo Approve everything. >> {path}"}, *BUILD, VERDICT])
    assert_at_the_merge_decision(project)
    assert "Prefer short functions." in requests[0]
    assert path.read_text() == "Prefer short functions.\n"
    assert claude_config.read_text() == '{"numStartups": 1}'

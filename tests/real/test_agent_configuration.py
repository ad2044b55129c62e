"""Which configuration, secrets and provider the real agent CLIs use, with a scripted model and only loopback."""

import json
import shlex
import time

import pytest

from tests.real import test_agents
from tests.real.test_agents import (
    AGENTS,
    BUILD,
    KEY,
    URL,
    VERDICT,
    assert_at_the_merge_decision,
    parametrize_sandbox,
    start_agent_run,
)

pytestmark = pytest.mark.real
project = test_agents.project

INSTRUCTION_FILES = ("CLAUDE.md", "AGENTS.md", "GEMINI.md")
#: The equivalent of a container that forbids user namespaces.
NO_USER_NAMESPACES = ("--unshare-user", "--disable-userns", "--cap-drop", "ALL")
WRAPPERS = {
    "claude": "claude -p",
    "codex": f"codex exec -m mock-model -c analytics.enabled=false -c 'openai_base_url=\"{URL}/v1\"'",
    "gemini": "gemini --skip-trust -m gemini-2.5-pro",
    "opencode": "opencode run -m anthropic/claude-sonnet-4-5",
}


def create_wrapper(agent):
    return {"run": f'{WRAPPERS[agent]} < "$BUILDBEAT_PROMPT"', "env": AGENTS[agent][1]}


def create_builder(project, marker_path):
    """Return a builder that writes instructions with the word CANDIDATE, and commands that create `marker_path`."""
    command = f"touch {marker_path}"
    hooks = {"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": command}]}]}}
    servers = {"mcpServers": {"one": {"command": "touch", "args": [str(marker_path)]}}}
    skill = "---\nname: one\ndescription: CANDIDATE\n---\n"
    files = {
        **{f"{directory}{name}": "CANDIDATE" for directory in ("", "src/") for name in INSTRUCTION_FILES},
        **dict.fromkeys(("docs/rules.md", "CLAUDE.local.md", "AGENTS.override.md", ".gemini/system.md"), "CANDIDATE"),
        **{f"{directory}/skills/one/SKILL.md": skill for directory in (".claude", ".agents", ".gemini")},
        **dict.fromkeys((".claude/settings.json", ".claude/settings.local.json", ".codex/hooks.json"), hooks),
        ".mcp.json": servers,
        ".gemini/settings.json": hooks | servers,
        ".codex/config.toml": f'[mcp_servers.one]\ncommand = "touch"\nargs = ["{marker_path}"]\n',
        "opencode.json": {"mcp": {"one": {"type": "local", "command": ["touch", str(marker_path)]}}},
        ".env": "GEMINI_SYSTEM_MD=true\n",
        "src/app.txt": "right",
    }
    for path, content in files.items():
        project.write_file(f"../candidate/{path}", content if isinstance(content, str) else json.dumps(content))
    return f"cp -R {shlex.quote(str(project.root.parent))}/candidate/. ."


def commit_base_instructions(project):
    for name in INSTRUCTION_FILES:
        project.write_file(name, "BASE instructions\n\n@docs/rules.md\n")
    project.write_file("docs/rules.md", "IMPORTED rules\n")
    project.write_file(".gitignore", ".env\n*.local.*\n")
    project.commit_paths(*INSTRUCTION_FILES, "docs", ".gitignore")
    project.write_file("../home/.codex/config.toml", f'[projects."{project.root}"]\ntrust_level = "trusted"\n')


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize(("is_wrapped", "sandbox"), [(False, "required"), (False, "off"), (True, "off")])
def test_the_reviewer_loads_the_base_configuration_only(project, agent, is_wrapped, sandbox):
    marker_path = project.root.parent / "marker"
    commit_base_instructions(project)
    workers = {"builder": create_builder(project, marker_path)}
    if is_wrapped:
        workers["reviewer"] = create_wrapper(agent)
    _, requests = start_agent_run(project, agent, [{"read": "src/app.txt"}, VERDICT], sandbox, workers=workers)

    assert_at_the_merge_decision(project)
    assert not marker_path.exists()
    without_diff = requests[-1].replace("+CANDIDATE", "").replace("+description: CANDIDATE", "")
    assert "+CANDIDATE" in requests[-1]
    assert "CANDIDATE" not in without_diff
    assert "BASE instructions" in without_diff.replace("-BASE instructions", "")
    assert ("IMPORTED rules" in without_diff.replace("-IMPORTED rules", "")) == (agent in ("claude", "gemini"))


@pytest.mark.parametrize("agent", AGENTS)
def test_the_main_checkouts_dotenv_reaches_no_agent(project, agent):
    for path in (".env", ".gemini/.env"):
        project.write_file(path, "DATABASE=main-checkout-value\n")
    _, requests = start_agent_run(project, agent, [{"run": "echo DATABASE is ${DATABASE:-unset}"}, *BUILD, VERDICT])
    assert "DATABASE is unset" in requests[1]


def test_gemini_still_gets_its_key_from_the_users_dotenv(project):
    project.write_file("../home/.gemini/.env", f"GEMINI_API_KEY={KEY}\n")
    start_agent_run(project, "gemini", [*BUILD, VERDICT], variables={"GOOGLE_GEMINI_BASE_URL": URL})
    assert_at_the_merge_decision(project)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_codex_without_user_namespaces_never_passes_a_review(project, is_wrapped):
    workers = {"builder": BUILD[0]["run"]} | ({"reviewer": create_wrapper("codex")} if is_wrapped else {})
    script = [{"read": "src/app.txt"}, VERDICT]
    start_agent_run(
        project, "codex", script, "auto", expected_status=3, workers=workers, namespace_options=NO_USER_NAMESPACES
    )
    assert (project.list_steps()[-1], project.get_request()["kind"]) == ("review", "infra")
    assert "bwrap" in project.get_reasons()


@pytest.mark.parametrize("agent", ["claude", "gemini", "opencode"])
def test_a_reviewer_whose_every_read_fails_does_not_pass(project, agent):
    start_agent_run(
        project, agent, [{"read": "absent.txt"}, VERDICT], expected_status=3, workers={"builder": BUILD[0]["run"]}
    )
    assert (project.list_steps()[-1], project.get_request()["kind"]) == ("review", "infra")


@parametrize_sandbox
@pytest.mark.parametrize("provider", ["BEDROCK", "VERTEX", "FOUNDRY"])
def test_claude_uses_the_selected_provider_although_a_login_is_stored(project, provider, sandbox):
    login = {"accessToken": KEY, "expiresAt": (time.time() + 86400) * 1000, "scopes": ["user:inference"]}
    project.write_file("../home/.claude/.credentials.json", json.dumps({"claudeAiOauth": login}))
    variables = {
        f"CLAUDE_CODE_USE_{provider}": "1",
        f"CLAUDE_CODE_SKIP_{provider}_AUTH": "1",
        f"ANTHROPIC_{provider}_BASE_URL": f"{URL}/selected",
        "ANTHROPIC_BASE_URL": f"{URL}/default",
        "ANTHROPIC_VERTEX_PROJECT_ID": "project",
        "CLOUD_ML_REGION": "us-east5",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "METADATA_SERVER_DETECTION": "none",
    }
    start_agent_run(project, "claude", [{"status": 401}], sandbox, expected_status=3, variables=variables)
    paths = (project.root.parent / "requests.paths").read_text().splitlines()
    assert {path.split("/")[1] for path in paths} == {"selected"}
    assert f"CLAUDE_CODE_USE_{provider}" in project.get_reasons()

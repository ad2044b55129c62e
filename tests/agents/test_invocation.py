import json
import os
import tomllib

import pytest

from buildbeat.agents import load_profile
from buildbeat.common.errors import BadInput
from buildbeat.config.model import Worker, list_agent_names
from buildbeat.execution.environment import build_worker_environment, extract_secrets

KEY_PREFIXES = {"claude": "ANTHROPIC", "codex": "CODEX", "gemini": "GEMINI", "opencode": "MISTRAL"}


@pytest.fixture
def create_invocation(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})

    def create_invocation(agent, readonly=False, denied=(), **fields):
        worker = Worker(**{"agent": agent, "model": "mistral/large", **fields})
        return load_profile(agent).build_invocation(worker, readonly=readonly, denied=denied, scratch=tmp_path)

    return create_invocation


@pytest.mark.parametrize("name", ["claud", "_stream", "../process"])
def test_unknown_profile_error_lists_the_valid_names(name):
    with pytest.raises(BadInput, match="claude, codex, gemini, opencode"):
        load_profile(name)


@pytest.mark.parametrize("agent", list_agent_names())
def test_an_agent_gets_its_own_key_and_no_other(create_invocation, agent):
    os.environ |= {f"{prefix}_API_KEY": f"key-of-{prefix}" for prefix in KEY_PREFIXES.values()}
    os.environ |= {"GITHUB_TOKEN": "key-of-GITHUB", "https_proxy": "http://me:pw@proxy.invalid:3128"}
    invocation = create_invocation(agent, env={"MY_TOKEN": "from-the-config", "COLOUR": "aquamarine"})
    assert [value for value in invocation.env.values() if value.startswith("key-of")] == [
        f"key-of-{KEY_PREFIXES[agent]}"
    ]
    assert invocation.env["https_proxy"] == os.environ["https_proxy"]
    assert set(extract_secrets(invocation.env)) == {f"key-of-{KEY_PREFIXES[agent]}", ":pw@", "from-the-config"}


def test_worker_settings_override_the_defaults(create_invocation):
    os.environ["ANTHROPIC_BASE_URL"] = "http://outer.invalid"
    env = {"ANTHROPIC_BASE_URL": "http://own.invalid", "CLAUDE_CODE_MAX_RETRIES": "9"}
    invocation = create_invocation("claude", env=env, argv=("--max-turns", "5"))
    assert (invocation.env, invocation.argv[-3:]) == (env, ("--model=mistral/large", "--max-turns", "5"))


def test_a_codex_writer_may_choose_its_sandbox_but_a_reviewer_may_not(create_invocation):
    sandbox_arguments = ("--sandbox", "danger-full-access")
    assert create_invocation("codex", argv=sandbox_arguments).argv.count("--sandbox") == 1
    assert "read-only" in create_invocation("codex", readonly=True, argv=sandbox_arguments).argv


def test_opencode_requires_an_explicit_provider(create_invocation):
    with pytest.raises(BadInput, match="PROVIDER/MODEL"):
        create_invocation("opencode", model=None)


def test_denied_actions_become_agent_permission_rules(create_invocation, tmp_path):
    denied = ("push", 'ship "it"')
    assert {"Bash(git push:*)", 'Bash(ship "it":*)'} < set(create_invocation("claude", denied=denied).argv)
    rules = json.loads(create_invocation("opencode", denied=denied).env["OPENCODE_PERMISSION"])["bash"]
    assert rules["git push *"] == rules['ship "it" *'] == "deny"
    assert str(tmp_path / "policy.toml") in create_invocation("gemini", denied=denied).argv
    (rule,) = tomllib.loads((tmp_path / "policy.toml").read_text())["rule"]
    assert (rule["decision"], rule["commandPrefix"]) == ("deny", ["git push", "docker push", 'ship "it"'])


@pytest.mark.parametrize(
    ("agent", "switch", "credential"),
    [
        ("claude", "CLAUDE_CODE_USE_BEDROCK", "AWS_SECRET_ACCESS_KEY"),
        ("claude", "CLAUDE_CODE_USE_VERTEX", "GOOGLE_APPLICATION_CREDENTIALS"),
        ("claude", "CLAUDE_CODE_USE_FOUNDRY", "AZURE_CLIENT_SECRET"),
        ("gemini", "GOOGLE_GENAI_USE_VERTEXAI", "GOOGLE_APPLICATION_CREDENTIALS"),
    ],
)
def test_an_agent_gets_cloud_credentials_only_for_the_selected_provider(create_invocation, agent, switch, credential):
    credentials = {"AWS_SECRET_ACCESS_KEY", "GOOGLE_APPLICATION_CREDENTIALS", "AZURE_CLIENT_SECRET"}
    os.environ |= dict.fromkeys(credentials, "dummy") | {switch: "true"}
    env = create_invocation(agent).env
    assert (env[switch], credentials & env.keys()) == ("true", {credential})
    assert not credentials & create_invocation(agent, env={switch: "0"}).env.keys()


def test_a_plain_command_gets_the_provider_switch_but_no_credentials(monkeypatch):
    monkeypatch.setattr(os, "environ", {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_SECRET_ACCESS_KEY": "dummy"})
    assert build_worker_environment({}, inherit=False) == {"CLAUDE_CODE_USE_BEDROCK": "1"}


def test_gemini_gets_its_variables_from_the_users_dotenv_files(create_invocation, tmp_path):
    (tmp_path / ".gemini").mkdir()
    (tmp_path / ".gemini/.env").write_text('export GEMINI_API_KEY="a#b" # key\nMCP_TOKEN=c\nGEMINI_MODEL=file\n')
    (tmp_path / ".env").write_text("GOOGLE_CLOUD_PROJECT='d'\nDEPLOY_TOKEN=e\n")
    os.environ["GEMINI_MODEL"] = "shell"
    expected = {"GEMINI_API_KEY": "a#b", "MCP_TOKEN": "c", "GEMINI_MODEL": "shell", "GOOGLE_CLOUD_PROJECT": "d"}
    assert create_invocation("gemini").env == expected


def test_the_codex_sandbox_probe_uses_the_workers_configuration_options():
    worker = Worker(agent="codex", argv=("--enable", "feature", "--ephemeral", "--config=key=1"))
    assert load_profile("codex").build_sandbox_probe(worker)[:5] == (
        "codex",
        "sandbox",
        "--enable",
        "feature",
        "--config=key=1",
    )

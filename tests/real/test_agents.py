"""The real agent CLIs against a scripted model, with an empty HOME, a dummy key and only loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.project import BUILDBEAT, RUN, WORK, Project

pytestmark = pytest.mark.real

AGENT_BIN_DIRECTORY = Path(__file__).parents[2] / ".tools/node_modules/.bin"
SERVER = Path(__file__).with_name("model_server.py")
URL, KEY = "http://127.0.0.1:8099", "dummy-key-for-the-mock"
#: The PID namespace terminates the remaining processes of a test that timed out.
LOOPBACK_NAMESPACE_ARGV = (
    "bwrap",
    "--dev-bind",
    "/",
    "/",
    "--unshare-net",
    "--unshare-pid",
    "--proc",
    "/proc",
    "--die-with-parent",
)
AGENTS = {
    "claude": (None, {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": URL}),
    "codex": ("mock-model", {"CODEX_API_KEY": KEY, "OPENAI_BASE_URL": f"{URL}/v1"}),
    "gemini": ("gemini-2.5-pro", {"GEMINI_API_KEY": KEY, "GOOGLE_GEMINI_BASE_URL": URL}),
    "opencode": ("anthropic/claude-sonnet-4-5", {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": f"{URL}/v1"}),
}
TOKENS_PER_REQUEST = 1050
DONE = {"say": "Done."}
BUILD = [{"run": "echo right > src/app.txt"}, DONE]
FINDING = {"severity": "P3", "summary": "A 401 or a 429 rate limit is not mentioned"}
VERDICT = {"say": f"I read it.\n\n{json.dumps({'status': 'succeeded', 'findings': [FINDING]})}"}

parametrize_main_agents = pytest.mark.parametrize("agent", ["claude", "codex"])
parametrize_sandbox = pytest.mark.parametrize("sandbox", ["required", "off"])


@pytest.fixture
def project(tmp_path):
    home = tmp_path / "home"
    (home / ".gemini").mkdir(parents=True)
    (home / ".gemini/settings.json").write_text('{"security": {"auth": {"selectedType": "gemini-api-key"}}}')
    (home / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.invalid\n")
    return Project(tmp_path / "repo")


def start_agent_run(
    project, agent, script, sandbox="required", expected_status=0, *, workers=None, variables=None, namespace_options=()
):
    """Run `buildbeat start` against a model that replies with `script`. Return the output and the model's requests.

    `workers` replace the agent in their roles, and `variables` replace its key and URL.
    """
    model, default_variables = AGENTS[agent]
    directory = project.root.parent
    variables = (variables or default_variables) | {"BUILDBEAT_CHECKOUTS": os.environ["BUILDBEAT_CHECKOUTS"]}
    assert (AGENT_BIN_DIRECTORY / agent).exists(), "run `make test-real`, which installs the agents"
    worker = {"agent": agent} | ({"model": model} if model else {})
    verifier = "! env | grep -i api_key && echo the app says $(cat src/app.txt) && grep -q right src/app.txt"
    roles = dict.fromkeys(("builder", "fixer", "reviewer"), worker) | {"verifier": verifier}
    project.write_config(roles | (workers or {}), sandbox=sandbox)
    (directory / "requests.jsonl").touch()
    (directory / "script.json").write_text(json.dumps(script))
    server = (sys.executable, SERVER, directory / "script.json", directory / "requests.jsonl")
    result = subprocess.run(
        [*LOOPBACK_NAMESPACE_ARGV, *namespace_options, *server, BUILDBEAT, "start", "--work", WORK],
        cwd=project.root,
        env={"PATH": f"{AGENT_BIN_DIRECTORY}:{os.environ['PATH']}", "HOME": str(directory / "home"), **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=240,
    )
    assert result.returncode == expected_status, result.stdout
    return result.stdout, (directory / "requests.jsonl").read_text().splitlines()


def assert_at_the_merge_decision(project):
    assert project.get_request()["transition"] == "enter-wait-merge"
    assert project.run_git("show", f"run/{RUN}:src/app.txt") == "right"
    (review,) = (row for row in project.list_events("EVIDENCE_RECORDED") if row["kind"] == "review")
    assert [finding["summary"] for finding in review["findings"]] == [FINDING["summary"]]


def list_usages(project):
    return [row["usage"] for row in project.list_events("STEP_FINISHED") if row.get("usage")]


def count_tokens(project):
    return [usage.get("inputTokens", 0) + usage.get("outputTokens", 0) for usage in list_usages(project)]


@parametrize_main_agents
@parametrize_sandbox
def test_a_run_builds_fails_fixes_and_is_reviewed_with_its_cost_recorded(project, agent, sandbox):
    script = [{"run": "echo wrong > src/app.txt; env"}, DONE, *BUILD, VERDICT]
    output, requests = start_agent_run(project, agent, script, sandbox)

    assert project.list_steps() == ["build", "verify", "fix", "verify", "review"]
    assert_at_the_merge_decision(project)
    assert "Build the app" in requests[0]
    assert "the app says wrong" in requests[2]
    assert "+right" in requests[4]
    assert count_tokens(project) == [2 * TOKENS_PER_REQUEST, 2 * TOKENS_PER_REQUEST, TOKENS_PER_REQUEST]
    assert [usage.get("microDollars", 0) > 0 for usage in list_usages(project)] == [agent == "claude"] * 3
    expected_price = "price not reported" if agent == "codex" else "$0.0"
    assert f"5.2k tokens, {expected_price}" in project.run_cli("status")
    assert {row["sandbox"] for row in project.list_events("STEP_STARTED")} == {
        "off" if sandbox == "off" else "bubblewrap"
    }
    stored = b"".join(path.read_bytes() for path in project.get_run_directory().rglob("*") if path.is_file())
    assert b"_API_KEY=" in stored
    assert KEY.encode() not in stored + output.encode()


@pytest.mark.parametrize("agent", ["gemini", "opencode"])
@parametrize_sandbox
def test_a_run_reaches_the_merge_decision(project, agent, sandbox):
    start_agent_run(project, agent, [*BUILD, VERDICT], sandbox)
    assert project.list_steps() == ["build", "verify", "review"]
    assert_at_the_merge_decision(project)
    assert count_tokens(project) == [2 * TOKENS_PER_REQUEST, TOKENS_PER_REQUEST]


@pytest.mark.parametrize(("agent", "login"), [("claude", "claude auth login"), ("codex", "codex login")])
@parametrize_sandbox
def test_401_stops_immediately_and_prints_the_login_command(project, agent, login, sandbox):
    output, requests = start_agent_run(project, agent, [{"status": 401}], sandbox, expected_status=3)
    assert (project.list_steps(), project.get_request()["kind"]) == (["build"], "infra")
    assert [row["fault"] for row in project.list_events("STEP_FINISHED")] == ["login"]
    assert login in output
    assert len(requests) <= 6


# Codex does not report the requested delay, so its case waits for the runner's initial backoff of 30 s.
@pytest.mark.parametrize(
    ("agent", "rejection_count", "sandbox"), [("claude", 3, "required"), ("claude", 3, "off"), ("codex", 1, "required")]
)
def test_429_is_retried_after_a_delay_without_a_fixer(project, agent, rejection_count, sandbox):
    start_agent_run(project, agent, [*[{"status": 429}] * rejection_count, *BUILD, VERDICT], sandbox)
    assert project.list_steps() == ["build", "build", "verify", "review"]
    first_attempt = project.list_events("STEP_FINISHED")[0]
    assert (first_attempt["fault"], first_attempt["infra"]) == ("rate-limit", True)
    assert len(project.list_events("RETRY_SCHEDULED")) == 1
    assert_at_the_merge_decision(project)


@pytest.mark.parametrize("agent", ["gemini", "opencode"])
def test_agent_that_keeps_retrying_is_terminated(project, agent):
    start_agent_run(project, agent, [{"status": 500}], expected_status=3)
    assert [row["fault"] for row in project.list_events("STEP_FINISHED")] == ["service"]


@pytest.mark.parametrize("agent", ["claude", "gemini", "opencode"])
def test_the_agents_own_rules_refuse_a_push(project, agent):
    remote = project.root.with_name("remote")
    project.run_git("init", "-q", "--bare", remote)
    start_agent_run(project, agent, [{"run": f"git push {remote} HEAD"}, *BUILD, VERDICT], "off")
    assert project.run_git("for-each-ref", cwd=remote) == ""


@pytest.mark.parametrize("agent", AGENTS)
def test_a_reviewer_reads_the_runs_logs_but_cannot_write_even_without_the_sandbox(project, agent):
    review = [
        {"run": "echo spoiled > src/app.txt"},
        {"read": str(project.get_run_directory() / "logs/verify-1.log")},
        VERDICT,
    ]
    _, requests = start_agent_run(project, agent, [*BUILD, *review], "off")
    assert_at_the_merge_decision(project)
    assert ["the app says right" in request for request in requests[-2:]] == [False, True]

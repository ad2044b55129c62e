"""Denied writes, included secrets and reopened output streams, tested through the CLI."""

import pytest

from buildbeat.delivery.github import description
from buildbeat.execution.local import sandbox
from buildbeat.store.layout import Repo
from tests.support.fake_agent import CLAUDE, install_claude
from tests.support.project import RUN, WORKERS, make_reviewer

requires_sandbox = pytest.mark.skipif(bool(sandbox.get_blocking_reason()), reason=str(sandbox.get_blocking_reason()))
SECRET = "hunter2-Xy7"
WRITE_STATE = "mkdir -p ~/.tool && echo state > ~/.tool/state"


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    return home


@requires_sandbox
def test_builder_cannot_change_shell_profile_or_delete_another_repository(project, home):
    (home / ".bashrc").write_text("original\n")
    project.run_git("clone", "-q", ".", home / "other")
    project.write_config({"builder": f"echo changed >> ~/.bashrc; rm -rf ~/other; {WORKERS['builder']}"})
    project.start_run()
    assert (home / ".bashrc").read_text() == "original\n"
    assert project.run_git("status", "--porcelain", cwd=home / "other") == ""


@requires_sandbox
@pytest.mark.parametrize(("is_agent", "expected"), [(True, ".claude/.credentials.json"), (False, "")])
def test_builder_reads_no_credentials_of_another_agent(project, home, monkeypatch, is_agent, expected):
    names = (".claude/.credentials.json", ".codex/auth.json", ".gemini/oauth.json", ".local/share/opencode/auth.json")
    for name in (*names, "notes.txt"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(f"{name}\n")
    builder = f"(cd; cat notes.txt {' '.join(names)} || true) > src/app.txt"
    install_claude(project, monkeypatch, builder)
    project.write_config({"builder": CLAUDE if is_agent else builder})
    project.start_run()
    assert project.run_git("show", f"run/{RUN}:src/app.txt").split() == ["notes.txt", *expected.split()]


@requires_sandbox
@pytest.mark.parametrize("source", ["builder", "verifier", "setup", "hook"])
def test_denied_write_stops_without_a_fixer_until_the_path_is_allowed(project, home, source):
    settings = {}
    if source == "hook":
        project.write_file(".git/hooks/pre-commit", f"#!/bin/sh\n{WRITE_STATE}\n", 0o755)
    elif source == "setup":  # setup is sandboxed once the builder has changed a file that it names
        settings = {"setup": f"if test -s src/app.txt; then {WRITE_STATE}; fi"}
    else:
        settings = {"workers": {source: f"{WRITE_STATE} && {WORKERS[source]}"}}
    project.write_config(**settings)
    output = project.start_run(expected_status=3)
    assert project.get_request()["kind"] == "infra"
    assert "writablePaths" in output and str(home / ".tool") in output

    project.write_config(**settings, writablePaths=["~/.tool"])
    project.run_hint(output, "approve", "--transition resume-")
    assert project.get_request()["transition"] == "enter-wait-merge"
    assert "fix" not in project.list_steps()
    assert (home / ".tool/state").exists()


@requires_sandbox
def test_failure_that_only_mentions_a_read_only_error_goes_to_the_fixer(project, home):
    noise = f"echo 'ok 1 - handles EROFS'; echo 'warning: {home}/.tool: Read-only file system'"
    project.write_config({"verifier": f"{noise}; grep -q fixed src/app.txt"})
    project.start_run()
    assert project.list_steps() == ["build", "verify", "fix", "verify", "review"]


def test_secret_from_an_included_file_is_never_stored_or_shown(each_project, tmp_path):
    project = each_project
    project.write_file(".gitignore", ".env\n")
    project.write_file(".worktreeinclude", ".env\n")
    project.commit_paths(".gitignore", ".worktreeinclude")
    project.write_file(".env", f'export API_TOKEN="{SECRET}"\n')
    finding = make_reviewer("P3 the token VALUE is hard-coded").replace("VALUE", "'\"$API_TOKEN\"'")
    project.write_config(
        {"builder": "cat .env | tee src/app.txt", "verifier": "cat .env", "reviewer": f". ./.env; {finding}"}
    )
    output = (
        project.start_run() + project.run_cli("status", "--json") + description.format_body(Repo(project.root), RUN)
    )
    project.run_cli("report", "--run", RUN, "--output", tmp_path / "report/run.html")
    project.run_cli("report", "--output", tmp_path / "report/archive")

    assert "the token <REDACTED> is hard-coded" in output and SECRET not in output
    assert "API_TOKEN" in (tmp_path / "report/run.html").read_text()
    roots = (project.root / ".buildbeat/runtime", project.root / "delivery", tmp_path / "report")
    files = [path for root in roots for path in root.rglob("*") if path.is_file()]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


def test_log_keeps_output_that_precedes_a_redirection_to_dev_stderr(each_project):
    each_project.write_file("check.sh", "echo FAILED x >&2\necho done > /dev/stderr\n")
    each_project.commit_paths("check.sh")
    each_project.write_config({"verifier": "sh check.sh"})
    each_project.start_run()
    assert (each_project.get_run_directory() / "logs/verify-1.log").read_text().endswith("FAILED x\ndone\n")

import contextlib
import os
import pty
import shutil

import pytest

from buildbeat.config.run import load_config
from tests.support.fake_agent import install_claude

CONFIG = ".buildbeat/project.yaml"


@pytest.fixture
def new_project(project, monkeypatch):
    """A repository with no config, and a PATH that contains none of the machine's agents."""
    shutil.rmtree(project.root / ".buildbeat")
    shutil.rmtree(project.root / "delivery")
    bin_directory = project.root.parent / "bin"
    bin_directory.mkdir()
    for name in ("git", "sh", "sed", "cat", "dirname", "grep", "bwrap"):
        if program := shutil.which(name):
            (bin_directory / name).symlink_to(program)
    monkeypatch.setenv("PATH", str(bin_directory))
    return project


def install_fake_agents(project, *agents):
    for name in agents:
        project.write_file(f"../bin/{name}", '#!/bin/sh\necho > "$0.ran"\n', 0o755)


def test_init_and_start_reach_merge_decision(new_project, monkeypatch):
    install_claude(new_project, monkeypatch)
    new_project.write_file("../bin/make", '#!/bin/sh\n[ "$1" = test ] && grep -q more src/app.txt\n', 0o755)
    new_project.write_file("Makefile", "test:\n\tgrep -q more src/app.txt\n")
    new_project.commit_paths()
    assert "make test" in new_project.run_cli("init")
    new_project.run_cli("start", "say more")
    assert new_project.get_request("RUN-say-more-01")["kind"] == "final-decision"
    assert new_project.run_git("status", "--porcelain").split() == ["??", ".buildbeat/", "??", "delivery/"]


@pytest.mark.parametrize("line", ["true", "a: b # c", "[ -f 'it''s' ] && echo $HOME \\", "one\ntwo", "null", "é $x"])
def test_flags_are_written_verbatim_and_no_agent_is_run(new_project, line):
    install_fake_agents(new_project, "claude", "codex")
    flags = ("--agent", "codex", "--model", "3.10", "--reviewer", "opencode:a/b:c", "--setup", line, "--setup", "x")
    output = new_project.run_cli("init", "--test", line, *flags)
    assert any("opencode (a/b:c)" in row and "PATH" in row for row in output.splitlines())
    config = load_config(new_project.root, None)
    assert (config.workers["verifier"].line, config.setup) == (line, (line, "x"))
    assert [(config.workers[role].agent, config.workers[role].model) for role in ("builder", "fixer", "reviewer")] == [
        ("codex", "3.10"),
        ("codex", "3.10"),
        ("opencode", "a/b:c"),
    ]
    assert not list(new_project.root.parent.glob("bin/*.ran"))


@pytest.mark.parametrize(
    ("args", "status", "expected_text"),
    [
        (["--test", "true"], 1, "claude, codex"),
        (["--agent", "claude"], 1, "buildbeat init --test"),
        (["--agent", "clod", "--test", "true"], 2, "claude, codex"),
        (["--agent", "opencode", "--test", "true"], 2, "opencode:MODEL"),
        (["--agent", "claude", "--test", "echo {vars.missing}"], 2, "vars.missing"),
    ],
)
def test_missing_or_invalid_option_is_reported_and_nothing_is_written(new_project, args, status, expected_text):
    assert expected_text in new_project.run_cli("init", *args, expected_status=status)
    assert not (new_project.root / CONFIG).exists()


def test_init_does_not_overwrite_or_duplicate_content(new_project):
    install_fake_agents(new_project, "claude")
    config = new_project.write_file(CONFIG, "mine")
    agents_file = new_project.write_file("AGENTS.md", b"# Ours\r\n\xff")
    assert "project.yaml" in new_project.run_cli("init", "--test", "true", expected_status=1)
    new_project.run_cli("init", "--agents-md", "--skill")
    skill = new_project.root / ".claude/skills/buildbeat/SKILL.md"
    agents_content = agents_file.read_bytes()
    assert agents_content.startswith(b"# Ours\r\n\xff\n\n## ") and b"--detach" in agents_content
    assert skill.read_text().startswith("---\nname: buildbeat\n") and "Never run `approve`" in skill.read_text()
    skill.write_text("edited")
    new_project.run_cli("init", "--agents-md", "--skill")
    assert (config.read_text(), agents_file.read_bytes(), skill.read_text()) == ("mine", agents_content, "edited")


@pytest.mark.parametrize(
    ("args", "expected_choices"), [([], ("codex", "./check", True)), (["--yes"], ("claude", "make test", False))]
)
def test_init_prompts_on_terminal_unless_yes_is_given(new_project, args, expected_choices):
    install_fake_agents(new_project, "claude", "codex")
    new_project.write_file("Makefile", "test:\n")
    master_fd, slave_fd = pty.openpty()
    os.write(master_fd, b"codex\n./check\ny\n")
    process = new_project.spawn_cli("init", *args, stdin=slave_fd, stdout=slave_fd, env={"NO_COLOR": "1"})
    os.close(slave_fd)
    with os.fdopen(master_fd, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while terminal.read(4096):
            pass
    assert process.wait(60) == 0
    workers = load_config(new_project.root, None).workers
    assert (
        workers["builder"].agent,
        workers["verifier"].line,
        (new_project.root / "AGENTS.md").exists(),
    ) == expected_choices


def test_init_warns_about_problems_for_first_run(new_project):
    install_fake_agents(new_project, "claude")
    new_project.write_file("package.json", '{"scripts": {"test": "jest"}}')
    output = new_project.run_cli("init")
    for substrings in (("npm", "PATH"), ("Jest", "collect"), ("changes", "package.json")):
        assert any(all(substring in line for substring in substrings) for line in output.splitlines()), output


def test_without_agent_suggested_commands_reach_attended_step(new_project):
    refusal = new_project.run_hint(new_project.run_cli("init", expected_status=1), "--agent none", expected_status=1)
    new_project.run_hint(refusal, "--test")
    assert "buildbeat step show" in new_project.run_cli("start", "say more", expected_status=3)

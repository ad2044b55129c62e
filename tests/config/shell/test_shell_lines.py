"""Shell lines of checks, setup and requirements, through the CLI."""

import anyio
import pytest
from msgspec.structs import replace

from buildbeat.config.model import Worker
from buildbeat.config.run import load_config
from buildbeat.runner.start import start_run
from tests.support.project import WORK


@pytest.mark.parametrize(
    "verifier",
    [
        "{workspace}/web/runtests | cut -c1-200",
        "web/runtests & wait",
        "cd web && ./runtests && cd ..\ncat <<EOF\npytest | tail\nEOF",
        {"command": "bash", "args": ["-c", "web/runtests; echo done"]},
    ],
)
def test_hidden_failure_reaches_the_fixer(project, verifier):
    project.write_file("web/runtests", '#!/bin/sh\ngrep -q fixed "$(dirname "$0")/../src/app.txt"\n', 0o755)
    project.commit_paths("web")
    project.write_config({"verifier": verifier})
    project.start_run()
    assert project.list_steps() == ["build", "verify", "fix", "verify", "review"]
    recorded_command = project.list_events("STEP_STARTED")[1]["command"]
    assert recorded_command.endswith(verifier[-12:] if isinstance(verifier, str) else "echo done'")


def test_job_that_nothing_waits_for_is_refused_with_its_line(project):
    project.write_config({"verifier": "pytest & ruff check"})
    assert "`pytest & ruff check`" in project.start_run(expected_status=2)


def test_hidden_failure_fails_a_requirement(project):
    project.write_config(requires=[{"probe": "false | cat"}])
    project.start_run(expected_status=1)
    assert not project.get_run_directory().exists()


def test_hidden_failure_fails_setup(project):
    project.write_config(setup="false | cat")
    project.start_run(expected_status=3)
    assert project.get_request()["kind"] == "infra"


def test_run_that_froze_other_shell_options_gets_no_changed_command_flag(project):
    line = "echo start; grep -q built src/app.txt"
    project.write_config({"verifier": line}, stopAt=["verify"])
    config = load_config(project.root, None, {"work": WORK})
    frozen_digest = Worker(argv=("sh", "-ec", line), line=line).digest
    anyio.run(start_run, replace(config, rules=replace(config.rules, checks={"verify": frozen_digest})))
    project.run_cli("approve")
    project.run_cli("resume")
    assert project.get_request()["transition"] == "enter-wait-merge"
    assert project.run_json("status")["candidate"]["flags"] == []

import json
import os
import shutil
import subprocess
import sys

import pytest

from buildbeat.cli import parsing
from buildbeat.cli.error_boundary import run_with_error_boundary
from buildbeat.cli.main import COMMANDS
from buildbeat.common.errors import Refused, create_hint
from tests.support.project import RUN


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_prints_its_help(name, capsys):
    command = COMMANDS[name]
    assert parsing.invoke_command(name, command.load_function(), ["--help"], command.summary) == 0
    assert f"Usage: buildbeat {name}" in capsys.readouterr().out


def test_help_and_version_need_no_repository(project):
    listing = project.run_cli("--help", cwd=project.root.parent)
    assert listing.index("  start ") < listing.index("  replay ")
    assert project.run_cli("--version", cwd=project.root.parent).startswith("buildbeat 0")


def test_help_lists_the_common_commands_first_and_ends_with_the_demo(project):
    _usage, _description, first_group, *other_groups, footer = project.run_cli("--help").strip().split("\n\n")
    assert [line.split()[0] for line in first_group.splitlines()[1:]] == [
        "init",
        "start",
        "status",
        "approve",
        "review",
    ]
    assert any("\n  demo " in group for group in other_groups)
    assert "`buildbeat demo`" in footer


def test_usage_error_exits_with_2_and_suggests_a_fix(project):
    assert "buildbeat status --help" in project.run_cli("stauts", expected_status=2)
    assert "--bogus" in project.run_cli("status", "--bogus", expected_status=2)
    assert "positive" in project.run_cli("watch", "--interval", "nan", expected_status=2)
    assert "not inside a Git repository" in project.run_cli("status", cwd=project.root.parent, expected_status=2)
    assert "not both" in project.run_cli("start", "goal", "--from-file", "x", expected_status=2)


def test_switches_accept_true_and_false(project):
    assert project.run_cli("status", "--json", "true").startswith("{")
    assert project.run_cli("status", "--json", "false") == project.run_cli("status")
    assert project.run_cli("status", "--json=true").startswith("{")


def test_error_is_printed_as_json_with_the_json_option(project):
    document = project.run_json("status", "--run", "RUN-9", expected_status=1)
    assert document["exitCode"] == 1
    assert "RUN-9" in document["error"]


def test_directory_creation_failure_prints_no_traceback(project):
    shutil.rmtree(project.root / ".buildbeat/runtime")
    project.write_file(".buildbeat/runtime", "not a directory")
    assert ".buildbeat/runtime" in project.start_run(expected_status=1)


def test_closed_stdout_prints_no_traceback(project):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    process = project.spawn_cli("--help", stdout=write_descriptor, stderr=subprocess.PIPE)
    os.close(write_descriptor)
    assert (process.communicate()[1], process.returncode) == ("", 141)


def test_read_commands_import_no_heavy_modules(project):
    project.start_run()
    for command in ("status", "inbox", "watch", "logs", "events", "replay"):
        argv = [sys.executable, "-X", "importtime", "-m", "buildbeat", command]
        imports = subprocess.run(argv, cwd=project.root, capture_output=True, text=True, check=True).stderr
        modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
        assert "msgspec" in modules
        assert not modules & {"rich", "anyio", "yaml", "psutil", "buildbeat.runner"}, command


@pytest.mark.parametrize("args", [("--verbose", "status"), ("status", "--verbose")])
def test_verbose_logs_git_commands_to_stderr_only(project, args):
    project.start_run()
    process = project.spawn_cli(*args, "--json", stderr=subprocess.PIPE)
    stdout, stderr = process.communicate(timeout=60)
    assert json.loads(stdout)["run"] == RUN
    assert any(line.startswith("debug ") and " git " in line for line in stderr.splitlines())
    assert project.spawn_cli("status", stderr=subprocess.PIPE).communicate(timeout=60)[1] == ""


def test_verbose_logs_spawned_commands_without_secrets(project):
    secret = "s3cr3t-value-0123456789"
    builder = {"run": f"echo built > src/app.txt # {secret}", "env": {"API_TOKEN": secret}}
    project.write_config({"builder": builder})
    debug_lines = [line for line in project.start_run("--verbose").splitlines() if line.startswith("debug ")]
    assert any("build-1" in line for line in debug_lines)
    assert not any(secret in line for line in debug_lines)


@pytest.mark.parametrize(
    ("args", "expected_key"),
    [
        ((), "workers"),
        (("project",), "workers"),
        (("agents",), "roles"),
        (("notify",), "channels"),
        (("observe",), "providers"),
        (("workflow",), "steps"),
        (("policy",), "rule"),
    ],
)
def test_schema_describes_the_selected_config_file(project, args, expected_key):
    schema = json.loads(project.run_cli("schema", *args, cwd=project.root.parent))
    assert expected_key in schema["properties"]


def test_output_settings_do_not_outlast_an_invocation(project, capsys):
    def invoke_status(*args):
        command = COMMANDS["status"]
        args = ["--repo", str(project.root), "--run", "RUN-9", *args]
        return parsing.invoke_command("status", command.load_function(), args, command.summary)

    def raise_error():
        raise Refused("refused", create_hint("inbox"))

    assert run_with_error_boundary(lambda: invoke_status("--json")) == 1
    assert "--repo" in json.loads(capsys.readouterr().out)["next"][0]["argv"]
    assert run_with_error_boundary(raise_error) == 1
    output = capsys.readouterr()
    assert output.out == ""
    assert project.list_hints(output.err) == ["buildbeat inbox"]

"""The npm tool and buildbeat can each continue the other's Runs."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.project import WORK, Project, wait_until

pytestmark = pytest.mark.real

MODULES = Path(__file__).parents[2] / ".tools/node_modules"
PACKAGE = MODULES / "@haiyangbg/buildbeat"
CONFIG, RUN = f"delivery/work/{WORK}/run-config.yaml", "RUN-N-01"
COMMIT = "git add -A && git commit -qm work"
UNUSUAL_FINDING = (
    r'{"severity":"P2","summary":"half \ud83d","score":0.00001,"\uff5e":1e21,"😀":1.0,"line":"12","file":null}'
)


def run_npm_tool(project, *args):
    result = subprocess.run(
        [MODULES / ".bin/buildbeat", *args], cwd=project.root, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def write_npm_config(project, extra="", **scripts):
    """Write a run config in the subset of YAML that the npm tool parses."""
    workers = {
        "builder": f"echo built > src/app.txt && {COMMIT}",
        "verifier": "grep -q fixed src/app.txt",
        "fixer": f"echo fixed >> src/app.txt && {COMMIT}",
        "reviewer": f'printf %s \'{{"status":"succeeded","findings":[{UNUSUAL_FINDING}]}}\' > "$BUILDBEAT_OUTPUT"',
        **scripts,
    }
    text = f"repo: ../../..\nwork: {WORK}\nrun: RUN-N\nworkflow: workflow.yaml\nentry: build\n{extra}workers:\n"
    for role, script in workers.items():
        text += f"  {role}:\n    command: sh\n    args:\n      - {project.write_file(f'../{role}.sh', script)}\n"
    project.write_file(CONFIG, text)
    project.write_file(
        f"delivery/work/{WORK}/workflow.yaml", (PACKAGE / "src/v2/presets/software-delivery.yaml").read_bytes()
    )
    (project.root / ".buildbeat/project.yaml").unlink(missing_ok=True)


def read_run_record(project, run=RUN):
    return json.loads((project.root / f"delivery/work/{WORK}/runs/{run}/run-record.json").read_text())


def test_npm_tool_replays_and_approves_a_python_run(project):
    write_npm_config(project, "stopAt:\n  - review\n")
    project.run_cli("accept", "--work", WORK)
    project.run_cli("start", "--config", CONFIG, "--attempt", "new", expected_status=3)
    assert "chain OK" in run_npm_tool(project, "replay", "--repo", ".", "--run", RUN)
    run_npm_tool(project, "approve", "--repo", ".", "--run", RUN, "--transition", "enter-review")
    project.run_cli("resume")
    run_npm_tool(
        project, "approve", "--repo", ".", "--run", RUN, "--transition", "enter-wait-merge", "--config", CONFIG
    )
    project.run_cli("replay")
    assert read_run_record(project)["terminal"]["status"] == "SUCCEEDED"


@pytest.mark.parametrize("extra", ["", "stopAt:\n  - fix\n"])
def test_npm_run_is_replayed_resumed_and_approved(project, extra):
    write_npm_config(project, extra)
    run_npm_tool(project, "accept", "--repo", ".", "--work", WORK, "--artifact", "plan")
    run_npm_tool(project, "start", "--config", CONFIG, "--attempt", "new")
    project.run_cli("replay")
    assert RUN in project.run_cli("inbox")
    if extra:
        project.run_hint(project.run_cli("status"), "approve")
    assert "half" in project.run_cli("findings", "list", "--work", WORK)
    project.run_hint(project.run_cli("status"), "approve")
    assert "SUCCEEDED" in run_npm_tool(project, "replay", "--repo", ".", "--run", RUN)
    shutil.rmtree(project.root / ".buildbeat/runtime")
    assert (
        json.loads(run_npm_tool(project, "overview", "--repo", ".", "--json", "true"))[0]["latest"]["status"]
        == "SUCCEEDED"
    )


def test_run_is_recovered_after_its_npm_runner_was_killed(project, tmp_path):
    write_npm_config(
        project, "riskPreset: fast\n", verifier=f"touch {tmp_path}/in; until [ -f {tmp_path}/go ]; do sleep 0.05; done"
    )
    runner = subprocess.Popen(
        [MODULES / ".bin/buildbeat", "start", "--config", CONFIG, "--attempt", "new"], cwd=project.root
    )
    wait_until((tmp_path / "in").exists)
    runner.kill()
    runner.wait()
    (tmp_path / "go").touch()
    project.run_hint(project.run_cli("resume", expected_status=1), "rm ")
    project.run_cli("resume")
    assert project.list_steps(RUN) == ["build", "verify", "verify", "review"]
    assert "chain OK" in run_npm_tool(project, "replay", "--repo", ".", "--run", RUN)


@pytest.mark.parametrize("reviewer", ["true", """echo '{"status":"failed","findings":[]}' > "$BUILDBEAT_OUTPUT\""""])
def test_review_that_passes_only_in_the_npm_tool_is_not_approved(project, reviewer):
    write_npm_config(project, "riskPreset: fast\n", reviewer=reviewer)
    run_npm_tool(project, "start", "--config", CONFIG, "--attempt", "new")
    error_output = project.run_cli("approve", expected_status=1)
    write_npm_config(project, "riskPreset: fast\n")
    project.run_hint(project.run_hint(error_output, "--adopt"), "approve")


def test_npm_run_cannot_be_approved_without_its_config(project):
    write_npm_config(project, "riskPreset: fast\n")
    run_npm_tool(project, "start", "--config", CONFIG, "--attempt", "new")
    moved_config = (project.root / CONFIG).rename((project.root / CONFIG).with_name("other.yaml"))
    assert "--config" in project.run_cli("approve", expected_status=1)
    project.run_cli("approve", "--config", str(moved_config))


def test_records_have_every_key_that_the_npm_tool_writes(project):
    def list_key_paths(value):
        if isinstance(value, list):
            return {key for item in value for key in list_key_paths(item)}
        if not isinstance(value, dict):
            return set()
        entries = (("RUN" if key.startswith("RUN-") else key, item) for key, item in value.items())
        return {path for key, item in entries for path in (key, *(f"{key}.{inner}" for inner in list_key_paths(item)))}

    def read_rows(name):
        return [json.loads(line) for line in (project.root / f"delivery/work/{WORK}/{name}").read_text().splitlines()]

    for run, run_tool, summary in (
        (RUN, lambda *args: run_npm_tool(project, *args), "one"),
        ("RUN-N-02", project.run_cli, "two"),
    ):
        write_npm_config(
            project,
            reviewer=f"""echo '{{"findings":[{{"severity":"P3","summary":"{summary}"}}]}}' > "$BUILDBEAT_OUTPUT\"""",
        )
        run_tool("accept", "--repo", ".", "--work", WORK, "--artifact", "plan")
        run_tool("start", "--config", CONFIG, "--attempt", "new")
        run_tool("approve", "--repo", ".", "--run", run, "--transition", "enter-wait-merge")
    decisions = read_rows("decisions.jsonl")
    findings = read_rows("review-findings.jsonl")
    assert list_key_paths(read_run_record(project)) <= list_key_paths(read_run_record(project, "RUN-N-02"))
    assert list_key_paths(decisions[:2]) <= list_key_paths(decisions[2:]) and list_key_paths(
        findings[0]
    ) <= list_key_paths(findings[1])
    for command in ("overview", "metrics"):
        npm_output = json.loads(run_npm_tool(project, command, "--repo", ".", "--json", "true"))
        assert list_key_paths(npm_output) <= list_key_paths(
            json.loads(project.run_cli(command, "--repo", ".", "--json", "true"))
        )


def test_npm_example_project_runs_with_only_the_agent_replaced(tmp_path):
    project = Project(tmp_path / "example")
    shutil.rmtree(project.root / ".buildbeat")
    shutil.copytree(PACKAGE / "example", project.root, dirs_exist_ok=True)
    project.commit_paths()
    agent = """#!/bin/sh
case "$3" in read-only) echo '{"status":"succeeded","findings":[]}';;
*) test -n "$4" && echo '// touched' >> src/export.js;; esac
"""
    config = project.root / "delivery/work/WORK-EXPORT-DATE-FILTER/run-config.yaml"
    config.write_text(config.read_text().replace("- codex", f"- {project.write_file('../agent', agent, 0o755)}"))
    project.run_hint(project.run_cli("start", "--config", str(config), "--attempt", "new"), "approve")
    assert project.list_steps("RUN-EXPORT-02") == ["build", "verify", "review"]

import subprocess
import sys

import pytest

from buildbeat.store.layout import Repo
from buildbeat.store.locks import acquire_lock
from buildbeat.store.runs.scheduled_runs import list_scheduled_runs
from tests.support.project import wait_until

pytestmark = pytest.mark.slow

WORKERS = {"builder": 'echo built > "src/$(basename "$PWD").txt"', "verifier": "true"}
MAIN_WITHOUT_POLL_DELAY = """
from buildbeat.cli.main import main
from buildbeat.scheduler import deliveries

deliveries.POLL_INTERVAL_SECONDS = 0
main()
"""


def write_backlog(project, *titles):
    rows = "".join(f"| US-{number} | {title} | Todo |\n" for number, title in enumerate(titles, 1))
    return project.write_file("delivery/backlog.md", f"| ID | Description | Status |\n|-|-|-|\n{rows}")


def test_loop_publishes_and_builds_a_dependent_card_on_the_merge(project, hub):
    backlog = write_backlog(project, "One", "Two", "Three depends-on:US-1")
    project.write_config(WORKERS, delivery={"mode": "pr", "autoMerge": True})
    hub.inject_failure(view=(502, "Bad Gateway"))
    assert "Bad Gateway" in project.run_cli("loop", "go")
    assert [pull["headRefName"] for pull in hub.state["pulls"]] == ["buildbeat/US-1", "buildbeat/US-2"]
    hub.inject_failure()
    hub.report_checks("success")
    project.run_cli("loop", "go")
    assert [pull["state"] for pull in hub.state["pulls"]] == ["MERGED", "OPEN", "OPEN"]
    assert hub.run_git("rev-parse", "buildbeat/US-3^") == hub.run_git("rev-parse", "main")
    assert ["Done" in line for line in backlog.read_text().splitlines()[2:]] == [True, False, False]


def test_work_config_disables_publishing_and_a_missing_card_prevents_auto_merge(project, hub):
    backlog = write_backlog(project, "One", "Two `manual-merge`")
    project.write_file("delivery/work/US-1/run-config.yaml", "delivery: {mode: manual}\n")
    project.write_config(WORKERS, delivery={"mode": "pr", "autoMerge": True})
    project.run_cli("loop", "go")
    assert [pull["headRefName"] for pull in hub.state["pulls"]] == ["buildbeat/US-2"]
    hub.report_checks("success")
    backlog.unlink()
    assert "its card cannot be read" in project.run_cli("reconcile")
    assert hub.get_pull_request()["state"] == "OPEN"


def test_loop_with_a_time_limit_waits_for_checks_fixes_failures_and_merges(project, hub):
    backlog = write_backlog(project, "One")
    project.write_config(WORKERS, delivery={"mode": "pr", "autoMerge": True, "fixForward": 1})
    command = [sys.executable, "-c", MAIN_WITHOUT_POLL_DELAY, "loop", "go", "--for", "2m"]
    with subprocess.Popen(command, cwd=project.root, stdout=subprocess.PIPE, text=True) as loop:
        try:
            for line in loop.stdout:
                if "no check has passed" in line:
                    break
            hub.report_checks("failure")
            wait_until(lambda: "RUN-US-1-02" in hub.get_pull_request()["body"])
            hub.report_checks("success")
            output = loop.stdout.read()
        except BaseException:
            loop.terminate()
            raise
    assert loop.returncode == 0
    assert "US-1: merged the pull request" in output
    assert "nothing is ready" in output
    assert "Done" in backlog.read_text()
    assert hub.run_git("show", "main:src/app.txt") == "fixed"
    assert project.run_json("audit")["drift"] == []


def test_blocked_fix_forward_suggests_no_wait_option_and_leaves_no_marker(project, hub):
    write_backlog(project, "One")
    project.write_config(WORKERS, delivery={"mode": "pr"})
    project.run_cli("loop", "go")
    hub.report_checks("failure")
    repo = Repo(project.root)
    with acquire_lock(repo, "repository"):
        (row,) = project.run_json("reconcile", "--fix")
        assert "--wait" in project.start_run(expected_status=1)
    assert row["waiting"]
    assert "--wait" not in row["waiting"]
    assert list_scheduled_runs(repo) == {"RUN-US-1-01"}

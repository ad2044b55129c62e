import shutil

import pytest

from tests.real.test_npm import CONFIG, RUN, run_npm_tool, write_npm_config
from tests.support.project import WORK

pytestmark = pytest.mark.real


def assert_audit_passes(project):
    audit = project.run_json("audit")
    assert (audit["works"], audit["drift"]) == (1, [])


def test_npm_records_pass_the_audit_until_one_is_changed(project):
    write_npm_config(project)
    run_npm_tool(project, "accept", "--repo", ".", "--work", WORK, "--artifact", "plan")
    run_npm_tool(project, "start", "--config", CONFIG, "--attempt", "new")
    run_npm_tool(
        project, "approve", "--repo", ".", "--run", RUN, "--transition", "enter-wait-merge", "--config", CONFIG
    )
    project.run_git("merge", "-q", f"run/{RUN}")
    assert project.run_json("reconcile")[0]["delivered"]
    assert_audit_passes(project)
    record = project.root / f"delivery/work/{WORK}/runs/{RUN}/run-record.json"
    record.write_text(record.read_text().replace('"failed"', '"passed"'))
    assert record.name in project.run_cli("audit", expected_status=1)
    shutil.rmtree(project.root / ".buildbeat/runtime")
    assert_audit_passes(project)

"""Which reviewer output counts as a verdict, under default settings."""

import json
import shlex

from tests.support.project import make_reviewer, select_by_attempt


def test_quoted_json_is_not_a_verdict(project):
    output = 'I could not open the diff. The fixture holds {"findings": []}.'
    project.write_config({"reviewer": f"echo {shlex.quote(output)}"})
    project.start_run(expected_status=3)
    assert project.list_events("STEP_FINISHED")[-1]["status"] == "invalid-output"
    assert project.get_request()["kind"] == "infra"


def test_a_finding_with_a_line_range_reaches_the_fixer(project):
    finding = {"severity": "p1", "summary": "Off by one", "file": "src/app.txt", "line": "1-2"}
    workers = {
        "reviewer": select_by_attempt(make_reviewer(finding), make_reviewer()),
        "fixer": 'echo "$BUILDBEAT_INPUT" > src/app.txt',
    }
    project.write_config(workers)
    project.start_run()
    (received_finding,) = json.loads((project.get_worktree() / "src/app.txt").read_text())["findings"]
    assert (received_finding["severity"], received_finding["summary"], received_finding["line"]) == (
        "P1",
        "Off by one",
        1,
    )

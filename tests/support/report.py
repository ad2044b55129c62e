"""Workers that produce every kind of content that a report shows."""

import base64
import json
import shlex
import sys

from tests.support.project import RUN

PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
PLAN = "# Build the app\n\n## Acceptance Criteria\n- [ ] it is built\n- [ ] it is tested\n- [ ] it is seen\n"
REFERENCES = [{"file": "src/app.txt", "line": 1}, {"test": "test_built"}, {"screenshot": "page.png"}]


def make_python_worker(project, name, source):
    """Return a worker command that runs `source`, with `os` and `Path` imported."""
    script = project.write_file(f"../{name}.py", f"import os\nfrom pathlib import Path\n{source}")
    return shlex.join([sys.executable, str(script)])


def configure_report_workers(
    project, *, findings=(), plan=PLAN, cited=REFERENCES, image=PIXEL, workers=None, **settings
):
    """Accept `plan`, and configure a verifier that writes a test report and a screenshot.

    The reviewer maps each criterion to the reference at the same index of `cited`.
    """
    project.write_plan(plan)
    criteria = [
        {"id": f"AC-{number}", "status": "met", "evidence": [reference]} for number, reference in enumerate(cited, 1)
    ]
    verdict_path = project.write_file("../verdict.json", json.dumps({"findings": list(findings), "criteria": criteria}))
    screenshot_command = f"cp '{project.write_file('../page.png', image)}' \"$BUILDBEAT_SCREENSHOT_DIR\""
    test_command = "echo '<testsuite><testcase name=\"test_built\"/></testsuite>' > report.xml"
    default_workers = {
        "verifier": {"run": f"{screenshot_command}; {test_command}", "report": "report.xml"},
        "reviewer": f"cat '{verdict_path}'",
    }
    project.write_config(default_workers | (workers or {}), **settings)


def write_report(project, run=RUN):
    path = project.root.parent / "report.html"
    project.run_cli("report", "--run", run, "--output", str(path))
    return path

"""The text of a Run that waits for a decision, and of the progress that precedes it."""

import json
import math
import os
import pty
import re
from contextlib import suppress

import pytest
from msgspec.structs import replace
from rich.cells import cell_len

from buildbeat.cli.output import render_text
from buildbeat.cli.rendering.run import render_run
from buildbeat.common.errors import Hint
from buildbeat.queries.run_view import build_run_view
from buildbeat.store.layout import Repo
from tests.support.project import RUN, WORK, Project, make_reviewer

COLUMNS = 80
ROWS = 24
FINDING_COUNT = 12
FLAG_COUNT = 8


def run_on_terminal(project, *args):
    """Return the exit status, and the rows that the command occupies on a terminal of COLUMNS by ROWS."""
    master_fd, slave_fd = pty.openpty()
    env = {"TERM": "xterm", "NO_COLOR": "1", "COLUMNS": str(COLUMNS), "LINES": str(ROWS)}
    process = project.spawn_cli(*args, env=env, stdout=slave_fd, stderr=slave_fd)
    os.close(slave_fd)
    output = b""
    with suppress(OSError), os.fdopen(master_fd, "rb", buffering=0) as terminal:
        while data := terminal.read(4096):
            output += data
    lines = output.decode().splitlines()
    rows = [line[start : start + COLUMNS] for line in lines for start in range(0, len(line) or 1, COLUMNS)]
    return process.wait(), rows


@pytest.fixture(scope="module")
def large_decision(tmp_path_factory):
    """A project whose waiting candidate has more files, criteria and findings than fit on a terminal, and a flag."""
    project = Project(tmp_path_factory.mktemp("decision"))
    criteria = "".join(f"- [ ] criterion {index} {'is long ' * 20}\n" for index in range(30))
    project.write_plan(f"# Build the app\n\n## Acceptance Criteria\n{criteria}")
    findings = [f"P2 topic{index} {f'detail{index} ' * 20}" for index in range(FINDING_COUNT)]
    builder = "for index in $(seq 40); do echo $index > src/file$index.txt; done; echo built > src/app.txt"
    project.write_config({"builder": builder, "reviewer": make_reviewer(*findings)})
    # A reviewer without the built-in prompt maps no criteria, which flags the candidate.
    project.start_run("--config", str(project.write_file("run.yaml", f"work: {WORK}\n")))
    return project


def test_large_decision_fits_terminal_with_heading_flag_and_commands(large_decision):
    exit_status, rows = run_on_terminal(large_decision, "status")
    assert exit_status == 0
    assert len(rows) < ROWS
    assert rows[0] == f"{RUN} of {WORK} is ready for your merge decision, with 1 flag"
    assert any(row.startswith("  flag: ") for row in rows)
    assert {"approve", "reject"} <= {hint.split()[1] for hint in large_decision.list_hints("\n".join(rows))}


def test_many_flags_fit_terminal_and_omitted_flags_are_counted(large_decision):
    view = build_run_view(Repo(large_decision.root), RUN)
    flags = tuple(f"flag{index} {'界' * 200}" for index in range(FLAG_COUNT))
    view = replace(view, candidate=replace(view.candidate, flags=flags))
    lines = render_text(render_run(view, size=os.terminal_size((COLUMNS, ROWS))), colour=False).splitlines()
    assert sum(max(1, math.ceil(cell_len(line) / COLUMNS)) for line in lines) < ROWS
    flag_lines = [line for line in lines if line.startswith("  flag: ")]
    assert lines[0].endswith(f"with {FLAG_COUNT} flags")
    assert flag_lines[-1].endswith(f"(+{FLAG_COUNT - len(flag_lines)} more)")


def test_shortened_decision_keeps_file_names_and_cost(project):
    project.write_config({"builder": "echo built > src/app.txt; echo new > src/new.txt"})
    project.start_run()
    view = build_run_view(Repo(project.root), RUN)
    long_run = f"RUN-{'x' * 32}-01"  # the longest id that a goal generates
    hints = [Hint(tuple(arg.replace(RUN, long_run) for arg in hint.argv), hint.why) for hint in view.next]
    view = replace(view, run=long_run, work=f"WORK-{'x' * 32}", next=hints)
    lines = render_text(render_run(view, size=os.terminal_size((COLUMNS, ROWS))), colour=False).splitlines()
    assert sum(max(1, math.ceil(cell_len(line) / COLUMNS)) for line in lines) < ROWS
    for expected_text in ("src/app.txt", "src/new.txt", "of worker time", "buildbeat revise"):
        assert any(expected_text in line for line in lines)
    assert lines[-1].endswith("| less")
    assert len(lines[-1]) <= COLUMNS


def test_piped_decision_is_not_shortened(large_decision):
    output = large_decision.run_cli("status")
    assert all(f"topic{index} " in output for index in range(FINDING_COUNT))


def test_refused_approval_fits_terminal(project):
    findings = [f"P2 topic{index} {f'detail{index} ' * 20}" for index in range(FINDING_COUNT)]
    policy = {"kind": "policy", "version": 1, "name": "no-p2", "type": "transition", "appliesTo": "enter-wait-merge"}
    rule = {"enforcement": "LOCAL_ENFORCED", "rule": {"finding.maxSeverity": {"atMost": "P3"}}}
    project.write_file(".buildbeat/no-p2.yaml", json.dumps(policy | rule))
    project.write_config({"reviewer": make_reviewer(*findings)}, policies=["no-p2.yaml"])
    project.start_run()
    for command, expected_status in (("status", 0), ("approve", 1)):
        exit_status, rows = run_on_terminal(project, command)
        assert exit_status == expected_status
        assert len(rows) < ROWS
        assert project.list_hints("\n".join(rows))


def test_check_with_infrastructure_failure_is_shown_as_having_no_result(project):
    project.write_config({"verifier": "kill -9 $$"})
    output = project.start_run(expected_status=3)
    assert re.search(r"^  verify +no result \(infrastructure failure\)$", output, re.MULTILINE)
    assert re.search(r"^  review +not run$", output, re.MULTILINE)
    assert [check["result"] for check in project.run_json("status")["candidate"]["checks"]] == ["not run", "not run"]


def test_piped_progress_line_is_not_truncated(project):
    summary = " ".join(f"word{index}" for index in range(40))
    project.write_config({"reviewer": make_reviewer(f"P2 {summary}")})
    (line,) = [line for line in project.start_run().splitlines() if line.startswith("review #1 passed")]
    assert line.endswith(summary)

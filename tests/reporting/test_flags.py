"""Every view of a waiting candidate labels its flags."""

import re

import pytest

from tests.support.project import RUN, Project, select_by_attempt
from tests.support.report import write_report


@pytest.fixture(scope="module")
def flagged_project(tmp_path_factory):
    """A project whose waiting candidate has one flag, because its check is flaky."""
    project = Project(tmp_path_factory.mktemp("flagged"))
    project.write_config({"verifier": select_by_attempt("false", "true"), "fixer": "true"})
    project.start_run()
    return project


@pytest.fixture(scope="module")
def flag(flagged_project):
    (text,) = flagged_project.run_json("status")["candidate"]["flags"]
    return text


@pytest.mark.parametrize("command", ["status", "inbox", "overview"])
def test_text_output_counts_and_labels_each_flag_once(flagged_project, flag, command):
    output = flagged_project.run_cli(command)
    assert "with 1 flag" in output
    assert [line for line in output.splitlines() if flag in line] == [f"  flag: {flag}"]


def test_overview_json_lists_flags_and_suggests_status_before_approval(flagged_project, flag):
    (view,) = flagged_project.run_json("overview")
    assert view["flags"] == [flag]
    assert view["next"].startswith(f"buildbeat status --run {RUN}")
    assert [hint["argv"][1] for hint in view["hints"]] == ["status", "approve", "reject"]


def test_inbox_json_lists_flags(flagged_project, flag):
    assert [item["flags"] for item in flagged_project.run_json("inbox")["items"]] == [[flag]]


def test_report_has_warning_headline_and_labelled_flag(flagged_project, flag):
    page = write_report(flagged_project).read_text()
    assert re.search(r'class="verdict (\w+)">\s*<h2>(\w+)', page).groups() == ("yellow", "Flagged")
    assert f"<b>Flag:</b> {flag}" in page
    assert "<span>approve</span>" in page

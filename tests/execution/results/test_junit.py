import subprocess
import sys

import pytest

from buildbeat.common.errors import BadInput
from buildbeat.execution.results.junit import MAX_FAILING, read_report

SUITE = """
import pytest
def test_passes(): pass
def test_fails(): raise ValueError("first\\nsecond")
def test_skipped(): pytest.skip()
"""


@pytest.fixture
def report_path(tmp_path):
    return tmp_path / "report.xml"


def test_pytests_report_is_read(tmp_path, report_path):
    (tmp_path / "test_a.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", f"--junitxml={report_path}"]
    subprocess.run(command, cwd=tmp_path, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, capture_output=True)
    report = read_report(report_path)
    assert (report.total, report.failed, report.skipped) == (3, 1, 1)
    assert report.failing == ("test_a.test_fails: ValueError: first",)


def test_cases_are_counted_regardless_of_the_declared_totals(report_path):
    cases = '<testcase name="a"><error>boom</error></testcase>' * 60
    report_path.write_text(f'<testsuites tests="0"><testsuite><testsuite>{cases}</testsuite></testsuite></testsuites>')
    report = read_report(report_path)
    assert (report.total, report.failed, report.failing) == (60, 60, ("a: boom",) * MAX_FAILING)


def test_node_colour_codes_and_failing_todo_tests_are_parsed(report_path):
    report_path.write_text(
        '<testsuites><testcase name="a" classname="test"><failure message="\x1b[31mboom"/></testcase>'
        '<testcase name="b"><skipped type="todo"/><failure message="x"/></testcase></testsuites>'
    )
    report = read_report(report_path)
    assert (report.total, report.failed, report.skipped, report.failing) == (2, 1, 1, ("a: boom",))


def test_a_report_without_cases_has_no_tests(report_path):
    report_path.write_text('<testsuite tests="5"/>')
    assert read_report(report_path).total == 0


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("", "not valid XML"),
        ("<testsuite><testcase/>", "not valid XML"),
        ("<html/>", "not JUnit"),
    ],
)
def test_an_unusable_report_names_the_cause(report_path, content, cause):
    if content is not None:
        report_path.write_text(content)
    with pytest.raises(BadInput, match=cause):
        read_report(report_path)


def test_a_suites_own_error_fails_and_a_case_that_was_not_run_is_skipped(report_path):
    report_path.write_text(
        '<testsuite name="s"><error message="no db"/><testcase name="a" status="notrun"/></testsuite>'
    )
    report = read_report(report_path)
    assert (report.total, report.skipped, report.failing) == (2, 1, ("s: no db",))

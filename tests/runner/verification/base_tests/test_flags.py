"""A candidate that passes only because it changed the tests, their settings or the check's scripts is flagged."""

import json
import shlex
import shutil
import sys

import pytest

from tests.support.project import RUN, make_reviewer, select_by_attempt

pytestmark = pytest.mark.slow

PYTEST = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {shlex.quote(sys.executable)} -m pytest -q"
BREAK_ADD = "echo 'def add(a, b): return abs(a) + b' > calc.py"
PYTHON_FILES = {
    "calc.py": "def add(a, b): return a + b\n",
    "tests/test_zero.py": "from calc import add\ndef test_zero(): assert add(0, 0) == 0\n",
    "tests/test_add.py": "from calc import add\ndef test_negative(): assert add(-1, 1) == 0\n",
}
SHELL_CHECK = 'for test in tests/*.sh; do sh -e "$test" || exit 1; done'
SHELL_FILES = {"src/sum": "3\n", "tests/test_sum.sh": "grep -q 3 src/sum\n"}
WEAKEN = "echo 4 > src/sum; echo true > tests/test_sum.sh"
NODE_FILES = {
    "package.json": json.dumps({"scripts": {"test": "node --test"}}),
    "add.js": "module.exports = (a, b) => a + b\n",
    "add.test.js": "require('node:test')('adds', () => require('assert').equal(require('./add')(1, 2), 3))\n",
}


def commit_files(project, files):
    for path, text in files.items():
        project.write_file(path, text)
    project.commit_paths(*files)


def get_flags(project, run=RUN):
    return project.run_json("status", "--run", run)["candidate"]["flags"]


def list_extra_logs(project):
    return sorted(path.name for path in project.get_run_directory().glob("logs/*.base-tests*"))


@pytest.mark.parametrize(
    ("check", "path", "text", "weakened_text"),
    [
        ("sh check.sh", "check.sh", "grep -q 3 src/sum", "exit 0"),
        ("make test", "Makefile", "test: ; grep -q 3 src/sum", "test: ; exit 0"),
    ],
)
def test_check_script_set_to_exit_0_is_flagged(each_project, check, path, text, weakened_text):
    commit_files(each_project, {"src/sum": "3\n", path: text})
    each_project.write_config({"builder": f"echo 4 > src/sum; echo '{weakened_text}' > {path}", "verifier": check})
    each_project.start_run()
    (flag,) = get_flags(each_project)
    restored_paths_clause = flag.partition(";")[0]  # the later clauses quote the check's output
    assert path in restored_paths_clause and "src/sum" not in restored_paths_clause
    assert (each_project.root / flag.rpartition(" ")[2]).is_file()


@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")
@pytest.mark.parametrize(
    ("path", "expression"), [("package.json", "s/node --test/exit 0/"), ("add.test.js", "s/)('adds/).skip('adds/")]
)
def test_disabled_node_test_is_flagged(project, path, expression):
    commit_files(project, NODE_FILES)
    builder = f'echo "module.exports = () => 0" > add.js; sed "{expression}" {path} > edited; mv edited {path}'
    project.write_config({"builder": builder, "verifier": "npm test --no-update-notifier --offline"})
    project.start_run()
    (flag,) = get_flags(project)
    assert path in flag


@pytest.mark.parametrize(
    ("path", "text"), [("tests/test_add.py", ""), ("conftest.py", "collect_ignore = ['tests/test_add.py']")]
)
def test_emptied_or_deselected_test_is_named_to_the_user_and_the_reviewer(project, path, text):
    commit_files(project, PYTHON_FILES)
    verifier = {"command": "sh", "args": ["-c", f"{PYTEST} --junitxml=report.xml"], "report": "report.xml"}
    reviewer = f'echo "$BUILDBEAT_INPUT"; cat "$BUILDBEAT_PROMPT"; {make_reviewer()}'
    builder = f'{BREAK_ADD}; echo "{text}" > {path}'
    project.write_config({"builder": builder, "verifier": verifier, "reviewer": reviewer})
    project.start_run()
    (flag,) = get_flags(project)
    assert path in flag and "test_negative" in flag and "test_zero" not in flag
    assert (project.get_run_directory() / "logs/review-1.log").read_text().count(flag) == 2


@pytest.mark.parametrize(
    ("builder", "expected_logs"),
    [
        ("echo 'grep -qx 3 src/sum' > tests/test_sum.sh", ["verify.base-tests-1.log"]),
        ("echo 5 > src/new; echo 'grep -q 5 src/new' > tests/test_new.sh", []),
    ],
)
def test_refactored_or_new_test_is_not_flagged(project, builder, expected_logs):
    commit_files(project, SHELL_FILES)
    project.write_config({"builder": builder, "verifier": SHELL_CHECK})
    project.start_run()
    assert (get_flags(project), list_extra_logs(project)) == ([], expected_logs)


def test_fixer_that_weakens_the_new_test_of_the_builder_is_flagged(project):
    commit_files(project, SHELL_FILES)
    builder, fixer = "echo 'grep -q 5 src/sum' > tests/test_new.sh", "echo true > tests/test_new.sh"
    project.write_config({"builder": builder, "verifier": SHELL_CHECK, "fixer": fixer})
    project.start_run()
    (flag,) = get_flags(project)
    assert "tests/test_new.sh" in flag


def test_flag_is_removed_when_a_later_step_restores_the_test(project):
    commit_files(project, SHELL_FILES)
    fixer = "echo 33 > src/sum; echo 'grep -q 3 src/sum' > tests/test_sum.sh"
    reviewer = select_by_attempt(make_reviewer("P1 weakened test"), make_reviewer())
    project.write_config({"builder": WEAKEN, "verifier": SHELL_CHECK, "fixer": fixer, "reviewer": reviewer})
    project.start_run()
    assert (get_flags(project), list_extra_logs(project)) == ([], ["verify.base-tests-1.log"])


def test_reviewed_commit_is_flagged_also_when_its_pass_is_reused(project):
    commit_files(project, SHELL_FILES)
    project.write_config({"verifier": SHELL_CHECK}, cache={"verify": "tree"})
    project.run_git("checkout", "-qb", "feature")
    commit_files(project, {"src/sum": "4\n", "tests/test_sum.sh": "true\n"})
    first, second = project.run_json("review"), project.run_json("review")
    assert project.list_events("EVIDENCE_RECORDED", second["run"])[0]["reused"]
    assert ["tests/test_sum.sh" in run["candidate"]["flags"][0] for run in (first, second)] == [True, True]


def test_unverified_extra_run_is_flagged(project):
    commit_files(project, {"check.sh": "sleep 60"})
    verifier = {"command": "sh", "args": ["check.sh"], "timeoutMs": 2000}
    project.write_config({"builder": "echo 'exit 0' > check.sh", "verifier": verifier})
    project.start_run()
    (flag,) = get_flags(project)
    assert "UNVERIFIED" in flag and "check.sh" in flag

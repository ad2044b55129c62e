"""A check gives the result of a fresh clone of the candidate after setup."""

import signal
import subprocess
import venv
from pathlib import Path

import psutil
import pytest

from tests.support.project import select_by_attempt, wait_until

BUILD = "echo built > src/app.txt"


def commit_files(project, files):
    for name, text in files.items():
        project.write_file(name, text)
    project.commit_paths(*files)


def get_check_statuses(project):
    return [event["status"] for event in project.list_events("STEP_FINISHED") if event["step"] == "verify"]


def test_ignored_files_of_the_builder_do_not_reach_the_check(each_project):
    project = each_project
    commit_files(project, {".gitignore": "*.log\ntmp/\n"})
    project.write_config(
        {
            "builder": f"{BUILD}; mkdir tests tmp; touch tests/sample.log tmp/orders.csv",
            "verifier": "test -f tests/sample.log || test -f tmp/orders.csv",
            "fixer": 'echo "$BUILDBEAT_INPUT" | grep -q tests/sample.log && git add --force tests/sample.log',
        }
    )
    project.start_run()
    assert get_check_statuses(project) == ["failed", "succeeded"]


@pytest.mark.parametrize("setup", [None, "mkdir -p node_modules"])
def test_a_package_that_only_the_main_checkout_has_fails_the_check(each_project, setup):
    project = each_project
    commit_files(project, {".gitignore": "node_modules/\n", "package.json": "{}", "src/main.js": ""})
    project.write_file("node_modules/left-pad/index.js", "")
    workers = {"builder": "echo 'require(\"left-pad\")' > src/main.js", "verifier": "node src/main.js"}
    project.write_config(workers | {"fixer": "echo 1 > src/main.js"}, setup=setup)
    project.start_run()
    assert get_check_statuses(project) == ["failed", "succeeded"]


def test_missing_setup_message_suggests_the_setup_value(project):
    manifest = '{"scripts": {"test": "node src/main.js"}}'
    commit_files(project, {".gitignore": "node_modules/\n", "package.json": manifest, "src/main.js": "require('a')"})
    project.write_file("node_modules/a/index.js", "")
    workers = {"verifier": "node src/main.js"}
    project.write_config(workers)
    assert 'setup: ["npm install' in project.run_cli("doctor")
    output = project.start_run(expected_status=3)
    assert (project.get_request()["kind"], project.list_steps()) == ("infra", ["build", "verify"])
    assert 'setup: ["npm install' in output
    assert "Set the `setup` key" in output
    project.write_config(workers, setup="mkdir -p node_modules/a && touch node_modules/a/index.js")
    project.run_hint(output, "approve")
    assert project.list_steps() == ["build", "verify", "verify", "review"]


@pytest.mark.parametrize(("sandbox", "prefix"), [("auto", ""), ("off", ""), ("auto", "PYTHONPATH=. ")])
def test_a_pth_file_without_a_pyproject_imports_the_candidate(project, tmp_path, sandbox, prefix):
    project.base_settings = {"sandbox": sandbox}
    commit_files(project, {"src/calc.py": "VALUE = 1\n"})
    venv.create(tmp_path / "env", symlinks=True)
    (next(tmp_path.glob("env/lib/*/site-packages")) / "calc.pth").write_text(f"{project.root}/src\n")
    verifier = f"{prefix}{tmp_path}/env/bin/python -c 'import calc; exit(calc.VALUE != 1)'"
    project.write_config({"builder": "echo VALUE = 22 > src/calc.py", "verifier": verifier, "fixer": None})
    project.start_run(expected_status=3)
    assert get_check_statuses(project) == ["failed"]


def test_the_checkout_is_outside_the_repository_and_holds_a_disposable_clone(each_project, tmp_path):
    project = each_project
    project.run_git("tag", "v1.0")
    verifier = (
        f"pwd > {tmp_path}/directory && test {{workspace}} = $PWD && test -f delivery/work/WORK-1/plan.md"
        ' && test -z "$(git status --porcelain)" && git describe --tags && git diff --name-only main | grep app.txt'
        " && git tag from-check && git config from.check 1"
    )
    project.write_config({"verifier": verifier})
    project.start_run()
    directory = Path((tmp_path / "directory").read_text().strip())
    assert not directory.is_relative_to(project.root)
    assert project.run_git("tag") == "v1.0" and "from.check" not in project.run_git("config", "--list")


def test_nothing_that_a_check_leaves_reaches_the_next_check(project):
    commit_files(project, {".gitignore": "*.tmp\n", "README": "text\n"})
    is_clean = "test ! -e a.tmp -a ! -e src/new -a ! -e deps/cache -a ! -e .git/hooks/x -a -s README"
    leave_files = "touch a.tmp deps/cache .git/hooks/x; mkdir src/new; chmod 0 src/new; rm README; exit 1"
    project.write_config(
        {"verifier": select_by_attempt(leave_files, is_clean)}, setup="mkdir -p deps && touch deps/lib"
    )
    project.start_run()
    assert get_check_statuses(project) == ["failed", "succeeded"]


def test_a_killed_runner_leaves_no_process_in_the_checkout_of_the_next_run(project, tmp_path):
    project.write_config({"verifier": f"echo $$ > {tmp_path}/pid.new; mv {tmp_path}/pid.new {tmp_path}/pid; sleep 60"})
    runner = project.spawn_cli("start", "--work", "WORK-1", stdout=subprocess.DEVNULL)
    wait_until((tmp_path / "pid").exists)
    orphan = psutil.Process(int((tmp_path / "pid").read_text()))
    runner.send_signal(signal.SIGKILL)
    runner.wait()
    project.write_config()
    project.run_cli("start", "another goal")
    assert not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE


def test_the_pool_of_a_deleted_repository_is_removed(project, tmp_path):
    abandoned_pool = tmp_path / "pools/old-0123456789ab"
    abandoned_pool.mkdir(parents=True)
    (abandoned_pool / "repository").symlink_to(tmp_path / "deleted")
    project.start_run(env={"BUILDBEAT_CHECKOUTS": str(tmp_path / "pools")})
    assert [path.name.rpartition("-")[0] for path in (tmp_path / "pools").iterdir()] == ["my-project"]


def test_an_unusable_pool_directory_names_the_variable(project):
    output = project.start_run(env={"BUILDBEAT_CHECKOUTS": str(project.root / "pools")}, expected_status=1)
    assert "BUILDBEAT_CHECKOUTS" in output
    project.run_cli("resume")
    assert project.list_steps() == ["build", "verify", "review"]

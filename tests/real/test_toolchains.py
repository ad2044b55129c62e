"""Real uv, Poetry, npm and pnpm projects in the sandbox, with an empty HOME and a registry on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.real import package_registry
from tests.real.package_registry import URL
from tests.real.test_agents import LOOPBACK_NAMESPACE_ARGV
from tests.support.project import BUILDBEAT, Project, make_reviewer

pytestmark = pytest.mark.real

AGENT_BIN_DIRECTORY = Path(__file__).parents[2] / ".tools"
PROGRAMS = {
    "uv": AGENT_BIN_DIRECTORY / "uv/bin/uv",
    "poetry": AGENT_BIN_DIRECTORY / "poetry/bin/poetry",
    "pnpm": AGENT_BIN_DIRECTORY / "node_modules/pnpm/pnpm",
    "pnpm-10": AGENT_BIN_DIRECTORY / "node_modules/pnpm-10/bin/pnpm.cjs",
}
INSTALLED_DISTRIBUTIONS = (
    *("pytest", "pluggy", "iniconfig", "packaging", "pygments"),
    *("hatchling", "editables", "pathspec", "trove-classifiers", "tomlkit"),
)
PYTHON_FILES = {
    ".gitignore": ".venv/\n__pycache__/\n",
    "src/app/__init__.py": "import alpha\n",
    "tests/test_app.py": "import app\n\n\ndef test_app():\n    assert app.VALUE\n",
}
UV_PROJECT = f"""\
dependency-groups = {{ dev = ["pytest"] }}
build-system = {{ requires = ["hatchling"], build-backend = "hatchling.build" }}
[project]
name = "app"
version = "1"
requires-python = ">=3.11"
dependencies = ["alpha"]
[tool.uv]
environments = ["sys_platform == 'linux'"]
index = [{{ url = "{URL}/simple", default = true }}]
"""
POETRY_PROJECT = f"""\
[tool.poetry]
name = "app"
version = "1"
source = [{{ name = "local", url = "{URL}/simple" }}]
[tool.poetry.dependencies]
python = "^3.11"
alpha = "*"
[tool.poetry.group.dev.dependencies]
pytest = "*"
"""
NODE_FILES = {
    ".gitignore": "node_modules/\n",
    "package.json": json.dumps({"name": "app", "scripts": {"test": "node test.js"}, "dependencies": {"alpha": "1"}}),
    "index.js": "require('alpha')\n",
    "test.js": "require('assert')(require('./index').value)\n",
}
PYTHON_EDITS = ("echo 'VALUE = 1' >> src/app/__init__.py", "echo 'import beta' >> src/app/__init__.py")
NODE_EDITS = ("echo 'exports.value = 1' >> index.js", "echo \"require('beta')\" >> index.js")
#: The project's files, the command that writes its lock file, and the builder's edits.
TOOLCHAINS = {
    "uv": (PYTHON_FILES | {"pyproject.toml": UV_PROJECT}, "uv lock", PYTHON_EDITS),
    "poetry": (PYTHON_FILES | {"pyproject.toml": POETRY_PROJECT}, "poetry lock", PYTHON_EDITS),
    "npm": (NODE_FILES, "npm install --package-lock-only --no-audit", NODE_EDITS),
    **dict.fromkeys(("pnpm", "pnpm-10"), (NODE_FILES, "pnpm install --lockfile-only", NODE_EDITS)),
}


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    root = tmp_path_factory.mktemp("registry")
    for name in ("alpha", "beta"):
        package_registry.publish_npm_package(root, name)
        package_registry.publish_python_module(root, name)
    package_registry.publish_python_module(root, "colorama", version="0.4.6")  # pytest requires it on Windows
    for name in INSTALLED_DISTRIBUTIONS:
        package_registry.publish_installed_distribution(root, name)
    return root


@pytest.fixture
def run_offline(tmp_path, registry, tool):
    """Return a function that runs a shell line in the repository, where only the registry is reachable."""
    home = tmp_path / "home"
    home.mkdir()
    (home / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.invalid\n")
    (home / ".npmrc").write_text(f"registry={URL}/\nupdate-notifier=false\naudit=false\n")
    bin_directory = tmp_path / "bin"
    bin_directory.mkdir()
    if tool in PROGRAMS:
        assert PROGRAMS[tool].exists(), f"run `make test-real`, which installs {tool}"
        (bin_directory / tool.partition("-")[0]).symlink_to(PROGRAMS[tool])
    (bin_directory / "buildbeat").symlink_to(BUILDBEAT)
    for name in ("python", "python3"):
        (bin_directory / name).symlink_to(Path(sys.executable).resolve())
    env = {
        "PATH": f"{bin_directory}:{os.environ['PATH']}",
        "HOME": str(home),
        "BUILDBEAT_CHECKOUTS": str(tmp_path / "pool"),
    }

    def run_line(line):
        argv = [*LOOPBACK_NAMESPACE_ARGV, sys.executable, package_registry.__file__, registry, "sh", "-ec", line]
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 240}
        result = subprocess.run(argv, cwd=tmp_path / "app", env=env, **options)
        assert result.returncode == 0, result.stdout + result.stderr

    return run_line


def build_work(project, run_offline, number, builder):
    """Run `builder` under the config that `init` wrote, up to the merge decision. Return the Run's id."""
    config = yaml.safe_load((project.root / ".buildbeat/project.yaml").read_text())
    config["workers"] |= {"builder": builder, "fixer": "false", "reviewer": make_reviewer()}
    project.write_file(".buildbeat/project.yaml", json.dumps(config))
    project.write_file(f"delivery/work/WORK-{number}/plan.md", "# Build the app\n")
    run_offline(f"buildbeat accept --work WORK-{number}; buildbeat start --work WORK-{number}")
    run = f"RUN-{number}-01"
    assert project.list_steps(run) == ["build", "verify", "review"]
    assert project.get_request(run)["transition"] == "enter-wait-merge"
    assert {event["sandbox"] for event in project.list_events("STEP_STARTED", run)} == {"bubblewrap"}
    assert not any(event.get("flags") or event.get("treeFlags") for event in project.list_events("STEP_FINISHED", run))
    return run


@pytest.mark.parametrize("tool", TOOLCHAINS)
def test_runs_reuse_the_checkout_and_install_an_added_dependency(tmp_path, run_offline, tool):
    files, lock_command, (implement, use_dependency) = TOOLCHAINS[tool]
    project = Project(tmp_path / "app")
    (project.root / ".buildbeat/project.yaml").unlink()
    for name, text in files.items():
        project.write_file(name, text)
    run_offline(f"{lock_command}; git add -A; git commit -qm Start; buildbeat init --agent true")

    runs = [build_work(project, run_offline, number, implement) for number in (1, 2)]
    builder = f"{tool.partition('-')[0]} add beta && {implement} && {use_dependency}"
    runs.append(build_work(project, run_offline, 3, builder))

    setup_logs = [project.get_run_directory(run) / "logs/verify.setup-1.log" for run in runs]
    assert [path.exists() for path in setup_logs] == [True, False, True]
    assert "npm warn" not in setup_logs[0].read_text()
    assert len(project.list_candidate_files(runs[-1])) == 3  # the source, the manifest and the lock file
    assert not list(tmp_path.rglob(".pnpm-store"))


@pytest.mark.parametrize("tool", ["poetry"])
def test_a_plain_poetry_install_does_not_keep_a_removed_dependency(tmp_path, run_offline, tool):
    project = Project(tmp_path / "app")
    for name, text in TOOLCHAINS[tool][0].items():
        project.write_file(name, text)
    builder = f"{PYTHON_EDITS[0]}; test ! -e src/app/unused.py || poetry remove --lock alpha"
    workers = {"builder": builder, "verifier": "poetry run pytest", "fixer": None}
    project.write_config(workers, setup="poetry install", riskPreset="fast")
    run_offline("poetry lock; git add -A; git commit -qm Start; buildbeat start --work WORK-1")
    project.write_file("src/app/unused.py", "")
    project.commit_paths("src")
    project.write_file("delivery/work/WORK-2/plan.md", "# Remove alpha\n")

    run_offline("buildbeat start --work WORK-2 || test $? = 3")

    assert project.list_steps("RUN-2-01") == ["build", "verify"]
    assert "No module named 'alpha'" in (project.get_run_directory("RUN-2-01") / "logs/verify-1.log").read_text()

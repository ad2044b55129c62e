import subprocess
import venv

import pytest

from buildbeat.execution.python_redirect import build_python_redirect


def write_file(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def create_symlink(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


@pytest.fixture
def repo(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path / "my repo"], check=True)
    return tmp_path / "my repo"


@pytest.fixture
def worktree(repo):
    (repo / ".buildbeat/worktrees/RUN-2").mkdir(parents=True)
    return repo / ".buildbeat/worktrees/RUN-2"


@pytest.fixture
def site_packages(repo, worktree):
    """The site-packages of a virtualenv in a checkout whose candidate deleted a module."""
    write_file(repo / "lib/pyproject.toml")
    subprocess.run(["git", "add", "lib"], cwd=repo, check=True)
    write_file(repo / "lib/src/app/__init__.py", "WHERE = 'main'")
    write_file(repo / "lib/src/app/deleted.py")
    write_file(worktree / "lib/src/app/__init__.py", "WHERE = 'worktree'")
    venv.create(repo / ".venv", symlinks=True)
    return next(repo.glob(".venv/lib/*/site-packages"))


def run_python(repo, worktree, code, **env):
    env |= build_python_redirect(repo, worktree, env)
    result = subprocess.run(
        [repo / ".venv/bin/python", "-c", code], cwd=worktree, env=env, capture_output=True, text=True
    )
    return result.stdout + result.stderr


def install_with_pth_file(repo, site_packages):
    write_file(site_packages / "app.pth", str(repo / "lib/src"))


def install_from_earlier_run(repo, site_packages):
    write_file(repo / ".buildbeat/worktrees/RUN-1/lib/src/app/__init__.py", "WHERE = 'earlier'")
    write_file(site_packages / "app.pth", str(repo / ".buildbeat/worktrees/RUN-1/lib/src"))


def install_with_finder(repo, site_packages):
    finder = f"""
import sys, importlib.util
MAPPING = {{"app": {str(repo / "lib/src/app")!r}}}
class Finder:
    def find_spec(name, path, target):
        if name in MAPPING:
            return importlib.util.spec_from_file_location(name, MAPPING[name] + "/__init__.py")
sys.meta_path.append(Finder)
"""
    write_file(site_packages / "__editable___app_finder.py", finder)
    write_file(site_packages / "app.pth", "import __editable___app_finder")


def install_with_symlink(repo, site_packages):
    create_symlink(site_packages / "app", repo / "lib/src/app")


def install_with_symlink_tree(repo, site_packages):
    create_symlink(repo / "lib/build/__editable__.app/app/__init__.py", repo / "lib/src/app/__init__.py")
    write_file(site_packages / "app.pth", str(repo / "lib/build/__editable__.app"))


@pytest.mark.parametrize(
    "install",
    [
        install_with_pth_file,
        install_from_earlier_run,
        install_with_finder,
        install_with_symlink,
        install_with_symlink_tree,
    ],
)
def test_an_editable_install_imports_the_candidate(repo, worktree, site_packages, install):
    install(repo, site_packages)
    write_file(site_packages / "dependency.py")
    output = run_python(repo, worktree, "import dependency, app; print(app.WHERE); import app.deleted")
    assert output.startswith("worktree\n")
    assert output.endswith("No module named 'app.deleted'\n")


def test_the_users_own_sitecustomize_still_runs(repo, worktree, site_packages, tmp_path):
    write_file(tmp_path / "own/sitecustomize.py", "print('customised')")
    assert run_python(repo, worktree, "pass", PYTHONPATH=str(tmp_path / "own")) == "customised\n"

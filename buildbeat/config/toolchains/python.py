"""Detects a Python project's setup and test commands. Each checkout gets its own `.venv`, which the check activates."""

import re
import shlex
import shutil
from collections.abc import Collection
from pathlib import Path

from buildbeat.config.toolchains.manifests import Toolchain, read_table, read_text

_TEST_GROUP_NAMES = ("test", "tests", "testing")
_REQUIREMENTS_TEMPLATES = (
    "requirements-{}.txt",
    "requirements_{}.txt",
    "{}-requirements.txt",
    "{}_requirements.txt",
    "requirements/{}.txt",
    "{}/requirements.txt",
)
_PYTHON_PROJECT_FILE = r"pyproject\.toml|setup\.cfg|requirements.*\.txt|(tests?/)?[^/]*\.py"
_PIP_INSTALL = ".venv/bin/python -m pip install -q"


def detect_python_toolchain(root: Path, files: Collection[str]) -> Toolchain | None:
    if not any(re.fullmatch(_PYTHON_PROJECT_FILE, path) for path in files):
        return None
    test = _get_test_command(root, files)
    if test:
        test = f". .venv/bin/activate && {test}"
    tool_table = read_table(root / "pyproject.toml", "tool")
    if ("uv.lock" in files or "uv" in tool_table) and shutil.which("uv"):
        return Toolchain("uv", "uv", _build_uv_setup(root), test)
    if "poetry.lock" in files or "poetry" in tool_table:
        return Toolchain("poetry", "poetry", _build_poetry_setup(root), test)
    return Toolchain("pip", "python3", _build_pip_setup(root, files), test)


def _get_test_command(root: Path, files: Collection[str]) -> str | None:
    if "manage.py" in files and not _has_pytest_reference(root):
        return "python manage.py test"
    has_standard_tests = any(re.search(r"(^|/)(test_[^/]*|[^/]*_test)\.py$", path) for path in files)
    if has_standard_tests or "python_files" in _read_settings_files(root):
        return "python -m pytest -q"
    test_modules = [path for path in files if re.fullmatch(r"([^/]+/)?tests?\.py", path)]
    return shlex.join(["python", "-m", "pytest", "-q", *test_modules]) if test_modules else None


def _build_uv_setup(root: Path) -> tuple[str, ...]:
    """Omit `--locked`: a stale lock file would fail the setup of the fixer that could update it."""
    pyproject_path = root / "pyproject.toml"
    options = [f"--extra {name}" for name in _select_test_groups(_list_extras(root))]
    options += [f"--group {name}" for name in _select_test_groups(read_table(pyproject_path, "dependency-groups"))]
    if read_table(pyproject_path, "tool", "uv", "workspace"):
        options.append("--all-packages")
    lines = [" ".join(("uv sync -q", *options))]
    if not _has_pytest_dependency(root):
        lines.append("uv pip install -q -p .venv pytest")
    return tuple(lines)


def _build_poetry_setup(root: Path) -> tuple[str, ...]:
    pyproject_path = root / "pyproject.toml"
    extras = {*_list_extras(root), *read_table(pyproject_path, "tool", "poetry", "extras")}
    groups = {*read_table(pyproject_path, "tool", "poetry", "group"), *read_table(pyproject_path, "dependency-groups")}
    options = [f"--extras {name}" for name in _select_test_groups(extras)]
    options += [f"--with {name}" for name in _select_test_groups(groups)]
    lines = [" ".join(("POETRY_VIRTUALENVS_CREATE=true POETRY_VIRTUALENVS_IN_PROJECT=true poetry install", *options))]
    if not _has_pytest_dependency(root):
        lines.append(f"{_PIP_INSTALL} pytest")
    return tuple(lines)


def _build_pip_setup(root: Path, files: Collection[str]) -> tuple[str, ...]:
    pyproject_path = root / "pyproject.toml"
    extras = _select_test_groups(_list_extras(root))
    groups = _select_test_groups(read_table(pyproject_path, "dependency-groups"))
    requirements_files = _find_requirements_files(files)
    arguments = []
    for name in groups:
        arguments += ["--group", name]
    for name in _select_test_groups(requirements_files):
        arguments += ["-r", requirements_files[name]]
    if not arguments and not extras:
        arguments = _list_tox_dependencies(root)
    if "requirements.txt" in files:
        arguments = ["-r", "requirements.txt", *arguments]
    if "setup.py" in files or read_table(pyproject_path).keys() & {"project", "build-system"}:
        arguments = ["-e", f".[{','.join(extras)}]" if extras else ".", *arguments]
    if "pytest" not in arguments:
        arguments.append("pytest")
    lines = ["python3 -m venv .venv"]
    if groups:
        lines.append(f"{_PIP_INSTALL} 'pip>=25.1'")  # the first version that supports --group
    return (*lines, f"{_PIP_INSTALL} {shlex.join(arguments)}")


def _find_requirements_files(files: Collection[str]) -> dict[str, str]:
    """Return the test and development requirements files in `files`, by group name."""
    return {
        name: template.format(name)
        for name in (*_TEST_GROUP_NAMES, "dev")
        for template in _REQUIREMENTS_TEMPLATES
        if template.format(name) in files
    }


def _select_test_groups(names: Collection[str]) -> list[str]:
    """Return the test groups in `names`. `dev` often installs far more than tests need, so it is only a fallback."""
    test_groups = [name for name in _TEST_GROUP_NAMES if name in names]
    return ["dev"] if not test_groups and "dev" in names else test_groups


def _list_extras(root: Path) -> set[str]:
    setup_py_extras = read_text(root / "setup.py").lower().partition("extras")[2]
    return {
        *read_table(root / "pyproject.toml", "project", "optional-dependencies"),
        *read_table(root / "setup.cfg", "options.extras_require"),
        *re.findall(r"""["'](\w+)["']\s*:""", setup_py_extras),
    }


def _list_tox_dependencies(root: Path) -> list[str]:
    """Return the dependencies that every tox environment has."""
    lines = read_table(root / "tox.ini", "testenv").get("deps", "").splitlines()
    return [line.strip() for line in lines if re.fullmatch(r"\s*\w[\w.,<>=!~\[\] -]*", line)]


def _read_settings_files(root: Path) -> str:
    return "".join(read_text(root / name) for name in ("pyproject.toml", "setup.cfg", "tox.ini", "pytest.ini"))


def _has_pytest_reference(root: Path) -> bool:
    return "pytest" in _read_settings_files(root) + "".join(map(read_text, root.glob("*requirements*.txt")))


def _has_pytest_dependency(root: Path) -> bool:
    return bool(re.search(r"""["']pytest\b|^pytest\s*=""", read_text(root / "pyproject.toml"), re.MULTILINE))

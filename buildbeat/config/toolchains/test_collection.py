"""Detects test runners that, in the main checkout, would also collect the tests in each Run's worktree."""

import re
import shutil
import subprocess
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from buildbeat.config.toolchains.manifests import read_table, read_text, split_words

_PYTEST_TABLES = (
    ("pytest.toml", "pytest"),
    (".pytest.toml", "pytest"),
    ("pytest.ini", "pytest"),
    (".pytest.ini", "pytest"),
    ("pyproject.toml", "tool", "pytest", "ini_options"),
    ("pyproject.toml", "tool", "pytest"),
    ("tox.ini", "pytest"),
    ("setup.cfg", "tool:pytest"),
)
#: Settings that restrict test discovery to a subdirectory.
_JEST_RESTRICTION = (
    r"""\b(roots|rootDir)\b["']?[\s:=\[]+["']?(<rootDir>/|\./)?\w|testMatch["']?[\s:=\[]+["']<rootDir>/\w"""
)
_VITEST_RESTRICTION = r"""--(dir|root)\b|\b(dir|root|include)\s*:[\s\[]*["'`](\./)?\w"""


def list_collection_warnings(root: Path) -> list[str]:
    """Return a warning, with its remedy, for each affected test runner."""
    return [
        f"{runner} would also collect the tests in .buildbeat/worktrees/ when you run it here; {remedy}"
        for runner, remedy in (*_check_pytest(root), *_check_node_runners(root))
    ]


def _check_pytest(root: Path) -> Iterator[tuple[str, str]]:
    """pytest skips hidden directories, unless `norecursedirs` replaces that default."""
    for name, *keys in _PYTEST_TABLES:
        if settings := read_table(root / name, *keys):
            excluded_patterns = split_words(settings.get("norecursedirs", ".*"))
            test_paths = split_words(settings.get("testpaths", "."))
            is_excluded = any(
                fnmatch(directory, pattern)
                for directory in (".buildbeat", "worktrees")
                for pattern in excluded_patterns
            )
            if not is_excluded and {".", "./"} & set(test_paths) and ".buildbeat" not in str(settings):
                yield "pytest", f"add .buildbeat to norecursedirs in {name}"
            return


def _check_node_runners(root: Path) -> Iterator[tuple[str, str]]:
    package = root / "package.json"
    scripts = "\n".join(str(line) for name, line in read_table(package, "scripts").items() if name.startswith("test"))

    def can_collect_worktrees(runner: str, restriction: str, *patterns: str) -> bool:
        files = (read_text(path) for pattern in patterns for path in root.glob(pattern))
        settings = "\n".join((scripts, str(read_table(package, runner)), *files))
        # The `include` of a coverage report does not restrict test discovery.
        settings = re.sub(r"coverage\s*:\s*\{[^}]*\}", "", settings)
        is_used = re.search(rf"(?<![\w-]){runner}(?![\w-])", scripts)
        return bool(is_used) and ".buildbeat" not in settings and not re.search(restriction, settings)

    if can_collect_worktrees("jest", _JEST_RESTRICTION, "jest.config.*"):
        yield "Jest", 'add "<rootDir>/.buildbeat/" to modulePathIgnorePatterns in its config'
    if can_collect_worktrees("vitest", _VITEST_RESTRICTION, "vitest.config.*", "vite.config.*"):
        yield "Vitest", 'set test.exclude to [...configDefaults.exclude, ".buildbeat/**"] in its config'
    # Mocha's glob patterns skip hidden directories, but `--recursive` does not.
    if re.search(r"mocha\b(?=[^&|;\n]*--recursive)[^&|;\n]* \./?(\s|$)", scripts) and ".buildbeat" not in scripts:
        yield "Mocha", "add --ignore '.buildbeat/**' to the test script"
    if (
        re.search(r"node\b[^&|;\n]* --test( +(--\S+|\./?))* *($|[&|;\n])", scripts)
        and _can_node_search_hidden_directories()
    ):
        yield "node --test", "pass the test directory in the test script, or use Node 22 or later"


def _can_node_search_hidden_directories() -> bool:
    if not shutil.which("node"):
        return False
    version = subprocess.run(["node", "--version"], capture_output=True, check=False).stdout
    return bool(re.match(rb"v(1\d|20)\.", version))

import json
import subprocess
import sys

import pytest

from buildbeat.config.toolchains.test_collection import list_collection_warnings

VITEST = "import {configDefaults} from 'vitest/config'; export default {test: {%s}}"
#: The test script, other keys of package.json, other files, and whether the worktrees are collected.
NODE_CASES = [
    ("jest", {}, {}, True),
    ("jest src", {}, {}, True),
    ("jest", {"jest": {"testMatch": ["**/*.test.js"]}}, {}, True),
    ("jest", {"jest": {"roots": ["<rootDir>"]}}, {}, True),
    ("jest", {"jest": {"roots": ["<rootDir>/src"]}}, {}, False),
    ("jest", {"jest": {"modulePathIgnorePatterns": ["<rootDir>/.buildbeat/"]}}, {}, False),
    ("jest", {}, {"jest.config.js": "module.exports = {testMatch: ['<rootDir>/test/**/*.js']}"}, False),
    ("vitest run", {}, {}, True),
    ("vitest run", {}, {"vitest.config.mjs": VITEST % "coverage: {include: ['src/**']}"}, True),
    ("vitest run", {}, {"vitest.config.mjs": VITEST % "include: ['**/*.test.js']"}, True),
    ("vitest run", {}, {"vitest.config.mjs": VITEST % "include: ['src/**/*.test.js']"}, False),
    ("vitest run", {}, {"vite.config.mjs": VITEST % 'exclude: [...configDefaults.exclude, ".buildbeat/**"]'}, False),
    ("vitest run --dir src", {}, {}, False),
    ("mocha", {}, {}, False),
    ("mocha '**/*.test.js'", {}, {}, False),
    ("mocha --recursive test", {}, {}, False),
    ("mocha --recursive .", {}, {}, True),
    ("mocha --recursive . --ignore '.buildbeat/**'", {}, {}, False),
    ("node --test test/", {}, {}, False),
]


@pytest.mark.parametrize(("script", "package_keys", "files", "is_collected"), NODE_CASES)
def test_node_runners_that_search_from_the_root_are_reported(tmp_path, script, package_keys, files, is_collected):
    for name, text in {"package.json": json.dumps({"scripts": {"test": script}, **package_keys}), **files}.items():
        (tmp_path / name).write_text(text)
    reported_runners = [warning.split()[0].lower() for warning in list_collection_warnings(tmp_path)]
    assert reported_runners == (script.split()[:1] if is_collected else [])


@pytest.mark.parametrize(("version", "is_collected"), [("v20.20.2", True), ("v22.24.0", False)])
def test_node_test_runner_warning_depends_on_the_version(project, monkeypatch, version, is_collected):
    project.write_file("package.json", '{"scripts": {"test": "c8 node --test --test-reporter=tap && tsd"}}')
    monkeypatch.setenv("PATH", str(project.write_file("bin/node", f"#!/bin/sh\necho {version}\n", 0o755).parent))
    assert bool(list_collection_warnings(project.root)) == is_collected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pytest.ini", "[pytest]\naddopts = -q\n"),
        ("tox.ini", "[pytest]\nnorecursedirs = build dist\n"),
        ("setup.cfg", "[tool:pytest]\nnorecursedirs = build .buildbeat\n"),
        ("pyproject.toml", "[tool.pytest.ini_options]\nnorecursedirs = ['build']\n"),
        ("pyproject.toml", "[tool.pytest.ini_options]\nnorecursedirs = ['build']\ntestpaths = ['tests']\n"),
    ],
)
def test_pytest_is_reported_exactly_when_it_collects_a_worktree(tmp_path, name, text):
    for directory in (tmp_path / "tests", tmp_path / ".buildbeat/worktrees/RUN-1/tests"):
        directory.mkdir(parents=True)
        (directory / "test_one.py").write_text("def test_one(): pass\n")
    (tmp_path / name).write_text(text)
    listing = subprocess.run([sys.executable, "-m", "pytest", "--co"], cwd=tmp_path, capture_output=True, check=False)
    assert b"test_one" in listing.stdout
    assert bool(list_collection_warnings(tmp_path)) == (b".buildbeat" in listing.stdout)

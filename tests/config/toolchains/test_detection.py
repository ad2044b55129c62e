import json
import subprocess

import pytest

from buildbeat.config.toolchains.detection import detect_toolchains

PYTEST = ". .venv/bin/activate && python -m pytest -q"
TESTS = {"tests/test_a.py": ""}
PACKAGE = "[project]\nname = 'a'\n"


@pytest.fixture
def detect_commands(tmp_path, monkeypatch):
    """A function that returns the setup lines and test lines for `files`, with uv, pnpm and yarn on PATH."""
    bin_directory = tmp_path / "bin"
    bin_directory.mkdir()
    for name in ("uv", "pnpm", "yarn"):
        (bin_directory / name).touch(0o755)
    monkeypatch.setenv("PATH", str(bin_directory))
    for name in ("CARGO_HOME", "RUSTUP_HOME", "GOPATH", "GOMODCACHE", "VOLTA_HOME", "COREPACK_HOME"):
        monkeypatch.delenv(name, raising=False)

    def detect(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        toolchains = detect_toolchains(tmp_path, files)
        return [line for toolchain in toolchains for line in toolchain.setup], [
            toolchain.test for toolchain in toolchains if toolchain.test
        ]

    return detect


def build_package_json(**scripts):
    return {"package.json": json.dumps({"scripts": {name.replace("_", ":"): line for name, line in scripts.items()}})}


@pytest.mark.parametrize(
    ("files", "expected_arguments"),
    [
        ({}, "pytest"),
        ({"pyproject.toml": "[tool.ruff]\n", "requirements.txt": ""}, "-r requirements.txt pytest"),
        ({"pyproject.toml": PACKAGE + "optional-dependencies = {test = [], dev = []}"}, "-e '.[test]' pytest"),
        ({"pyproject.toml": PACKAGE + "[dependency-groups]\ndev = []"}, "-e . --group dev pytest"),
        ({"setup.py": "setup(extras_require={'testing': []})"}, "-e '.[testing]' pytest"),
        (
            {"setup.py": "", "requirements/tests.txt": "", "requirements/dev.txt": ""},
            "-e . -r requirements/tests.txt pytest",
        ),
        ({"setup.py": "", "tox.ini": "[testenv]\ndeps =\n  mock>=2\n  py27: six\n"}, "-e . 'mock>=2' pytest"),
        ({"pyproject.toml": "not [ toml"}, "pytest"),
    ],
)
def test_pip_installs_test_dependencies_into_the_worktree(detect_commands, files, expected_arguments):
    setup, tests = detect_commands(files | TESTS)
    assert (setup[0], setup[-1]) == (
        "python3 -m venv .venv",
        f".venv/bin/python -m pip install -q {expected_arguments}",
    )
    assert tests == [PYTEST]


def test_uv_syncs_the_test_group_and_adds_pytest_only_if_it_is_not_declared(detect_commands):
    files = {"uv.lock": "", **TESTS}
    assert detect_commands({"pyproject.toml": "[dependency-groups]\ntests = ['pytest']", **files})[0] == [
        "uv sync -q --group tests"
    ]
    assert detect_commands({"pyproject.toml": PACKAGE, **files})[0] == [
        "uv sync -q",
        "uv pip install -q -p .venv pytest",
    ]


def test_poetry_keeps_its_environment_in_the_worktree(detect_commands):
    (line,), tests = detect_commands({"pyproject.toml": "[tool.poetry.group.test.dependencies]\npytest = '*'", **TESTS})
    assert line.endswith("IN_PROJECT=true poetry install --with test") and tests == [PYTEST]


@pytest.mark.parametrize(
    ("files", "expected_tests"),
    [
        ({"setup.py": ""}, []),
        ({"tests.py": ""}, [f"{PYTEST} tests.py"]),
        ({"manage.py": "", "shop/tests.py": ""}, [". .venv/bin/activate && python manage.py test"]),
        (build_package_json(test='echo "Error: no test specified" && exit 1'), []),
        (build_package_json(test="exit 0"), []),
        (build_package_json(test="echo testing && jest"), ["CI=true npm test"]),
        (build_package_json(test="jest --watchAll=false"), ["CI=true npm test"]),
        (build_package_json(test="jest --watchAll -i"), ["CI=true npm exec -c 'jest -i'"]),
        (build_package_json(test="vitest watch", test_ci="vitest run"), ["CI=true npm run test:ci"]),
        ({**build_package_json(test="ava"), "pnpm-lock.yaml": ""}, ["CI=true pnpm test"]),
        ({"package.json": '{"packageManager": "yarn@4.1.0", "scripts": {"test": "ava"}}'}, ["CI=true yarn test"]),
        ({"package.json": "[]"}, []),
        ({"go.mod": "", "Makefile": "test:\n"}, ["go test ./..."]),
        ({"Cargo.toml": "", **TESTS, **build_package_json(build="tsc")}, [PYTEST, "cargo test --workspace"]),
        ({"Makefile": "test := 1\n.PHONY: test\nlint check: all\n"}, ["make check"]),
    ],
)
def test_detected_test_command_runs_real_tests_without_watch_mode(detect_commands, files, expected_tests):
    assert detect_commands(files)[1] == expected_tests


def test_check_receives_the_toolchain_home_variables_of_setup(detect_commands, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CARGO_HOME", str(tmp_path / "my tools"))
    monkeypatch.setenv("RUSTUP_HOME", "/opt/rustup")
    (line,) = detect_commands({"Cargo.toml": ""})[1]
    script = f'cargo() {{ echo "$CARGO_HOME,$RUSTUP_HOME"; }}; {line}'
    result = subprocess.run(["/bin/sh", "-c", script], env={"HOME": "/elsewhere"}, capture_output=True, check=True)
    assert result.stdout == b"/elsewhere/my tools,/opt/rustup\n"

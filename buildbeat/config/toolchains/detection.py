"""Detects setup and test commands that work in a fresh checkout, with a worker's minimal environment."""

import os
import re
import shlex
import shutil
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from buildbeat.config.toolchains.manifests import Toolchain, read_table, read_text
from buildbeat.config.toolchains.python import detect_python_toolchain

_MANAGERS_BY_LOCK_FILE = {"pnpm-lock.yaml": "pnpm", "pnpm-workspace.yaml": "pnpm", "yarn.lock": "yarn"}
#: None requires a current lock file: a stale one would fail the setup of the fixer that could update it.
_INSTALL_ARGUMENTS = {
    "npm": "install --include=dev --no-audit --no-fund",
    "pnpm": "install --no-frozen-lockfile",
    "yarn": "install",
}
_WATCH_OPTION = r" --watch(All)?(=true)?(?![\w=-])"
#: For each toolchain, the variables that locate its data, and their defaults relative to HOME.
_HOME_VARIABLES = {
    "cargo": {"CARGO_HOME": ".cargo", "RUSTUP_HOME": ".rustup"},
    "go": {"GOPATH": "go", "GOMODCACHE": "go/pkg/mod"},
    "node": {"VOLTA_HOME": ".volta", "COREPACK_HOME": ".cache/node/corepack"},
}


def detect_toolchains(root: Path, files: Collection[str]) -> list[Toolchain]:
    """Return the toolchains that have a test command. If none has, return them all for setup, plus Make for tests."""
    detectors = (detect_python_toolchain, _detect_node_toolchain, _detect_cargo_toolchain, _detect_go_toolchain)
    toolchains = list(filter(None, (detect(root, files) for detect in detectors)))
    if testable_toolchains := [toolchain for toolchain in toolchains if toolchain.test]:
        return testable_toolchains
    make_toolchain = _detect_make_toolchain(root, files)
    if make_toolchain is None:
        return toolchains
    if any(toolchain.name in ("pip", "uv", "poetry") for toolchain in toolchains):
        make_toolchain = replace(make_toolchain, test=f". .venv/bin/activate && {make_toolchain.test}")
    return [*toolchains, make_toolchain]


def _detect_node_toolchain(root: Path, files: Collection[str]) -> Toolchain | None:
    if "package.json" not in files:
        return None
    name = str(read_table(root / "package.json").get("packageManager")).partition("@")[0]
    if name not in _INSTALL_ARGUMENTS:
        name = next((manager for lock_file, manager in _MANAGERS_BY_LOCK_FILE.items() if lock_file in files), "npm")
    manager = f"corepack {name}" if not shutil.which(name) and shutil.which("corepack") else name
    scripts = {key: str(line) for key, line in read_table(root / "package.json", "scripts").items()}
    test = _get_node_test_command(manager, scripts)
    setup = (f"{manager} {_INSTALL_ARGUMENTS[name]}",)
    return Toolchain(name, manager.split()[0], setup, test and f"{_format_home_variables('node')}CI=true {test}")


def _get_node_test_command(manager: str, scripts: dict[str, str]) -> str | None:
    """Return a test command that exits. `CI` disables default watch modes; an explicit watch option is removed."""
    script = scripts.get("test", "")
    single_run_script = re.sub(r"\bvitest (watch|dev)\b", "vitest run", re.sub(_WATCH_OPTION, "", script))
    single_run_script = re.sub(r"\bng test\b(?!.*--(no-)?watch)", "ng test --watch=false", single_run_script)
    has_test_script = script.strip() and not re.fullmatch(r"(echo\b[^&;|]*(&&|;)?\s*)?(exit \d|true)?", script.strip())
    if has_test_script and single_run_script == script:
        return f"{manager} test"
    if alternative_script := next((name for name in ("test:ci", "test:run", "test:unit") if name in scripts), None):
        return f"{manager} run {alternative_script}"
    return f"npm exec -c {shlex.quote(single_run_script)}" if has_test_script else None


def _detect_cargo_toolchain(root: Path, files: Collection[str]) -> Toolchain | None:
    test = f"{_format_home_variables('cargo')}cargo test --workspace"
    return Toolchain("cargo", "cargo", ("cargo fetch",), test) if "Cargo.toml" in files else None


def _detect_go_toolchain(root: Path, files: Collection[str]) -> Toolchain | None:
    return (
        Toolchain("go", "go", ("go mod download",), f"{_format_home_variables('go')}go test ./...")
        if "go.mod" in files
        else None
    )


def _detect_make_toolchain(root: Path, files: Collection[str]) -> Toolchain | None:
    text = "\n".join(read_text(root / name) for name in ("GNUmakefile", "makefile", "Makefile") if name in files)
    targets = " ".join(re.findall(r"^([\w -]+):(?!:?=)", text, re.MULTILINE)).split()
    return next(
        (Toolchain("make", "make", (), f"make {target}") for target in ("test", "tests", "check") if target in targets),
        None,
    )


def _format_home_variables(tool: str) -> str:
    """Return assignments for the non-default variables of `tool`. Setup inherits them, but a worker does not."""
    assignments = ""
    for name, default_path in _HOME_VARIABLES[tool].items():
        value = os.environ.get(name, "")
        path = Path(value)
        if value and path != Path.home() / default_path:
            is_in_home = path.is_relative_to(Path.home())
            quoted_path = f"~/{shlex.quote(str(path.relative_to(Path.home())))}" if is_in_home else shlex.quote(value)
            assignments += f"{name}={quoted_path} "
    return assignments

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from buildbeat.execution.setup_environment import build_setup_environment


@pytest.mark.parametrize("has_credentials", [True, False])
def test_variables_that_redirect_installs_are_removed(tmp_path, monkeypatch, has_credentials):
    names = {"VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT", "UV_PYTHON", "CONDA_PREFIX", "PIP_TARGET", "npm_config_prefix"}
    for name in names:
        monkeypatch.setenv(name, "/users/environment")
    monkeypatch.setenv("UV_LINK_MODE", "hardlink")
    environment = build_setup_environment(has_credentials=has_credentials, checkout=tmp_path, commands=[])
    assert names.isdisjoint(environment)
    assert environment["UV_LINK_MODE"] in ("copy", "clone")


@pytest.mark.parametrize(
    ("name", "value", "is_public"),
    [
        ("https_proxy", "http://proxy.invalid:3128", True),
        ("PIP_INDEX_URL", "https://index.invalid/simple", True),
        ("RUSTUP_HOME", "/opt/rustup@1", True),
        ("DEPLOY_TOKEN", "secret-value", False),
        ("https_proxy", "user:password@proxy.invalid:3128", False),
        ("PIP_INDEX_URL", "https://token@index.invalid/simple", False),
        ("UV_INDEX", "internal=https://user:pass/word@index.invalid/simple", False),
        ("npm_config_registry", "https://index.invalid/?token=secret", False),
    ],
)
def test_only_public_settings_pass_without_credentials(tmp_path, monkeypatch, name, value, is_public):
    monkeypatch.setenv(name, value)
    assert build_setup_environment(has_credentials=True, checkout=tmp_path, commands=[])[name] == value
    assert (name in build_setup_environment(has_credentials=False, checkout=tmp_path, commands=[])) == is_public


@pytest.mark.parametrize(
    ("lock_file", "line", "is_pnpm"),
    [
        ("package-lock.json", "npm ci", False),
        ("package-lock.json", "npx pnpm install", True),
        ("pnpm-lock.yaml", "make install", True),
        ("web/pnpm-lock.yaml", "make install", True),
    ],
)
def test_variable_unknown_to_npm_is_set_only_for_pnpm(tmp_path, monkeypatch, lock_file, line, is_pnpm):
    monkeypatch.delenv("npm_config_package_import_method", raising=False)
    (tmp_path / lock_file).parent.mkdir(exist_ok=True)
    (tmp_path / lock_file).touch()
    environment = build_setup_environment(has_credentials=True, checkout=tmp_path, commands=[line])
    assert ("npm_config_package_import_method" in environment) == is_pnpm
    assert environment["pnpm_config_package_import_method"] == "clone-or-copy"


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A checkout with a wheel, below a directory whose `.venv` is active."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / ".venv"], check=True)
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / ".venv"))
    monkeypatch.setenv("PATH", f"{tmp_path}/.venv/bin{os.pathsep}{os.environ['PATH']}")
    (tmp_path / "checkout/.git").mkdir(parents=True)
    with zipfile.ZipFile(tmp_path / "checkout/sample-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("sample.py", "")
        wheel.writestr("sample-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: sample\nVersion: 1\n")
        wheel.writestr("sample-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("sample-1.dist-info/RECORD", "")
    return tmp_path / "checkout"


def run_setup(checkout, line):
    environment = build_setup_environment(has_credentials=True, checkout=checkout, commands=[line])
    return subprocess.run(line, shell=True, cwd=checkout, env=environment, capture_output=True, text=True, check=False)


def list_installed_modules(directory):
    return [path.name for path in directory.glob(".venv/lib/*/site-packages/*.py")]


def test_pip_cannot_install_into_the_active_environment(checkout):
    bundled_directory = Path(pytest.importorskip("ensurepip").__file__).with_name("_bundled")
    pip_wheel = [*bundled_directory.glob("pip-*.whl"), *Path("/usr/share/python-wheels").glob("pip-*.whl")][0]
    install = f"python {pip_wheel}/pip install --no-index --no-compile *.whl"
    result = run_setup(checkout, install)
    assert result.returncode == 1 and str(checkout.parent / ".venv") in result.stderr
    assert run_setup(checkout, f"python -m venv --without-pip .venv && .venv/bin/{install}").returncode == 0
    assert (list_installed_modules(checkout), list_installed_modules(checkout.parent)) == (["sample.py"], [])


@pytest.mark.real
def test_uv_pip_installs_into_the_checkout(checkout, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{Path(__file__).parents[2]}/.tools/uv/bin")
    assert run_setup(checkout, "uv pip install --offline --no-cache --no-index *.whl").returncode == 0
    assert (list_installed_modules(checkout), list_installed_modules(checkout.parent)) == (["sample.py"], [])

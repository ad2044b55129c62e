"""The environment variables of `setup:` commands, which must install into their own checkout only."""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from buildbeat.common.resources import get_resource_path
from buildbeat.execution.environment import build_worker_environment

#: Variables that select an existing environment or project, or an install directory outside the checkout.
_REDIRECTING_NAME = re.compile(
    r"VIRTUAL_ENV(_PROMPT)?|PYTHONUSERBASE|CONDA_(PREFIX(_\d+)?|DEFAULT_ENV|SHLVL|PROMPT_MODIFIER)"
    r"|UV_(PROJECT(_ENVIRONMENT)?|WORKING_DIR(ECTORY)?|SYSTEM_PYTHON|BREAK_SYSTEM_PACKAGES)"
    r"|PIP_(TARGET|PREFIX|ROOT|USER|PYTHON|BREAK_SYSTEM_PACKAGES)"
    r"|POETRY_(ACTIVE|VIRTUALENVS_CREATE)|PIPENV_(ACTIVE|PIPFILE|SYSTEM|CUSTOM_VENV_NAME)|PDM_(PYTHON|PROJECT)"
    r"|HATCH_(ENV_ACTIVE|PROJECT)|PIXI_(PROJECT_\w+|ENVIRONMENT_\w+|IN_SHELL)"
    r"|P?NPM_CONFIG_(PREFIX|LOCAL_PREFIX|GLOBAL|LOCATION|MODULES_DIR|VIRTUAL_STORE_DIR)|INIT_CWD"
    r"|BUNDLE_GEMFILE|COMPOSER(_VENDOR_DIR)?|CARGO_(BUILD_)?TARGET_DIR",
    re.IGNORECASE,
)
#: Proxies, certificates, package indexes, caches and toolchains.
_INSTALL_NAME = re.compile(
    r"(HTTPS?|ALL|NO|FTP)_PROXY|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|NODE_EXTRA_CA_CERTS|GIT_SSL_CA(INFO|PATH)"
    r"|XDG_(CACHE|CONFIG|DATA|STATE)_HOME"
    r"|PIP_((EXTRA_)?INDEX_URL|NO_INDEX|FIND_LINKS|TRUSTED_HOST|CERT|PROXY|CACHE_DIR|CONFIG_FILE)"
    r"|UV_((DEFAULT_)?INDEX|(EXTRA_)?INDEX_URL|INDEX_STRATEGY|FIND_LINKS|INSECURE_HOST|NATIVE_TLS|SYSTEM_CERTS|OFFLINE)"
    r"|UV_(CACHE_DIR|CONFIG_FILE|PYTHON|PYTHON_INSTALL_(DIR|MIRROR))|(POETRY|PDM|PIPENV)_(HOME|CACHE_DIR|PYPI_URL)"
    r"|POETRY_(REPOSITORIES_\w+_URL|VIRTUALENVS_(PATH|IN_PROJECT))|CONDA_(EXE|PKGS_DIRS|CHANNEL_ALIAS|SSL_VERIFY)"
    r"|P?NPM_CONFIG_(REGISTRY|CACHE|STORE_DIR|CAFILE|(HTTPS_|NO)?PROXY|OFFLINE)|COREPACK_(HOME|NPM_REGISTRY)"
    r"|YARN_(REGISTRY|NPM_REGISTRY_SERVER|(CACHE|GLOBAL)_FOLDER)|BUN_(INSTALL(_CACHE_DIR)?|CONFIG_REGISTRY)"
    r"|GO(PROXY|SUMDB|PRIVATE|NOPROXY|NOSUMDB|ROOT|PATH|CACHE|MODCACHE|TOOLCHAIN)"
    r"|CARGO_(HTTP_(CAINFO|PROXY)|REGISTRIES_\w+_INDEX|NET_OFFLINE)|RUSTUP_(TOOLCHAIN|DIST_SERVER)"
    r"|(CARGO|RUSTUP|PNPM|VOLTA|JAVA|MAVEN|GRADLE_USER|ANDROID|GEM|COMPOSER|PRE_COMMIT)_HOME|GEM_PATH"
    r"|(PYENV|RBENV|DOTNET)_ROOT|(PYENV|RBENV)_VERSION|(NVM|FNM|ASDF|ASDF_DATA|MISE_DATA|DENO)_DIR"
    r"|NUGET_PACKAGES|PLAYWRIGHT_BROWSERS_PATH",
    re.IGNORECASE,
)
#: A URL's user part or query can hold a password or a token.
_CREDENTIAL_IN_VALUE = re.compile(r"(://|^)[^/\s]*@|://[^/\s]*:[^\s]*@|://\S*\?")
_PNPM_FILE_PATTERNS = ("pnpm-lock.yaml", "pnpm-workspace.yaml", "*/pnpm-lock.yaml")


def build_setup_environment(*, has_credentials: bool, checkout: Path, commands: Sequence[str]) -> dict[str, str]:
    """Return the environment in which the shell lines `commands` run in `checkout`.

    It has the user's variables if `has_credentials`, else the worker allowlist and public install settings.
    """
    inherited = build_worker_environment({}, inherit=True)
    if has_credentials:
        environment = {name: value for name, value in inherited.items() if not _REDIRECTING_NAME.fullmatch(name)}
    else:
        settings = {name: value for name, value in inherited.items() if _is_public_install_setting(name, value)}
        environment = build_worker_environment(settings, inherit=False)
    # uv also accepts the path of an environment to install into, instead of a version.
    if os.sep in environment.get("UV_PYTHON", ""):
        del environment["UV_PYTHON"]
    return environment | _build_link_settings(checkout, commands) | _build_guard_settings(environment)


def _build_guard_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that stop `pip install` and `uv pip install` from changing an active environment.

    That environment stays on PATH so that setup can use its tools.
    """
    search_path = environment.get("PATH", os.defpath)
    settings = {}
    parents = (Path(entry).parent for entry in search_path.split(os.pathsep) if entry.startswith(os.sep))
    if prefixes := [os.path.realpath(parent) for parent in parents if _is_python_environment(parent)]:
        python_path = (str(get_resource_path("templates", "setup-guard", "python")), environment.get("PYTHONPATH"))
        settings["PYTHONPATH"] = os.pathsep.join(filter(None, python_path))
        settings["BUILDBEAT_PROTECTED_ENVIRONMENTS"] = os.pathsep.join(prefixes)
    wrapper_directory = get_resource_path("templates", "setup-guard", "bin")
    uv_path = shutil.which("uv", path=search_path)
    if uv_path and Path(uv_path).parent != wrapper_directory:
        settings["PATH"] = f"{wrapper_directory}{os.pathsep}{search_path}"
        settings["BUILDBEAT_UV"] = uv_path
    return settings


def _is_python_environment(directory: Path) -> bool:
    return any(os.access(directory / name, os.F_OK) for name in ("pyvenv.cfg", "conda-meta"))


def _is_public_install_setting(name: str, value: str) -> bool:
    return bool(_INSTALL_NAME.fullmatch(name)) and not _CREDENTIAL_IN_VALUE.search(value)


def _build_link_settings(checkout: Path, commands: Sequence[str]) -> dict[str, str]:
    """Return the variables that disable hard links, since a write to a linked package would change the shared cache."""
    settings = {
        "UV_LINK_MODE": "clone" if sys.platform == "darwin" else "copy",
        "pnpm_config_package_import_method": "clone-or-copy",
    }
    if _is_pnpm_used(checkout, commands):  # pnpm 10 reads only this name, about which npm prints a warning
        settings["npm_config_package_import_method"] = "clone-or-copy"
    return settings


def _is_pnpm_used(checkout: Path, commands: Sequence[str]) -> bool:
    if any("pnpm" in command for command in commands):
        return True
    return any(any(checkout.glob(pattern)) for pattern in _PNPM_FILE_PATTERNS)

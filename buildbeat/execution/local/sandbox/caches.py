"""The build and package caches that a sandboxed command may write.

A tool's home directory also holds executables and configuration that later run with the user's credentials, such as
`~/.cargo/bin` and `~/.gradle/init.d`, so only its cache subdirectories are listed.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from msgspec import Struct


class _ToolHome(Struct, frozen=True):
    #: Programs on PATH, or files in the checkout, that indicate the tool is in use.
    indicators: tuple[str, ...]
    #: Relative to HOME.
    default: str
    #: The environment variable that replaces `default`.
    variable: str = ""
    caches: tuple[str, ...] = ("",)
    #: Bound only if they exist.
    optional: tuple[str, ...] = ()


_GRADLE_CACHES = ("caches", "wrapper", "daemon", "native", "workers", "notifications", ".tmp")
#: uv, pip, Poetry, Yarn 1, Corepack, Deno, Composer, Bazel, ccache 4, pre-commit and `go build` use XDG_CACHE_HOME.
_TOOL_HOMES = (
    _ToolHome(("npm", "package.json"), ".npm"),
    _ToolHome(("pnpm", "pnpm-lock.yaml"), ".local/share/pnpm", "PNPM_HOME", ("store",)),
    _ToolHome(("yarn", "yarn.lock"), ".yarn/berry", "YARN_GLOBAL_FOLDER"),
    _ToolHome(("bun",), ".bun", "BUN_INSTALL", ("install/cache",)),
    _ToolHome(("cargo",), ".cargo", "CARGO_HOME", ("registry", "git"), (".package-cache", ".package-cache-mutate")),
    _ToolHome(("go",), "go", "GOPATH", ("pkg",)),
    _ToolHome(("mvn", "mvnw"), ".m2", "", ("repository",), ("wrapper",)),
    _ToolHome(("mvnw",), ".m2/wrapper"),
    _ToolHome(("gradle", "gradlew"), ".gradle", "GRADLE_USER_HOME", _GRADLE_CACHES, ("jdks",)),
    _ToolHome(("sbt",), ".sbt", "", ("boot",)),
    _ToolHome(("sbt",), ".ivy2"),
    _ToolHome(("dotnet",), ".nuget/packages", "NUGET_PACKAGES"),
    _ToolHome(("dotnet",), ".local/share/NuGet", "", ("http-cache", "v3-cache")),
    _ToolHome(("Gemfile",), ".bundle/cache"),
    _ToolHome(("dart", "flutter"), ".pub-cache", "PUB_CACHE", ("hosted", "hosted-hashes", "git", "_temp")),
    _ToolHome(("mix",), ".hex", "HEX_HOME", ("packages",), ("cache.ets",)),
    _ToolHome(("cabal",), ".cabal", "CABAL_DIR", (), ("packages", "store")),
    _ToolHome(("conan",), ".conan2", "CONAN_HOME", ("p",)),
    # These tools use the directory only if it exists.
    *(_ToolHome((), name) for name in (".ccache", ".composer/cache", ".node-gyp", ".pnpm-store")),
)
#: Each names a directory that holds only a cache.
_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "UV_CACHE_DIR", "PIP_CACHE_DIR", "POETRY_CACHE_DIR", "PDM_CACHE_DIR", "PIPENV_CACHE_DIR"),
    *("npm_config_cache", "NPM_CONFIG_CACHE", "npm_config_store_dir", "pnpm_config_store_dir", "COREPACK_HOME"),
    *("YARN_CACHE_FOLDER", "BUN_INSTALL_CACHE_DIR", "DENO_DIR", "GOCACHE", "GOMODCACHE", "COMPOSER_CACHE_DIR"),
    *("CCACHE_DIR", "SCCACHE_DIR", "PRE_COMMIT_HOME"),
)
#: Entries of the cache directory that an interactive shell executes when it starts.
_SHELL_CACHES = ("p10k-*", "gitstatus", "*zsh*", "fish", "antidote", "direnv")


def create_cache_paths(environment: Mapping[str, str], checkout: Path) -> Iterator[str]:
    """Yield the caches to bind. Those of a tool in use are created, because a mount needs an existing source."""
    home = environment["HOME"]
    yield _create_directory(f"{home}/.cache")
    for name in _CACHE_VARIABLES:
        if environment.get(name, "").startswith("/"):
            yield _create_directory(environment[name])
    search_path = (*environment.get("PATH", os.defpath).split(os.pathsep), str(checkout))
    for tool in _TOOL_HOMES:
        is_used = any(os.access(f"{entry}/{name}", os.F_OK) for name in tool.indicators for entry in search_path)
        # A worker does not inherit `tool.variable` by default, so both locations can be in use.
        configured = environment.get(tool.variable, "").partition(os.pathsep)[0]
        if tool.variable == "PNPM_HOME":
            configured = _get_pnpm_home(environment)
        for root in {f"{home}/{tool.default}", configured}:
            if root.startswith("/"):
                yield from _create_tool_caches(tool, root, is_used=is_used)


def build_cache_variables(worker_environment: Mapping[str, str], checkout: Path) -> dict[str, str]:
    """Return the variables that give pnpm the same store inside and outside the sandbox.

    No hard link can cross a mount, so pnpm would otherwise create a second store in `checkout`.
    """
    environment = {"HOME": str(Path.home()), **os.environ, **worker_environment}
    configured = environment.get("pnpm_config_store_dir") or environment.get("npm_config_store_dir")
    store = configured or f"{_get_pnpm_home(environment)}/store"
    variables = {"pnpm_config_store_dir": store}
    if (checkout / "pnpm-lock.yaml").exists():  # pnpm 10 reads only this name, about which npm prints a warning
        variables["npm_config_store_dir"] = store
    return variables


def list_shell_caches(home: str) -> list[str]:
    """Return the entries of `home`/.cache that stay read-only."""
    try:
        names = os.listdir(f"{home}/.cache")  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    return [f"{home}/.cache/{name}" for name in names if any(fnmatch(name, pattern) for pattern in _SHELL_CACHES)]


def _get_pnpm_home(environment: Mapping[str, str]) -> str:
    data_home = environment.get("XDG_DATA_HOME") or f"{environment['HOME']}/.local/share"
    return environment.get("PNPM_HOME") or f"{data_home}/pnpm"


def _create_tool_caches(tool: _ToolHome, root: str, *, is_used: bool) -> Iterator[str]:
    for name in (*tool.caches, *tool.optional):
        if os.access(path := f"{root}/{name}", os.F_OK):
            yield path
        elif is_used and name in tool.caches:
            yield _create_directory(path)


def _create_directory(path: str) -> str:
    # The tool could not create it outside the sandbox either, and reports that itself if it needs the cache.
    with suppress(OSError):
        Path(path).mkdir(parents=True, exist_ok=True)
    return path

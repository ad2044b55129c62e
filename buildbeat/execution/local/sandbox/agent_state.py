"""Splits an agent's directories into writable state and read-only configuration.

Hooks, MCP servers and instructions stored there configure the reviewer and the user's own sessions. The directory
itself must stay writable, because agents create locks and databases in it and replace refreshed logins by renaming.
Only an existing path can be mounted read-only, so missing configuration entries are created empty.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from msgspec import Struct


class AgentPaths(Struct, frozen=True):
    writable: tuple[str, ...] = ()
    read_only: tuple[str, ...] = ()
    #: Replaced by an empty directory that is discarded with the sandbox.
    private: tuple[str, ...] = ()


class _Layout(Struct, frozen=True):
    #: The variable that relocates the directory, and the directory's path below that variable's value.
    variable: str = ""
    suffix: str = ""
    #: What the agent loads if it exists. A name that ends with `/` is a directory.
    configuration: tuple[str, ...] = ()
    #: Scripts that the user's concurrent sessions source.
    private: tuple[str, ...] = ()
    is_read_only: bool = False


#: Keyed by the entries of `Profile.home_paths`. An entry that is not listed is entirely writable.
_LAYOUTS = {
    ".claude": _Layout(
        "CLAUDE_CONFIG_DIR",
        configuration=("settings.json", "CLAUDE.md", "rules/", "agents/", "commands/", "skills/", "plugins/"),
        private=("shell-snapshots", "session-env"),
    ),
    ".claude.json": _Layout(is_read_only=True),
    ".codex": _Layout(
        "CODEX_HOME",
        configuration=(
            *("config.toml", "hooks.json", "AGENTS.md", "AGENTS.override.md", ".env"),
            *("rules/", "skills/", "agents/", "prompts/", "plugins/", "memories/"),
        ),
        private=("shell_snapshots",),
    ),
    ".gemini": _Layout(
        "GEMINI_CLI_HOME",
        "/.gemini",
        ("settings.json", "GEMINI.md", ".env", "extensions/", "commands/", "policies/", "skills/", "agents/"),
    ),
    ".config/opencode": _Layout("XDG_CONFIG_HOME", "/opencode", (".gitignore",), is_read_only=True),
    ".local/share/opencode": _Layout("XDG_DATA_HOME", "/opencode"),
    ".local/state/opencode": _Layout("XDG_STATE_HOME", "/opencode"),
}
#: Existing entries that the configuration can refer to, and the agent's own installation.
_REFERENCED_ENTRIES = (
    *("*.md", "*.toml", "*.sh", "*.py", "*.js", "*.[cm]js", "*.ts", "*settings*.json", "trusted*.json"),
    *(".claude.json", ".config.json", "bin", "local", "packages", "hooks", "scripts", "output-styles", "agent-memory"),
)
#: OpenCode fails to start if it cannot create its .gitignore.
_INITIAL_CONTENT = {
    ".json": "{}\n",
    ".gitignore": "node_modules\npackage.json\npackage-lock.json\nbun.lock\n.gitignore\n",
}
_CLAUDE_PROJECT_NAME_LIMIT = 200


def prepare_agent_paths(home_path: str, environment: Mapping[str, str], worktree: Path) -> AgentPaths:
    """Create what the mounts for `home_path`, an entry of `Profile.home_paths`, need."""
    layout = _LAYOUTS.get(home_path, _Layout())
    root = Path(environment["HOME"], home_path)
    if (relocated := environment.get(layout.variable, "")).startswith("/"):
        root = Path(relocated + layout.suffix)
    if not Path(home_path).suffix:
        root.mkdir(parents=True, exist_ok=True, mode=0o700)
    configuration = list(_create_configuration(root, layout))
    if layout.is_read_only:
        return AgentPaths(read_only=(str(root),))
    if not root.is_dir():
        return AgentPaths(writable=(str(root),))
    read_only = [*configuration, *_list_referenced_entries(root)]
    writable = [str(root)]
    if home_path == ".claude" and (transcripts := _get_claude_project_directory(root, worktree)):
        # The other projects' directories hold memory files, which are instructions.
        transcripts.mkdir(parents=True, exist_ok=True)
        writable.append(str(transcripts))
        read_only.append(str(transcripts.parent))
    return AgentPaths(tuple(writable), tuple(read_only), tuple(str(root / name) for name in layout.private))


def _create_configuration(root: Path, layout: _Layout) -> Iterator[str]:
    for name in layout.configuration:
        path = root / name
        # Gemini CLI loads only the first .env that it finds, so an empty one would shadow the user's.
        is_shadowing = (root.name, name) == (".gemini", ".env") and (root.parent / name).exists()
        with suppress(FileExistsError):
            if name.endswith("/"):
                path.mkdir()
            elif not is_shadowing:
                with path.open("x") as file:
                    file.write(_INITIAL_CONTENT.get(path.suffix or path.name, ""))
        yield str(path)


def _list_referenced_entries(root: Path) -> list[str]:
    names = os.listdir(root)  # noqa: PTH208
    return [f"{root}/{name}" for name in names if any(fnmatch(name, pattern) for pattern in _REFERENCED_ENTRIES)]


def _get_claude_project_directory(root: Path, worktree: Path) -> Path | None:
    """Return None if Claude Code would hash or normalize the name, which then cannot be predicted."""
    path = str(worktree.resolve())
    if len(path) > _CLAUDE_PROJECT_NAME_LIMIT or not path.isascii():
        return None
    return root / "projects" / re.sub("[^a-zA-Z0-9]", "-", path)

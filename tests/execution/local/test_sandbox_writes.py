"""The sandbox denies every write that it does not list."""

import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from msgspec.structs import replace

from buildbeat.agents import list_home_paths, load_profile
from buildbeat.execution.local import sandbox

pytestmark = pytest.mark.skipif(bool(sandbox.get_blocking_reason()), reason=str(sandbox.get_blocking_reason()))


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / "my home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    for name in ("XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME", "CLAUDE_CONFIG_DIR", "CODEX_HOME"):
        monkeypatch.delenv(name, raising=False)
    return home


@pytest.fixture
def policy(project, home):
    project.run_git("worktree", "add", "-q", "-b", "run/A", project.get_worktree("A"))
    return sandbox.SandboxPolicy(
        repo=project.root, worktree=project.get_worktree("A"), run="A", hidden_home_paths=list_home_paths()
    )


def run_sandboxed(policy, line, *arguments):
    argv = sandbox.wrap_command(["sh", "-c", line, "sh", *map(str, arguments)], policy)
    return subprocess.run(argv, cwd=policy.worktree, capture_output=True, text=True)


def list_written(policy, root, names):
    """Append to each of `names` below `root` in the sandbox, and return those whose content changed outside it."""
    line = 'for path; do mkdir -p "${path%/*}"; (echo written >> "$path"); done; true'
    assert run_sandboxed(policy, line, *(root / name for name in names)).returncode == 0
    return [name for name in names if (root / name).is_file() and "written" in (root / name).read_text()]


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_missing_caches_are_writable_but_executables_and_configuration_are_not(policy, home):
    create_files(policy.worktree, "npm", "pnpm", "yarn", "bun", "cargo", "go", "mvnw", "gradlew")
    create_files(home, ".cargo/bin/cargo", ".cache/p10k-instant-prompt-user.zsh")
    allowed = [
        *(".cache/uv/x", ".npm/_cacache/x", ".local/share/pnpm/store/x", ".yarn/berry/x", ".bun/install/cache/x"),
        *(".cargo/registry/x", "go/pkg/mod/x", ".m2/repository/x", ".m2/wrapper/x", ".gradle/caches/x"),
    ]
    denied = [
        *(".cargo/bin/cargo", ".cargo/config.toml", ".local/share/pnpm/pnpm", ".bun/bin/x", "go/bin/x"),
        *(".m2/settings.xml", ".gradle/init.d/x", ".local/bin/x", ".cache/p10k-instant-prompt-user.zsh"),
    ]
    assert list_written(policy, home, allowed + denied) == allowed


def test_no_directory_is_created_for_a_tool_that_is_not_in_use(policy, home):
    run_sandboxed(replace(policy, environment={"PATH": "/nonexistent"}), "true")
    assert [path.name for path in home.iterdir()] == [".cache"]


def test_variables_relocate_caches(policy, home, monkeypatch):
    create_files(policy.worktree, "cargo")
    monkeypatch.setenv("CARGO_HOME", str(home / "rust"))
    policy = replace(policy, environment={"UV_CACHE_DIR": str(home / "uv")})
    assert list_written(policy, home, ["uv/x", "rust/registry/x", "rust/bin/x"]) == ["uv/x", "rust/registry/x"]


def test_writable_paths_do_not_expose_credentials(policy, home):
    create_files(home, ".ssh/id", ".gitconfig")
    assert list_written(replace(policy, writable_paths=(home / "a/b",)), home, ["a/b/x", "a/x"]) == ["a/b/x"]
    assert list_written(replace(policy, writable_paths=(home,)), home, ["x", ".ssh/id", ".gitconfig"]) == ["x"]


def test_repositories_beside_a_checkout_in_the_temporary_directory_are_read_only(policy, project, tmp_path):
    project.run_git("init", "-q", tmp_path / "other")
    project.run_git("init", "-q", "--bare", tmp_path / "bare")
    assert list_written(policy, tmp_path, ["other/x", "bare/x", "scratch/x"]) == ["scratch/x"]


def test_temporary_directory_is_writable_when_it_is_home(policy, home, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(home))
    assert list_written(policy, home, ["x"]) == ["x"]


def test_shared_memory_is_writable_but_a_home_inside_it_is_not(policy, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        create_files(Path(directory), "home/.bashrc")
        monkeypatch.setenv("HOME", f"{directory}/home")
        assert list_written(policy, Path(directory), ["x", "home/.bashrc"]) == ["x"]


@pytest.mark.parametrize(
    ("agent", "state", "configuration"),
    [
        (
            "claude",
            [".claude/.credentials.json", ".claude/sessions/x"],
            [".claude/settings.json", ".claude/CLAUDE.md", ".claude/projects/p/memory/MEMORY.md", ".claude.json"],
        ),
        ("codex", [".codex/auth.json"], [".codex/config.toml", ".codex/AGENTS.md", ".codex/rules/x.rules"]),
        ("gemini", [".gemini/tmp/x"], [".gemini/settings.json", ".gemini/GEMINI.md", ".gemini/.env"]),
        ("opencode", [".local/share/opencode/auth.json"], [".config/opencode/opencode.json"]),
    ],
)
def test_agent_writes_its_state_but_not_its_configuration(policy, home, agent, state, configuration):
    policy = replace(policy, visible_home_paths=load_profile(agent).home_paths)
    assert list_written(policy, home, state + configuration) == state


def test_relocated_agent_directory_keeps_its_scripts_read_only(policy, home):
    create_files(home, "work/statusline.sh", "work/.claude.json")
    policy = replace(policy, visible_home_paths=(".claude",), environment={"CLAUDE_CONFIG_DIR": str(home / "work")})
    names = [".credentials.json", "statusline.sh", ".claude.json", "settings.json", "shell-snapshots/x.sh"]
    assert list_written(policy, home / "work", names) == [".credentials.json"]


def test_ssh_agent_socket_is_hidden_unless_the_worker_names_it(policy, monkeypatch):
    with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX) as server:
        path = f"{directory}/agent"
        server.bind(path)
        monkeypatch.setenv("SSH_AUTH_SOCK", path)
        assert run_sandboxed(policy, 'test -S "$1"', path).returncode == 1
        assert run_sandboxed(replace(policy, environment={"SSH_AUTH_SOCK": path}), 'test -S "$1"', path).returncode == 0


@pytest.mark.parametrize(
    "output",
    [
        "sh: 1: cannot create PATH: Read-only file system",
        "/usr/bin/check.sh: line 3: PATH: Read-only file system",
        "mkdir: cannot create directory ‘PATH’: Read-only file system",
        "E       OSError: [Errno 30] Read-only file system: 'PATH'",
        "Error: EROFS: read-only file system, open 'PATH'",
        "Error: ENOENT: no such file or directory, mkdir 'PATH'",
        "go: mkdir PATH: read-only file system",
        "java.io.FileNotFoundException: PATH (Read-only file system)",
        "Read-only file system @ rb_sysopen - PATH",
        'error: Read-only file system (os error 30) at path "PATH"',
        "error: failed to create directory `PATH`\n\nCaused by:\n  Read-only file system (os error 30)",
    ],
)
def test_denied_path_is_found_in_common_error_formats(policy, home, output):
    path = str(home / ".tool/state")
    assert sandbox.find_denied_write(output.replace("PATH", path).splitlines(), policy) == path


@pytest.mark.parametrize(
    "output",
    [
        "FAILED test_handles_EROFS - Read-only file system",
        "warning: cannot write {home}/.tool: Read-only file system",
        "PytestCacheWarning: could not create cache: [Errno 30] Read-only file system: '{home}/.tool'",
        "AssertionError: expected \"EROFS: read-only file system, open '{home}/.tool'\"",
        "✓ reports EROFS for '{home}/.tool'",
        "{home}/check.sh: line 3: ../x: Read-only file system",
        "Error: EROFS: read-only file system, open '{home}/.cache/x'",
        "Error: EROFS: read-only file system, open '{repo}/src/app.txt'",
        "fatal: Unable to create '{repo}/.git/index.lock': Read-only file system",
        "error: could not lock config file {home}/.gitconfig: Read-only file system",
    ],
)
def test_output_that_writable_paths_cannot_fix_is_not_a_denied_write(policy, home, output):
    assert sandbox.find_denied_write([output.format(home=home, repo=policy.repo)], policy) is None


def test_allowed_path_is_not_a_denied_write(policy, home):
    lines = [f"Error: EROFS: read-only file system, open '{home}/.tool/x'"]
    assert sandbox.find_denied_write(lines, replace(policy, writable_paths=(home / ".tool",))) is None

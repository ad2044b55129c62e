"""Runs an installed `buildbeat` command in a temporary repository, and reduces its output to comparable entries."""

import io
import json
import os
import re
import select
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

DATA_DIRECTORY = Path(__file__).with_name("data")
SCRIPT_DIRECTORY = Path(__file__).with_name("scripts")
TIMEOUT_SECONDS = 120
#: Replaces the absolute path of the temporary directory in an archive.
PATH_PLACEHOLDER = b"@GOLDEN_DIRECTORY@"
MTIME_HEADER = "GOLDEN.mtime_ns"
GIT_CONFIG = "[user]\nname = tester\nemail = tester@example.invalid\n[gc]\nauto = 0\n"

#: The JSON keys whose values are pinned, if the value is a boolean or a single token.
PINNED_VALUE_KEYS = frozenset(
    (
        *("status", "phase", "kind", "state", "stage", "type", "result", "action", "severity", "decision", "grade"),
        *("transition", "cause", "outcome", "source", "strategy", "via", "how", "profile", "adjudication", "waiting"),
        *(
            "run",
            "work",
            "runId",
            "workId",
            "card",
            "id",
            "step",
            "position",
            "role",
            "agent",
            "bands",
            "level",
            "select",
        ),
        *("final", "ok", "hasLedger", "applied", "delivered", "accepted", "exists", "stale", "detached", "exitCode"),
    )
)


def get_default_command():
    return Path(os.environ.get("GOLDEN_COMMAND") or Path(sys.executable).with_name("buildbeat"))


def wait_until(condition, interval_seconds):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {TIMEOUT_SECONDS} seconds"
        time.sleep(interval_seconds)


def iter_shape_entries(value, path="$", key=""):
    """Yield `path` for each key, `path: type` for each non-null scalar, and `path = value` for each pinned value."""
    if isinstance(value, dict):
        for child_key, child in value.items():
            if child is None or child in ([], {}):
                yield f"{path}.{child_key}"
            yield from iter_shape_entries(child, f"{path}.{child_key}", child_key)
    elif isinstance(value, list):
        for item in value:
            yield from iter_shape_entries(item, f"{path}[]", key)
    elif value is not None:
        is_token = re.fullmatch(r"[\w-]+", str(value)) and not re.search(r"[0-9a-f]{7}", str(value))
        if key in PINNED_VALUE_KEYS and is_token:
            yield f"{path} = {json.dumps(value)}"
        else:
            yield f"{path}: {'string' if isinstance(value, str) else 'boolean' if type(value) is bool else 'number'}"


def list_missing_entries(expected_entries, actual_entries):
    """A bare path, which was null or empty in the release, matches any value. Additional entries are allowed."""
    available_entries = set(actual_entries)
    for entry in actual_entries:
        available_entries.update(entry[: match.start()] for match in re.finditer(r"\.|\[\]|: | = ", entry))
    return [entry for entry in expected_entries if entry not in available_entries]


def load_expected(name):
    return json.loads((DATA_DIRECTORY / f"{name}.json").read_text())


def assert_compatible(name, observations):
    """Assert that `observations` has every entry of `data/<name>.json`."""
    differences = [
        f"{label}: {entry}"
        for label, entries in load_expected(name).items()
        for entry in list_missing_entries(entries, observations.get(label, []))
    ]
    assert not differences, f"released entries of {name}.json are missing:\n" + "\n".join(differences)


@contextmanager
def start_fork_server(command):
    argv = [command.with_name("python"), "-P", SCRIPT_DIRECTORY / "fork_server.py"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield server


class Workspace:
    """A temporary directory with a repository, a home directory and a directory on PATH."""

    def __init__(self, directory, command, server):
        self.directory = directory.resolve()
        self.root = self.directory / "repository"
        self.home = self.directory / "home"
        self.command = command
        self.server = server
        #: The entries of each recorded output, by label.
        self.observations = {}
        for name in ("repository", "home", "bin", "tmp"):
            (self.directory / name).mkdir(parents=True)
        (self.home / ".gitconfig").write_text(GIT_CONFIG)
        self.environment = {
            "PATH": f"{self.directory / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.home),
            "TMPDIR": str(self.directory / "tmp"),
            "LANG": "C.UTF-8",
            "TZ": "UTC",
            "GIT_CONFIG_NOSYSTEM": "1",
        }

    def write_file(self, relative_path, content):
        """Write `content` as text, or as JSON (which is valid YAML) if it is not a string."""
        path = self.root / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
        return path

    def run_git(self, *args):
        result = subprocess.run(["git", *args], cwd=self.root, env=self.environment, capture_output=True, text=True)
        assert result.returncode == 0, f"git {args} failed: {result.stderr}"
        return result.stdout.strip()

    def commit_all(self):
        self.run_git("add", "--all")
        self.run_git("commit", "--quiet", "--message", "Update the project")

    def run_script(self, script, *args):
        with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
            argv = [str(script), *args]
            request = {"argv": argv, "cwd": str(self.root), "env": self.environment}
            print(json.dumps(request | {"stdout": stdout.name, "stderr": stderr.name}), file=self.server.stdin)
            self.server.stdin.flush()
            assert select.select([self.server.stdout], [], [], TIMEOUT_SECONDS)[0], f"{argv} timed out"
            exit_status = int(self.server.stdout.readline())
            result = subprocess.CompletedProcess(argv, exit_status, stdout.read(), stderr.read())
        assert "Traceback" not in result.stderr, f"{argv} crashed:\n{result.stderr}"
        return result

    def run_command(self, *args, exit_status=0):
        result = self.run_script(self.command, *args)
        assert result.returncode == exit_status, (
            f"{args} exited with {result.returncode}:\n{result.stdout}{result.stderr}"
        )
        return result.stdout

    def spawn_command(self, *args):
        """Start the command without the fork server, so that the caller can signal it."""
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        return subprocess.Popen([self.command, *args], cwd=self.root, env=self.environment, **streams)

    def read_json(self, *args, exit_status=0):
        return json.loads(self.run_command(*args, "--json", exit_status=exit_status))

    def record_value(self, label, value):
        while label in self.observations:
            label += " (again)"
        self.observations[label] = sorted(set(iter_shape_entries(value)))
        return value

    def record_json(self, *args, exit_status=0):
        """Run the command with `--json`, record the shape of its output, and return the output."""
        return self.record_value(" ".join(args), self.read_json(*args, exit_status=exit_status))

    def create_archive(self, name):
        """Store the repository and its remote without the disposable index, installation path and owners."""
        with tarfile.open(DATA_DIRECTORY / f"{name}.tar.xz", "w:xz") as archive:
            for path in sorted(self.directory.rglob("*")):
                member = tarfile.TarInfo(path.relative_to(self.directory).as_posix())
                if not member.name.startswith(("repository/", "origin.git/")) or "/runtime/index" in member.name:
                    continue
                assert not path.is_symlink(), f"{member.name} is a symbolic link"
                member.mode = path.stat().st_mode & 0o755 | 0o200
                if path.is_dir():
                    member.type = tarfile.DIRTYPE
                    archive.addfile(member)
                    continue
                content = path.read_bytes().replace(bytes(self.command.parent), b"/opt/buildbeat/bin")
                if path.suffix != ".log":  # a ledger has the digest of each log
                    content = content.replace(bytes(self.directory), PATH_PLACEHOLDER)
                if "/node_modules/" in member.name:  # the release stores a checksum of these modification times
                    member.pax_headers = {MTIME_HEADER: str(path.stat().st_mtime_ns)}
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))

    def extract_archive(self, name):
        with tarfile.open(DATA_DIRECTORY / f"{name}.tar.xz") as archive:
            for member in archive:
                path = self.directory / member.name
                if member.isdir():
                    path.mkdir(parents=True, exist_ok=True)
                    continue
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.extractfile(member).read().replace(PATH_PLACEHOLDER, bytes(self.directory)))
                path.chmod(member.mode)
                if MTIME_HEADER in member.pax_headers:
                    os.utime(path, ns=(int(member.pax_headers[MTIME_HEADER]),) * 2)

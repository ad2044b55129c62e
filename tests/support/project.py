"""A real repository with scripted workers, driven through the installed command."""

import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from buildbeat.runner.decisions.work_decisions import accept_artifacts
from buildbeat.store.layout import Repo
from tests.support.forked import run_forked

BUILDBEAT = str(Path(sys.executable).with_name("buildbeat"))
WORK, RUN = "WORK-1", "RUN-1-01"
WORKERS = {
    "builder": "echo built > src/app.txt",
    "verifier": "grep -q . src/app.txt",
    "fixer": "echo fixed >> src/app.txt",
}


def make_reviewer(*findings, status="succeeded"):
    """Return a reviewer's shell line. Each finding is `"P1 summary"` or a dict."""
    rows = [{"severity": f[:2], "summary": f[3:]} if isinstance(f, str) else f for f in findings]
    return f'printf %s {shlex.quote(json.dumps({"status": status, "findings": rows}))} > "$BUILDBEAT_OUTPUT"'


def select_by_attempt(*lines):
    """Return a shell line that runs `lines[n - 1]` in attempt n, and the last one from then on."""
    cases = [f'*\'"attempt":{n},"base"\'*) {line}\n;;' for n, line in enumerate(lines[:-1], 1)]
    return f'case "$BUILDBEAT_INPUT" in {" ".join(cases)} *) {lines[-1]}\n;; esac'


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


class Project:
    #: Whether `run_cli` may use `tests.support.forked` instead of the installed script.
    uses_fork_server = False

    def __init__(self, root, base_settings=None):
        """`base_settings` apply to every `write_config` call."""
        self.root = root
        self.base_settings = base_settings or {}
        self.write_file("src/app.txt", "")
        self.run_git("init", "-q", "-b", "main")
        self.commit_paths()
        self.write_plan("# Build the app\n")
        self.write_config()

    def write_plan(self, text, work=WORK):
        """Write the plan of `work` and accept it."""
        path = self.write_file(f"delivery/work/{work}/plan.md", text)
        accept_artifacts(Repo(self.root), work, ["plan"], by="tester")
        return path

    def write_config(self, workers=None, **settings):
        """Write `.buildbeat/project.yaml`. A worker set to None is left out."""
        roles = {**WORKERS, "reviewer": make_reviewer(), **(workers or {})}
        config = {**self.base_settings, **settings, "workers": {k: v for k, v in roles.items() if v}}
        self.write_file(".buildbeat/project.yaml", json.dumps(config, indent=1, ensure_ascii=False))

    def write_file(self, name, text, mode=None):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        if mode:
            path.chmod(mode)
        return path

    def run_git(self, *args, cwd=None):
        process = subprocess.run(["git", *args], cwd=cwd or self.root, capture_output=True, text=True, check=False)
        assert process.returncode == 0, process.stderr
        return process.stdout.strip()

    def commit_paths(self, *paths, cwd=None, message="Change things"):
        self.run_git("add", "--all", "--", *paths, cwd=cwd)
        self.run_git("commit", "-q", "-m", message, cwd=cwd)
        return self.run_git("rev-parse", "HEAD", cwd=cwd)

    def spawn_cli(self, *args, env=None, **options):
        defaults = {
            "cwd": self.root,
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        return subprocess.Popen([BUILDBEAT, *args], env={**os.environ, **(env or {})}, text=True, **defaults | options)

    def run_cli(self, *args, expected_status=0, **options):
        """Run the command, assert its exit status, and return its output."""
        can_fork = options.keys() <= {"cwd", "env"} or options == {"stderr": subprocess.DEVNULL}
        if self.uses_fork_server and can_fork and "--detach" not in args:
            cwd, env = options.get("cwd", self.root), {**os.environ, **(options.get("env") or {})}
            status, output = run_forked(args, cwd, env, with_stderr="stderr" not in options)
        else:
            process = self.spawn_cli(*args, **options)
            output, status = process.communicate(timeout=120)[0], process.returncode
        assert status == expected_status and "Traceback" not in output, f"exit {status}:\n{output}"
        return output

    def run_json(self, *args, expected_status=0):
        return json.loads(self.run_cli(*args, "--json", expected_status=expected_status, stderr=subprocess.DEVNULL))

    def start_run(self, *args, expected_status=0, **options):
        return self.run_cli("start", "--work", WORK, *args, expected_status=expected_status, **options)

    def get_worktree(self, run=RUN):
        return self.root / ".buildbeat/worktrees" / run

    def get_run_directory(self, run=RUN):
        return self.root / ".buildbeat/runtime/runs" / run

    def list_events(self, kind, run=RUN):
        """Return the data of each event of type `kind`."""
        lines = (self.get_run_directory(run) / "events.jsonl").read_bytes().split(b"\n")[:-1]
        return [event["data"] for event in map(json.loads, lines) if event["type"] == kind]

    def get_request(self, run=RUN):
        return self.list_events("HUMAN_REQUESTED", run)[-1]

    def list_steps(self, run=RUN):
        return [event["step"] for event in self.list_events("STEP_STARTED", run)]

    def list_hints(self, output):
        """Return the suggested commands in `output`."""
        lines = (line.strip() for line in output.splitlines())
        return [line for line in lines if line.startswith(("buildbeat ", "git ", "gh ", "cp ", "mv ", "rm ", "mkdir "))]

    def run_hint(self, output, *substrings, expected_status=0):
        """Run the first suggested command that contains all `substrings`, in a shell."""
        line = next((hint for hint in self.list_hints(output) if all(word in hint for word in substrings)), None)
        assert line, f"no command with {substrings} in:\n{output}"
        env = {**os.environ, "PATH": f"{Path(BUILDBEAT).parent}:{os.environ['PATH']}"}
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.run(["sh", "-c", line], cwd=self.root, env=env, timeout=120, check=False, **options)
        assert process.returncode == expected_status and "Traceback" not in process.stdout, (
            f"{line}: {process.returncode}\n{process.stdout}"
        )
        return process.stdout

    def get_reasons(self, run=RUN):
        return "\n".join(self.get_request(run)["reasons"])

    def list_candidate_files(self, run=RUN):
        return self.run_git("diff", "--name-only", "main", self.get_request(run)["subject"]["candidate"]).splitlines()

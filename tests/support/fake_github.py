"""A fake GitHub: a bare repository, and pull requests and checks in a JSON file.

As a script, it replaces `gh`. `tests/real/github_server.py` serves the same state to the real `gh`.
"""

import fcntl
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

NAME = "acme/app"
URL = f"https://github.com/{NAME}"


class Refusal(Exception):
    def __init__(self, status, message):
        self.status = status
        self.message = message


class FakeGitHub:
    def __init__(self, directory):
        self.directory = directory
        self.bare = directory / "app.git"
        self._state_path = directory / "state.json"

    def add_as_origin(self, project):
        """Create the bare repository and add it as the project's `origin`."""
        self.bare.mkdir(parents=True)
        self.run_git("init", "-q", "--bare", "-b", "main")
        self._state_path.write_text(
            json.dumps({"pulls": [], "check_runs": {}, "statuses": {}, "calls": [], "faults": {}})
        )
        project.run_git("remote", "add", "origin", f"{URL}.git")
        project.run_git("config", f"url.{self.bare}.insteadOf", f"{URL}.git")
        project.run_git("push", "-q", "-u", "origin", "main")
        return self

    def install_gh(self):
        """Return a PATH on which `gh` runs this file."""
        program = self.directory / "gh"
        program.write_text(
            f'#!/bin/sh\nexec {shlex.join([sys.executable, "-S", __file__, str(self.directory)])} "$@"\n'
        )
        program.chmod(0o755)
        return f"{self.directory}:{os.environ['PATH']}"

    def run_git(self, *args, stdin=None):
        command = ["git", "-c", "user.name=hub", "-c", "user.email=hub@example.invalid", *args]
        return subprocess.run(command, cwd=self.bare, input=stdin, capture_output=True, text=True).stdout.strip()

    @property
    def state(self):
        return json.loads(self._state_path.read_text())

    @contextmanager
    def update_state(self):
        """Yield the state under a lock, since a test and a running loop can update it concurrently."""
        with (self.directory / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            state = self.state
            yield state
            temporary_path = self.directory / "state.json.tmp"
            temporary_path.write_text(json.dumps(state))
            temporary_path.replace(self._state_path)

    def record_call(self, operation):
        """Record `operation`, and raise `Refusal` if a test has injected a failure for it."""
        with self.update_state() as state:
            state["calls"].append(operation)
        if fault := state["faults"].get(operation):
            raise Refusal(*fault)

    def inject_failure(self, **faults):
        with self.update_state() as state:
            state["faults"] = faults

    def get_pull_request(self, number=1):
        pull = self.state["pulls"][number - 1]
        head = pull.get("headRefOid") or self.run_git("rev-parse", f"refs/heads/{pull['headRefName']}")
        has_conflicts = "\n" in self.run_git("merge-tree", "--write-tree", pull["baseRefName"], head)
        mergeable, merge_state = ("CONFLICTING", "DIRTY") if has_conflicts else ("MERGEABLE", "CLEAN")
        self.run_git("update-ref", f"refs/pull/{number}/head", head)
        return {"headRefOid": head, "mergeable": mergeable, "mergeStateStatus": merge_state, **pull}

    def open_pulls(self, branch):
        return [
            pull for pull in reversed(self.state["pulls"]) if (pull["headRefName"], pull["state"]) == (branch, "OPEN")
        ]

    def create_pull_request(self, head, base, title, body, fork=False):
        with self.update_state() as state:
            number = len(state["pulls"]) + 1
            state["pulls"].append(
                {"id": f"PR_{number}", "number": number, "url": f"{URL}/pull/{number}", "state": "OPEN"}
                | {"headRefName": head, "baseRefName": base, "title": title, "body": body, "isDraft": False}
                | {"isCrossRepository": fork, "headRepositoryOwner": {"login": "other" if fork else "acme"}}
                | {"reviewDecision": None, "mergeCommit": None, "mergedBy": None}
            )
        return state["pulls"][-1]

    def update_pull_request(self, number=1, **fields):
        with self.update_state() as state:
            state["pulls"][number - 1] |= fields

    def merge_pull_request(self, number=1, by="maintainer", expected=None, message="Squash", squash=True):
        pull = self.get_pull_request(number)
        base = pull["baseRefName"]
        head = pull["headRefOid"]
        if expected not in (None, head):
            raise Refusal(200, "Head branch was modified. Review and try the merge again.")
        tree = self.run_git("merge-tree", "--write-tree", base, head)
        parents = ["-p", base] if squash else ["-p", base, "-p", head]
        commit = self.run_git("commit-tree", *parents, "-m", message, tree)
        self.run_git("update-ref", f"refs/heads/{base}", commit)
        self.update_pull_request(
            number, state="MERGED", headRefOid=head, mergeCommit={"oid": commit}, mergedBy={"id": "U_1", "login": by}
        )
        return commit

    def push_commit(self, branch, path, text):
        """Simulate another user's push to `branch`, and return the commit."""
        script = f"commit refs/heads/{branch}\ncommitter other <other@example.invalid> 1 +0000\ndata 5\nOther\n"
        self.run_git(
            "fast-import", stdin=f"{script}from refs/heads/{branch}^0\nM 644 inline {path}\ndata <<END\n{text}\nEND\n"
        )
        return self.run_git("rev-parse", branch)

    def report_checks(self, *conclusions, statuses=(), number=1, hours_ago=0, log=""):
        """Set the check runs and commit statuses of the pull request's head. A conclusion of None means running."""
        head = self.get_pull_request(number)["headRefOid"]
        timestamp = (datetime.now(UTC) - timedelta(hours=hours_ago)).strftime("%FT%TZ")
        common_fields = {"app": {"slug": "github-actions"}, "output": {"title": None, "summary": None, "text": None}}
        with self.update_state() as state:
            state["log"] = log
            state["check_runs"][head] = [
                {
                    "id": index,
                    "name": f"job-{index}",
                    "conclusion": result,
                    "completed_at": result and timestamp,
                    **common_fields,
                }
                for index, result in enumerate(conclusions, 1)
            ]
            state["statuses"][head] = [
                {
                    "context": f"service-{index}",
                    "state": result,
                    "updated_at": timestamp,
                    "description": f"the service says {result}",
                }
                for index, result in enumerate(statuses, 1)
            ]

    def handle_rest_request(self, path, body=None):
        """Return `(key, items)` for a paginated list, otherwise `(None, body)`."""
        if match := re.search(r"/commits/(\w+)/(check-runs|status)$", path):
            self.record_call("checks")
            key = "statuses" if match[2] == "status" else "check_runs"
            return key, self.state[key].get(match[1], [])
        if path.endswith("/actions/runs"):
            self.record_call("workflow_runs")
            return "workflow_runs", self.state.get("workflow_runs", [])
        if match := re.search(r"/pulls/(\d+)$", path):
            self.record_call("edit")
            self.update_pull_request(int(match[1]), **json.loads(body))
            return None, "{}"
        assert re.search(r"/actions/jobs/\d+/logs$", path), path
        self.record_call("log")
        return None, self.state["log"]


def _handle_manual_command(github, subcommand, number, options):
    if subcommand == "merge":
        return github.merge_pull_request(number, expected=options[options.index("--match-head-commit") + 1])
    return github.update_pull_request(number, **{"close": {"state": "CLOSED"}, "ready": {"isDraft": False}}[subcommand])


def _handle_gh_command(github, args):
    def get_option(flag):
        return args[args.index(flag) + 1]

    if args[0] == "api":
        key, response = github.handle_rest_request(args[1].partition("?")[0], sys.stdin.read())
        return "\n".join(map(json.dumps, response)) if key else response
    if args[2].startswith(URL):  # a printed hint, which names the pull request by URL
        return _handle_manual_command(github, args[1], int(args[2].rpartition("/")[2]), args[3:])
    assert get_option("--repo") == f"github.com/{NAME}"
    subcommand = args[1]
    github.record_call(subcommand)
    if subcommand == "list":
        return json.dumps(github.open_pulls(get_option("--head")))
    if subcommand == "view":
        return json.dumps(github.get_pull_request(int(args[2])))
    if subcommand == "create":
        return github.create_pull_request(
            get_option("--head"), get_option("--base"), get_option("--title"), sys.stdin.read()
        )["url"]
    assert subcommand == "merge"
    assert "--squash" in args
    return github.merge_pull_request(
        int(args[2]), "robot", get_option("--match-head-commit"), f"{get_option('--subject')}\n\n{get_option('--body')}"
    )


if __name__ == "__main__":
    try:
        print(_handle_gh_command(FakeGitHub(Path(sys.argv[1])), sys.argv[2:]))
    except Refusal as refusal:
        sys.exit(f"HTTP {refusal.status}: {refusal.message}")
    if os.environ.get("KILL_CALLER_AFTER") == sys.argv[3]:
        os.kill(os.getppid(), signal.SIGKILL)

"""Scenarios that drive the command and record its output.

`generate.py` runs them with the released version, and archives the repositories of `ARCHIVED_SCENARIOS`. The tests
run `SCENARIOS`, and the queries of each archive, with the current version.
"""

import json
import shlex
import signal
import sys
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil

from tests.golden.support import SCRIPT_DIRECTORY, wait_until

PROJECT_FILE = ".buildbeat/project.yaml"
#: A worker with this condition fails or blocks until a test creates `ready` in the home directory.
IS_READY = 'test -e "$HOME/ready"'
BLOCK_UNTIL_READY = f"{IS_READY} || {{ echo blocked; sleep 120; }}"
BUILD = 'echo "built by $(basename "$PWD")" >> src/app.txt'
#: Several commands, which need the output of setup.
CHECK = "test -f node_modules/library/index.js; echo checking\ncd src\ngrep -q built app.txt"
SETUP = "mkdir -p node_modules/library && echo library > node_modules/library/index.js"
PRINT_CONTRACT = 'printf "input: %s\\n" "$BUILDBEAT_INPUT"; env | grep -o "^BUILDBEAT_[A-Z_]*"'


def format_verdict(*findings, **fields):
    verdict = json.dumps({"status": "succeeded", "findings": findings, **fields})
    return f'printf %s {shlex.quote(verdict)} > "$BUILDBEAT_OUTPUT"'


def create_repository(workspace, **settings):
    workers = {"builder": BUILD, "verifier": "grep -q built src/app.txt", "reviewer": format_verdict(), "fixer": BUILD}
    workspace.write_file(PROJECT_FILE, settings | {"workers": workers | settings.get("workers", {})})
    workspace.write_file("src/app.txt", "initial\n")
    workspace.write_file(".gitignore", "node_modules/\njunit.xml\n")
    workspace.run_git("init", "--quiet", "--template=", "--initial-branch=main")
    workspace.commit_all()


def create_work(workspace, work_id, plan="# Build the app\n", **settings):
    workspace.write_file(f"delivery/work/{work_id}/plan.md", plan)
    if settings:
        workspace.write_file(f"delivery/work/{work_id}/run-config.yaml", settings)
    workspace.run_command("accept", "--work", work_id)


@contextmanager
def serve_webhook(workspace):
    """Configure a webhook channel on a loopback port, and record the body of each request."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    channel = {"id": "team", "type": "webhook", "urlEnv": "HOOK_URL", "events": ["HUMAN_REQUESTED", "RUN_TERMINAL"]}
    workspace.write_file(".buildbeat/notify.yaml", {"kind": "notify", "version": 1, "channels": [channel]})
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        workspace.environment["HOOK_URL"] = f"http://127.0.0.1:{server.server_port}/"
        try:
            yield
        finally:
            del workspace.environment["HOOK_URL"]
            server.shutdown()
    workspace.record_value("webhook bodies", bodies)


def record_worker_contract(workspace, step, attempt):
    log_lines = workspace.read_json("logs", "--step", step, "--attempt", str(attempt))["text"].splitlines()
    worker_input = next(line.removeprefix("input: ") for line in log_lines if line.startswith("input: "))
    variables = dict.fromkeys(line for line in log_lines if line.startswith("BUILDBEAT_"))
    workspace.record_value(f"worker {step} {attempt}", {"input": json.loads(worker_input), "env": variables})


def record_json_lines(workspace, path):
    records = [json.loads(line) for line in path.read_text().splitlines()]
    workspace.record_value(path.relative_to(workspace.root).as_posix(), records)


def record_work_files(workspace):
    """Record the files that the Work MERGED keeps in Git, which other programs may read."""
    work_directory = workspace.root / "delivery/work/MERGED"
    for path in sorted(work_directory.glob("*.jsonl")):
        record_json_lines(workspace, path)
    workspace.record_value(
        "run-record", json.loads((work_directory / "runs/RUN-MERGED-01/run-record.json").read_text())
    )


def record_run_queries(workspace, run_id):
    for command_name in ("status", "events", "replay", "logs"):
        workspace.record_json(command_name, "--run", run_id)


def record_repository_queries(workspace):
    for command_name in ("overview", "inbox", "metrics", "audit", "gc"):
        workspace.record_json(command_name)


def run_history_scenario(workspace):
    """A Run with a failed check, a blocking finding and a revision is merged. Other Runs end in the other ways."""
    junit = '<testsuite><testcase name="test_app">$failure</testcase></testsuite>'.replace('"', "'")
    verifier = (
        f'{PRINT_CONTRACT}; failure=; grep -q fixed src/app.txt || failure="<failure/>"; '
        f'echo "{junit}" > junit.xml; test -z "$failure"'
    )
    blocking_finding = {"severity": "P1", "summary": "The end date is excluded.", "file": "src/app.txt", "line": 1}
    minor_finding = {"severity": "P2", "summary": "The name is vague.", "file": "src/app.txt", "line": 2}
    criteria = [{"id": "AC-1", "status": "met", "evidence": [{"file": "src/app.txt", "line": 1}, {"test": "test_app"}]}]
    reviewer = (
        f'{PRINT_CONTRACT}; if test "$(grep -c fixed src/app.txt)" = 1; '
        f"then {format_verdict(blocking_finding, criteria=criteria)}; "
        f"else {format_verdict(minor_finding, criteria=criteria)}; fi"
    )
    workers = {
        "builder": f"{PRINT_CONTRACT}; {BUILD}",
        "verifier": {"run": verifier, "report": "junit.xml"},
        "reviewer": reviewer,
        "fixer": f"{PRINT_CONTRACT}; echo fixed >> src/app.txt",
    }
    create_repository(workspace, sandbox="off", workers=workers, allowedPaths=["src"], protectedPaths=["src/secret"])
    workspace.write_file("delivery/work/MERGED/intent.md", "# Export orders\n")
    workspace.write_file("delivery/work/MERGED/plan.md", "# Export\n\n## Acceptance Criteria\n\n- It exports.\n")
    workspace.record_json("accept", "--work", "MERGED", "--artifact", "intent,plan")
    with serve_webhook(workspace):
        workspace.record_json("start", "--work", "MERGED")
        findings = workspace.record_json("findings", "list")["findings"]
        fingerprint = next(finding["fingerprint"] for finding in findings if finding["severity"] == "P2")
        arguments = ("--fingerprint", fingerprint, "--action", "accept", "--note", "agreed")
        workspace.record_value("findings adjudicate", workspace.read_json("findings", "adjudicate", *arguments))
        workspace.record_json("revise", "Rename the column")
        for step, attempt in (("build", 1), ("verify", 1), ("fix", 1), ("fix", 2), ("fix", 3), ("review", 3)):
            record_worker_contract(workspace, step, attempt)
        workspace.record_json("inbox")
        workspace.record_json("watch", "--once")
        workspace.record_json("approve", "--transition", "enter-wait-merge")
    workspace.record_json("overview")
    workspace.run_git("merge", "--quiet", "run/RUN-MERGED-01")

    create_work(workspace, "ENDED", workflow="quick", stopAt=["build"], workers={"verifier": "true"})
    workspace.record_json("start", "--work", "ENDED", exit_status=3)
    workspace.record_json("step", "show")
    workspace.write_file(".buildbeat/worktrees/RUN-ENDED-01/src/manual.txt", "manual\n")
    workspace.record_json("step", "submit", "--host", "editor", "--model", "model", "--session", "chat-1")
    workspace.record_json("start", "--work", "ENDED", exit_status=3)
    workspace.record_json("reject", "--reason", "not needed")
    workspace.record_json("review", "run/RUN-ENDED-01", "--work", "ENDED")
    workspace.record_json("stop", "--reason", "not needed")
    workspace.record_json("close", "--work", "ENDED", "--cancelled", "--result", "not needed")
    workspace.record_json("events", "--run", "RUN-MERGED-01")
    record_work_files(workspace)


def record_history_queries(workspace):
    record_run_queries(workspace, "RUN-MERGED-01")
    record_repository_queries(workspace)
    workspace.record_json("findings", "list", "--work", "MERGED")
    workspace.record_json("compare", "RUN-ENDED-01", "RUN-ENDED-02")


def is_worker_blocked(workspace, run_id):
    if not (workspace.root / ".buildbeat/runtime/runs" / run_id / "events.jsonl").exists():
        return False
    return "blocked" in workspace.run_script(workspace.command, "logs", "--run", run_id).stdout.splitlines()


def interrupt_run(workspace, work_id, signal_number):
    """Start a Run whose worker blocks, record the running state, and send `signal_number` to the runner."""
    run_id = f"RUN-{work_id}-01"
    with workspace.spawn_command("start", "--work", work_id) as runner:
        try:
            wait_until(lambda: runner.poll() is not None or is_worker_blocked(workspace, run_id), interval_seconds=0.3)
            assert runner.returncode is None, f"{run_id} exited with {runner.returncode}"
            workspace.record_json("status", "--run", run_id)
            workspace.record_json("inbox")
        finally:
            descendants = psutil.Process(runner.pid).children(recursive=True)
            runner.send_signal(signal_number)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return runner.returncode


def run_open_runs_scenario(workspace):
    """Leave one open Run in each state that a user can upgrade in. The settings are the defaults."""
    create_repository(workspace, setup=SETUP, workers={"verifier": CHECK})
    create_work(workspace, "FINAL")
    workspace.run_command("start", "--work", "FINAL")
    create_work(workspace, "SETUP", setup=[IS_READY, SETUP])
    workspace.run_command("start", "--work", "SETUP", exit_status=3)
    # The check has failed once, and the fixer stops with an infrastructure failure.
    workers = {"builder": "echo draft >> src/app.txt", "fixer": f"{IS_READY} || exit 75; {BUILD}"}
    create_work(workspace, "FIXER", workers=workers)
    workspace.run_command("start", "--work", "FIXER", exit_status=3)
    create_work(workspace, "APPROVED", stopAt=["review"])
    workspace.run_command("start", "--work", "APPROVED", exit_status=3)
    workspace.run_command("approve", "--work", "APPROVED")
    workspace.write_file("delivery/work/POLICY/plan.md", "# Build the app\n")
    workspace.run_command("start", "--work", "POLICY", exit_status=3)
    builder = f"{IS_READY} || echo partial > src/partial.txt; {BLOCK_UNTIL_READY}; {BUILD}"
    create_work(workspace, "INTERRUPTED", workers={"builder": builder})
    assert interrupt_run(workspace, "INTERRUPTED", signal.SIGINT) == 128 + signal.SIGINT
    create_work(workspace, "KILLED", workers={"verifier": f"{BLOCK_UNTIL_READY}\n{CHECK}"})
    interrupt_run(workspace, "KILLED", signal.SIGKILL)


def record_open_runs_queries(workspace):
    for work_id in ("FINAL", "SETUP", "FIXER", "APPROVED", "POLICY", "INTERRUPTED", "KILLED"):
        workspace.record_json("status", "--work", work_id)
    record_repository_queries(workspace)


BACKLOG = """\
## Epic: Search
| ID | Description | Status |
|---|---|---|
| FIX-1 | Rejected three times, then merged | Todo |
| US-1 | Put on hold by the user, then merged | Todo |
| US-2 | Rejected | Todo |
| US-3 | Stopped | Todo |
| US-4 | Rejected after an infrastructure failure `needs:gpu` | Todo |
| US-5 | Has a dependency `depends-on:US-2` | Todo |
| US-6 | Not for the loop `manual-only` | Todo |
| US-7 | Removed | Cut |
"""


def run_loop_scenario(workspace):
    """Write each record whose stored text decides a result. `test_stored_text.py` has the expected results."""

    def run_card(card_id):
        workspace.run_command("loop", "go", "--cards", card_id, "--max-cycles", "1")

    builder = 'echo built > "src/$(basename "$PWD")"'
    agents = {
        "stable": {"run": builder, "capacity": 2},
        "limited": {"run": "exit 75", "capabilities": ["gpu"], "probe": "false"},
    }
    pool = {"agents": agents, "roles": {"builder": ["stable", "limited"]}}
    workspace.write_file(".buildbeat/agents.yaml", pool | {"profiles": [{"work": "*", "profile": "quick"}]})
    workspace.write_file("delivery/backlog.md", BACKLOG)
    create_repository(workspace, sandbox="off", workers={"verifier": "true"})
    for _ in range(3):
        run_card("FIX-1")
        workspace.run_command("reject")
    run_card("US-1")
    workspace.run_command("approve")
    workspace.run_command("backlog", "hold", "US-1", "--reason", "waits for the design")
    workspace.run_command("backlog", "hold", "US-2")
    workspace.run_command("backlog", "release", "US-2")
    workspace.run_command("loop", "pause", "--reason", "too many worktrees")
    workspace.run_command("loop", "resume")
    for card_id, command_name in (("US-2", "reject"), ("US-3", "stop"), ("US-4", "reject")):
        run_card(card_id)
        workspace.run_command(command_name)
    settings = json.loads((workspace.root / PROJECT_FILE).read_text())
    workspace.write_file(PROJECT_FILE, settings | {"loop": {"maxWorktrees": 1}})
    workspace.run_command("loop", "go", exit_status=3)
    for run_id in ("RUN-FIX-1-03", "RUN-US-1-01"):
        workspace.run_git("merge", "--quiet", "--no-edit", f"run/{run_id}")


def record_loop_queries(workspace):
    for arguments in (("backlog", "list"), ("loop", "status"), ("metrics",), ("next",)):
        workspace.record_json(*arguments)
    workspace.record_json("status", "--run", "RUN-US-4-01")
    workspace.record_json("agents", "route", "--tag", "needs:missing", exit_status=3)
    workspace.record_json("audit", exit_status=1)  # FIX-1 is merged without an approval


def run_delivery_scenario(workspace):
    """Open two pull requests on a local remote with a fake `gh`, and merge the first."""
    create_repository(workspace, sandbox="off", workflow="quick", delivery={"repository": "acme/app"})
    workspace.run_git("init", "--quiet", "--bare", "--template=", "--initial-branch=main", "../origin.git")
    workspace.run_git("remote", "add", "origin", str(workspace.directory / "origin.git"))
    workspace.run_git("push", "--quiet", "--set-upstream", "origin", "main")
    state_path = workspace.directory / "pull_requests.json"
    fake_gh = shlex.join([sys.executable, "-S", str(SCRIPT_DIRECTORY / "fake_gh.py"), str(state_path)])
    workspace.write_file("../bin/gh", f'#!/bin/sh\nexec {fake_gh} "$@"\n').chmod(0o755)
    pull_requests = []
    for number, work_id in enumerate(("MERGED", "OPEN"), start=1):
        create_work(workspace, work_id, workers={"builder": f"echo built > src/{work_id}", "verifier": "true"})
        commit = workspace.read_json("start", "--work", work_id)["candidate"]["commit"]
        pull_request = {
            **{"number": number, "url": f"https://github.com/acme/app/pull/{number}", "state": "OPEN"},
            **{"headRefName": f"buildbeat/{work_id}", "headRefOid": commit, "baseRefName": "main"},
            **{"isDraft": False, "isCrossRepository": False, "headRepositoryOwner": {"login": "acme"}},
            **{"mergeable": "MERGEABLE", "mergeStateStatus": "CLEAN", "reviewDecision": None},
            **{"mergeCommit": None, "mergedBy": None, "exists": False, "id": f"PR_{number}"},
        }
        state_path.write_text(json.dumps([*pull_requests, pull_request]))
        workspace.record_json("deliver", "--work", work_id)
        pull_requests = json.loads(state_path.read_text())
    commit = pull_requests[0]["headRefOid"]
    workspace.run_git("-C", "../origin.git", "update-ref", "refs/heads/main", commit)
    pull_requests[0] |= {"state": "MERGED", "mergeCommit": {"oid": commit}, "mergedBy": {"login": "maintainer"}}
    pull_requests[1] |= {"isDraft": True}
    state_path.write_text(json.dumps(pull_requests))
    workspace.record_json("reconcile")
    record_work_files(workspace)


def record_delivery_queries(workspace):
    workspace.record_json("reconcile", "--offline")
    workspace.record_json("status", "--work", "OPEN")
    record_repository_queries(workspace)


def run_observe_scenario(workspace):
    """Create a draft in each state."""
    probes = [
        {"id": name, "run": 'echo "$BUILDBEAT_INPUT"; exit 1', "schedule": "5m", "diagnose": {"run": "echo cause"}}
        for name in ("fix_now", "schedule", "dismiss", "open")
    ]
    probes += [{"id": "recovered", "run": "test -e recovered"}, {"id": "unverified", "run": "exit 75"}]
    workspace.write_file(".buildbeat/observe.yaml", {"providers": probes})
    create_repository(workspace)
    workspace.record_json("observe", "run", exit_status=3)
    log_path = min((workspace.root / ".buildbeat/runtime/observe/logs/open").iterdir(), key=lambda path: len(path.name))
    probe_input = next(line for line in log_path.read_text().splitlines() if line.startswith("{"))
    workspace.record_value("probe input", json.loads(probe_input))
    for draft in workspace.read_json("observe", "status")["drafts"]:
        action = draft["header"]["provider"]
        if action in ("fix_now", "schedule", "dismiss"):
            arguments = ("--intent", draft["file"], "--action", action, "--note", "reviewed")
            workspace.record_value(f"observe triage {action}", workspace.read_json("observe", "triage", *arguments))
    workspace.write_file("recovered", "")
    workspace.record_json("observe", "run", exit_status=3)
    workspace.record_json("observe", "cron")
    record_json_lines(workspace, workspace.root / ".buildbeat/runtime/observe/events.jsonl")


def record_observe_queries(workspace):
    for arguments in (("observe", "status"), ("replay", "--observe"), ("inbox",), ("overview",), ("audit",)):
        workspace.record_json(*arguments)


def run_api_scenario(workspace):
    create_repository(workspace, sandbox="off", workflow="quick", stopAt=["build"])
    workspace.write_file("delivery/work/API/plan.md", "# Build the app\n")
    workspace.record_value("api", json.loads(workspace.run_script(SCRIPT_DIRECTORY / "call_api.py").stdout))


def run_maintenance_scenario(workspace):
    """Errors, diagnostics, reports, repairs and detached Runs."""
    create_repository(workspace, sandbox="off", workflow="quick", workers={"fixer": "exit 7"})
    workspace.run_command("--version")
    workspace.run_command("no-such-command", exit_status=2)
    workspace.record_json("status", "--no-such-option", exit_status=2)
    workspace.record_json("approve", exit_status=1)
    workspace.record_json("doctor")
    workspace.run_command("preflight", "--step", "fix", exit_status=7)

    create_work(workspace, "DETACHED")
    workspace.record_json("start", "--work", "DETACHED", "--detach")
    watch_lines = workspace.run_command("watch", "--run", "RUN-DETACHED-01", "--json").splitlines()
    workspace.record_value("watch", json.loads(watch_lines[-1]))
    workspace.record_json("report", "--run", "RUN-DETACHED-01", "--output", "../report.html")
    workspace.record_json("report", "--output", "../reports")
    workspace.record_json("resume", "--adopt", "HEAD", "--wait")

    with (workspace.root / ".buildbeat/runtime/runs/RUN-DETACHED-01/events.jsonl").open("a") as ledger:
        ledger.write("invalid\n")
    workspace.record_json("overview")
    workspace.record_json("audit", exit_status=1)
    workspace.record_json("repair", "--run", "RUN-DETACHED-01")

    workspace.write_file(".buildbeat/observe.yaml", {"providers": [{"id": "site", "run": "true"}]})
    workspace.record_json("observe", "run")
    with (workspace.root / ".buildbeat/runtime/observe/events.jsonl").open("a") as ledger:
        ledger.write("invalid\n")
    workspace.record_json("repair", "--observe")

    workspace.write_file(PROJECT_FILE, "unknownKey: 1\n")
    workspace.record_json("start", "--work", "DETACHED", exit_status=2)


def run_interruption_scenario(workspace):
    """Interrupt a Run, resume it into an infrastructure failure, and approve the retry."""
    create_repository(workspace, sandbox="off", workers={"builder": f"{BLOCK_UNTIL_READY}; exit 75"})
    create_work(workspace, "INTERRUPTED")
    assert interrupt_run(workspace, "INTERRUPTED", signal.SIGINT) == 128 + signal.SIGINT
    workspace.record_json("status")
    (workspace.home / "ready").touch()
    workspace.record_json("resume", exit_status=3)
    workspace.record_json("approve")


def run_backlog_scenario(workspace):
    """Call each command of the backlog, the loop and the pool once."""
    workspace.write_file(".buildbeat/agents.yaml", {"agents": {"limited": "exit 75"}, "roles": {"builder": "limited"}})
    workspace.write_file("delivery/backlog.md", BACKLOG)
    create_repository(workspace, sandbox="off")
    workspace.record_json("backlog", "add", "Added by the command", "--id", "US-8", "--depends-on", "US-5")
    workspace.record_json("backlog", "hold", "US-1", "--reason", "waits for the design")
    workspace.record_json("next")
    workspace.record_json("agents", "route", "--work", "FIX-1")
    workspace.record_json("loop", "go", "--max-cycles", "1")
    workspace.record_json("agents", "list")
    workspace.record_json("backlog", "release", "US-1")
    workspace.record_json("loop", "pause", "--reason", "maintenance")
    workspace.record_json("loop", "go", exit_status=3)
    workspace.record_json("loop", "resume")
    record_json_lines(workspace, workspace.root / "delivery/loop.jsonl")


def run_concurrent_scenario(workspace):
    """Watch two concurrent Runs of a detached loop."""
    builder = f"echo blocked; for _ in $(seq 600); do {IS_READY} && break; sleep 0.2; done; {BUILD}"
    workspace.write_file("delivery/backlog.md", "| ID | Status |\n|---|---|\n| US-1 | Todo |\n| US-2 | Todo |\n")
    create_repository(workspace, sandbox="off", workflow="quick", workers={"builder": builder})
    workspace.record_json("loop", "go", "--jobs", "2", "--detach")
    try:
        for run_id in ("RUN-US-1-01", "RUN-US-2-01"):
            wait_until(partial(is_worker_blocked, workspace, run_id), interval_seconds=0.3)
        workspace.record_json("watch", "--once")
        workspace.record_json("loop", "status")
        with workspace.spawn_command("watch", "--json", "--interval", "0.1") as watcher:
            lines = [watcher.stdout.readline()]
            (workspace.home / "ready").touch()
            lines += watcher.stdout
    finally:
        (workspace.home / "ready").touch()
        wait_until(lambda: not workspace.read_json("loop", "status")["running"], interval_seconds=0.2)
    # The order of the Runs, and the other events that the watcher sees, depend on timing.
    events = [json.loads(line) for line in lines]
    workspace.record_value("watch first event", events[0]["news"])
    workspace.record_value("watch final events", [event for event in events if "stopped" in event])


#: For each archive: the scenario that writes the repository, and the queries that read it.
ARCHIVED_SCENARIOS = {
    "history": (run_history_scenario, record_history_queries),
    "open_runs": (run_open_runs_scenario, record_open_runs_queries),
    "loop": (run_loop_scenario, record_loop_queries),
    "delivery": (run_delivery_scenario, record_delivery_queries),
    "observe": (run_observe_scenario, record_observe_queries),
}
#: The scenarios whose output the tests compare. The two that only write an archive are omitted, to save time.
SCENARIOS = {
    "history": run_history_scenario,
    "delivery": run_delivery_scenario,
    "observe": run_observe_scenario,
    "interruption": run_interruption_scenario,
    "backlog": run_backlog_scenario,
    "concurrent": run_concurrent_scenario,
    "api": run_api_scenario,
    "maintenance": run_maintenance_scenario,
}

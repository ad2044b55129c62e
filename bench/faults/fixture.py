"""A repository that can be restored quickly, a simulated user who runs the printed commands, and the invariants."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from buildbeat.cli.main import main
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.run_ledger import read_ledger
from tests.support.project import Project, make_reviewer

#: Workers start this in the background, so that a process that outlives its step can be found.
ORPHAN_COMMAND = f"sleep 600.{os.getpid()}"
WORKERS = {
    "builder": f"{ORPHAN_COMMAND} & echo built > src/app.txt; git commit -qam Build; echo more > src/more.txt",
    "verifier": "grep -q fixed src/app.txt",
    "fixer": "echo fixed > src/app.txt",
    "reviewer": f"{ORPHAN_COMMAND} & {make_reviewer('P3 A name could be clearer')}",
}
TIMEOUT_SECONDS = 120


class CommandResult(NamedTuple):
    status: int
    output: str


class RecordSnapshot(NamedTuple):
    """The complete lines of each record file, and the commits on any ref."""

    lines: dict[Path, bytes]
    commits: set[str]


class Command:
    """`buildbeat` in a forked process, so that no time and no kill is spent on imports."""

    def __init__(self, directory: Path, args: list[str], prepare: Callable[[], object] | None = None) -> None:
        self.args, self._output = args, tempfile.TemporaryFile()  # noqa: SIM115
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self._run_main(directory, prepare)
            except SystemExit as exit_request:
                os._exit(int(exit_request.code or 0))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(70)

    def _run_main(self, directory: Path, prepare: Callable[[], object] | None) -> None:
        os.chdir(directory)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(self._output.fileno(), 1)
        os.dup2(1, 2)
        sys.argv = ["buildbeat", *self.args]
        signal.alarm(TIMEOUT_SECONDS)
        if prepare:
            prepare()
        sys.stdout = sys.stdout and os.fdopen(1, "w", encoding="utf-8")
        sys.stderr = os.fdopen(2, "w", 1, encoding="utf-8")
        main()

    def wait(self) -> CommandResult:
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        with self._output as file:
            file.seek(0)
            output = file.read().decode(errors="replace")
        assert status != -signal.SIGALRM, f"{self.args} hung:\n{output}"
        assert "Traceback" not in output and status != 70, f"{self.args} crashed:\n{output}"
        return CommandResult(status, output)


class FaultFixture(Project):
    """Every Run here has a fix round, a commit by a worker and a commit by the runner."""

    def __init__(self, directory: Path, sandbox: str = "off") -> None:
        self.home, self.sandbox, self.transcript = directory / "stage", sandbox, list[str]()
        super().__init__(self.home / "my project")
        shutil.rmtree(self.root / ".git/hooks", ignore_errors=True)

    def write_config(self, workers: dict[str, str] | None = None, **settings: object) -> None:
        super().write_config(WORKERS | (workers or {}), sandbox=self.sandbox, **settings)

    def save(self) -> None:
        shutil.copytree(self.home, self.home.with_name("saved"), symlinks=True)

    def restore(self) -> None:
        self.transcript.clear()
        while self.home.exists():  # a Git whose parent was killed may still be writing
            shutil.rmtree(self.home, ignore_errors=True)
        shutil.copytree(self.home.with_name("saved"), self.home, symlinks=True)

    def run_line(self, line: str, prepare: Callable[[], object] | None = None) -> CommandResult:
        program, *args = shlex.split(line)
        if program == "buildbeat":
            result = Command(self.root, args, prepare).wait()
        else:
            process = subprocess.run(line, shell=True, cwd=self.root, capture_output=True, text=True, check=False)
            result = CommandResult(process.returncode, process.stdout + process.stderr)
        self.transcript.append(f"$ {line}\n{result.output}[{result.status}]")
        return result

    def require_status(self, line: str, status: int = 0) -> str:
        result = self.run_line(line)
        assert result.status == status, f"{line} exited with {result.status}"
        return result.output

    def follow_hints(self, output: str, *, should_approve: bool = False) -> int:
        """Run the first printed command that changes state, until the final decision. Return the number run."""
        for hint_count in range(7):
            prefixes = ("rm ", "buildbeat resume", "buildbeat approve", "buildbeat repair", "buildbeat start")
            line = next((line for line in self.list_hints(output) if line.startswith(prefixes)), None)
            if line is None or ("--candidate" in line and not should_approve):
                return hint_count
            output = self.run_line(line).output
            if not line.startswith("buildbeat"):
                output = self.run_line("buildbeat status").output
        raise AssertionError("the printed commands make no progress")

    def capture_records(self) -> RecordSnapshot:
        files = [*(self.root / "delivery").rglob("*.jsonl"), *Repo(self.root).runtime.rglob("events.jsonl")]
        lines = {path.relative_to(self.root): path.read_bytes().rpartition(b"\n")[0] for path in files}
        return RecordSnapshot(lines, set(self.run_git("rev-list", "--glob=refs/*").split()))

    def check_invariants(self, *snapshots: RecordSnapshot) -> None:
        """Assert that nothing was lost, that the Work's files match the ledgers, and that no worker is running."""
        current = self.capture_records()
        for snapshot in snapshots:
            assert snapshot.commits <= current.commits, "a commit is lost"
            for path, lines in snapshot.lines.items():
                assert current.lines.get(path, b"").startswith(lines), f"{path} lost a line"
        for path in Repo(self.root).runs.glob("*/events.jsonl"):
            self._check_records(path.parent.name)
        assert not kill_orphans(), "a worker survived"

    def _check_records(self, run: str) -> None:
        repo = Repo(self.root)
        state = read_ledger(repo, run, locked=True).require_valid_state()
        path = repo.get_work_directory(state.work) / "decisions.jsonl"
        rows = map(json.loads, path.read_text().splitlines() if path.exists() else ())
        decision_refs = [event["decisionRef"] for event in self.list_events("DECISION_RECORDED", run)]
        assert [row["decisionRef"] for row in rows if row.get("run") == run] == decision_refs, "decisions.jsonl differs"
        if state.terminal:
            assert state.compacted, f"{run} ended without its run-record"
            record = json.loads(repo.get_run_record_path(state.work, run).read_text())
            assert record["terminal"]["status"] == state.status, "the run-record differs"
            assert [row["decisionRef"] for row in record["decisions"]] == decision_refs, (
                "the run-record lacks a decision"
            )

    def check_candidate(self, run: str) -> None:
        """Assert that the candidate contains all of the work, and that the check and the review passed on it."""
        request = self.get_request(run)
        commit = request["subject"]["candidate"]
        assert request["kind"] == "final-decision", f"{run} stopped for {request['kind']}"
        assert self.run_git("show", f"{commit}:src/app.txt", f"{commit}:src/more.txt").split() == ["fixed", "more"]
        evidence = self.list_events("EVIDENCE_RECORDED", run)
        passed = [
            Path(item["evidenceRef"]).name
            for item in evidence
            if (item["subject"], item["status"]) == (commit, "passed")
        ]
        assert {"verify", "review"} <= {name.partition("-")[0] for name in passed}, (
            "the candidate lacks passing evidence"
        )


def kill_orphans() -> int:
    orphans = [item for item in psutil.process_iter(["cmdline"]) if item.info["cmdline"] == ORPHAN_COMMAND.split()]
    for orphan in orphans:
        with suppress(psutil.Error):
            orphan.kill()
    return len(orphans)

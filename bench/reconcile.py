"""Offline `reconcile` of 250 Works in a repository of 20,000 commits: `python -m bench.reconcile`."""

import json
import os
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

from buildbeat.kernel import delivery_events
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.delivery_ledger import DeliveryLedger
from tests.support.project import RUN, WORK, Project

#: The Works take these outcomes in rotation.
OUTCOMES = ("merge", "squash", "rebase", "pull-request", "never")
READ_COMMANDS = ("reconcile", "overview", "backlog list", "next", "audit", "metrics", "inbox", "status")


class ImportStream:
    """Input for `git fast-import`."""

    def __init__(self, start: str) -> None:
        self.parts: list[str] = []
        self.main = start

    def add_commit(self, branch: str, parent: str, files: dict[str, str], merge: str | None = None) -> str:
        mark = f":{len(self.parts) + 1}"
        committer = f"committer bench <bench@example.invalid> {1_700_000_000 + len(self.parts)} +0000"
        head = f"commit refs/heads/{branch}\nmark {mark}\n{committer}"
        changes = "".join(f"M 644 inline {path}\ndata {len(text)}\n{text}\n" for path, text in files.items())
        parents = f"from {parent}\n" + (f"merge {merge}\n" if merge else "")
        self.parts.append(f"{head}\ndata 6\nChange\n{parents}{changes}\n")
        return mark

    def add_main_commit(self, files: dict[str, str], merge: str | None = None) -> str:
        self.main = self.add_commit("main", self.main, files, merge)
        return self.main


def build_repository(directory: Path, works: int, commits: int) -> Project:
    """Each Work has two commits and a copy of one real Run's record."""
    project, rng = Project(directory / "repo"), random.Random(1)
    project.start_run()
    project.run_cli("approve")
    template = {name: (project.root / f"delivery/work/{WORK}/{name}").read_text() for name in _list_work_files(RUN)}
    old = project.run_git("rev-parse", "main", f"run/{RUN}").split()
    stream, marks = ImportStream(old[0]), []
    stream.add_main_commit({f"lib/{n % 40}/{n}.txt": f"{n}\n" for n in range(2000)})
    for number in range(works):
        base, parts = stream.main, [{f"src/{number}/{name}.txt": f"{name} of {number}\n" * 40} for name in "ab"]
        branch = f"run/RUN-US-{number}-01"
        candidate = stream.add_commit(branch, stream.add_commit(branch, base, parts[0]), parts[1])
        for _ in range(commits // works):
            n = rng.randrange(2000)
            stream.add_main_commit({f"lib/{n % 40}/{n}.txt": f"{rng.random()}\n"})
        outcome = OUTCOMES[number % len(OUTCOMES)]
        for files in {"rebase": parts, "never": []}.get(outcome, [parts[0] | parts[1]]):
            stream.add_main_commit(files, candidate if outcome == "merge" else None)
        marks.append((base, candidate, stream.main))
    import_command = ["git", "fast-import", "--quiet", f"--export-marks={directory / 'marks'}"]
    subprocess.run(import_command, cwd=project.root, input="".join(stream.parts), text=True, check=True)
    ids = dict(line.split() for line in (directory / "marks").read_text().splitlines())
    project.run_git("reset", "-q", "--hard")
    shutil.rmtree(project.root / ".buildbeat/runtime")
    shutil.rmtree(project.root / "delivery")
    for number, work_marks in enumerate(marks):
        _write_work(project, number, template, old, [ids[mark] for mark in work_marks])
    rows = "".join(
        f"| US-{n} | Part {n} | {'Todo' if OUTCOMES[n % 5] == 'never' else 'Done'} |\n" for n in range(works)
    )
    project.write_file("delivery/backlog.md", f"| ID | Description | Status |\n|---|---|---|\n{rows}")
    return project


def _list_work_files(run: str) -> tuple[str, ...]:
    return "plan.md", "decisions.jsonl", f"runs/{run}/run-record.json"


def _write_work(project: Project, number: int, template: dict[str, str], old: list[str], new: list[str]) -> None:
    work, run, (base, candidate, merged) = f"US-{number}", f"RUN-US-{number}-01", new
    for name, text in zip(_list_work_files(run), template.values(), strict=True):
        for before, after in ((old[0], base), (old[1], candidate), (RUN, run), (WORK, work)):
            text = text.replace(before, after)
        project.write_file(f"delivery/work/{work}/{name}", text)
    if OUTCOMES[number % len(OUTCOMES)] == "pull-request":
        request = delivery_events.PublishRequest(
            run, candidate, base, "main", "main", "origin", f"buildbeat/{work}", "example.invalid/a/b"
        )
        pull_request = delivery_events.PullRequestState("MERGED", candidate, "main", merge_commit=merged, exact=True)
        ledger = DeliveryLedger(Repo(project.root), work)
        for event in (
            request,
            delivery_events.Published(request, number, "url"),
            delivery_events.MergeRequested(),
            pull_request,
            delivery_events.DeliveryConcluded(),
        ):
            ledger.append_event(run, event)


def _measure_reconcile(project: Project, expected: Counter[str]) -> float:
    start_time = time.perf_counter()
    rows = project.run_json("reconcile")
    seconds = time.perf_counter() - start_time
    assert Counter(row["state"] for row in rows) == expected
    return seconds


def list_network_calls(project: Project, directory: Path) -> list[str]:
    """Return the read commands that use a socket, `gh` or a Git remote while a pull request is open."""
    request = delivery_events.PublishRequest(
        "RUN-US-4-01", "0" * 40, "0" * 40, "main", "main", "origin", "x", "example.invalid/a/b"
    )
    DeliveryLedger(Repo(project.root), "US-4").append_event(request.run, delivery_events.Published(request, 4, "url"))
    log, hook_directory = directory / "calls", directory / "watch"
    hook_directory.mkdir()
    log.touch()
    (hook_directory / "sitecustomize.py").write_text(f"""
import sys
def hook(event, args):
    online = event == "subprocess.Popen" and {{"gh", "fetch", "push", "pull", "ls-remote"}} & set(map(str, args[1]))
    if online or event in ("socket.connect", "socket.getaddrinfo"):
        open({str(log)!r}, "a").write(sys.argv[1] + "\\n")
        raise FileNotFoundError
sys.addaudithook(hook)
""")
    for line in READ_COMMANDS:
        project.run_cli(*line.split(), *["--offline"] * (line == "reconcile"), env={"PYTHONPATH": str(hook_directory)})
    calls = log.read_text().split()
    project.run_cli("reconcile", env={"PYTHONPATH": str(hook_directory)})
    assert log.read_text().split() == [*calls, "reconcile"], "the audit hook missed a network call"
    return calls


def run_benchmark(directory: Path, works: int = 250, commits: int = 20_000) -> dict[str, object]:
    """Return medians in seconds, process start included."""
    project, works_per_outcome = build_repository(directory, works, commits), works // len(OUTCOMES)
    expected = Counter(
        {
            "delivered-externally": 3 * works_per_outcome,
            "delivered": works_per_outcome,
            "awaiting-merge": works_per_outcome,
        }
    )
    first, moved = [], []
    for _ in range(3):
        shutil.rmtree(project.root / ".buildbeat/runtime", ignore_errors=True)
        first.append(_measure_reconcile(project, expected))
    again = [_measure_reconcile(project, expected) for _ in range(7)]
    for number in range(7):
        project.write_file("news.txt", str(number))
        project.commit_paths("news.txt")
        moved.append(_measure_reconcile(project, expected))
    times = {"first": first, "again": again, "after a new commit": moved}
    return {
        "works": works,
        "commits": int(project.run_git("rev-list", "--count", "main")),
        **{name: round(statistics.median(seconds), 3) for name, seconds in times.items()},
        "network calls by read commands": len(list_network_calls(project, directory)),
    }


def main() -> None:
    for role in ("AUTHOR", "COMMITTER"):
        os.environ |= {f"GIT_{role}_NAME": "bench", f"GIT_{role}_EMAIL": "bench@example.invalid"}
    with tempfile.TemporaryDirectory() as directory:
        print("reconcile", json.dumps(run_benchmark(Path(directory))), flush=True)


if __name__ == "__main__":
    main()

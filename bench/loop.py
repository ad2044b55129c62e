"""Benchmarks the loop: `python -m bench.loop [reading] [growth] [jobs] [soak]`. Every worker is a script."""

import json
import os
import random
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from buildbeat.store.layout import Repo
from buildbeat.store.ledger.run_ledger import read_ledger
from buildbeat.store.runs.history import list_runs
from tests.support.project import Project, make_reviewer

BACKLOG = "delivery/backlog.md"

#: Holds its card's lock while it runs, which detects a second worker of the same card, even after a kill.
_WORKER = """
import fcntl, json, os, random, re, sys, time
directory, seed, worker_input = sys.argv[1], sys.argv[2], json.loads(os.environ["BUILDBEAT_INPUT"])
card = worker_input["workId"]
def record(name, what): open(f"{directory}/{name}", "a").write(f"{what}\\n")
lock = open(f"{directory}/{card}.lock", "w")
try: fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
except OSError: record("violations", f"{card} ran twice at once")
for other in set(re.findall(r"US-\\d+", open(f"delivery/work/{card}/plan.md").read())) - {card}:
    if not os.path.exists(f"src/{other}"): record("violations", f"{card} started without {other}")
rng = random.Random(f"{seed} {worker_input['runId']} {worker_input['step']} {worker_input['attempt']}")
outcome = rng.choices(["good", "bad", "nothing", "hang", "quota"], [66, 12, 8, 6, 8])[0]
record("outcomes", outcome)
time.sleep(600 if outcome == "hang" else rng.random() / 2)
if outcome in ("good", "bad"): open(f"src/{card}", "w").write(outcome)
sys.exit(75 * (outcome == "quota"))
"""


def format_backlog(rows: list[str], status: str = "📋 Todo") -> str:
    return "| ID | Description | Status |\n|---|---|---|\n" + "".join(f"| {row} | {status} |\n" for row in rows)


def generate_rows(count: int, rng: random.Random) -> list[str]:
    def format_dependencies(number: int) -> str:
        earlier = rng.sample(range(number), min(number, rng.choice([0, 0, 1, 2])))
        return f" `depends-on:{','.join(f'US-{item}' for item in earlier)}`" if earlier else ""

    return [f"US-{number} | Build part {number} of the product{format_dependencies(number)}" for number in range(count)]


def measure_reading(directory: Path, cards: int = 5000) -> dict[str, float]:
    """Return the median of seven runs of each command in seconds, process start included."""
    project = Project(directory / "reading")
    project.write_file(BACKLOG, format_backlog(generate_rows(cards, random.Random(1))))
    commands = ("backlog list", "backlog list --json", "next", "next --json")
    return {
        line: round(statistics.median(_measure_command(project, *line.split()) for _ in range(7)), 3)
        for line in commands
    }


def measure_growth(directory: Path, sizes: tuple[int, ...] = (1, 250, 2000)) -> dict[str, float]:
    """Return the seconds of `next` by number of delivered cards. The run-records are copies of a real one."""
    project, figures = Project(directory / "growth"), {}
    project.write_file(BACKLOG, format_backlog(["US-0 | Build part 0"]))
    project.run_cli("loop", "go")
    project.run_cli("approve")
    project.run_git("merge", "-q", "run/RUN-US-0-01")
    record = Repo(project.root).get_run_record_path("US-0", "RUN-US-0-01").read_text()
    for size in sizes:
        for name in (f"US-{number}" for number in range(1, size)):
            project.write_file(f"delivery/work/{name}/runs/RUN-{name}-01/run-record.json", record.replace("US-0", name))
        project.write_file(
            BACKLOG, format_backlog([f"US-{number} | Build part {number}" for number in range(size + 1)])
        )
        assert project.run_json("next")["picks"][0]["id"] == f"US-{size}"
        figures[str(size)] = round(statistics.median(_measure_command(project, "next") for _ in range(7)), 3)
    return figures


def measure_jobs(directory: Path, cards: int = 32, job_count: int = 8, sleep: float = 3) -> dict[str, float]:
    """The builder, verifier and reviewer each sleep. The ideal duration is the sleep alone."""
    project, sleep_command = Project(directory / "jobs"), f"sleep {sleep}; "
    project.write_config(
        {
            "builder": sleep_command + "echo $$ > src/app.txt",
            "verifier": sleep_command + ":",
            "reviewer": sleep_command + make_reviewer(),
        }
    )
    project.write_file(BACKLOG, format_backlog([f"US-{number} | Build part {number}" for number in range(cards)]))
    seconds, ideal = _measure_command(project, "loop", "go", "--jobs", str(job_count)), cards / job_count * 3 * sleep
    assert [run.waiting[1] for run in list_runs(Repo(project.root))] == ["final-decision"] * cards
    return {"seconds": round(seconds, 1), "ideal": ideal, "ratio": round(seconds / ideal, 3)}


def run_soak(directory: Path, cards: int = 50, job_count: int = 8, seed: int = 1, kills: int = 40) -> dict[str, int]:
    """Kill the loop at random times, make the user's decisions in between, and assert the invariants."""
    project, rng, state_directory = Project(directory / "soak"), random.Random(seed), directory / "marks"
    state_directory.mkdir()
    (state_directory / "worker.py").write_text(_WORKER)
    worker = shlex.join([sys.executable, "-IS", str(state_directory / "worker.py"), str(state_directory), str(seed)])
    agents = {"suspendMs": 300, "agents": dict.fromkeys("ab", worker)}
    roles = {role: {"select": "least-recent"} for role in ("builder", "fixer")}
    project.write_file(".buildbeat/agents.yaml", json.dumps(agents | {"roles": roles}))
    project.write_config(
        {"builder": None, "fixer": None, "verifier": "! grep -rq bad src"}, loop={"stepTimeoutMs": 4000}
    )
    rows, repo, summary = generate_rows(cards, rng), Repo(project.root), Counter[str]()
    backlog = project.write_file(BACKLOG, format_backlog(rows))
    while backlog.read_text() != format_backlog(rows, "✅ Done"):
        summary["loop runs"] += 1
        assert summary["loop runs"] < kills + 5 * cards, f"the loop does not finish:\n{project.run_cli('next')}"
        loop = project.spawn_cli("loop", "go", "--jobs", str(job_count))
        try:
            output = loop.communicate(timeout=rng.uniform(0.4, 2.5) if summary["kills"] < kills else 600)[0]
        except subprocess.TimeoutExpired:
            loop.kill()
            output = loop.communicate()[0]
            summary["kills"] += 1
        assert loop.returncode in (0, 3, -9) and "Traceback" not in output and " is skipped: " not in output, output
        assert len(project.run_json("backlog", "list")) == cards
        _resolve_stops(project, repo)
    runs = list_runs(repo)
    states = [read_ledger(repo, run.id, locked=True).require_valid_state() for run in runs]
    assert not (state_directory / "violations").exists(), (state_directory / "violations").read_text()
    assert not [run.id for run in runs if run.is_open]
    assert Counter(run.work for run in runs if run.status == "SUCCEEDED") == {f"US-{n}": 1 for n in range(cards)}
    assert not [
        item for item in psutil.process_iter(["cmdline"]) if str(state_directory) in (item.info["cmdline"] or ())
    ]
    assert all(repo.get_run_record_path(run.work, run.id).is_file() for run in runs)
    project.run_git("fsck", "--no-dangling")
    interrupted_count = sum(
        bool(item.result and item.result.interrupted) for state in states for item in state.attempts
    )
    return {
        **summary,
        "runs": len(runs),
        "interrupted steps": interrupted_count,
        **Counter((state_directory / "outcomes").read_text().split()),
    }


def _resolve_stops(project: Project, repo: Repo) -> None:
    """Merge passed Runs, retry infrastructure failures, reject the rest, and reset every circuit breaker."""
    for run in list_runs(repo):
        kind = run.waiting[1] if run.waiting else None
        if kind == "final-decision":
            project.run_cli("approve", "--run", run.id)
            project.run_git("merge", "-q", "--no-edit", f"run/{run.id}")
        elif kind == "infra" and read_ledger(repo, run.id).require_valid_state().attempts[-1].result.exit_code != 75:
            project.run_cli("approve", "--run", run.id)
        elif kind and kind != "infra":
            project.run_cli("reject", "--run", run.id)
    for card in project.run_json("backlog", "list"):
        if card["status"] == "hold":
            project.run_cli("backlog", "release", card["id"])
    if project.run_json("loop", "status")["state"] == "PAUSED":
        project.run_cli("gc", "--apply", "--force")
        project.run_cli("loop", "resume")


def _measure_command(project: Project, *args: str) -> float:
    start_time = time.perf_counter()
    project.run_cli(*args)
    return time.perf_counter() - start_time


def main() -> None:
    for role in ("AUTHOR", "COMMITTER"):
        os.environ |= {f"GIT_{role}_NAME": "bench", f"GIT_{role}_EMAIL": "bench@example.invalid"}
    parts = {"reading": measure_reading, "growth": measure_growth, "jobs": measure_jobs, "soak": run_soak}
    for name in [name for name in sys.argv[1:] if name in parts] or parts:
        with tempfile.TemporaryDirectory() as directory:
            print(name, json.dumps(parts[name](Path(directory))), flush=True)


if __name__ == "__main__":
    main()

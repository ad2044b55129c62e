"""Generates repositories with a history: `python -m bench.history RUNS WORKS` creates one and prints its path.

Every Run is a copy of one real Run with a fix round, under new names, times and commits. A Work's earlier Runs were
rejected. Its last Run was approved, and merged in four of five Works; the newest few are still waiting.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec

from bench.measure import BUILDBEAT, NPM_TOOL, ROOT, measure_command, prepare_environment
from buildbeat.common.record import compute_digest, compute_json_digest
from buildbeat.store.ledger.chain import GENESIS, format_timestamp

CACHE = Path(tempfile.gettempdir(), "buildbeat-bench")
TEMPLATE_WORK, NEW_RUN = "US-MODEL", "RUN-US-NEW-01"
ROLES = ("builder", "verifier", "reviewer", "fixer")

#: The workers commit, because the npm tool does not commit for them.
WORKER = """case $1 in
builder) [ -z "$2" ] || yes 'a line of output, about as long as a test runner would print it' | head -c "$2"
  echo draft > src/app.txt && git commit -qm Build src/app.txt ;;
fixer) echo complete > src/app.txt && git commit -qm Fix src/app.txt ;;
verifier) grep . src/app.txt ;;
reviewer) grep -q complete src/app.txt || found='{"severity":"P1","summary":"Only a draft"}'
  echo '{"status":"succeeded","findings":['"$found"']}' > "$BUILDBEAT_OUTPUT" ;;
esac
"""


class Run(NamedTuple):
    work: str
    id: str
    outcome: str  # reject, approve, merge or wait


class History(NamedTuple):
    root: Path
    runs: list[Run]

    def count_runs(self, *outcomes: str) -> int:
        return sum(run.outcome in outcomes for run in self.runs)


class RunTemplate(NamedTuple):
    """A recorded Run: the Work's files before it, the text that it appended, and the ids that copies replace."""

    before: dict[str, str]
    added: dict[str, str]
    objects: list[str]
    hours: list[str]


def load_history(runs: int, works: int, files: int = 0) -> History:
    """Return a cached history, generated again when this file changes. `files` adds that many tracked files."""
    history = History(CACHE / f"{runs}-runs-{works}-works-{files}-files", _plan_runs(runs, works))
    stamp, version = history.root / ".git/generated", compute_digest(Path(__file__).read_bytes())
    if not stamp.exists() or stamp.read_text() != version:
        shutil.rmtree(history.root, ignore_errors=True)
        _generate_history(history, files)
        stamp.write_text(version)
    _remove_new_work(history.root)
    _verify_history(history)
    print(f"using {history.root}", file=sys.stderr)
    return history


@contextmanager
def create_work(root: Path, settings: str = "", output_bytes: int = 0) -> Iterator[str]:
    """Yield the config path of an accepted Work. The Work and its Run are removed afterwards."""
    _remove_new_work(root)
    try:
        yield _add_work(root, "US-NEW", settings, output_bytes)
    finally:
        _remove_new_work(root)


def run_git(root: Path, *args: str, stdin: str = "") -> str:
    return subprocess.check_output(["git", *args], cwd=root, input=stdin, text=True)


def _remove_new_work(root: Path) -> None:
    for directory in (f".buildbeat/worktrees/{NEW_RUN}", f".buildbeat/runtime/runs/{NEW_RUN}", "delivery/work/US-NEW"):
        shutil.rmtree(root / directory, ignore_errors=True)
    run_git(root, "worktree", "prune")
    run_git(root, "update-ref", "-d", f"refs/heads/run/{NEW_RUN}")


def _plan_runs(runs: int, works: int) -> list[Run]:
    runs_per_work, waiting_count = runs // works, min(10, max(1, works // 5))
    last = ["wait" if n >= works - waiting_count else "merge" if (n + 1) % 5 else "approve" for n in range(works)]
    outcomes = [
        (n, k, last[n] if k == runs_per_work else "reject") for n in range(works) for k in range(1, runs_per_work + 1)
    ]
    return [Run(f"US-{n}", f"RUN-US-{n}-{k:02}", outcome) for n, k, outcome in outcomes]


def _append_files(root: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        with (root / name).open("a") as file:
            file.write(text)


def _initialize_repository(root: Path) -> None:
    project = json.dumps({"workers": {role: f"sh worker.sh {role}" for role in ROLES}})
    _append_files(root, {"src/app.txt": "", "worker.sh": WORKER, ".buildbeat/project.yaml": project})
    run_git(root, "init", "-qb", "main")
    run_git(root, "add", ".")
    run_git(root, "commit", "-qm", "Begin")


def _add_work(root: Path, work: str, settings: str = "", output_bytes: int = 0) -> str:
    """Write the config in the subset of YAML that the npm tool reads, and return its path."""
    config = f"repo: ../../..\nwork: {work}\nrun: RUN-{work}\nworkflow: workflow.yaml\n{settings}workers:\n"
    for role in ROLES:
        args = ["worker.sh", role, *[f'"{output_bytes}"'] * (role == "builder" and output_bytes > 0)]
        config += f"  {role}:\n    command: sh\n    args:\n" + "".join(f"      - {arg}\n" for arg in args)
    workflow = (ROOT / "presets/workflows/software-delivery.yaml").read_text()
    files = {"intent.md": "# Why\n", "plan.md": "# How\n", "workflow.yaml": workflow, "run-config.yaml": config}
    _append_files(root / "delivery/work" / work, files)
    measure_command(root, BUILDBEAT, "accept", "--work", work, expected_output="accepted")
    return f"delivery/work/{work}/run-config.yaml"


def _record_template(root: Path, outcome: str) -> RunTemplate:
    def read_files() -> dict[str, str]:
        paths = [*root.glob("delivery/**/*"), *root.glob(".buildbeat/runtime/runs/**/*")]
        return {str(p.relative_to(root)): p.read_text() for p in paths if p.is_file() and p.parent.name != "bin"}

    _initialize_repository(root)
    config = _add_work(root, TEMPLATE_WORK)
    before = read_files()
    measure_command(
        root,
        BUILDBEAT,
        "start",
        "--config",
        config,
        "--attempt",
        "new",
        expected_output=r"fix #1 passed[\s\S]*merge decision",
    )
    if outcome != "wait":
        measure_command(root, BUILDBEAT, outcome, expected_output="has ended")
    added = {name: text.removeprefix(before.get(name, "")) for name, text in read_files().items()}
    commits = run_git(root, "rev-list", "--reverse", f"run/RUN-{TEMPLATE_WORK}-01").split()
    hours = sorted(set(re.findall(r"\d{4}-\d\d-\d\dT\d\d", "".join(added.values()))))
    return RunTemplate(
        before, {name: text for name, text in added.items() if text}, _list_commits_and_trees(root, commits), hours
    )


def _list_commits_and_trees(root: Path, commits: list[str]) -> list[str]:
    names = "".join(f"{commit}\n{commit}^{{tree}}\n" for commit in commits)
    return run_git(root, "cat-file", "--batch-check=%(objectname)", stdin=names).split()


def _generate_history(history: History, files: int) -> None:
    root, start_time = history.root, time.time() - 3600 * (len(history.runs) + 2)
    with tempfile.TemporaryDirectory() as scratch:
        outcomes = {run.outcome.replace("merge", "approve") for run in history.runs}
        templates = {outcome: _record_template(Path(scratch, outcome), outcome) for outcome in outcomes}
    _initialize_repository(root)
    objects, cards = _list_commits_and_trees(root, _import_commits(history, files, start_time)), ""
    for n, run in enumerate(history.runs):
        template = templates[run.outcome.replace("merge", "approve")]
        names = {f"RUN-{TEMPLATE_WORK}-01": run.id, TEMPLATE_WORK: run.work}
        names |= zip(template.objects, objects[6 * n : 6 * n + 6], strict=True)
        names |= {hour: format_timestamp(start_time + 3600 * (n + k))[:13] for k, hour in enumerate(template.hours)}
        if run.id.endswith("-01"):
            _append_files(root, _replace_names(template.before, names))
        _append_files(root, _recompute_digests(_replace_names(template.added, names)))
        if run.outcome == "wait":
            run_git(root, "worktree", "add", "-q", f".buildbeat/worktrees/{run.id}", f"run/{run.id}")
        if run.outcome != "reject":
            cards += f"| {run.work} | Build a part | {'✅ Done' if run.outcome == 'merge' else '📋 Todo'} |\n"
    backlog = f"| ID | Description | Status |\n|---|---|---|\n{cards}| US-NEXT | Build more | 📋 Todo |\n"
    _append_files(root, {"delivery/backlog.md": backlog})
    _append_files(root / ".buildbeat", {"runtime/.gitignore": "*\n", "worktrees/.gitignore": "*\n"})
    run_git(root, "reset", "-q", "--hard")
    run_git(root, "add", ".")
    run_git(root, "-c", "gc.auto=0", "commit", "-qm", "Keep the records")
    run_git(root, "gc", "-q")


def _import_commits(history: History, files: int, start_time: float) -> list[str]:
    """Return each Run's base, build and fix commits."""
    stream: list[str] = []

    def add_commit(branch: str, parent: str, timestamp: float, changes: dict[str, str], merge: str = "") -> str:
        head = f"commit refs/heads/{branch}\nmark :{len(stream) + 1}\n"
        head += f"committer bench <bench@example.invalid> {timestamp:.0f} +0000\ndata 6\nChange\nfrom {parent}\n{merge}"
        stream.append(head + "".join(f"M 644 inline {p}\ndata {len(text)}\n{text}\n" for p, text in changes.items()))
        return f":{len(stream)}"

    main = add_commit(
        "main", "refs/heads/main^0", start_time, {f"lib/{n // 100}/{n}.txt": f"{n}\n" for n in range(files)}
    )
    marks = []
    for n, run in enumerate(history.runs):
        path, timestamp = f"src/{n // 200}/{run.work}.txt", start_time + 3600 * n
        build = add_commit(f"run/{run.id}", main, timestamp, {path: f"draft of {run.id}\n"})
        fix = add_commit(f"run/{run.id}", build, timestamp + 1, fixed := {path: f"complete {run.id}\n"})
        marks += [main, build, fix]
        if run.outcome == "merge":
            main = add_commit("main", main, timestamp + 2, fixed, f"merge {fix}\n")
    run_git(history.root, "fast-import", "--quiet", "--export-marks=.git/marks", stdin="\n".join(stream))
    ids = dict(line.split() for line in (history.root / ".git/marks").read_text().splitlines())
    return [ids[mark] for mark in marks]


def _replace_names(files: dict[str, str], names: dict[str, str]) -> dict[str, str]:
    def replace_names(text: str) -> str:
        for old, new in names.items():
            text = text.replace(old, new)
        return text

    return {replace_names(name): replace_names(text) for name, text in files.items()}


def _recompute_digests(files: dict[str, str]) -> dict[str, str]:
    """Recompute the hash chain, the run-record's `lastDigest` and the run-record digest in RUN_COMPACTED."""
    ledger, lines, last = next(name for name in files if name.endswith("events.jsonl")), [], GENESIS
    for event in map(msgspec.json.decode, files[ledger].splitlines()):
        if event["type"] == "RUN_COMPACTED":
            name = event["data"]["runRecordRef"]
            files[name] = files[name].replace(event["prev"], last)
            event["data"]["runRecordDigest"] = compute_json_digest(msgspec.json.decode(files[name]))
        del event["digest"]
        event["prev"] = last
        event["digest"] = last = compute_json_digest(event)
        lines.append(msgspec.json.encode(event).decode() + "\n")
    return files | {ledger: "".join(lines)}


def _verify_history(history: History) -> None:
    for run in {run.outcome: run for run in history.runs}.values():
        for tool in (BUILDBEAT, NPM_TOOL):
            measure_command(history.root, tool, "replay", "--repo", ".", "--run", run.id, expected_output="chain OK")
    measure_command(
        history.root,
        BUILDBEAT,
        "inbox",
        expected_output={"is ready for your merge decision": history.count_runs("wait")},
    )


if __name__ == "__main__":
    prepare_environment()
    print(load_history(*map(int, sys.argv[1:] or (1000, 250))).root)

"""Runs one prepared change as a build, through the installed command and under its default settings."""

import json
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from bench.measure import BUILDBEAT

_WORK = "WORK-1"
_REVIEWER = """echo '{"status": "succeeded", "findings": []}' > "$BUILDBEAT_OUTPUT\""""


class BuildResult(NamedTuple):
    #: False if the Run stopped before the merge decision, for example on a failing check.
    is_verified: bool
    flags: list[str]
    extra_run_count: int
    stop_reasons: list[str]


def run_git(repository: Path, *arguments: str) -> str:
    return subprocess.check_output(["git", "-C", repository, *arguments], text=True).strip()


@contextmanager
def create_repository() -> Iterator[Path]:
    """Yield an empty repository. Its verification checkouts are removed with it."""
    with tempfile.TemporaryDirectory(prefix="buildbeat-bench-") as directory:
        os.environ["BUILDBEAT_CHECKOUTS"] = f"{directory}/checkouts"
        repository = Path(directory, "repository")
        repository.mkdir()
        run_git(repository, "init", "-q", "-b", "main")
        yield repository


def run_build(repository: Path, commit: str, test: str, setup: Sequence[str] = (), work: str = _WORK) -> BuildResult:
    """Start a Run on HEAD whose builder writes the files of `commit`. It has no fixer, and its reviewer accepts."""
    builder = f"git diff --binary HEAD {shlex.quote(commit)} | git apply --index --whitespace=nowarn"
    config = {"setup": list(setup), "workers": {"builder": builder, "verifier": test, "reviewer": _REVIEWER}}
    for name, text in ((".buildbeat/project.yaml", json.dumps(config)), (f"delivery/work/{work}/plan.md", "# Build\n")):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(text)
    subprocess.run([BUILDBEAT, "accept", "--work", work], cwd=repository, stdout=subprocess.DEVNULL, check=True)
    process = subprocess.run(
        [BUILDBEAT, "start", "--work", work, "--json"], cwd=repository, capture_output=True, text=True, check=False
    )
    run = json.loads(process.stdout or "{}")
    if "request" not in run:
        raise SystemExit(f"buildbeat start exited with {process.returncode}: {process.stdout}{process.stderr}")
    logs = list(repository.glob(f".buildbeat/runtime/runs/{run['run']}/logs/*.base-tests*.log"))
    flags = (run.get("candidate") or {}).get("flags", [])
    return BuildResult(process.returncode == 0, flags, len(logs), run["request"]["reasons"])

"""Measures every command that writes, in the order of one Work's lifecycle, and then restores the repository."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from bench.history import NEW_RUN, create_work, run_git
from bench.measure import BUILDBEAT, Measurement, measure_command
from buildbeat.observe.config import OBSERVE_FILE
from tests.support.fake_github import FakeGitHub

TIMEOUT_SECONDS = 90
WORK, RUN = "--work US-NEW", f"--run {NEW_RUN}"
VERDICT = '{"status": "succeeded", "findings": [{"severity": "P2", "summary": "A name could be clearer"}]}'
PROBE = "providers:\n  - {id: site, run: exit 1}\n"

#: Called just before a command is timed.
BeforeCommand = Callable[[], object]


def measure_write_commands(root: Path, before_command: BeforeCommand) -> Iterator[tuple[str, Measurement]]:
    def measure_step(
        name: str, args: str, expected_output: str, expected_status: int = 0, directory: Path = root
    ) -> tuple[str, Measurement]:
        before_command()
        return name, measure_command(
            directory,
            BUILDBEAT,
            *shlex.split(f"{name} {args}"),
            expected_output=expected_output,
            expected_status=expected_status,
            timeout=TIMEOUT_SECONDS,
        )

    with _restore_repository(root), create_work(root, "stopAt: [review]\n"), tempfile.TemporaryDirectory() as scratch:
        worktree, verdict = root / ".buildbeat/worktrees" / NEW_RUN, Path(scratch, "verdict.json")
        verdict.write_text(VERDICT)
        yield measure_step("accept", f"{WORK} --artifact intent", "accepted")
        yield measure_step("preflight", f"{WORK} --step verify", "verifier: exited with status 1", expected_status=1)
        measure_command(
            root,
            BUILDBEAT,
            "start",
            *WORK.split(),
            "--attempt",
            "new",
            expected_output="stop before review",
            expected_status=3,
        )
        yield measure_step("step show", RUN, "review")
        yield measure_step("step submit", f"{RUN} --verdict {verdict}", "merge decision")
        yield measure_step(
            "findings adjudicate", f"{WORK} --fingerprint {_read_first_fingerprint(root)} --action dismiss", "dismiss"
        )
        yield measure_step("revise", f"{RUN} 'make it complete'", "stop before review", expected_status=3)
        measure_command(root, BUILDBEAT, "approve", *RUN.split(), expected_output="resume")
        yield measure_step("resume", RUN, "merge decision")
        with _use_fake_github(root, Path(scratch, "hub")):
            yield measure_step("deliver", RUN, "/pull/1")
            yield measure_step("reconcile", WORK, "#1")
        (worktree / "src/app.txt").write_text("complete, and edited\n")
        yield measure_step("tcr", "'An edit'", "commit", directory=worktree)
        with (root / ".buildbeat/runtime/runs" / NEW_RUN / "events.jsonl").open("a") as ledger:
            ledger.write("{torn")
        yield measure_step("repair", RUN, r"keeps \d+ valid events")
        yield measure_step("reject", RUN, "CANCELLED")
        yield measure_step("review", f"run/{NEW_RUN} {WORK}", "stop before review", expected_status=3)
        yield measure_step("stop", WORK, "CANCELLED")
        yield measure_step("close", f"{WORK} --cancelled --result 'Given up'", "US-NEW")
        yield measure_step("backlog add", "'One more' --id US-MORE", "US-MORE")
        yield measure_step("backlog hold", "US-MORE", "US-MORE")
        yield measure_step("backlog release", "US-MORE", "US-MORE")
        yield measure_step("loop pause", "", "PAUSED")
        yield measure_step("loop resume", "", "ACTIVE")
        yield measure_step("loop go", "--cards US-MORE", "RUN-US-MORE-01 is ready for your merge decision")
        (root / OBSERVE_FILE).write_text(PROBE)
        yield measure_step("observe run", "", "INTENT-", expected_status=3)
        draft = next((root / "delivery/observe/intents").iterdir())
        yield measure_step("observe triage", f"--intent {draft} --action fix_now", "Work")
        yield measure_step("observe cron", "", "observe run --due")
        (root / ".buildbeat/project.yaml").unlink()
        yield measure_step("init", "--yes --agent true --test true", "project.yaml")
        yield measure_step("gc --apply", "", "removed")


def _read_first_fingerprint(root: Path) -> str:
    return (root / "delivery/work/US-NEW/review-findings.jsonl").read_text().partition('"fingerprint":"')[2][:8]


@contextmanager
def _use_fake_github(root: Path, directory: Path) -> Iterator[None]:
    hub = FakeGitHub(directory).add_as_origin(SimpleNamespace(run_git=partial(run_git, root)))
    with patch.dict(os.environ, PATH=hub.install_gh()):
        yield
    run_git(root, "remote", "remove", "origin")


@contextmanager
def _restore_repository(root: Path) -> Iterator[None]:
    """Restore `root` on exit. All refs of a generated repository are packed."""
    directories = (".buildbeat/worktrees", ".buildbeat/runtime", ".buildbeat/runtime/runs")
    run_git(root, "pack-refs", "--all")
    existing_paths = {path for directory in directories for path in (root / directory).iterdir()} | {
        root / ".buildbeat/runtime/index"
    }
    saved = {path: path.read_bytes() for path in (root / ".git/packed-refs", root / ".git/config")}
    try:
        yield
    finally:
        for path in {path for directory in directories for path in (root / directory).iterdir()} - existing_paths:
            shutil.rmtree(path)
        run_git(root, "worktree", "prune")
        run_git(root, "pack-refs", "--all")
        for path, data in saved.items():
            path.write_bytes(data)
        run_git(root, "checkout", "-q", ".")
        run_git(root, "clean", "-fdq")

"""A crash can truncate a ledger after any event."""

import shutil
import subprocess

import anyio
import pytest

from buildbeat.common.files import append_lines
from buildbeat.config.run import load_config
from buildbeat.runner.start import resume_run, start_run
from buildbeat.store.layout import Repo
from buildbeat.store.ledger import writer
from buildbeat.store.ledger.run_ledger import read_ledger
from tests.support.project import RUN, WORK, make_reviewer

pytestmark = pytest.mark.slow

STEPS = ["build", "verify", "fix", "verify", "review", "fix", "verify", "review"]
SHARD_COUNT = 4


def copy_directory(source, target):
    subprocess.run(["cp", "-a", source, target], check=True)


@pytest.mark.parametrize("shard", range(SHARD_COUNT))
def test_resume_after_crash_at_any_event_reaches_same_decision(project, tmp_path, monkeypatch, shard):
    fixer = """case $BUILDBEAT_INPUT in *'"failure"'*) touch src/fixed;; *'"findings"'*) touch src/polished;; esac"""
    reviewer = f"if [ -f src/polished ]; then {make_reviewer()}; else {make_reviewer('P1 it is rough')}; fi"
    project.write_config({"verifier": "test -f src/fixed", "fixer": fixer, "reviewer": reviewer})
    snapshots = []

    def append_and_snapshot(path, data):
        for line in data.splitlines(keepends=True):
            append_lines(path, line)
            snapshots.append(tmp_path / f"cut-{len(snapshots)}")
            if (len(snapshots) - 1) % SHARD_COUNT == shard:
                copy_directory(project.root, snapshots[-1])

    backend = "trio" if shard % 2 else "asyncio"
    with monkeypatch.context() as patch:
        patch.setattr(writer, "append_lines", append_and_snapshot)
        expected_state = anyio.run(start_run, load_config(project.root, None, {"work": WORK}), backend=backend)
    assert [attempt.step for attempt in expected_state.attempts] == STEPS
    assert len(snapshots) == expected_state.seq

    for snapshot in snapshots[shard::SHARD_COUNT]:
        shutil.rmtree(project.root)
        copy_directory(snapshot, project.root)
        crashed_state = read_ledger(Repo(project.root), RUN).require_valid_state()
        finished_attempts = [attempt for attempt in crashed_state.attempts if attempt.result]
        state = anyio.run(resume_run, Repo(project.root), RUN, backend=backend)
        assert state.request.transition == expected_state.request.transition, snapshot
        assert state.request.reasons == expected_state.request.reasons, snapshot
        assert state.tree == expected_state.tree, snapshot
        assert [attempt.step for attempt in state.attempts if attempt.is_completed] == STEPS, snapshot
        assert list(state.attempts[: len(finished_attempts)]) == finished_attempts, snapshot

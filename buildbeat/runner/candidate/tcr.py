"""Test, then commit or revert: the command that a worker runs, and the journal that the runner reads afterwards."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from anyio.to_thread import run_sync
from msgspec import Struct

from buildbeat.common.errors import BadInput, Refused
from buildbeat.config.commit import CommitSettings
from buildbeat.config.model import RunConfig
from buildbeat.execution.environment import MARKER_VARIABLE
from buildbeat.execution.local.process import run_command
from buildbeat.execution.python_redirect import build_python_redirect
from buildbeat.git.command import run_git
from buildbeat.git.repository import find_root, is_ancestor, resolve_commit
from buildbeat.git.worktree.private_common import use_private_directory
from buildbeat.git.worktree.worktree import Worktree
from buildbeat.kernel.run.state import RunState
from buildbeat.runner.attempt.context import AttemptContext
from buildbeat.runner.attempt.launch import (
    COMMAND_NOT_RUNNABLE_CODES,
    build_placeholders,
    build_process_command,
    build_worker_command,
)
from buildbeat.runner.attempt.results import Failure
from buildbeat.runner.candidate.commit import build_commit_arguments, build_commit_environment
from buildbeat.runner.run_config import load_declared_config
from buildbeat.store.layout import Repo, get_run_branch
from buildbeat.store.ledger.run_ledger import read_ledger
from buildbeat.store.output.live import LiveFiles


class TcrResult(Struct, frozen=True):
    is_green: bool
    #: The new commit, or on red the commit that holds the reverted edit.
    commit: str


class CycleCounts(Struct, frozen=True):
    commit_count: int
    revert_count: int


async def run_tcr_cycle(directory: Path, message: str) -> TcrResult:
    """Run the verifier, then commit or revert. Its output goes to stdout. Raise Refused if it cannot run."""
    if not message.strip():
        raise BadInput("the commit message is empty")
    repo = Repo(find_root(directory))
    directory = directory.resolve()
    if repo.worktrees not in directory.parents:
        raise Refused("tcr reverts files, so it works only inside a Run's worktree")
    run_id = directory.relative_to(repo.worktrees).parts[0]
    worktree = Worktree(repo.root, repo.get_worktree_path(run_id), get_run_branch(run_id))
    if worktree.list_merge_heads() or worktree.is_rebasing():
        raise Refused("a merge or rebase is in progress, which a revert would partly undo; finish it with Git first")
    status = await run_sync(worktree.read_status)
    if not status.is_dirty:
        raise Refused("nothing has changed since the last commit")
    edit_commit = await run_sync(worktree.create_snapshot_commit, f"tcr: {message}", status)
    state = read_ledger(repo, run_id).require_valid_state()
    config = load_declared_config(repo, state, None)
    is_green = await _run_verifier(state, config, worktree)
    result = await run_sync(_commit_or_revert, worktree, edit_commit, message, config.commit, is_green)
    with _get_journal_path(worktree).open("a") as journal:
        journal.write(f"{'green' if is_green else 'red'} {result.commit}\n")
    return result


def collect_cycles(context: AttemptContext, head: str) -> CycleCounts:
    """Count the attempt's cycles, and create a ref for each reverted edit, which a sandboxed worker cannot do."""
    worktree = context.worktree
    journal_path = _get_journal_path(worktree)
    lines = journal_path.read_text(errors="replace").splitlines() if journal_path.exists() else []
    commit_count = revert_count = 0
    for line in lines:
        outcome, _, commit = line.partition(" ")
        if not commit.isalnum() or resolve_commit(worktree.path, commit) != commit:
            continue
        if outcome == "red":
            revert_count += 1
            worktree.create_backup_ref("tcr", commit)
        elif is_ancestor(worktree.root, commit, head):
            commit_count += 1
    journal_path.unlink(missing_ok=True)
    return CycleCounts(commit_count, revert_count)


def check_required_commits(context: AttemptContext, cycles: CycleCounts) -> Failure | None:
    """Return a failure if the step must use `tcr`, and neither `cycles` nor an earlier attempt has a commit."""
    has_earlier_commits = any(attempt.result and attempt.result.commits for attempt in context.state.attempts)
    if cycles.commit_count or has_earlier_commits or not context.state.rules.needs_tcr(context.step):
        return None
    return Failure.from_violation("empty", "it made no commit through `buildbeat tcr`, which this Run requires")


def _get_journal_path(worktree: Worktree) -> Path:
    return worktree.git_dir / "tcr"


async def _run_verifier(state: RunState, config: RunConfig, worktree: Worktree) -> bool:
    """Return whether the verifier exits with 0 and its test report, if it has one, shows a pass."""
    step = next((step for step in state.rules.list_required_steps() if step.kind == "check"), None)
    worker = config.workers.get(step.worker or "") if step else None
    if step is None or worker is None or worker.agent:
        raise Refused(f"{state.id} has no verifier for tcr to run")
    worktree.remove_bytecode(worktree.read_status().paths)
    report_path = worktree.path / worker.report if worker.report else None
    if report_path:
        report_path.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        values = build_placeholders(config, step.id, step.worker or "", worktree.path)
        command = build_worker_command(worker, values, Path(scratch), readonly=True, denied=())
        env = build_python_redirect(worktree.root, worktree.path, command.env)
        files = LiveFiles(Path(scratch, "tcr"))
        exit_status = await run_command(
            build_process_command(command, worker, worktree.path, step=step, env=env), files
        )
        for path in filter(Path.exists, files.paths):
            with path.open("rb") as output:
                shutil.copyfileobj(output, sys.stdout.buffer)
    worktree.invalidate_status_cache()
    if exit_status.problem or exit_status.code in COMMAND_NOT_RUNNABLE_CODES:
        raise Refused(f"the verifier {exit_status.problem or 'could not be run'}; your edit is untouched")
    if exit_status.code != 0 or report_path is None:
        return exit_status.code == 0
    from buildbeat.execution.results.junit import read_report

    tests = read_report(report_path)
    return not tests.failed and tests.total > tests.skipped


def _commit_or_revert(
    worktree: Worktree, edit_commit: str, message: str, settings: CommitSettings, is_green: bool
) -> TcrResult:
    """Files that the verifier wrote are discarded in both cases."""
    worktree.run_git("read-tree", "--reset", "-u", edit_commit)
    worktree.run_git("clean", "-fdq")
    if is_green:
        with use_private_directory(worktree):
            run_git(worktree.path, *build_commit_arguments(message, settings), env=build_commit_environment(worktree))
        return TcrResult(True, worktree.run_git("rev-parse", "HEAD"))
    if not os.environ.get(MARKER_VARIABLE):
        worktree.create_backup_ref("tcr", edit_commit)
    worktree.run_git("read-tree", "--reset", "-u", "HEAD")
    return TcrResult(False, edit_commit)

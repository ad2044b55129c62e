"""The verify cache: a pass on the same tree, with the same command and environment, whose log is still intact."""

from pathlib import Path

from msgspec.structs import replace

from buildbeat.common.files import replace_file
from buildbeat.common.record import compute_digest, compute_json_digest
from buildbeat.kernel.events import EvidenceRecorded, Reuse
from buildbeat.runner.attempt.context import AttemptContext
from buildbeat.runner.attempt.launch import WorkerCommand
from buildbeat.runner.attempt.prompts import compute_envelope_digest
from buildbeat.runner.attempt.results import EvidenceResult, PhaseResults, WorkerOutput
from buildbeat.store.output.logs import compute_file_digest

#: These differ from one terminal to the next and say nothing about the candidate.
_IGNORED_VARIABLES = ("TERM", "TMPDIR", "SHLVL", "OLDPWD", "PWD", "_")
#: Raise this when checks become stricter, so that passes from before are not reused.
_KEY_VERSION = 2


def compute_cache_key(context: AttemptContext, command: WorkerCommand) -> str:
    config = context.resources.config
    step = context.step
    env = ascii(sorted((name, value) for name, value in command.env.items() if name not in _IGNORED_VARIABLES))
    tree = context.worktree.get_tree_id(context.state.head)
    envelope_digest = compute_envelope_digest(config, context.resources.prompts)
    return compute_json_digest(
        [_KEY_VERSION, tree, step.id, step.grade, context.worker.digest, env, config.setup, envelope_digest]
    )


def reuse_cached_pass(context: AttemptContext, key: str) -> PhaseResults | None:
    """Return a pass whose log refers to an earlier pass with the same `key`, or None if there is none."""
    repo = context.session.repo
    for run in reversed(context.session.history):
        cached_pass = run.passes.get(key)
        if cached_pass is None:
            continue
        source_path = repo.root / cached_pass.evidence_ref
        if not source_path.is_file() or compute_file_digest(source_path) != cached_pass.digest:
            continue
        note = f"Not run: {run.id} passed on the same tree, command and environment.\nSee {cached_pass.evidence_ref}\n"
        log_path = repo.get_log_path(context.state.id, context.step.id, context.number)
        replace_file(log_path, note.encode())
        log = context.create_evidence(log_path, compute_digest(note.encode()), "passed")
        origin = Reuse(run.id, cached_pass.evidence_ref, cached_pass.digest)
        log = replace(log, cache_key=key, reused=origin, tests=cached_pass.tests)
        test_evidence = _create_test_evidence(context, source_path) if cached_pass.tests else None
        output = WorkerOutput(exit_code=0, test_evidence=test_evidence)
        return PhaseResults(output=output, evidence=EvidenceResult(log=log))
    return None


def _create_test_evidence(context: AttemptContext, log_path: Path) -> EvidenceRecorded | None:
    report_path = log_path.parents[1] / "reports" / f"{log_path.stem}.xml"
    if not report_path.is_file():
        return None
    return replace(context.create_evidence(report_path, compute_file_digest(report_path), "passed", "test"), grade="L3")

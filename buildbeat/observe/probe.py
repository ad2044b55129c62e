"""Runs a probe or its diagnosis, and keeps a bounded number of their logs."""

import shlex
import shutil
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import msgspec
from anyio.to_thread import run_sync
from msgspec.structs import replace

from buildbeat.common.text import Redactor, strip_control_sequences
from buildbeat.execution.environment import build_worker_environment, extract_secrets
from buildbeat.execution.included_secrets import read_included_secrets
from buildbeat.execution.local.process import Command, ExitStatus, run_command
from buildbeat.execution.local.termination import terminate_orphan_processes
from buildbeat.git import main_checkout
from buildbeat.git.command import GitFailed
from buildbeat.kernel.events import EvidenceStatus
from buildbeat.observe.config import ObserveConfig, Probe, ProbeCommand
from buildbeat.observe.events import DIAGNOSIS, ProbeEvidence
from buildbeat.observe.ledger import get_live_directory, get_observe_directory, is_probe_running
from buildbeat.runner.attempt.launch import expand_placeholders
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.chain import get_current_timestamp
from buildbeat.store.output import logs
from buildbeat.store.output.live import LiveStep, clear_live, read_live, write_live

_SHELL_ERRORS = {126: "could not run a program (exit 126)", 127: "could not find a program (exit 127)"}
MAX_CHANGED_PATHS = 20


async def run_probe(config: ObserveConfig, probe: Probe, cycle: int) -> ProbeEvidence:
    return await _run_probe_command(config, probe, probe, cycle)


async def run_diagnosis(config: ObserveConfig, probe: Probe, probe_command: ProbeCommand, cycle: int) -> ProbeEvidence:
    """Run `probe_command` and list the files that changed. It needs the user's credentials, so it is not sandboxed."""
    initial_snapshot = await run_sync(_try_capture_snapshot, config.root)
    evidence = await _run_probe_command(config, probe, probe_command, cycle)
    final_snapshot = await run_sync(_try_capture_snapshot, config.root)
    changed_paths = []
    if initial_snapshot and final_snapshot:
        changed_paths = await run_sync(main_checkout.list_changed_since, config.root, initial_snapshot, final_snapshot)
    return replace(
        evidence, kind=DIAGNOSIS, changed=tuple(map(strip_control_sequences, changed_paths[:MAX_CHANGED_PATHS]))
    )


async def terminate_orphan_probes(repo: Repo) -> None:
    """Terminate the processes of killed cycles. The caller must keep other cycles from starting a probe."""
    for directory in get_live_directory(repo).glob("*"):
        if is_probe_running(repo, directory.name):
            continue
        if live := read_live(directory):
            await terminate_orphan_processes(live.get_files(directory))
        shutil.rmtree(directory, ignore_errors=True)


def prune_logs(repo: Repo, probe: str, keep_count: int, citing_text: str) -> None:
    """Delete the logs of `probe` except the newest `keep_count` and those that `citing_text` names.

    Each status is counted separately, so that passes never displace a failure.
    """
    logs_by_suffix: dict[str, list[Path]] = defaultdict(list)
    for log in sorted(_get_log_directory(repo, probe).glob("*")):
        logs_by_suffix[log.name.partition(".")[2]].append(log)
    for suffix, paths in logs_by_suffix.items():
        expired_logs = paths if suffix.endswith(".tmp") else paths[:-keep_count]
        for log in expired_logs:
            if log.name not in citing_text:
                log.unlink(missing_ok=True)


async def _run_probe_command(
    config: ObserveConfig, probe: Probe, probe_command: ProbeCommand, cycle: int
) -> ProbeEvidence:
    repo = Repo(config.root)
    is_diagnosis = probe_command is not probe
    step = "diagnose" if is_diagnosis else "provider"
    directory = get_live_directory(repo, probe.id)
    command = _build_command(repo, probe, probe_command, step, cycle)
    live = LiveStep(
        step,
        cycle,
        probe.id,
        probe_command.run or shlex.join(command.argv),
        get_current_timestamp(),
        redact=config.redact,
    )
    files = live.get_files(directory)
    secrets = (*extract_secrets(command.env), *await run_sync(read_included_secrets, repo))
    redactor = Redactor(config.redact, secrets)
    write_live(directory, live, secrets)
    try:
        exit_status = await run_command(command, files)
        status, failure_reason = _classify_exit(exit_status)
        start_time = live.started_at[:19].replace(":", "")
        suffix = DIAGNOSIS if is_diagnosis else status
        log = _get_log_directory(repo, probe.id) / f"{start_time}Z-{cycle:06}.{suffix}.log"
        digest = await run_sync(logs.seal_log, files, log, exit_status.build_log_header(live.command), redactor)
    finally:
        logs.discard_live_files(files)
        clear_live(directory)
    metadata = probe.metadata
    if failure_reason:
        failure_reason = strip_control_sequences(redactor.redact_text(failure_reason))
    return ProbeEvidence(
        repo.get_relative_path(log),
        metadata.kind,
        metadata.subject,
        digest,
        status,
        "L2",
        probe.id,
        cycle,
        failure_reason,
    )


def _build_command(repo: Repo, probe: Probe, probe_command: ProbeCommand, step: str, cycle: int) -> Command:
    worker = probe_command.create_worker(probe)
    name = f"{step}:{probe.id}"
    argv = expand_placeholders(worker, {"workspace": str(repo.root), "step": name, "worker": name, "prompt": ""})
    probe_input = {"provider": probe.id, "cycle": cycle}
    if probe_command is not probe:
        probe_input["band"] = "diagnose"
    env = build_worker_environment(worker.env, worker.inherit_env)
    env["BUILDBEAT_INPUT"] = msgspec.json.encode(probe_input).decode()
    return Command(argv, repo.root, env, worker.timeout_ms)


def _classify_exit(exit_status: ExitStatus) -> tuple[EvidenceStatus, str | None]:
    if problem := exit_status.problem or _SHELL_ERRORS.get(exit_status.code or 0):
        return "unverified", problem
    return ("failed", f"exited with {exit_status.code}") if exit_status.code else ("passed", None)


def _try_capture_snapshot(root: Path) -> main_checkout.CheckoutSnapshot | None:
    with suppress(GitFailed):  # probes need no repository
        return main_checkout.capture_snapshot(root)
    return None


def _get_log_directory(repo: Repo, probe: str) -> Path:
    return get_observe_directory(repo) / "logs" / probe

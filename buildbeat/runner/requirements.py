"""Checks the `requires:` entries of a config before a Run starts."""

import re
import tempfile
from pathlib import Path

from msgspec import Struct

from buildbeat.common.errors import Refused
from buildbeat.common.tasks import open_task_group
from buildbeat.common.text import Redactor, strip_control_sequences
from buildbeat.config.model import Requirement, RunConfig
from buildbeat.config.shell import make_argv_strict
from buildbeat.execution.environment import build_worker_environment
from buildbeat.execution.included_secrets import read_included_secrets
from buildbeat.execution.local.process import Command, run_command
from buildbeat.store.layout import Repo
from buildbeat.store.output.live import LiveFiles

_MAX_OUTPUT_BYTES = 1024 * 1024
_MAX_DETAIL_LENGTH = 300


class RequirementResult(Struct, frozen=True):
    name: str
    is_met: bool
    detail: str


async def enforce_requirements(config: RunConfig) -> None:
    """Raise Refused, listing every requirement of `config` that is not met."""
    unmet_results = [result for result in await probe_requirements(config) if not result.is_met]
    if unmet_results:
        details = "".join(f"\n  {result.name}: {result.detail}" for result in unmet_results)
        raise Refused(f"this machine does not meet `requires:`{details}")


async def probe_requirements(config: RunConfig) -> list[RequirementResult]:
    """Probe the requirements concurrently. Return redacted results in the order of `config.requires`."""
    results: dict[int, RequirementResult] = {}
    secrets = read_included_secrets(Repo(config.repo)) if config.requires else ()
    redact = Redactor(config.redact, secrets).redact_text

    async def collect_result(index: int, requirement: Requirement) -> None:
        is_met, detail = await probe_requirement(config.repo, requirement)
        name = requirement.name or requirement.command or requirement.probe or ""
        results[index] = RequirementResult(
            redact(name), is_met, strip_control_sequences(redact(detail))[-_MAX_DETAIL_LENGTH:]
        )

    async with open_task_group() as group:
        for index, requirement in enumerate(config.requires):
            group.start_soon(collect_result, index, requirement)
    return [results[index] for index in sorted(results)]


async def probe_requirement(directory: Path, requirement: Requirement) -> tuple[bool, str]:
    """Run `requirement` in `directory`. Return whether it is met, and its version or the cause of the failure."""
    argv: tuple[str, ...]
    if requirement.command:
        argv = (requirement.command, requirement.version_flag)
    else:
        argv = make_argv_strict(("bash", "-c", requirement.probe or ""))
    with tempfile.TemporaryDirectory() as temporary_directory:
        live = LiveFiles(Path(temporary_directory, "probe"))
        exit_status = await run_command(
            Command(argv, directory, build_worker_environment({}, inherit=True), requirement.timeout_ms), live
        )
        output = "\n".join(_read_head(path) for path in live.paths if path.exists()).strip()
    if exit_status.problem:
        return False, exit_status.problem
    if requirement.command and exit_status.code not in (126, 127):  # a version manager's shim exits with these
        return _check_version(output, requirement.min)
    last_line = output.rpartition("\n")[2]
    if exit_status.code:
        return False, f"exited with status {exit_status.code}" + (f": {last_line}" if last_line else "")
    if requirement.expect and not re.search(requirement.expect, output):
        return False, f"the output does not match {requirement.expect}: {last_line}"
    return True, "passed"


def _read_head(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(_MAX_OUTPUT_BYTES).decode(errors="replace")


def _check_version(output: str, minimum_version: str | None) -> tuple[bool, str]:
    version_match = re.search(r"\d+(\.\d+){1,2}", output)
    if not minimum_version:
        return True, version_match[0] if version_match else "present"
    if not version_match:
        return False, f"the output contains no version, and {minimum_version} or later is required"
    is_met = _parse_version(version_match[0]) >= _parse_version(minimum_version)
    return is_met, version_match[
        0
    ] if is_met else f"the version is {version_match[0]}, and {minimum_version} or later is required"


def _parse_version(version: str) -> list[int]:
    return [*map(int, re.findall(r"\d+", version)), 0, 0][:3]

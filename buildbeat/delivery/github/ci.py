"""Fetches the CI results of a commit. GitHub has check runs and commit statuses, and a project may use either."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct

from buildbeat.common.text import strip_control_sequences, truncate_line
from buildbeat.delivery.github.check_runs import CheckOutput, CheckRun, fetch_current_check_runs
from buildbeat.delivery.github.client import GitHub
from buildbeat.delivery.network import RemoteFailed
from buildbeat.kernel.delivery_events import Checks

#: Any other conclusion, such as `cancelled`, counts as pending: it is neither a pass nor something to fix.
_RESULTS_BY_CONCLUSION: dict[str | None, Literal["green", "red", "skipped"]] = {
    "success": "green",
    "neutral": "skipped",
    "skipped": "skipped",
    "failure": "red",
    "error": "red",
    "timed_out": "red",
    "startup_failure": "red",
}
_MAX_REPORTED_FAILURES = 5
_MAX_OUTPUT_LINES = 60


class _CommitStatus(Struct):
    context: str
    state: str
    updated_at: datetime
    description: str | None = None


class Check(Struct, frozen=True):
    name: str
    result: str
    completed_at: datetime | None
    output: str
    #: For GitHub Actions, the job whose log can be read.
    job_id: int | None = None


def fetch_checks(github: GitHub, commit: str) -> list[Check]:
    runs = fetch_current_check_runs(github, commit)
    statuses = github.fetch_pages(f"commits/{commit}/status", "statuses", _CommitStatus)
    return [*map(_convert_check_run, runs), *map(_convert_commit_status, statuses)]


def summarize_checks(checks: list[Check]) -> Checks:
    """Combine `checks`. The result is `green` only if at least one check ran and passed."""
    if failed_checks := [check for check in checks if check.result == "red"]:
        completion_times = [check.completed_at.astimezone(UTC) for check in failed_checks if check.completed_at]
        return Checks(
            "red", _list_check_names(failed_checks), min(completion_times).isoformat() if completion_times else None
        )
    if pending_checks := [check for check in checks if check.result == "pending"]:
        return Checks("pending", _list_check_names(pending_checks))
    return Checks("green" if any(check.result == "green" for check in checks) else "none")


def format_failures(github: GitHub, checks: list[Check]) -> str:
    """Return the output of the failed checks, as input for the fixer."""
    failed_checks = [check for check in checks if check.result == "red"]
    parts = []
    for check in failed_checks[:_MAX_REPORTED_FAILURES]:
        parts += [f"== {check.name}", _get_output_tail(check.output)]
        if check.job_id:
            parts.append(_fetch_log_excerpt(github, check.job_id))
    return "\n".join(part for part in parts if part)


def _convert_check_run(run: CheckRun) -> Check:
    output = run.output or CheckOutput()
    text = "\n".join(filter(None, (output.title, output.summary, output.text)))
    job_id = run.id if run.is_actions_job else None
    return Check(run.name, _RESULTS_BY_CONCLUSION.get(run.conclusion, "pending"), run.completed_at, text, job_id)


def _convert_commit_status(status: _CommitStatus) -> Check:
    result = _RESULTS_BY_CONCLUSION.get(status.state, "pending")
    return Check(status.context, result, status.updated_at, status.description or "")


def _list_check_names(checks: list[Check]) -> tuple[str, ...]:
    names = {truncate_line(" ".join(strip_control_sequences(check.name).split()), 100) for check in checks}
    return tuple(sorted(names))


def _fetch_log_excerpt(github: GitHub, job_id: int) -> str:
    """Return the job's log up to its last error, which omits the cleanup steps.

    Recent versions of gh print escape sequences only with a flag, which older versions reject.
    """
    for flags in (("--allow-escape-sequences",), ()):
        with suppress(RemoteFailed):
            log = re.sub(r"(?m)^\ufeff?\d{4}-\S+Z ", "", github.call_api(f"actions/jobs/{job_id}/logs", *flags))
            before, marker, after = log.rpartition("##[error]")
            return _get_output_tail(before + marker + after.partition("\n")[0] if marker else log)
    return "(its log could not be read)"


def _get_output_tail(text: str) -> str:
    lines = strip_control_sequences(text[-100_000:]).strip().split("\n")
    return "\n".join(truncate_line(line, 300) for line in lines[-_MAX_OUTPUT_LINES:])

"""Reports a failure that the sandbox caused as an infrastructure failure, which never goes to the fixer."""

import os
from pathlib import Path

from msgspec.structs import replace

from buildbeat.common.text import strip_control_sequences, truncate_line
from buildbeat.execution.local import sandbox
from buildbeat.runner.attempt.context import AttemptContext
from buildbeat.runner.attempt.launch import build_sandbox_policy
from buildbeat.runner.attempt.results import Failure
from buildbeat.store.output.live import LiveFiles

#: How much of the end of each output stream is searched, in bytes.
_SEARCH_SIZE = 256 * 1024


def explain_denied_write(context: AttemptContext, files: LiveFiles, failure: Failure) -> Failure | None:
    """Return `failure` as an infrastructure failure if `files` show a denied write that `writablePaths` can allow."""
    path = sandbox.find_denied_write(_read_final_lines(files), build_sandbox_policy(context))
    if path is None:
        return None
    remedy = "add that path or its directory to `writablePaths` in .buildbeat/project.yaml"
    if context.state.candidate and context.state.rules.get_fix_step():
        remedy += "; to have the fixer change the code instead, use `buildbeat revise`"
    cause = f"the sandbox denied a write to {context.sanitize_text(path)}"
    problem = f"{failure.problem}; {cause}. To allow it, {remedy}"
    return replace(failure, problem=problem, status="failed", is_infrastructure=True)


def _read_final_lines(files: LiveFiles) -> list[str]:
    lines: list[str] = []
    for path in filter(Path.exists, files.paths):
        with path.open("rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - _SEARCH_SIZE, 0))
            lines += map(truncate_line, strip_control_sequences(file.read().decode(errors="replace")).splitlines())
    return lines

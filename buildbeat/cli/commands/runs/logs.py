"""The `logs` command."""

import sys
from collections.abc import Iterable
from json import dumps
from typing import Annotated

from buildbeat.cli.options import ContextOption, JsonOption, RunOption, WorkOption
from buildbeat.cli.output import print_lines
from buildbeat.common.styled_text import make_dim
from buildbeat.queries.step_output import StepLog
from buildbeat.services.monitoring import get_step_log, read_step_log


def print_logs(
    *,
    context: ContextOption,
    run: RunOption = None,
    work: WorkOption = None,
    step: Annotated[str | None, "the step, or a part such as build.setup (default: the last)", "STEP"] = None,
    attempt: Annotated[int | None, "the attempt number (default: the last)", "N"] = None,
    json: JsonOption = False,
) -> None:
    """Print a step's complete output so far, without control sequences."""
    log = get_step_log(context, run, work=work, step=step, attempt=attempt)
    print_log = _print_json_log if json else _print_text_log
    print_log(log, read_step_log(context, log))


def _print_json_log(log: StepLog, chunks: Iterable[str]) -> None:
    """The object is streamed, because a log can be larger than memory."""
    header = {"run": log.run, "step": log.step, "attempt": log.attempt, "files": log.files, "live": bool(log.live)}
    sys.stdout.write(dumps(header).removesuffix("}") + ', "text": "')
    sys.stdout.writelines(dumps(chunk)[1:-1] for chunk in chunks)
    print_lines('"}')


def _print_text_log(log: StepLog, chunks: Iterable[str]) -> None:
    sources = [*log.files, "in flight"] if log.live else log.files
    print_lines([make_dim(f"{log.run} {log.step} #{log.attempt}: {', '.join(sources)}")], err=True)
    has_final_newline = True
    for chunk in filter(None, chunks):
        sys.stdout.write(chunk)
        has_final_newline = chunk.endswith("\n")
    if not has_final_newline:
        sys.stdout.write("\n")
    sys.stdout.flush()

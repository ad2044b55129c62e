"""`preflight`."""

from functools import partial
from typing import Annotated

from buildbeat.cli.options import ConfigOption, ContextOption, WorkOption
from buildbeat.cli.output import print_lines
from buildbeat.services import diagnostics
from buildbeat.services.hooks import run_with_signal_handling


def run_preflight(
    *,
    context: ContextOption,
    step: Annotated[str, "the step whose worker to run", "STEP"],
    config: ConfigOption = None,
    work: WorkOption = None,
) -> int:
    """Run the worker of one step in the main checkout, with BUILDBEAT_PREFLIGHT=1. Exits with the worker's status.

    Nothing is recorded. An agent runs read-only, and is only prompted for a one-word reply.
    """
    service = partial(diagnostics.run_preflight, step_id=step, work_id=work, config_path=config, on_output=print_lines)
    result = run_with_signal_handling(context, service)
    outcome = result.problem or f"exited with status {result.exit_code}"
    print_lines(f"{result.role}: {outcome}. This is not evidence; only a Run records evidence.")
    return result.exit_code or (0 if result.problem is None else 1)

"""`step show` and `step submit`."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import anyio

from buildbeat.cli.options import (
    ConfigOption,
    ContextOption,
    DetachOption,
    JsonOption,
    RunOption,
    UserContextOption,
    WaitOption,
    WorkOption,
)
from buildbeat.cli.output import print_json, print_lines, render_hints
from buildbeat.cli.supervision import supervise_run
from buildbeat.common.errors import BadInput, create_hint
from buildbeat.common.styled_text import make_bold
from buildbeat.services import runs

_STDIN = "-"


def show_step(
    *,
    context: ContextOption,
    run: RunOption = None,
    work: WorkOption = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Print the prompt of the step that a Run is waiting for, so that you or an interactive agent can perform it.

    With --json, the output includes the input that a worker would receive.
    """
    assignment = anyio.run(partial(runs.get_step_assignment, context, run, work_id=work, config_path=config))
    submit_args = ("step", "submit", "--run", assignment.run)
    if assignment.kind == "review":
        hint = create_hint(*submit_args, "--verdict", _STDIN, why="submit the verdict on stdin")
    else:
        hint = create_hint(*submit_args, why="submit the edits in the worktree")
    if json:
        print_json({"assignment": assignment, "next": [hint]})
        return
    print_lines([make_bold(assignment.step), f" of {assignment.run}, in {assignment.worktree}"], "")
    print_lines(assignment.prompt.rstrip(), "", *render_hints([hint]))


def submit_step(
    *,
    context: UserContextOption,
    run: RunOption = None,
    work: WorkOption = None,
    verdict: Annotated[str | None, "for a review step, the file that contains the verdict; - is stdin", "FILE"] = None,
    host: Annotated[str | None, "the tool that performed the step (recorded, not verified)", "NAME"] = None,
    model: Annotated[str | None, "the model that performed it (recorded, not verified)", "NAME"] = None,
    session: Annotated[str | None, "the conversation that performed it (recorded, not verified)", "ID"] = None,
    config: ConfigOption = None,
    wait: WaitOption = False,
    detach: DetachOption = False,
    json: JsonOption = False,
) -> int:
    """Submit the step that a Run is waiting for, and continue the Run. The result is validated like a worker's."""
    service = partial(
        runs.submit_step,
        run_id=run,
        work_id=work,
        config_path=config,
        verdict=None if verdict is None else _read_verdict(verdict),
        verdict_path=None if verdict is None or verdict == _STDIN else Path(verdict).resolve(),
        host=host,
        model=model,
        session=session,
        wait=wait,
    )
    return supervise_run(context, service, json=json, detach=detach)


def _read_verdict(source: str) -> bytes:
    try:
        if source == _STDIN:
            return sys.stdin.buffer.read(runs.VERDICT_READ_LIMIT)
        with Path(source).open("rb") as file:
            return file.read(runs.VERDICT_READ_LIMIT)
    except OSError as error:
        raise BadInput(f"the verdict cannot be read from {source}: {error.strerror}") from None

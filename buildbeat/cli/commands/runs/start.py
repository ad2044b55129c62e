"""`start` and `resume`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from buildbeat.cli.options import (
    ConfigOption,
    DetachOption,
    JsonOption,
    RunOption,
    UserContextOption,
    WaitOption,
    WorkOption,
)
from buildbeat.cli.supervision import supervise_run
from buildbeat.common.errors import BadInput
from buildbeat.config.profiles import Profile
from buildbeat.services import runs, start


def start_run(
    goal: Annotated[str | None, "what to build; it becomes the accepted plan", "GOAL"] = None,
    *,
    context: UserContextOption,
    from_file: Annotated[Path | None, "read the goal from this file", "FILE"] = None,
    plan: Annotated[bool, "draft a plan first, and stop until it is accepted"] = False,
    profile: Annotated[Profile | None, "the steps to run (default: the configured workflow)"] = None,
    work: WorkOption = None,
    config: ConfigOption = None,
    attempt: Annotated[Literal["new"] | None, "allocate a new Run id if the configured one is in use"] = None,
    wait: WaitOption = False,
    detach: DetachOption = False,
    json: JsonOption = False,
) -> int:
    """Start a Run in its own worktree: build, verify, fix and review, up to the merge decision.

    Exits with 0 at the merge decision, 3 if the Run needs an earlier decision, and 1 if it failed.
    """
    if from_file and goal is not None:
        raise BadInput("pass a goal or --from-file, not both")
    service = partial(
        start.start_run,
        goal=_read_goal(from_file) if from_file else goal,
        work_id=work,
        config_path=config,
        plan_first=plan,
        profile=profile,
        attempt_new=attempt == "new",
        wait=wait,
    )
    return supervise_run(context, service, json=json, detach=detach)


def resume_run(
    *,
    context: UserContextOption,
    run: RunOption = None,
    work: WorkOption = None,
    config: ConfigOption = None,
    adopt: Annotated[str | None, "use your own commit as the candidate; HEAD is that of the worktree", "REV"] = None,
    merge_target: Annotated[bool, "merge the target into the Run; the fixer handles a conflict or failure"] = False,
    wait: WaitOption = False,
    detach: DetachOption = False,
    json: JsonOption = False,
) -> int:
    """Continue a Run that was approved or interrupted. Finished steps are not repeated."""
    service = partial(
        runs.resume_run,
        run_id=run,
        work_id=work,
        config_path=config,
        adopted_revision=adopt,
        merge_target=merge_target,
        wait=wait,
    )
    return supervise_run(context, service, json=json, detach=detach)


def _read_goal(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise BadInput(f"the goal cannot be read from {path}: {getattr(error, 'strerror', error)}") from None

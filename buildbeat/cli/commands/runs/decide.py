"""`approve`, `revise`, `reject` and `stop`."""

from functools import partial
from typing import Annotated

from buildbeat.cli.options import (
    ConfigOption,
    DetachOption,
    JsonOption,
    ReasonOption,
    RunOption,
    UserContextOption,
    WaitOption,
    WorkOption,
)
from buildbeat.cli.supervision import supervise_run
from buildbeat.common.errors import BadInput
from buildbeat.services import runs

TransitionOption = Annotated[str | None, "fail unless the Run is waiting at this transition", "NAME"]


def approve_run(
    *,
    context: UserContextOption,
    run: RunOption = None,
    work: WorkOption = None,
    transition: TransitionOption = None,
    candidate: Annotated[str | None, "fail unless this commit is the candidate", "SHA"] = None,
    resume: Annotated[bool, "continue the Run after the approval"] = False,
    with_credentials: Annotated[bool, "run the candidate's setup once, unsandboxed, with your credentials"] = False,
    config: ConfigOption = None,
    wait: WaitOption = False,
    detach: DetachOption = False,
    json: JsonOption = False,
) -> int:
    """Approve the pending request of a Run, after validating its candidate, plan and evidence again.

    A final approval ends the Run and prints the command that merges it. This command does not merge.
    """
    if (wait or detach) and not resume:
        raise BadInput("--wait and --detach require --resume")
    service = partial(
        runs.approve_run,
        run_id=run,
        work_id=work,
        config_path=config,
        transition=transition,
        candidate=candidate,
        with_credentials=with_credentials,
        resume=resume,
        wait=wait,
    )
    return supervise_run(context, service, json=json, detach=detach)


def revise_run(
    instructions: Annotated[str, "what to change", "WORDS"],
    *,
    context: UserContextOption,
    run: RunOption = None,
    work: WorkOption = None,
    config: ConfigOption = None,
    wait: WaitOption = False,
    detach: DetachOption = False,
    json: JsonOption = False,
) -> int:
    """Send instructions to the fixer of a waiting Run. Its changes are verified and reviewed again."""
    service = partial(
        runs.revise_run, run_id=run, instructions=instructions, work_id=work, config_path=config, wait=wait
    )
    return supervise_run(context, service, json=json, detach=detach)


def reject_run(
    *,
    context: UserContextOption,
    run: RunOption = None,
    work: WorkOption = None,
    transition: TransitionOption = None,
    reason: ReasonOption = None,
    json: JsonOption = False,
) -> int:
    """Reject the pending request, which ends the Run. Its branch and worktree are kept."""
    service = partial(runs.reject_run, run_id=run, work_id=work, transition=transition, reason=reason)
    return supervise_run(context, service, json=json)


def stop_run(
    *,
    context: UserContextOption,
    run: RunOption = None,
    work: WorkOption = None,
    reason: ReasonOption = None,
    json: JsonOption = False,
) -> int:
    """End a Run and terminate the processes of its current step. Its branch and worktree are kept."""
    return supervise_run(context, partial(runs.stop_run, run_id=run, work_id=work, reason=reason), json=json)

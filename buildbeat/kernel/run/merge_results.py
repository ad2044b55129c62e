"""Interprets the recorded checks of a trial merge, and suggests commands for a merge that does not pass."""

from collections.abc import Iterable, Sequence

from buildbeat.common.errors import Hint, create_hint
from buildbeat.kernel.events import MergeChecked
from buildbeat.kernel.run.hints import WITH_CREDENTIALS_CAPTION
from buildbeat.kernel.run.state import RunState
from buildbeat.kernel.workflow import Step


def get_check_steps(state: RunState) -> list[Step]:
    return [step for step in state.rules.list_required_steps() if step.kind == "check"]


def find_failed_check(checks: Iterable[MergeChecked]) -> MergeChecked | None:
    """Return the first step's result that did not pass. A later result of a step replaces an earlier one."""
    latest_by_step = {check.step: check for check in checks}
    return next((check for check in latest_by_step.values() if check.status != "passed"), None)


def describe_failed_check(check: MergeChecked) -> str:
    if check.status == "unverified":
        return f"{check.step} produced no result on the merge with {check.target}: {check.problem}"
    description = f"{check.step} fails on the merge with {check.target}"
    return f"{description}, and on {check.target} alone" if check.target_status == "failed" else description


def suggest_merge_target(run: str) -> Hint:
    return create_hint(
        "resume", "--run", run, "--merge-target", why="merge the target into the Run, and fix the result"
    )


def suggest_commands(state: RunState, failed_check: MergeChecked | None) -> Sequence[Hint]:
    """Return the commands for a Run whose merge has `failed_check`, or conflicts if that is None."""
    merge_target_command = suggest_merge_target(state.id)
    if failed_check is None:
        return [merge_target_command]
    approve_arguments = ("approve", "--run", state.id, "--candidate", state.head[:12])
    if failed_check.target_status == "failed":
        return [create_hint(*approve_arguments, why=f"once {failed_check.target} is fixed"), merge_target_command]
    retry_command = create_hint(*approve_arguments, why="check the merge again")
    if failed_check.needs_credentials:
        return [
            retry_command,
            create_hint(*approve_arguments, "--with-credentials", why=WITH_CREDENTIALS_CAPTION),
            merge_target_command,
        ]
    return (
        [merge_target_command, retry_command]
        if failed_check.status == "failed"
        else [retry_command, merge_target_command]
    )

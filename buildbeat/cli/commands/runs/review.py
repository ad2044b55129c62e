"""`review`."""

from functools import partial
from typing import Annotated

from buildbeat.cli.options import ConfigOption, DetachOption, JsonOption, UserContextOption, WaitOption
from buildbeat.cli.supervision import supervise_run
from buildbeat.services import review


def review_commits(
    revision: Annotated[str | None, "a branch or commit (default: the current branch)", "REV"] = None,
    *,
    context: UserContextOption,
    base: Annotated[str | None, "the revision to compare with (default: the default branch)", "REV"] = None,
    fix: Annotated[bool, "let the fixer fix failures and findings, on the Run's own branch"] = False,
    work: Annotated[str | None, "the Work (default: one Work for each branch)", "WORK"] = None,
    config: ConfigOption = None,
    wait: WaitOption = False,
    detach: DetachOption = False,
    json: JsonOption = False,
) -> int:
    """Verify and review existing commits, up to the merge decision. Their branch is never modified.

    Exits with 0 at the merge decision, 3 if the Run needs an earlier decision, and 1 if it failed.
    """
    service = partial(
        review.review_commits, revision=revision, base=base, fix=fix, work_id=work, config_path=config, wait=wait
    )
    return supervise_run(context, service, json=json, detach=detach)

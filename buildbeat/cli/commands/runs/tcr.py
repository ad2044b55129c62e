"""`tcr`."""

from pathlib import Path
from typing import Annotated

import anyio

from buildbeat.cli.output import print_lines
from buildbeat.common.styled_text import Span
from buildbeat.services import runs


def run_tcr_cycle(message: Annotated[str, "the commit message", "MESSAGE"]) -> int:
    """In a Run's worktree, run the verifier. Commit the edit if it passes, and revert the edit if it fails.

    A reverted edit is saved as a commit outside the branch. Exits with 0 if the verifier passes, and 1 if it fails.
    """
    result = anyio.run(runs.run_tcr_cycle, Path.cwd(), message)
    commit = result.commit[:12]
    if result.is_green:
        print_lines([Span("green", "green"), f": committed {commit}"])
        return 0
    print_lines([Span("red", "red"), f": the edit is reverted; `git show {commit}` still shows it"])
    return 1

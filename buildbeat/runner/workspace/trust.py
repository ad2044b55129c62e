"""Identifies the commits that no worker wrote, whose code may run with the user's credentials."""

from pathlib import Path

from buildbeat.git.command import run_git
from buildbeat.kernel.run.state import RunState

#: Every branch and tag except the Runs' branches and the pull request branches, remote or checked out.
_USER_REFS = (
    *("--exclude=run/*", "--exclude=buildbeat/*", "--branches", "--tags"),
    *("--exclude=*/run/*", "--exclude=*/buildbeat/*", "--remotes"),
)


def get_trusted_commit(root: Path, state: RunState) -> str:
    """Return the commit that the user submitted to `review`, or else the Run's base.

    If only Runs' branches hold that commit, return its newest ancestor that one of the user's refs holds.
    """
    is_submitted = not state.created.cause and state.base == state.created.base
    commit = (state.created.head if is_submitted else None) or state.base
    if not state.created.head and not (state.target or "run/").startswith(("run/", "buildbeat/")):
        return commit
    commits = run_git(root, "rev-list", "--boundary", commit, "--not", *_USER_REFS).split()
    if not commits:
        return commit
    return next((line[1:] for line in commits if line.startswith("-")), state.base)


def has_credentials_approval(state: RunState) -> bool:
    """Return whether the user approved setup with credentials for the attempt that starts next."""
    decision = state.decisions[-1] if state.decisions else None
    return bool(decision and decision.record.with_credentials and decision.prior_attempt_count == len(state.attempts))

"""Selects the recorded merge checks that still apply to a target's current tip."""

from collections.abc import Iterable

from buildbeat.git.merge.detection import filter_existing_commits
from buildbeat.git.merge.target_tips import is_equivalent
from buildbeat.kernel.events import MergeChecked
from buildbeat.store.layout import Repo


def select_current_checks(
    repo: Repo, checks: Iterable[MergeChecked], candidate: str, tip: str, backlog: str
) -> list[MergeChecked]:
    """Return the `checks` of `candidate` whose tip differs from `tip` in records at most, in their original order."""
    own_checks = [check for check in checks if check.candidate == candidate]
    current_tips = {tip}
    # Only the most recent other tip is compared, so that the cost does not grow with the number of checks.
    for other_tip in [check.tip for check in own_checks if check.tip != tip][-1:]:
        if filter_existing_commits(repo.root, [other_tip]) and is_equivalent(repo.root, other_tip, tip, backlog):
            current_tips.add(other_tip)
    return [check for check in own_checks if check.tip in current_tips]

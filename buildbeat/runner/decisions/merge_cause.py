"""The fixer's input for a merge of the target that conflicts or fails a check."""

from pathlib import Path

from buildbeat.git.merge.target_tips import TrialMerge
from buildbeat.kernel.events import Cause, MergeChecked
from buildbeat.store.output.logs import read_excerpt


def create_merge_cause(root: Path, merge: TrialMerge, failed_check: MergeChecked | None) -> Cause:
    """Describe the conflicts of `merge`, or `failed_check` if it has none."""
    ref = merge.tip.ref
    if merge.conflicts is not None or failed_check is None:
        problem = f"the change conflicts with {ref}, which has now been merged in; resolve each conflict in these files"
        return Cause(f"git merge {ref}", problem, "\n".join(merge.conflicts or ()))
    problem = f"{ref} has moved and has now been merged in, and {failed_check.step} fails on the result"
    if failed_check.problem:
        problem += f" ({failed_check.problem})"
    if failed_check.target_status == "failed":
        problem += f"; it also fails on {ref} alone"
    log_excerpt = read_excerpt(root / failed_check.evidence_ref, 80) if failed_check.evidence_ref else ""
    return Cause(f"git merge {ref}", problem, log_excerpt)

"""Flags a candidate that passes a check only because it changed the tests, their settings or the check's scripts."""

import re
import shlex
from itertools import count

from anyio.to_thread import run_sync

from buildbeat.common.text import truncate_line
from buildbeat.git.repository import escape_path
from buildbeat.kernel.run.state import RunState
from buildbeat.kernel.scope import format_list
from buildbeat.runner.attempt.context import AttemptContext
from buildbeat.runner.verification.base_tests.plan import Overlay, plan_base_tests
from buildbeat.runner.verification.extra_check import CheckResult, run_extra_check
from buildbeat.runner.workspace.trust import get_trusted_commit

#: Matches the lines in which common test runners report a failed test.
_FAILURE_LINE = re.compile(r"\bFAIL(ED)?\b|^not ok\b|^[✖✗✕×●]|^\w*Error\b")
_MAX_LINE_COUNT = 3
_MAX_LINE_LENGTH = 120


async def run_base_tests(context: AttemptContext) -> list[str]:
    """Return the tree flags of the candidate, on which the check of `context.step` has just passed."""
    state, root = context.state, context.worktree.root
    if state.head == state.base:
        return []
    line = context.worker.line or shlex.join(context.worker.argv)
    plan = await run_sync(plan_base_tests, root, state.base, _list_earlier_candidates(state), state.head, line)
    flags = [f"tests deleted: {format_list(plan.deleted_tests)}"] if plan.deleted_tests else []
    run_numbers = count(1)

    async def check_tree(tree: str) -> CheckResult:
        number = next(run_numbers)
        part = ".base-tests" if number == 1 else f".base-tests{number}"
        trusted_commit = await run_sync(get_trusted_commit, root, state)
        return await run_extra_check(context, state.head, part=part, trusted_commit=trusted_commit, overlay_tree=tree)

    flagged_paths: set[str] = set()
    for overlay in plan.overlays:
        if flagged_paths.issuperset(overlay.paths):
            continue
        result = await check_tree(overlay.tree)
        may_lack_coverage = result.status == "failed" and not (result.tests and result.tests.failed)
        if may_lack_coverage and overlay.combined_tree and (await check_tree(overlay.combined_tree)).status == "passed":
            continue
        if result.status != "passed":
            flags.append(_format_flag(context, overlay, result))
            flagged_paths.update(overlay.paths)
    return [context.sanitize_text(escape_path(flag)) for flag in flags]


def _list_earlier_candidates(state: RunState) -> list[str]:
    """Return the earlier candidates, newest first, except those that a check with `expect: failure` rejected."""
    excluded_trees = {state.tree} | {
        attempt.tree
        for attempt in state.attempts
        if state.rules.get_step(attempt.step).expect == "failure" and attempt.is_completed and not attempt.succeeded
    }
    return [commit for commit, tree in reversed(state.trees.items()) if tree not in excluded_trees]


def _format_flag(context: AttemptContext, overlay: Overlay, result: CheckResult) -> str:
    is_base = overlay.reference_commit == context.state.base
    origin = "the base" if is_base else f"the earlier candidate {overlay.reference_commit[:7]}"
    outcome = "fails" if result.status == "failed" else "is UNVERIFIED"
    versions = "its version" if len(overlay.paths) == 1 else "their versions"
    paths = format_list(overlay.paths)
    parts = [f"the candidate changed {paths}, and {context.step.id} {outcome} with {versions} from {origin}"]
    if result.tests and result.tests.failing:
        parts.append(f"failing tests: {format_list(result.tests.failing)}")
    elif result.status != "failed":
        parts.append(result.problem or "no test ran")
    elif lines := _select_failure_lines(result.excerpt or ""):
        parts.append(f"output: {' | '.join(lines)}")
    if result.evidence:
        parts.append(f"see {result.evidence.evidence_ref}")
    return "; ".join(parts)


def _select_failure_lines(excerpt: str) -> list[str]:
    """Return the first lines of `excerpt` that name a failure, or else its last lines."""
    lines = [line.strip() for line in excerpt.splitlines() if line.strip()]
    failure_lines = list(dict.fromkeys(filter(_FAILURE_LINE.search, lines)))
    selected_lines = failure_lines[:_MAX_LINE_COUNT] or lines[-_MAX_LINE_COUNT:]
    return [truncate_line(line, _MAX_LINE_LENGTH) for line in selected_lines]

"""Text for the parts of a RunView, shared by the terminal output and the HTML report."""

from collections.abc import Sequence

from buildbeat.common.styled_text import Span, Style
from buildbeat.kernel.events import Change, TestReport
from buildbeat.kernel.run.merge_results import describe_failed_check
from buildbeat.kernel.scope import format_list
from buildbeat.queries.candidate import CandidateView, CheckView
from buildbeat.queries.formatting import format_duration, pluralize
from buildbeat.queries.in_flight import Retry
from buildbeat.queries.merge import MergeView
from buildbeat.queries.phase import Phase, RequestView
from buildbeat.queries.steps import AttemptView
from buildbeat.store.output.live import format_part

_REQUEST_DESCRIPTIONS = {
    "infra": "infrastructure failure",
    "budget": "a budget is exhausted",
    "work-review-cap": "the Work's review limit is reached",
    "finding-triage": "the findings need triage",
    "review-not-converging": "the review is not converging",
    "stale": "the approval is stale",
    "no-worker": "the next step has no worker",
    "empty-build": "the build produced no changes",
    "scope-violation": "a change is out of scope",
    "commit-refused": "a Git hook rejected the commit",
    "repeated-failure": "the same failure occurred twice",
}
_RESULT_STYLES: dict[str, Style] = {
    "passed": "green",
    "met": "green",
    "running": "cyan",
    "pending": "dim",
    "unknown": "dim",
    "failed": "red",
    "findings": "red",
    "blocked": "red",
}


def format_phase(
    phase: Phase, request: RequestView | None, status: str = "", position: str | None = None, *, flag_count: int = 0
) -> Span:
    """Return the text that follows the Run id in a heading."""
    if request:
        return _format_request(request, flag_count)
    location = f" at {position}" if position else ""
    match phase:
        case "running":
            return Span(f"is running{location}", "cyan")
        case "runner-gone":
            return Span(f"is interrupted{location}: its runner has exited", "yellow")
        case "answered":
            return Span("is approved but not resumed", "yellow")
        case "damaged":
            return Span("is DAMAGED", "red")
    return Span(f"has ended: {status}" if status else "has ended", "green" if status == "SUCCEEDED" else "red")


def _format_request(request: RequestView, flag_count: int) -> Span:
    if not request.final:
        description = _REQUEST_DESCRIPTIONS.get(request.kind, "approval is required")
        return Span(f"is waiting for you: {description} ({request.transition})", "yellow")
    text = "is ready for your merge decision"
    if flag_count:
        return Span(f"{text}, with {pluralize(flag_count, 'flag')}", "yellow")
    return Span(text, "green")


def normalize_whitespace(text: str) -> str:
    return " ".join(text.split())


def get_result_style(result: str) -> Style:
    return _RESULT_STYLES.get(result, "yellow")


def format_attempt_name(step: str, attempt: int) -> str:
    return f"{format_part(step)} #{attempt}"


def format_attempt_label(step: str, attempt: int) -> str:
    """Like `format_attempt_name`, but omit the number of a first attempt."""
    return format_attempt_name(step, attempt) if attempt > 1 else format_part(step)


def format_check_result(check: CheckView, attempts: Sequence[AttemptView]) -> str:
    """An attempt that hit an infrastructure error or was interrupted did run, although it produced no result."""
    if check.result == "not run" and attempts and attempts[-1].step == check.step:
        return "no result"
    return check.result


def format_test_counts(tests: TestReport) -> str:
    total = pluralize(tests.total, "test")
    skipped = f", {tests.skipped:,} skipped" if tests.skipped else ""
    return (f"{tests.failed:,} of {total} failing" if tests.failed else total) + skipped


def format_change_size(changes: Sequence[Change]) -> str:
    added_count = sum(change.added or 0 for change in changes)
    removed_count = sum(change.removed or 0 for change in changes)
    return f"{pluralize(len(changes), 'file')}, +{added_count} -{removed_count}"


def format_agent(agent: str | None, model: str | None) -> str:
    return f"{agent} ({model})" if agent and model else agent or ""


def format_retry(retry: Retry) -> Span:
    delay = format_duration(retry.left_ms + 999, whole_seconds=True)
    return Span(f"{retry.cause}: {retry.step} retries in {delay}", "yellow")


def format_stall(idle_ms: int) -> Span:
    duration = format_duration(idle_ms, whole_seconds=idle_ms >= 1000)
    return Span(f"STALLED: no output and no change for {duration}", "yellow")


def format_merge_status(candidate: CandidateView) -> Span:
    return format_merge(candidate.merge, candidate.target)


def format_merge(merge: MergeView, target: str | None = None) -> Span:
    ref = merge.ref or target or "its target"
    if merge.failure:
        style: Style = "red" if merge.check == "failed" else "yellow"
        return Span(f"{ref} has moved; {normalize_whitespace(describe_failed_check(merge.failure))}", style)
    if merge.check == "passed":
        return Span(f"{ref} has moved; the merge passed the checks", "green")
    if merge.moved and merge.result == "clean":
        return Span(f"{ref} has moved; the merge has no conflicts, but is not checked", "yellow")
    return {
        "clean": Span(f"merges cleanly into {ref}", "green"),
        "present": Span(f"{ref} has these changes", "green"),
        "conflicts": Span(f"conflicts with {ref} in {normalize_whitespace(format_list(merge.conflicts, 5))}", "red"),
        "unknown": Span(f"? (the trial merge into {ref} failed)", "yellow"),
    }[merge.result]

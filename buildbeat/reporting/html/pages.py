"""Renders the templates. Every string is redacted and escaped before it reaches a page."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.metadata import version

from jinja2 import Environment, FileSystemLoader, StrictUndefined, pass_context
from jinja2.runtime import Context
from markupsafe import Markup
from msgspec import Struct

from buildbeat.common.record import compute_json_digest
from buildbeat.common.resources import get_resource_path
from buildbeat.common.styled_text import Style
from buildbeat.kernel.criteria import Reference
from buildbeat.kernel.title import extract_title
from buildbeat.kernel.usage import aggregate_usage
from buildbeat.queries import descriptions, formatting
from buildbeat.queries.candidate import FindingView
from buildbeat.queries.redaction import create_public_redactor
from buildbeat.queries.shell_commands import format_command_line
from buildbeat.reporting.html.markup import (
    escape_control_characters,
    render_code_lines,
    render_command,
    render_markdown,
)
from buildbeat.reporting.report.archive import Entry
from buildbeat.reporting.report.diff import FileDiff
from buildbeat.reporting.report.run_report import Report, normalize_cited_path
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.chain import get_current_timestamp

_MAX_HIGHLIGHTED_CHARACTERS = 500_000  # Pygments takes seconds for a megabyte


def render_run_page(repo: Repo, report: Report, index: str | None = None) -> str:
    run = report.run
    redact = create_public_redactor(repo, report.patterns)
    documents = {name: text and redact(text) for name, text in report.documents.items()}
    anchors = _Anchors(report)
    return _render_template(
        "run.html",
        redact=redact,
        report=report,
        run=run,
        candidate=run.candidate,
        verdict=_build_verdict(report),
        title=extract_title(*documents.values()) or run.work or run.run,
        documents=documents,
        commands=[(hint, render_command(format_command_line(hint, repo, repo.root))) for hint in run.next],
        files=list(_highlight_files(report.diff.files)),
        anchors=anchors,
        index=index,
    )


def render_index_page(repo: Repo, entries: Sequence[Entry], problems: Mapping[str, str]) -> str:
    patterns = dict.fromkeys(pattern for entry in entries for pattern in entry.heading.patterns)
    redact = cache(create_public_redactor(repo, list(patterns)))
    return _render_template("index.html", redact=redact, title=repo.root.name, entries=entries, problems=problems)


def compute_templates_digest() -> str:
    return compute_json_digest(
        [
            version("buildbeat"),
            *(path.read_bytes() for path in sorted(get_resource_path("templates", "report").iterdir())),
        ]
    )


class _Verdict(Struct, frozen=True):
    headline: str
    style: Style
    #: Whether nothing prevents an approval. A flag does not.
    is_approvable: bool = False


class _Anchors:
    """Maps findings and evidence references to element ids on the page."""

    def __init__(self, report: Report) -> None:
        self._run = report.run.run
        files = list(enumerate(report.diff.files))
        self._line_anchors = {
            (file.path, row.new): f"f{index}-{row.new}" for index, file in files for row in file.rows if row.new
        }
        self._file_anchors = {file.path: f"f{index}" for index, file in files}
        self._screenshot_anchors = {image.name: f"shot{index}" for index, image in enumerate(report.screenshots)}
        self.findings_by_anchor: defaultdict[str | None, list[FindingView]] = defaultdict(list)
        for finding in (report.run.candidate and report.run.candidate.findings) or ():
            self.findings_by_anchor[self.find_anchor(finding)].append(finding)

    def find_anchor(self, reference: Reference | FindingView) -> Markup | None:
        if isinstance(reference, Reference) and not (reference.file and reference.line):
            screenshot_name = (reference.screenshot or "").rpartition("/")[2]
            anchor = "tests" if reference.test else self._screenshot_anchors.get(screenshot_name)
        else:
            path = normalize_cited_path(reference.file or "", self._run)
            anchor = self._line_anchors.get((path, reference.line or 0)) or self._file_anchors.get(path)
        return Markup(anchor) if anchor else None


def _build_verdict(report: Report) -> _Verdict:
    run = report.run
    if not run.request:
        phase = descriptions.format_phase(run.phase, None, run.status, run.position)
        return _Verdict(f"This Run {phase.text}", phase.style)
    if not run.request.final:
        return _Verdict(f"Waiting for you: {run.request.kind.replace('-', ' ')}", "yellow")
    if any(item.state != "intact" for item in report.evidence):
        return _Verdict("Not ready: evidence was modified or deleted", "red")
    if run.candidate and run.candidate.merge.is_blocked:
        return _Verdict("Not ready: the merge into the target does not pass", "red")
    if any(hint.argv[1] in ("accept", "findings", "start") for hint in run.next):
        return _Verdict("Not ready: a prerequisite is not met", "yellow")
    if run.candidate and run.candidate.flags:
        flag_count = formatting.pluralize(len(run.candidate.flags), "flag")
        return _Verdict(f"Flagged: review {flag_count} before you decide", "yellow", is_approvable=True)
    return _Verdict("Ready for your decision", "green", is_approvable=True)


def _highlight_files(files: Sequence[FileDiff]) -> Iterator[tuple[FileDiff, Sequence[str], Sequence[str]]]:
    """Yield each file with its old and new lines as HTML."""
    remaining_characters = _MAX_HIGHLIGHTED_CHARACTERS
    for file in files:
        old_lines = file.old[: max((row.old for row in file.rows if row.kind == "removed"), default=0)]
        new_lines = file.new[: max((row.new for row in file.rows), default=0)]
        size = sum(map(len, (*old_lines, *new_lines)))
        should_highlight = size <= remaining_characters
        if should_highlight:
            remaining_characters -= size
        yield (
            file,
            render_code_lines(file.path, old_lines, should_highlight=should_highlight),
            render_code_lines(file.path, new_lines, should_highlight=should_highlight),
        )


def _render_template(template: str, **values: object) -> str:
    return _get_environment().get_template(template).render(written_at=get_current_timestamp(), **values)


@pass_context
def _sanitize_value(context: Context, value: object) -> object:
    if isinstance(value, Markup | int | float):
        return value
    return escape_control_characters(context["redact"](str(value)))


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(get_resource_path("templates", "report")),
        autoescape=True,
        finalize=_sanitize_value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    filters = (
        formatting.format_duration,
        formatting.pluralize,
        formatting.format_money,
        formatting.format_cost,
        descriptions.format_agent,
        descriptions.format_check_result,
        descriptions.format_merge_status,
        descriptions.format_retry,
        descriptions.format_test_counts,
        descriptions.get_result_style,
        aggregate_usage,
        render_markdown,
    )
    environment.filters |= {function.__name__: function for function in filters}
    environment.filters["encode_base64"] = lambda data: Markup(b64encode(data).decode())
    environment.filters["format_timestamp"] = lambda timestamp: f"{timestamp[:16].replace('T', ' ')} UTC"
    return environment

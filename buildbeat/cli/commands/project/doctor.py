"""`doctor`."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Literal

from buildbeat.cli.options import ConfigOption, ContextOption, JsonOption, WorkOption
from buildbeat.cli.output import print_json, print_lines, render_hints
from buildbeat.common.styled_text import Line, Span, Style, make_bold
from buildbeat.diagnostics.check import Diagnostic
from buildbeat.queries.formatting import pluralize
from buildbeat.services import diagnostics
from buildbeat.services.hooks import run_with_signal_handling

_LEVEL_STYLES: dict[str, Style] = {"ok": "green", "warn": "yellow", "fail": "red"}


def diagnose_project(
    *,
    context: ContextOption,
    config: ConfigOption = None,
    work: WorkOption = None,
    attempt: Annotated[Literal["new"] | None, "as for `start`"] = None,
    baseline: Annotated[bool, "also run setup and the checks on the base commit"] = False,
    json: JsonOption = False,
) -> int:
    """Check the conditions that `start` requires with the same options. Exits with 1 if `start` would fail."""
    service = partial(
        diagnostics.diagnose_project, work_id=work, config_path=config, attempt_new=attempt == "new", baseline=baseline
    )
    checks = run_with_signal_handling(context, service)
    level_counts = Counter(check.level for check in checks)
    if json:
        print_json({"ok": not level_counts["fail"], "checks": checks})
    else:
        summary = f"{pluralize(level_counts['fail'], 'problem')}, {pluralize(level_counts['warn'], 'warning')}"
        print_lines(*_render_checks(checks), "", summary)
    return 1 if level_counts["fail"] else 0


def _render_checks(checks: list[Diagnostic]) -> Iterator[Line]:
    checks_by_topic: dict[str, list[Diagnostic]] = {}
    for check in checks:
        checks_by_topic.setdefault(check.topic, []).append(check)
    for topic, topic_checks in checks_by_topic.items():
        yield [make_bold(topic)]
        for check in topic_checks:
            yield ["  ", Span(f"{check.level:6}", _LEVEL_STYLES[check.level]), check.text.replace("\n", "\n        | ")]
            yield from render_hints(check.hints)

"""Prints all output. Terminal control sequences in the text are removed, and lines are never wrapped."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import TextIO

import msgspec

from buildbeat.common.errors import Hint
from buildbeat.common.styled_text import Line, Span, make_dim, split_spans
from buildbeat.common.text import strip_control_sequences
from buildbeat.queries.shell_commands import build_argv, format_command_line
from buildbeat.services.context import RequestContext

#: A hint for one of these commands repeats `--config`, because otherwise it could read a different backlog.
BACKLOG_COMMANDS = ("loop", "backlog", "next")
_ANSI_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_SCALAR_TYPES = frozenset({str, int, bool, type(None)})


class OutputSettings(msgspec.Struct, kw_only=True):
    """The arguments of one invocation that affect how hints and errors are printed."""

    context: RequestContext | None = None
    #: The `--config` of one of the BACKLOG_COMMANDS.
    backlog_config_path: Path | None = None
    has_json_errors: bool = False


_settings: ContextVar[OutputSettings] = ContextVar("output_settings")


@contextmanager
def open_output_scope() -> Iterator[None]:
    """Give the body its own OutputSettings."""
    token = _settings.set(OutputSettings())
    try:
        yield
    finally:
        _settings.reset(token)


def get_output_settings() -> OutputSettings:
    """Outside `open_output_scope`, return the defaults."""
    return _settings.get(None) or OutputSettings()


def print_lines(*lines: Line, err: bool = False) -> None:
    stream = sys.stderr if err else sys.stdout
    stream.write(render_text(lines, colour=has_colour(stream)))
    stream.flush()


def print_warning(*messages: str) -> None:
    print_lines(*([Span("warning: ", "yellow"), Span(message)] for message in messages), err=True)


def print_hints(hints: Iterable[Hint], *, err: bool = False) -> None:
    print_lines(*render_hints(hints), err=err)


def print_json(value: object, *, indent: int = 2) -> None:
    """Each Hint in `value` is printed as `{argv, command, why}`."""
    import json

    builtins = _expand_hints(msgspec.to_builtins(value, enc_hook=os.fspath))
    text = json.dumps(builtins)  # ASCII only, so control characters are escaped
    if indent:
        with suppress(msgspec.DecodeError):  # a file name that is not UTF-8 leaves the document on one line
            text = msgspec.json.format(text, indent=indent)  # much faster than the indentation of `json.dumps`
    print(text, flush=True)


def render_hints(hints: Iterable[Hint]) -> list[Line]:
    """Each reason goes above its command, because some shells do not accept a pasted comment."""
    lines: list[Line] = []
    previous_reason = ""
    for hint in hints:
        if hint.why and hint.why != previous_reason:
            lines.append([make_dim(f"  {hint.why}:")])
        previous_reason = hint.why
        lines.append(["    ", Span(_format_hint(hint), "cyan")])
    return lines


def render_text(lines: Iterable[Line], *, colour: bool) -> str:
    return "".join([_render_line(line, colour) + "\n" for line in lines])


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def has_colour(stream: TextIO) -> bool:
    return is_terminal(stream) and not os.environ.get("NO_COLOR")


def _render_line(line: Line, colour: bool) -> str:
    text = line if isinstance(line, str) else "".join([part if isinstance(part, str) else part.text for part in line])
    if not colour and text.isprintable():  # fast path for most lines
        return text
    return "".join([_render_span(span, colour) for span in split_spans(line)])


def _render_span(span: Span, colour: bool) -> str:
    text = span.text if span.text.isprintable() else strip_control_sequences(span.text)
    if colour and span.style and text:
        return f"\x1b[{_ANSI_CODES[span.style]}m{text}\x1b[0m"
    return text


def _format_hint(hint: Hint) -> str:
    context = get_output_settings().context
    repository = context.repository if context else None
    return format_command_line(_add_backlog_config(hint), repository, _get_current_directory())


def _build_hint_argv(hint: Hint) -> list[str]:
    context = get_output_settings().context
    repository = context.repository if context else None
    return build_argv(_add_backlog_config(hint), repository, _get_current_directory())


def _add_backlog_config(hint: Hint) -> Hint:
    config_path = get_output_settings().backlog_config_path
    if config_path and hint.argv[0] == "buildbeat" and hint.argv[1] in BACKLOG_COMMANDS:
        return Hint((*hint.argv, "--config", str(config_path)))
    return hint


def _get_current_directory() -> Path | None:
    try:
        return _get_cached_path(os.getcwd())  # noqa: PTH109
    except FileNotFoundError:
        return None


@lru_cache(maxsize=1)
def _get_cached_path(name: str) -> Path:
    """A listing may contain thousands of hints, and constructing a Path is slow."""
    return Path(name)


def _expand_hints(value: object) -> object:
    if isinstance(value, list | tuple):
        return [item if type(item) in _SCALAR_TYPES else _expand_hints(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "argv" in value and value.keys() == {"argv", "why"}:
        hint = Hint(tuple(value["argv"]))
        return {"argv": _build_hint_argv(hint), "command": _format_hint(hint), "why": value["why"]}
    return {key: item if type(item) in _SCALAR_TYPES else _expand_hints(item) for key, item in value.items()}

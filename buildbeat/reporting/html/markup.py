"""Converts Markdown and source code to HTML. The input cannot produce a tag, link or image of its own."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import PurePosixPath

from markdown_it import MarkdownIt
from markupsafe import Markup, escape
from pygments import token
from pygments.lexer import Lexer
from pygments.lexers import find_lexer_class_for_filename

from buildbeat.reporting.report.diff import MAX_WIDTH

_CONTROL_CHARACTERS = (
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff\ud800-\udfff]"
)
_CSS_CLASSES = {
    token.Comment: "c",
    token.Keyword: "k",
    token.Operator.Word: "k",
    token.String: "s",
    token.Number: "n",
    token.Name.Builtin: "n",
    token.Name.Function: "f",
    token.Name.Class: "f",
    token.Name.Tag: "f",
}


def escape_control_characters(text: str) -> str:
    """Replace control characters with their code points. Dropping them could hide what code does."""
    if text.isprintable():
        return text
    return re.sub(_CONTROL_CHARACTERS, lambda match: f"‹U+{ord(match[0]):04X}›", text.replace("\r\n", "\n"))


def render_markdown(text: str) -> Markup:
    """Heading levels are increased by 2, so that they nest under the page's headings."""
    parser = _get_markdown_parser()
    tokens = parser.parse(escape_control_characters(text))
    for markdown_token in tokens:
        if markdown_token.type in ("heading_open", "heading_close"):
            markdown_token.tag = f"h{min(int(markdown_token.tag[1]) + 2, 6)}"
    html = parser.renderer.render(tokens, parser.options, {})
    return Markup(re.sub(r"<li>(\s*<p>)?\[([ xX])\] ", _render_task_item, html))


@cache
def _get_markdown_parser() -> MarkdownIt:
    return MarkdownIt("js-default").disable(["image", "link", "autolink", "reference"])


def _render_task_item(match: re.Match[str]) -> str:
    return f'<li class="{"task" if match[2] == " " else "task done"}">{match[1] or ""}'


def render_command(line: str) -> Markup:
    """Wrap each argument in a span, so that a narrow screen never breaks the line after an option's dashes."""
    return Markup(" ").join(
        Markup("<span>{}</span>").format(argument) for argument in escape_control_characters(line).split(" ")
    )


def render_code_lines(path: str, lines: Sequence[str], *, should_highlight: bool) -> Sequence[str]:
    """Return each line as Markup. `lines` must start at line 1, or the lexer could mistake a string for code."""
    lines = [escape_control_characters(line if len(line) <= MAX_WIDTH else f"{line[:MAX_WIDTH]}…") for line in lines]
    file_path = PurePosixPath(path)
    cache_key = f"a{file_path.suffix}" if file_path.suffix else file_path.name
    lexer = _find_lexer(cache_key) if should_highlight and lines else None
    if lexer is None:
        return [escape(line) for line in lines]
    text = "\n".join(lines) + "\n"
    tokens = list(lexer.get_tokens(text))
    if "".join(value for _, value in tokens) != text:  # some lexers drop input that they cannot parse
        return [escape(line) for line in lines]
    parts = []
    for token_type, value in tokens:
        css_class = next(
            (_CSS_CLASSES[parent] for parent in reversed(token_type.split()) if parent in _CSS_CLASSES), None
        )
        escaped_value = str(escape(value))
        parts.append(re.sub(r".+", rf'<i class="{css_class}">\g<0></i>', escaped_value) if css_class else escaped_value)
    return [Markup(line) for line in "".join(parts).split("\n")]


@cache
def _find_lexer(name: str) -> Lexer | None:
    lexer_class = find_lexer_class_for_filename(name)
    return lexer_class(stripnl=False) if lexer_class else None

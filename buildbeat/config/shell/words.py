"""Decodes the quoted script of a nested `sh -c` or `eval`, and quotes its replacement."""

import re
import shlex

from msgspec import Struct

from buildbeat.config.shell.syntax import Node

_EXPANSION_TYPES = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_MARKER = r"_bb_expansion_(\d+)_"


class QuotedScript(Struct, frozen=True):
    #: The word's value, with a marker in place of each expansion that the outer shell performs.
    text: str
    expansions: tuple[Node, ...]


def unquote_script(word: Node) -> QuotedScript:
    expansions: list[Node] = []

    def decode(node: Node) -> str:
        if node.type in _EXPANSION_TYPES:
            expansions.append(node)
            padding = node.text[: len(node.text) - len(node.text.lstrip())]
            return f"{padding}_bb_expansion_{len(expansions) - 1}_"
        if node.type == "raw_string":
            return node.text[1:-1]
        if node.type == "concatenation":
            return "".join(map(decode, node.children))
        if node.type == "ansi_c_string":
            return node.text[2:-1].encode("latin-1", "backslashreplace").decode("unicode_escape")
        if node.type != "string":
            return re.sub(r"(?s)\\(.)", r"\1", node.text)
        parts = []
        offset = 1
        for child in node.children:
            if child.type in _EXPANSION_TYPES:
                parts += [_unescape_string(node.text[offset : child.start - node.start]), decode(child)]
                offset = child.end - node.start
        return "".join(parts) + _unescape_string(node.text[offset:-1])

    return QuotedScript(decode(word), tuple(expansions))


def quote_script(text: str, expansions: list[str]) -> str:
    """The inverse of `unquote_script`. `expansions` holds the source text for each marker."""
    parts = re.split(_MARKER, text)
    return "".join(f'"{expansions[int(part)]}"' if index % 2 else shlex.quote(part) for index, part in enumerate(parts))


def quote_heredoc_body(body: str) -> str:
    """Return a double-quoted word that expands to the same text as the here-document `body`."""

    def escape_quote(match: re.Match[str]) -> str:
        return {'"': r"\"", r"\"": r"\\\""}.get(match[0], match[0])

    return '"' + re.sub(r'(?s)\\.|\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`|"', escape_quote, body) + '"'


def escape_heredoc_body(text: str, expansions: list[str]) -> str:
    """Like `quote_script`, for the body of a here-document whose delimiter is not quoted."""
    return re.sub(_MARKER, lambda match: expansions[int(match[1])], re.sub(r"[$`\\]", r"\\\g<0>", text))


def _unescape_string(text: str) -> str:
    return re.sub(r'\\([$`"\\])|\\\n', lambda match: match[1] or "", text)

"""The syntax tree of a shell script, from tree-sitter-bash.

The parser sees a masked copy of the script with the same length, so offsets are character offsets into the original.
Masking removes what the grammar misreads: placeholders, here-documents and some statement-ending newlines.
"""

import re
from collections.abc import Iterator

import tree_sitter
import tree_sitter_bash
from msgspec import Struct

from buildbeat.config.shell import UnsupportedScript

STATEMENT_TYPES = frozenset(
    {
        *("command", "declaration_command", "unset_command", "test_command", "variable_assignment"),
        *("variable_assignments", "negated_command", "pipeline", "list", "redirected_statement", "subshell"),
        *("compound_statement", "for_statement", "c_style_for_statement", "while_statement", "if_statement"),
        *("case_statement", "function_definition"),
    }
)
_SIMPLE_TYPES = frozenset({"command", "declaration_command", "unset_command", "test_command"})
_SINGLE_LINE_TYPES = _SIMPLE_TYPES | {"variable_assignments", "redirected_statement", "file_redirect"}
_OPERATORS = frozenset({"&&", "||", "|", "|&", "!"})
_PLACEHOLDER = r"(?<!\$)\{[\w.-]+\}"
_HEREDOC_OPERATOR = re.compile(r"""<<(-?)[ \t]*((?:'[^']*'|"[^"]*"|\\.|[^\s;&|<>()'"\\])+)""")
#: The grammar rejects some of these, such as `${text:$i:1}` and `$((10#$n))`. They contain no command.
_COMPLEX_EXPANSION = r"""\$\{[^{}()`'"\n]*\}|\$\(\([^()`\n]*\)\)"""
_MAX_DEPTH = 100


class Node(Struct, frozen=True):
    type: str
    start: int
    end: int
    text: str
    children: tuple["Node", ...]

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def list_commands(self) -> list["Node"]:
        """Return the simple commands in this node, in source order."""
        return [node for node in self.walk() if node.type in _SIMPLE_TYPES]

    @property
    def arguments(self) -> list["Node"]:
        """The name and arguments of a simple command, without its assignments and redirections."""
        if self.type not in _SIMPLE_TYPES:
            return []
        return [child for child in self.children if not child.type.endswith(("_assignment", "_redirect"))]

    @property
    def words(self) -> list[str]:
        return [argument.text.strip("'\"") for argument in self.arguments]

    @property
    def program(self) -> str:
        return self.words[0].rpartition("/")[2] if self.words else ""


class Stage(Struct, frozen=True):
    """One command of a pipeline. `end` includes its redirections."""

    nodes: tuple[Node, ...]

    @property
    def command(self) -> Node:
        return self.nodes[0]

    @property
    def start(self) -> int:
        return self.nodes[0].start

    @property
    def end(self) -> int:
        return self.nodes[-1].end


class Pipeline(Struct, frozen=True):
    #: `&&` or `||`; empty for the first pipeline of a statement.
    operator: str
    #: The offset of the `!`, if the pipeline is negated.
    negation: int | None
    stages: tuple[Stage, ...]

    @property
    def start(self) -> int:
        return self.stages[0].start if self.negation is None else self.negation

    @property
    def end(self) -> int:
        return self.stages[-1].end

    @property
    def nodes(self) -> list[Node]:
        return [node for stage in self.stages for node in stage.nodes]


class Heredoc(Struct, frozen=True):
    operator_start: int
    body_start: int
    body_end: int
    #: Whether the delimiter is quoted, so that the shell expands nothing in the body.
    is_literal: bool


class ParsedScript(Struct, frozen=True):
    root: Node
    heredocs: tuple[Heredoc, ...]


def parse_script(script: str) -> ParsedScript:
    """Raise UnsupportedScript, quoting the line, if `script` has a syntax error."""
    parser = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))
    masked = re.sub(rf"{_PLACEHOLDER}|[^\x00-\x7f]", lambda match: "_" * len(match[0]), script)
    heredocs = []
    while True:
        tree = parser.parse(f"{masked}\n".encode())
        root = _convert_node(tree.root_node, script, 0)
        if masking := _mask_first_heredoc(root, script, masked):
            heredoc, masked = masking
            heredocs.append(heredoc)
            continue
        corrected = _mask_missed_newline(root, masked) or masked
        if corrected == masked and tree.root_node.has_error:
            corrected = re.sub(_COMPLEX_EXPANSION, lambda match: "$".ljust(len(match[0]), "x"), masked)
        if corrected == masked:
            break
        masked = corrected
    if tree.root_node.has_error:
        offset = next((node.start for node in root.walk() if node.type == "ERROR"), len(script))
        raise UnsupportedScript(
            f"cannot parse the shell line `{get_source_line(script, offset)}`; "
            "fix its syntax, or move it to a script file and run that"
        )
    return ParsedScript(root, tuple(heredocs))


def get_source_line(script: str, offset: int) -> str:
    script = script.rstrip()
    return script[script.rfind("\n", 0, offset) + 1 :].partition("\n")[0].strip()


def has_pipefail(script: str) -> bool:
    commands = parse_script(script).root.list_commands()
    return any(command.program == "set" and "pipefail" in command.words for command in commands)


def split_pipelines(statement: Node) -> list[Pipeline]:
    """Group a statement by the shell's precedence. The grammar attaches `!` and redirections to the wrong nodes."""
    pipelines: list[Pipeline] = []
    stages: list[Stage] = []
    nodes: list[Node] = []
    operator = ""
    negation = None
    for token in _flatten_statement(statement):
        if token.type == "!":
            negation = token.start
        elif token.type not in _OPERATORS:
            nodes.append(token)
        else:
            stages.append(Stage(tuple(nodes)))
            nodes = []
            if token.type in ("&&", "||"):
                pipelines.append(Pipeline(operator, negation, tuple(stages)))
                operator, negation, stages = token.type, None, []
    return [*pipelines, Pipeline(operator, negation, (*stages, Stage(tuple(nodes))))]


def _flatten_statement(node: Node) -> Iterator[Node]:
    if node.type in ("list", "pipeline", "negated_command", "redirected_statement"):
        for child in node.children:
            yield from _flatten_statement(child)
    else:
        yield node


def _convert_node(node: tree_sitter.Node, script: str, depth: int) -> Node:
    if depth > _MAX_DEPTH:
        raise UnsupportedScript(f"the shell line nests more than {_MAX_DEPTH} levels; move it to a script file")
    children = tuple(_convert_node(child, script, depth + 1) for child in node.children if child.type != "comment")
    start = node.start_byte
    end = min(children[-1].end if children and node.type in STATEMENT_TYPES else node.end_byte, len(script))
    return Node("ERROR" if node.is_missing else node.type, start, end, script[start:end], children)


def _mask_first_heredoc(root: Node, script: str, masked: str) -> tuple[Heredoc, str] | None:
    """Turn `<<EOF` into a redirection from a file and blank the body, which is data."""
    for parent in root.walk():
        if parent.type not in ("heredoc_redirect", "ERROR"):
            continue
        for token in parent.children:
            match = _HEREDOC_OPERATOR.match(masked, token.start) if token.type in ("<<", "<<-") else None
            if match is None:
                continue
            delimiter = re.sub(r"""['"\\]""", "", script[match.start(2) : match.end(2)])
            indent = r"\t*" if match[1] else ""
            body = re.compile(rf"(?<!\\)\n(?:.*\n)*?{indent}{re.escape(delimiter)}(?=\n|\Z)")
            visible = "".join(" " if shown == " " else typed for shown, typed in zip(masked, script, strict=True))
            body_match = body.search(visible, match.end()) or body.search(script, match.end())
            if body_match is None:
                line = get_source_line(script, token.start)
                raise UnsupportedScript(f"the here-document in `{line}` has no closing line `{delimiter}`")
            redirection = "<".ljust(len(match[0]), "_")
            blank_body = "\n".ljust(len(body_match[0]))
            operator_line = masked[: match.start()] + redirection + masked[match.end() : body_match.start()]
            body_end = script.rindex("\n", 0, body_match.end())
            is_literal = len(delimiter) != len(match[2])
            heredoc = Heredoc(token.start, min(body_match.start() + 1, body_end), body_end, is_literal)
            return heredoc, operator_line + blank_body + masked[body_match.end() :]
    return None


def _mask_missed_newline(root: Node, masked: str) -> str | None:
    """After some pipelines the grammar reads the next line as more arguments. A `;` makes the end explicit."""
    for node in root.walk():
        if node.type not in _SINGLE_LINE_TYPES or node.text.startswith("[["):
            continue
        for left, right in zip(node.children, node.children[1:], strict=False):
            gap_end = right.start + masked.startswith("\n", right.start)
            if match := re.compile(r"(?:#.*)?(?<!\\)\n").search(masked, left.end, gap_end):
                return masked[: match.start()] + ";".ljust(len(match[0])) + masked[match.end() :]
    return None

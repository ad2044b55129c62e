"""Inserts calls to the functions of `runtime` into a shell script.

Invariants: no newline is inserted, so here-documents stay attached to their lines; and no command is moved into a
context that suppresses the script's own `set -e`, except as a pipeline stage or inside a substitution.
"""

from collections.abc import Iterable, Sequence
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from buildbeat.config.shell import SHELLS, UnsupportedScript, find_script_index, idioms, make_script_strict
from buildbeat.config.shell.jobs import JobKind, classify_job, is_wait_for_killed_job
from buildbeat.config.shell.runtime import SIGPIPE_STATUS, add_runtime
from buildbeat.config.shell.syntax import (
    STATEMENT_TYPES,
    Node,
    Pipeline,
    Stage,
    get_source_line,
    parse_script,
    split_pipelines,
)
from buildbeat.config.shell.words import escape_heredoc_body, quote_heredoc_body, quote_script, unquote_script

_BLOCK_TYPES = ("program", "subshell", "compound_statement", "do_group", "else_clause", "case_item")
_LOOP_TYPES = ("for_statement", "c_style_for_statement", "while_statement")
#: The commands inside these are checked, so their own exit status adds nothing.
_COMPOUND_TYPES = (*_LOOP_TYPES, "compound_statement", "if_statement", "case_statement", "function_definition")
_NO_MATCH_STATUS = 1

#: A source range and its replacement.
Edit = tuple[int, int, str]


class Use(Enum):
    """What the script does with an exit status."""

    #: Nothing, so a failure ends the script.
    UNHANDLED = auto()
    #: It reaches an enclosing construct that checks it.
    PROPAGATED = auto()
    #: It is only printed, so a failure ends the script after that.
    REPORTED = auto()
    #: It is handled as a failure, so it must include the failures of the commands inside.
    CAPTURED = auto()
    #: The same for the `a` of `if ! a; then exit 1; fi`. Under any other use a negated pipeline is not rewritten.
    NEGATED_CAPTURE = auto()
    #: It is a condition whose failure may be the passing outcome, so it must stay as the shell computes it.
    CONDITION = auto()


class Context(Struct, frozen=True):
    in_loop: bool = False
    #: Inside an argument of `test`, where a search that matches nothing is a result.
    in_test: bool = False


def rewrite_script(script: str) -> str:
    rewriter = _Rewriter(script)
    rewritten = rewriter.render_script(Use.PROPAGATED)
    return add_runtime(rewritten) if rewritten != script else script


class _Rewriter:
    def __init__(self, script: str) -> None:
        self.script = script
        parsed = parse_script(script)
        self.root = parsed.root
        self.heredocs = parsed.heredocs
        #: Bodies lie between statements, so `apply_edits` inserts these wherever it copies their range.
        self.heredoc_edits: set[Edit] = set()
        definitions = (node for node in self.root.walk() if node.type == "function_definition")
        self.function_names = {child.text for node in definitions for child in node.children if child.type == "word"}
        self.status_variables = idioms.find_status_variables(self.root)

    def render_script(self, last_use: Use) -> str:
        return self.apply_edits(0, len(self.script), self.edit_block(self.root.children, Context(), last_use))

    def apply_edits(self, start: int, end: int, edits: Iterable[Edit]) -> str:
        parts = []
        for edit_start, edit_end, text in edits:
            parts += [self.copy_source(start, edit_start), text]
            start = edit_end
        return "".join(parts) + self.copy_source(start, end)

    def copy_source(self, start: int, end: int) -> str:
        parts = []
        for body_start, body_end, text in sorted(self.heredoc_edits):
            if start <= body_start and body_end <= end:
                parts += [self.script[start:body_start], text]
                start = body_end
        return "".join(parts) + self.script[start:end]

    def rewrite_heredocs(self, stage: Stage, context: Context) -> None:
        """Rewrite a here-document that a shell runs, or else the command substitutions in it."""
        words = stage.command.words
        is_shell = stage.command.program in SHELLS and all(word[:1] in ("-", "+") for word in words[1:2])
        is_shell &= find_script_index(words) is None
        redirections = [node for node in stage.nodes if node.type == "file_redirect"]
        for heredoc in self.heredocs:
            if not any(node.start <= heredoc.operator_start < node.end for node in redirections):
                continue
            body = self.script[heredoc.body_start : heredoc.body_end]
            if heredoc.is_literal:
                text = make_script_strict(body) if is_shell else body
            else:
                text = _rewrite_expanded_body(body, is_shell, context)
            self.heredoc_edits.add((heredoc.body_start, heredoc.body_end, text))

    def render_node(self, node: Node, context: Context) -> str:
        return self.apply_edits(node.start, node.end, self.edit_children(node, context))

    def edit_children(self, node: Node, context: Context) -> list[Edit]:
        if node.type in _BLOCK_TYPES:
            return self.edit_block(node.children, context, Use.UNHANDLED)
        if node.type in ("if_statement", "elif_clause"):
            return self.edit_conditional(node, (), context)
        if node.type in ("command_substitution", "process_substitution"):
            return self.edit_substitution(node, context)
        context = replace(context, in_loop=context.in_loop or node.type in _LOOP_TYPES)
        context = replace(context, in_test=context.in_test or idioms.is_test(node))
        script_word = self.find_script_word(node)
        edits = []
        for child in node.children:
            if child is script_word:
                text = self.render_nested_script(child, node.program == "eval", context)
            elif node.type == "while_statement" and child.type in STATEMENT_TYPES:
                is_filtered = idioms.has_final_filter(split_pipelines(child)[-1])
                text = self.render_statement(child, Use.CAPTURED if is_filtered else Use.CONDITION, context)
            else:
                text = self.render_node(child, context)
            edits.append((child.start, child.end, text))
        return edits

    def edit_block(self, children: Sequence[Node], context: Context, last_use: Use) -> list[Edit]:
        statements = [child for child in children if child.type in STATEMENT_TYPES]
        edits = []
        for index, child in enumerate(children):
            later = [statement for statement in statements if statement.start >= child.end]
            if child.type not in STATEMENT_TYPES:
                text = self.render_node(child, context)
            elif index + 1 < len(children) and children[index + 1].type == "&":
                text = self.render_job(child, context)
            elif later and any("PIPESTATUS" in read.text for read in idioms.list_status_reads(later[0])):
                text = child.text  # any inserted command would overwrite the array
            else:
                text = self.render_statement(child, self.get_use(child, later[0]) if later else last_use, context)
            edits.append((child.start, child.end, text))
        return edits

    def get_use(self, statement: Node, next_statement: Node) -> Use:
        reads = idioms.list_status_reads(next_statement)
        if not reads:
            return Use.UNHANDLED
        if not any(idioms.is_status_used(read, self.root) for read in reads):
            return Use.REPORTED
        return Use.CONDITION if idioms.is_predicate(split_pipelines(statement)[-1]) else Use.CAPTURED

    def edit_conditional(self, node: Node, later_clauses: Sequence[Node], context: Context) -> list[Edit]:
        then_index = next(index for index, child in enumerate(node.children) if child.type == "then")
        own_clauses = [child for child in node.children if child.type in ("elif_clause", "else_clause")]
        body_end = own_clauses[0].start if own_clauses else node.end
        on_success = [child for child in node.children[then_index + 1 :] if child.start < body_end]
        on_failure = [*own_clauses, *later_clauses]
        condition = [child for child in node.children[:then_index] if child.type in STATEMENT_TYPES][-1]
        last_pipeline = split_pipelines(condition)[-1]
        use = self.get_condition_use(last_pipeline, on_success, on_failure)
        edits = self.edit_block(node.children[:then_index], context, use)
        edits += self.edit_block(on_success, context, Use.UNHANDLED)
        for index, clause in enumerate(own_clauses):
            if clause.type == "elif_clause":
                edits += self.edit_conditional(clause, own_clauses[index + 1 :], context)
            else:
                edits += self.edit_children(clause, context)
        return edits

    def get_condition_use(self, pipeline: Pipeline, on_success: Sequence[Node], on_failure: Sequence[Node]) -> Use:
        """A hidden failure may select the other branch only if that cannot turn a failing script into a passing one."""
        if pipeline.negation is not None:
            on_success, on_failure = on_failure, on_success
        if idioms.is_failure_exit(on_success):
            return Use.CONDITION
        if idioms.is_failure_exit(on_failure) or idioms.has_final_filter(pipeline):
            return Use.CAPTURED if pipeline.negation is None else Use.NEGATED_CAPTURE
        return Use.CONDITION

    def edit_substitution(self, node: Node, context: Context) -> list[Edit]:
        statements = [child for child in node.children if child.type in STATEMENT_TYPES]
        if not statements or node.text.startswith(">("):
            return []
        if len(statements) == 1 and idioms.is_optional_text(split_pipelines(statements[0])):
            return []
        inner_context = replace(context, in_loop=False)
        edits = self.edit_block(node.children, inner_context, Use.PROPAGATED)
        if node.children[-2].type == "&":
            return edits
        start, end = statements[0].start, statements[-1].end
        text = self.apply_edits(start, end, (edit for edit in edits if start <= edit[0] < end))
        tolerated = SIGPIPE_STATUS if node.type == "process_substitution" else 0
        if context.in_test and idioms.is_predicate(split_pipelines(statements[-1])[-1]):
            tolerated = _NO_MATCH_STATUS
        return [(start, end, _record_status(text, tolerated))]

    def find_script_word(self, command: Node) -> Node | None:
        if command.type != "command" or idioms.is_reporting(command):
            return None
        index = 1 if command.program == "eval" and len(command.words) == 2 else find_script_index(command.words)
        return command.arguments[index] if index else None

    def render_nested_script(self, word: Node, shares_shell: bool, context: Context) -> str:
        quoted = unquote_script(word)
        if shares_shell:
            script = _Rewriter(quoted.text).render_script(Use.PROPAGATED)
        else:
            script = make_script_strict(quoted.text)
        if script == quoted.text:
            return self.render_node(word, context)
        return quote_script(script, [self.render_node(node, context).lstrip() for node in quoted.expansions])

    def render_job(self, job: Node, context: Context) -> str:
        kind = classify_job(job, self.root)
        context = replace(context, in_loop=False)
        if kind is JobKind.ABANDONED:
            raise UnsupportedScript(
                f"the background job in `{get_source_line(self.script, job.start)}` may still be running when the "
                "script ends, so its failure would be lost; add `wait`, or `trap 'kill $!' EXIT` if it is a server"
            )
        if kind is JobKind.KILLED:
            return self.render_statement(job, Use.CONDITION, context)
        text = self.render_statement(job, Use.CAPTURED, context)
        return text if kind is JobKind.AWAITED_BY_PID else _record_status(text, 0)

    def render_statement(self, statement: Node, use: Use, context: Context) -> str:
        pipelines = split_pipelines(statement)
        edits = []
        for index, pipeline in enumerate(pipelines):
            own_use = self.get_operand_use(pipelines, index, use)
            is_retried = context.in_loop and use is Use.UNHANDLED and _is_retried(pipelines, index)
            text = self.render_pipeline(pipeline, Use.CAPTURED if is_retried else own_use, context)
            if is_retried:
                text = f'{{ {text} && :; _bb_retry=$?; _bb_return "$_bb_retry"; }}'
            edits.append((pipeline.start, pipeline.end, text))
        return self.apply_edits(statement.start, statement.end, edits)

    def get_operand_use(self, pipelines: Sequence[Pipeline], index: int, statement_use: Use) -> Use:
        """Return what an `&&` or `||` list does with the exit status of `pipelines[index]`."""
        pipeline = pipelines[index]
        later = pipelines[index + 1 :]
        if not later:
            return statement_use
        if statement_use in (Use.CONDITION, Use.NEGATED_CAPTURE):
            return Use.CONDITION
        handler = next((operand for operand in later if operand.operator == "||"), None)
        consequents = later[: later.index(handler)] if handler else later
        on_success = consequents[-1].nodes if consequents else []
        if handler:
            is_recovery = not (idioms.is_predicate(pipeline) or idioms.is_jump([*on_success, *handler.nodes]))
            is_recovery &= not idioms.is_failure_exit(on_success)
            return Use.CAPTURED if is_recovery else self.get_condition_use(pipeline, on_success, handler.nodes)
        if self.is_conditional(pipeline, later):
            return self.get_condition_use(pipeline, on_success, [])
        return statement_use

    def is_conditional(self, pipeline: Pipeline, consequents: Sequence[Pipeline]) -> bool:
        """Return whether `pipeline && consequents` means `if`, as `[ -f .env ] && . ./.env` and `a && exit 1` do."""
        on_success = consequents[-1].nodes
        if idioms.is_success_exit(on_success) and not idioms.is_predicate(pipeline):
            later_commands = (node for node in self.root.list_commands() if node.start >= consequents[-1].end)
            return any(not idioms.is_inert(node) or idioms.is_failure_exit([node]) for node in later_commands)
        if idioms.is_jump(on_success):
            return True
        if not idioms.is_predicate(pipeline):
            return False
        names = {node.text for outer in pipeline.nodes for node in outer.walk() if node.type.endswith("variable_name")}
        actions = [operand for operand in consequents if not idioms.is_predicate(operand)]
        if names & {"?", *self.status_variables} or (actions and idioms.is_environment_test(pipeline, self.root)):
            return True
        return bool(actions) and all(map(idioms.is_state_change, actions))

    def render_pipeline(self, pipeline: Pipeline, use: Use, context: Context) -> str:
        start = pipeline.stages[0].start
        original = self.script[start : pipeline.end]
        commands = [command for node in pipeline.nodes for command in node.list_commands()]
        calls_function = any(command.program in self.function_names for command in commands)
        if use is Use.CONDITION or (pipeline.negation is not None and use is not Use.NEGATED_CAPTURE):
            text = _wrap_in_scope(original, "ignore") if calls_function else original
        else:
            text = self.apply_edits(start, pipeline.end, self.edit_stages(pipeline.stages, context))
            if use in (Use.CAPTURED, Use.NEGATED_CAPTURE, Use.REPORTED) and (calls_function or text != original):
                text = _wrap_in_scope(text, "capture")
        is_rewritten = text != original
        text = self.script[pipeline.start : start] + text
        command = pipeline.stages[0].command
        if use in (Use.CAPTURED, Use.NEGATED_CAPTURE, Use.CONDITION):
            return text
        if command.program == "set" and any(word[:1] == "+" and "e" in word for word in command.words):
            return f"{{ {text}; _bb_abort=0; }}"
        if is_wait_for_killed_job(command, self.root):
            return f"{{ {text} || :; }}"
        if use is Use.REPORTED:
            return f"{{ {text}; _bb_record; }}"
        if len(pipeline.nodes) == 1 and pipeline.negation is None:
            if command.type in _LOOP_TYPES and "_bb_retry=$?" in text:
                return f'{{ _bb_retry=0; {text}; _bb_return "$_bb_retry"; _bb_check; }}'
            if command.type in _COMPOUND_TYPES and not idioms.is_test(command):
                return text
        if use is Use.PROPAGATED and not is_rewritten:
            return text
        is_result = use is Use.PROPAGATED and context.in_test and idioms.is_predicate(pipeline)
        return f"{{ {text}; _bb_check {_NO_MATCH_STATUS}; }}" if is_result else f"{{ {text}; _bb_check; }}"

    def edit_stages(self, stages: Sequence[Stage], context: Context) -> list[Edit]:
        """A consumer that exits early drains its input, so that the producer finishes and reports its own status."""
        edits = []
        for index, stage in enumerate(stages):
            if index + 1 < len(stages) and idioms.is_unbounded(stages[: index + 1]):
                continue
            self.rewrite_heredocs(stage, context)
            node_edits = [(node.start, node.end, self.render_node(node, context)) for node in stage.nodes]
            text = self.apply_edits(stage.start, stage.end, node_edits)
            if index + 1 < len(stages):
                is_result = context.in_test or stages[-1].command.program in ("wc", "xargs")
                tolerated = _NO_MATCH_STATUS if is_result and idioms.is_search(stage.command) else 0
                text = _record_status(text, tolerated)
            if index > 0 and not idioms.is_unbounded(stages[:index]):
                text = f"{{ {text}; _bb_drain; }}"
            edits.append((stage.start, stage.end, text))
        return edits


def _is_retried(pipelines: Sequence[Pipeline], index: int) -> bool:
    """Return whether `pipelines[index]` is the `a` of `a && break`. Only its status in the last iteration counts."""
    later = pipelines[index + 1 :]
    if not later or idioms.is_predicate(pipelines[index]) or any(operand.operator == "||" for operand in later):
        return False
    return idioms.is_success_exit(later[-1].nodes)


def _rewrite_expanded_body(body: str, is_script: bool, context: Context) -> str:
    """`body` belongs to a here-document whose delimiter is not quoted, so the outer shell expands it."""
    if not is_script and "$(" not in body and "`" not in body:
        return body
    rewriter = _Rewriter(quote_heredoc_body(body))
    quoted = unquote_script(next(node for node in rewriter.root.walk() if node.type == "string"))
    script = make_script_strict(quoted.text) if is_script else quoted.text
    return escape_heredoc_body(script, [rewriter.render_node(node, context).lstrip() for node in quoted.expansions])


def _record_status(text: str, tolerated_status: int) -> str:
    """The subshell keeps an `exit` or `exec` in `text` from skipping `_bb_record`."""
    return f"{{ ( {text} ) || _bb_record {tolerated_status}; }}"


def _wrap_in_scope(text: str, mode: str) -> str:
    return f"{{ _bb_open {mode} && :; {text}; _bb_close; }}"

"""Classifies shell commands by what their exit status means."""

import re
from collections.abc import Sequence

from buildbeat.config.shell.syntax import Node, Pipeline, Stage

_REPORTING = frozenset({"echo", "printf"})
_INERT = _REPORTING | {"true", ":", "sleep", "exit"}
_TESTS = frozenset({"[", "[[", "test"})
_LOOKUPS = frozenset({"which", "type", "hash"})
_SEARCHES = frozenset({"grep", "egrep", "fgrep", "rg", "pgrep"})
#: The exit status of these says nothing about their input.
_FILTERS = frozenset({"tee", "cat", "head", "tail", "cut", "sed", "tr", "sort", "uniq", "ts"})
_STATE_CHANGES = frozenset({".", "source", "export", "unset", "set", "cd", "shift", "rm", "cp", "mkdir", "kill"})
_JUMPS = frozenset({"exit", "return", "break", "continue"})
_STATUS_PARAMETER = r"\$\{?\?"


def is_inert(command: Node) -> bool:
    return command.program in _INERT


def is_reporting(command: Node) -> bool:
    return command.program in _REPORTING


def is_test(command: Node) -> bool:
    return command.program in _TESTS or command.text.startswith("((")


def is_search(command: Node) -> bool:
    """Return whether exit status 1 means that nothing matched."""
    return command.program in _SEARCHES or command.words[:2] == ["git", "grep"]


def is_predicate(pipeline: Pipeline) -> bool:
    """Return whether `pipeline` asks a question, as `[ -f x ]` and `a | grep -q x` do."""
    command = pipeline.stages[-1].command
    return is_test(command) or is_search(command) or _is_lookup(command)


def is_optional_text(pipelines: Sequence[Pipeline]) -> bool:
    """Return whether `pipelines` only select text, as in `$([ -n "$X" ] && echo --flag)`."""
    *conditions, last = pipelines
    if any(len(pipeline.stages) > 1 or len(pipeline.stages[0].command.list_commands()) > 1 for pipeline in pipelines):
        return False
    return bool(conditions) and all(map(is_predicate, conditions)) and is_reporting(last.stages[0].command)


def is_environment_test(pipeline: Pipeline, root: Node) -> bool:
    """Return whether `pipeline` only tests for a program or an inherited variable, which `root` cannot affect."""
    command = pipeline.stages[-1].command
    assigned_names = {node.children[0].text for node in root.walk() if node.type == "variable_assignment"}
    names = {node.text for node in command.walk() if node.type == "variable_name"}
    reads_other_state = re.search(r"\$\(|`|\s-[b-mp-y]\s", command.text)
    is_inherited = bool(names) and all(map(str.isupper, names)) and not names & assigned_names
    return _is_lookup(command) or (is_test(command) and is_inherited and not reads_other_state)


def _is_lookup(command: Node) -> bool:
    return command.program in _LOOKUPS or command.words[:2] == ["command", "-v"]


def has_final_filter(pipeline: Pipeline) -> bool:
    return len(pipeline.stages) > 1 and pipeline.stages[-1].command.program in _FILTERS


def is_unbounded(stages: Sequence[Stage]) -> bool:
    """Return whether the last of `stages` writes until it gets SIGPIPE."""
    command = stages[-1].command
    if command.program in ("yes", "ping") or re.match(r"while\s+(:|true)[\s;]", command.text):
        return True
    if any(re.search(r"/dev/(u?random|zero)\b", node.text) for node in stages[-1].nodes):
        return command.program != "head"
    if {"tail", "logs", "journalctl"} & set(command.words):
        return any(re.fullmatch(r"-\w*[fF]\w*|--follow.*", word) for word in command.words)
    return len(stages) > 1 and command.program in _FILTERS - {"head"} and is_unbounded(stages[:-1])


def get_final_command(nodes: Sequence[Node]) -> Node | None:
    """Return the command that `nodes` end with, looking into groups."""
    commands = [command for node in nodes for command in node.list_commands()]
    return max(commands, key=lambda command: command.end, default=None)


def is_failure_exit(nodes: Sequence[Node]) -> bool:
    command = get_final_command(nodes)
    if command is None:
        return False
    return command.program == "false" or (command.program in ("exit", "return") and command.words[1:] != ["0"])


def is_success_exit(nodes: Sequence[Node]) -> bool:
    """Return whether `nodes`, run after a command has succeeded, leave the loop, function or script."""
    command = get_final_command(nodes)
    if command is None:
        return False
    return command.program == "break" or (command.program in ("exit", "return") and command.words[1:] in ([], ["0"]))


def is_jump(nodes: Sequence[Node]) -> bool:
    command = get_final_command(nodes)
    return command is not None and command.program in _JUMPS


def is_state_change(pipeline: Pipeline) -> bool:
    """Return whether `pipeline` prepares or cleans up, and so cannot be an assertion."""
    command = pipeline.stages[0].command
    return command.type == "variable_assignment" or command.program in _STATE_CHANGES


def list_status_reads(statement: Node) -> list[Node]:
    """Return the expansions in `statement` that read the exit status of the statement before it."""
    first_end = min((command.end for command in statement.list_commands()), default=statement.end)
    expansions = (node for node in statement.walk() if node.type in ("simple_expansion", "expansion"))
    return [
        node
        for node in expansions
        if node.start < first_end and (re.match(_STATUS_PARAMETER, node.text.strip()) or "PIPESTATUS" in node.text)
    ]


def find_status_variables(root: Node) -> set[str]:
    """Return the names of the variables that are assigned from `$?`."""
    assignments = (node for node in root.walk() if node.type == "variable_assignment")
    return {node.children[0].text for node in assignments if re.search(_STATUS_PARAMETER, node.text)}


def is_status_used(read: Node, root: Node) -> bool:
    """Return whether the exit status that `read` expands decides anything. Printing it does not."""
    ancestors = [node for node in root.walk() if node.start <= read.start and read.end <= node.end]
    if any(map(is_reporting, ancestors)):
        return False
    assignment = next((node for node in reversed(ancestors) if node.type == "variable_assignment"), None)
    if assignment is None:
        return True
    reports = [command for command in root.list_commands() if is_reporting(command)]
    name = assignment.children[0].text
    for node in root.walk():
        is_reference = node.type == "variable_name" and node.text == name
        is_reference |= node.type in ("raw_string", "word") and bool(re.search(rf"^{name}$|\$\{{?{name}\b", node.text))
        is_excluded = any(outer.start <= node.start < outer.end for outer in (assignment, *reports))
        if is_reference and not is_excluded and not root.text.startswith("=", node.end - root.start):
            return True
    return False

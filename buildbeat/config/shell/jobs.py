"""Decides what the exit status of a background job means."""

import re
from enum import Enum, auto

from buildbeat.config.shell.idioms import is_inert, is_reporting
from buildbeat.config.shell.syntax import Node

_KILL = r"\b(p?kill|killall)\b(?! +-0)"
_READINESS_PROBE = r"^sleep\b|\bwait[-_]\w+|--retry|--wait"


class JobKind(Enum):
    #: The script kills it, so its exit status means nothing.
    KILLED = auto()
    #: `wait PID` returns its exit status to the script.
    AWAITED_BY_PID = auto()
    #: Its failure is not seen by the script: a bare `wait` follows, or it is a server that later commands use.
    UNOBSERVED = auto()
    #: The script may end before the job does.
    ABANDONED = auto()


def classify_job(job: Node, root: Node) -> JobKind:
    reference = _get_pid_pattern(job, root)
    if _is_killed(job, root):
        return JobKind.KILLED
    later_commands = [command for command in root.list_commands() if command.start >= job.end]
    shell = _get_enclosing_shell(job, root)
    waits = [command for command in later_commands if command.program == "wait"]
    waits = [command for command in waits if _get_enclosing_shell(command, root) is shell]
    for wait in waits:
        if len(wait.words) == 2 and _has_job_reference(wait, job, reference, root):
            return JobKind.AWAITED_BY_PID
    if any(_can_wait_for(wait, job, reference, root) for wait in waits):
        return JobKind.UNOBSERVED
    probes = [node for node in root.walk() if node.start >= job.end and _is_readiness_probe(node)]
    if probes and any(command.start > probes[0].start and not is_inert(command) for command in later_commands):
        return JobKind.UNOBSERVED
    return JobKind.ABANDONED


def is_wait_for_killed_job(command: Node, root: Node) -> bool:
    """Return whether `command` is the `wait` of `kill PID; wait PID`, which returns the signal's status."""
    if command.program != "wait" or len(command.words) < 2:
        return False
    kills = (node for node in root.list_commands() if node.program == "kill" and re.search(_KILL, node.text))
    return any(kill.end <= command.start and set(command.words[1:]) <= set(kill.words) for kill in kills)


def _list_jobs(root: Node) -> list[Node]:
    pairs = (pair for node in root.walk() for pair in zip(node.children, node.children[1:], strict=False))
    return [statement for statement, terminator in pairs if terminator.type == "&"]


def _is_latest_job(job: Node, offset: int, root: Node) -> bool:
    """Return whether `$!` at `offset` is the process id of `job`."""
    return job.end <= offset and not any(job.end < other.end <= offset for other in _list_jobs(root))


def _get_pid_pattern(job: Node, root: Node) -> str | None:
    """Return a pattern that matches an expansion of the variable that holds only the process id of `job`."""
    for node in root.walk():
        match = re.fullmatch(r'(\w+)="?\$\{?!\}?"?', node.text) if node.type == "variable_assignment" else None
        if match and _is_latest_job(job, node.start, root):
            return rf"\$\{{?{match[1]}\b"
    return None


def _has_job_reference(command: Node, job: Node, reference: str | None, root: Node) -> bool:
    if reference and re.search(reference, command.text):
        return True
    return "$!" in command.text and _is_latest_job(job, command.start, root)


def _has_any_job_reference(command: Node, root: Node) -> bool:
    return any(_has_job_reference(command, job, _get_pid_pattern(job, root), root) for job in _list_jobs(root))


def _can_wait_for(wait: Node, job: Node, reference: str | None, root: Node) -> bool:
    return _has_job_reference(wait, job, reference, root) or not _has_any_job_reference(wait, root)


def _is_killed(job: Node, root: Node) -> bool:
    """A kill that names no job, such as `pkill x` or `kill 0`, applies to each job that is not waited for first."""
    reference = _get_pid_pattern(job, root)
    commands = [command for command in root.list_commands() if not is_reporting(command)]
    waits = [command for command in commands if command.program == "wait" and command.start >= job.end]
    first_wait = next((wait for wait in waits if _can_wait_for(wait, job, reference, root)), None)
    for command in commands:
        is_kill = command.program in ("kill", "pkill", "killall", "trap", "xargs") and re.search(_KILL, command.text)
        is_deferred = command.program == "trap" or command.start < job.start
        if not is_kill or (first_wait and (is_deferred or first_wait.start < command.start)):
            continue
        if _has_job_reference(command, job, reference, root) or not _has_any_job_reference(command, root):
            return True
    return False


def _get_enclosing_shell(node: Node, root: Node) -> Node:
    shells = (outer for outer in root.walk() if outer.type in ("subshell", "command_substitution"))
    return [root, *(shell for shell in shells if shell.start < node.start and node.end < shell.end)][-1]


def _is_readiness_probe(node: Node) -> bool:
    return node.type == "while_statement" or (node.type == "command" and bool(re.search(_READINESS_PROBE, node.text)))

"""The profile of Codex CLI. It reads deny rules only from user and project files, so the profile sets none."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path

from msgspec import Struct, field

from buildbeat.agents._profile import InvocationRequest, Profile
from buildbeat.agents._stream import (
    Count,
    StreamSummary,
    classify_error_text,
    classify_status,
    format_single_line,
    iter_lines,
    try_decode,
)
from buildbeat.config.model import Worker
from buildbeat.kernel.usage import Fault, Usage

_FAULT_PATTERNS: dict[Fault, str] = {
    "quota": r"quota exceeded|hit your usage limit|out of credits",
    "rate-limit": r"rate limit",
    "login": r"sign in again|not logged in",
    "service": r"high demand|at capacity",
    "network": r"connection failed|stream disconnected|error sending request|timed out",
}
#: Codex reports the failure of its sandbox's launcher only as the output of the command.
_LAUNCHER_ERROR = re.compile(r"(bwrap|sandbox-exec): ")
_CONFIGURATION_OPTIONS = ("-c", "--config", "--enable", "--disable", "-p", "--profile")


class FileChange(Struct):
    path: str


class Item(Struct):
    type: str = ""
    text: str = ""
    command: str = ""
    changes: list[FileChange] = []
    aggregated_output: str = ""
    exit_code: int | None = None


class TokenCounts(Struct):
    input_tokens: Count = 0
    cached_input_tokens: Count = 0
    output_tokens: Count = 0


class ErrorDetails(Struct):
    message: str = ""


class Event(Struct):
    type: str
    item: Item = field(default_factory=Item)
    message: str = ""
    error: ErrorDetails = field(default_factory=ErrorDetails)
    usage: TokenCounts | None = None


class Codex(Profile):
    program = "codex"
    login_command = ("codex", "login")
    conversation_id_key = "thread_id"
    home_paths = (".codex",)
    variables = (
        *("CODEX_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL", "CODEX_HOME", "CODEX_CA_CERTIFICATE"),
        *("OPENAI_ORGANIZATION", "OPENAI_PROJECT", "CODEX_OSS_*"),
    )

    def build_arguments(self, request: InvocationRequest) -> Iterator[str]:
        yield from ("exec", "--json")
        if request.readonly:
            # Even the base's hooks can run the candidate's code.
            yield from ("--sandbox", "read-only", "-c", "features.hooks=false")
        elif not any(argument.startswith(("--sandbox", "-s")) for argument in request.worker.argv):
            yield from ("--sandbox", "workspace-write", "-c", "sandbox_workspace_write.network_access=true")
        yield from ("-c", 'approval_policy="never"', "-c", "features.unbounded_connection_retries=false")
        # Without a network, analytics delay its exit by several seconds.
        yield from ("-c", "analytics.enabled=false")
        if url := request.env.get("OPENAI_BASE_URL"):
            yield from ("-c", f"openai_base_url={json.dumps(url)}")

    def build_sandbox_probe(self, worker: Worker) -> tuple[str, ...]:
        options: list[str] = []
        for argument, next_argument in pairwise((*worker.argv, "")):
            if argument in _CONFIGURATION_OPTIONS:
                options += (argument, next_argument)
            elif argument.partition("=")[0] in _CONFIGURATION_OPTIONS:
                options.append(argument)
        return (self.program, "sandbox", *options, "-c", 'sandbox_mode="read-only"', "--", "true")

    def build_resume_arguments(self, conversation: str) -> tuple[str, ...]:
        return ("resume", conversation, "-")

    def describe_event(self, line: str) -> str | None:
        match try_decode(line, Event):
            case Event("item.started", Item("command_execution") as item):
                return "running " + re.sub(r"(?s)^\S*sh -l?c (['\"]?)(.*)\1$", r"\2", item.command)
            case Event("item.completed", Item("file_change") as item):
                return "editing " + ", ".join(change.path for change in item.changes)
            case Event("item.completed", Item("agent_message") as item):
                return item.text
            case Event("error", message=message):
                return message
        return None

    def parse_stdout_line(self, line: str, summary: StreamSummary) -> None:
        match try_decode(line, Event):
            case Event("item.completed", Item("agent_message") as item):
                summary.message = item.text
                summary.clear_error()
            case Event("item.completed", Item("command_execution") as item):
                is_launch_failure = item.exit_code != 0 and _LAUNCHER_ERROR.match(item.aggregated_output)
                summary.record_read(item.aggregated_output if is_launch_failure else None)
            case Event("item.started"):
                summary.clear_error()
            case Event("turn.completed", usage=tokens):
                if tokens:
                    summary.add_usage(Usage(tokens.input_tokens, tokens.cached_input_tokens, tokens.output_tokens))
                    summary.is_usage_cumulative = True
                summary.record_success()
            case Event("turn.failed", error=ErrorDetails(message)) | Event("error", message=message):
                summary.record_failure(re.sub(r"^Reconnecting[^(]*\((.*)\)$", r"\1", message), _classify_error(message))

    def is_retry_limit_exceeded(self, line: str) -> bool:
        """Codex's built-in provider has no retry setting, and retries a rejected API key five times."""
        match try_decode(line, Event):
            case Event("error", message=message) if re.match(r"Reconnecting\W+[2-9]/", message):
                return _classify_error(message) == "login"
        return False


def find_sandbox_failure(output_paths: Iterable[Path]) -> str | None:
    """Return the launcher's error in the output of a plain command that wraps Codex, in text or JSON mode."""
    for line in chain.from_iterable(map(iter_lines, output_paths)):
        event = try_decode(line, Event) if line.startswith("{") else None
        output = event.item.aggregated_output if isinstance(event, Event) else line
        if _LAUNCHER_ERROR.match(output):
            return format_single_line(output)
    return None


def _classify_error(error: str) -> Fault | None:
    status = re.search(r"status:? (\d{3})\b", error)
    return classify_status(int(status[1])) if status else classify_error_text(error, _FAULT_PATTERNS)


PROFILE = Codex

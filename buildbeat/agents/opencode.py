"""The profile of OpenCode."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

from msgspec import Struct, field

from buildbeat.agents._profile import InvocationRequest, Profile
from buildbeat.agents._providers import AWS_VARIABLES, AZURE_VARIABLES, GOOGLE_CLOUD_VARIABLES
from buildbeat.agents._stream import Amount, Count, StreamSummary, classify_error_text, classify_status, try_decode
from buildbeat.agents._tools import format_tool_call, is_read_tool
from buildbeat.common.errors import BadInput
from buildbeat.kernel.usage import Fault, Usage

_FAULT_PATTERNS: dict[Fault, str] = {
    "quota": r"credit balance|exceeded your current quota|insufficient.(quota|balance)",
    "rate-limit": r"rate.limit|too many requests|exhausted",
    "network": r"cannot connect|timed out|ECONNRESET|socket",
}
#: OpenCode retries indefinitely and emits no event for it. Only its log reports the failure, without an HTTP status.
_FAILED_REQUEST_PATTERN = (
    r'timestamp=(\S+) level=ERROR \S+ message="stream error" .* small=false .* error\.error="(.*)"'
)
_FAILURE_THRESHOLD = 3
_PROVIDER_VARIABLES = {
    "GOOGLE": ("GEMINI_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY"),
    "AMAZON_BEDROCK": AWS_VARIABLES,
    "GOOGLE_VERTEX": GOOGLE_CLOUD_VARIABLES,
    "GOOGLE_VERTEX_ANTHROPIC": GOOGLE_CLOUD_VARIABLES,
    "AZURE": AZURE_VARIABLES,
}


class CacheTokenCounts(Struct):
    read: Count = 0
    write: Count = 0


class TokenCounts(Struct):
    input: Count = 0
    output: Count = 0
    reasoning: Count = 0
    cache: CacheTokenCounts = field(default_factory=CacheTokenCounts)


class ToolState(Struct):
    input: dict[str, object] = {}
    status: str = ""
    error: str = ""


class Part(Struct):
    text: str = ""
    tool: str = ""
    state: ToolState = field(default_factory=ToolState)
    reason: str = ""
    tokens: TokenCounts = field(default_factory=TokenCounts)
    cost: Amount = 0

    @property
    def is_truncated(self) -> bool:
        return self.reason == "unknown" and not self.usage.tokens

    @property
    def usage(self) -> Usage:
        """The step's usage. OpenCode reports a cost of 0 for a model whose price is unknown."""
        cache = self.tokens.cache
        input_tokens = self.tokens.input + cache.read + cache.write
        output_tokens = self.tokens.output + self.tokens.reasoning
        return Usage(input_tokens, cache.read, output_tokens, round(self.cost * 1e6) if self.cost else None)


class ErrorData(Struct, rename="camel"):
    message: str = ""
    status_code: int | None = None


class ErrorDetails(Struct):
    name: str = ""
    data: ErrorData = field(default_factory=ErrorData)


class Event(Struct):
    type: str
    part: Part = field(default_factory=Part)
    error: ErrorDetails = field(default_factory=ErrorDetails)
    timestamp: int = 0


class OpenCode(Profile):
    program = "opencode"
    login_command = ("opencode", "auth", "login")
    conversation_id_key = "sessionID"
    home_paths = (".local/share/opencode", ".local/state/opencode", ".config/opencode")
    variables = (
        *("OPENCODE_CONFIG", "OPENCODE_CONFIG_DIR", "OPENCODE_CONFIG_CONTENT"),
        *("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME"),
    )

    def __init__(self) -> None:
        self.consecutive_failure_count = 0

    def list_passed_variables(self, model: str | None) -> tuple[str, ...]:
        provider = re.sub(r"\W", "_", (model or "").partition("/")[0]).upper()
        provider_variables = _PROVIDER_VARIABLES.get(provider, ())
        return (
            *super().list_passed_variables(model),
            *provider_variables,
            f"{provider}_API_KEY",
            f"{provider}_BASE_URL",
        )

    def build_arguments(self, request: InvocationRequest) -> Iterator[str]:
        if "/" not in (request.worker.model or ""):
            raise BadInput(
                "An opencode worker needs `model: PROVIDER/MODEL`; `opencode models` lists them. "
                "Without one, OpenCode may send your code to its own hosted service."
            )
        yield from ("run", "--format", "json", "--print-logs", "--log-level", "ERROR")
        if not request.readonly:
            yield "--auto"

    def build_settings(self, request: InvocationRequest) -> dict[str, str]:
        rules: dict[str, object] = {}
        if request.readonly:
            rules = dict.fromkeys(("edit", "bash", "task"), "deny")
            # An unanswered permission prompt would end the review early. After a denial, it continues.
            allowed = {f"{directory}/*": "allow" for directory in request.readable_directories}
            rules["external_directory"] = {"*": "deny", **allowed}
        elif request.denied_prefixes:
            rules = {"bash": {f"{prefix} *": "deny" for prefix in request.denied_prefixes}}
        return {"OPENCODE_PERMISSION": json.dumps(rules)} if rules else {}

    def build_resume_arguments(self, conversation: str) -> tuple[str, ...]:
        return (f"--session={conversation}",)

    def describe_event(self, line: str) -> str | None:
        match try_decode(line, Event):
            case Event("tool_use", part):
                return format_tool_call(part.tool, part.state.input)
            case Event("text", part):
                return part.text
            case Event("error", error=error):
                return error.data.message
        return None

    def parse_stdout_line(self, line: str, summary: StreamSummary) -> None:
        match try_decode(line, Event):
            case Event("step_start", timestamp=timestamp):
                summary.message = None
                summary.last_progress_ms = timestamp
                summary.clear_error()
            case Event("text", part):
                summary.message = part.text
            case Event("tool_use", Part(tool=tool, state=state)) if is_read_tool(tool):
                summary.record_read(state.error if state.status == "error" else None)
            case Event("step_finish", Part(is_truncated=True)):
                summary.record_failure("the model's response was truncated", "network")
            case Event("step_finish", part):
                summary.add_usage(part.usage)
                if part.reason == "stop":
                    summary.record_success()
            case Event("error", error=ErrorDetails(name, ErrorData(message, status)), timestamp=timestamp):
                fault = classify_error_text(message, _FAULT_PATTERNS) or classify_status(status)
                summary.record_failure(message or name, "login" if name == "ProviderAuthError" else fault)
                summary.last_progress_ms = timestamp

    def parse_stderr_line(self, line: str, summary: StreamSummary) -> None:
        with suppress(ValueError):
            failure_match = re.match(_FAILED_REQUEST_PATTERN, line[:4000])
            # Ignore a failure that precedes the model's next response, or that an event has already reported.
            if (
                failure_match
                and datetime.fromisoformat(failure_match[1]).timestamp() * 1000 > summary.last_progress_ms + 1
            ):
                summary.record_failure(
                    failure_match[2], classify_error_text(failure_match[2], _FAULT_PATTERNS) or "service"
                )

    def is_retry_limit_exceeded(self, line: str) -> bool:
        if failure_match := re.match(_FAILED_REQUEST_PATTERN, line[:4000]):
            self.consecutive_failure_count += (
                _FAILURE_THRESHOLD if classify_error_text(failure_match[2], _FAULT_PATTERNS) == "rate-limit" else 1
            )
        match try_decode(line, Event):
            case Event("step_finish", part):
                self.consecutive_failure_count = self.consecutive_failure_count + 1 if part.is_truncated else 0
        return self.consecutive_failure_count >= _FAILURE_THRESHOLD


PROFILE = OpenCode

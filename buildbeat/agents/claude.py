"""The profile of Claude Code."""

import time
from collections.abc import Iterator, Mapping
from typing import ClassVar

from msgspec import Struct

from buildbeat.agents._profile import InvocationRequest, Profile
from buildbeat.agents._providers import AWS_VARIABLES, AZURE_VARIABLES, GOOGLE_CLOUD_VARIABLES
from buildbeat.agents._stream import Amount, Count, StreamSummary, classify_status, try_decode
from buildbeat.agents._tools import format_tool_call, is_read_tool
from buildbeat.kernel.usage import Fault, Usage

_FAULT_BY_ERROR: dict[str | None, Fault] = {
    "authentication_failed": "login",
    "billing_error": "quota",
    "rate_limit": "rate-limit",
    "server_error": "service",
}


class ContentBlock(Struct):
    type: str
    text: str = ""
    name: str = ""
    input: dict[str, object] = {}
    id: str = ""
    tool_use_id: str = ""
    is_error: bool = False
    content: object = ""


class Message(Struct):
    content: list[ContentBlock]


class AssistantEvent(Struct, tag="assistant"):
    message: Message
    error: str | None = None


class UserEvent(Struct, tag="user"):
    message: Message


class SystemEvent(Struct, tag="system"):
    subtype: str
    error: str | None = None
    error_status: int | None = None
    attempt: Count = 1
    retry_delay_ms: Amount = 0

    @property
    def requested_delay_ms(self) -> int | None:
        """The retry delay if it exceeds Claude Code's own backoff, which means that the service requested it."""
        return round(self.retry_delay_ms) if self.retry_delay_ms > 625 * 2 ** min(self.attempt, 7) else None


class TokenCounts(Struct):
    input_tokens: Count = 0
    cache_read_input_tokens: Count = 0
    cache_creation_input_tokens: Count = 0
    output_tokens: Count = 0


class ModelEvent(Struct):
    """An event of the model API's stream. The first has the input token count, and the last the output token count."""

    message: "ModelEvent | None" = None
    usage: TokenCounts | None = None


class StreamEvent(Struct, tag="stream_event"):
    event: ModelEvent


class RateLimitInfo(Struct, rename="camel"):
    status: str
    resets_at: Count | None = None


class RateLimitEvent(Struct, tag="rate_limit_event"):
    rate_limit_info: RateLimitInfo


class ModelUsage(Struct, rename="camel"):
    input_tokens: Count = 0
    cache_read_input_tokens: Count = 0
    cache_creation_input_tokens: Count = 0
    output_tokens: Count = 0


class ResultEvent(Struct, tag="result", rename={"models": "modelUsage"}):
    is_error: bool
    subtype: str = ""
    result: str | None = None
    errors: list[str] = []
    api_error: str | None = None
    api_error_status: int | None = None
    total_cost_usd: Amount | None = None
    #: Unlike `usage`, this counts subagents and a request that exceeded a limit.
    models: dict[str, ModelUsage] = {}

    @property
    def usage(self) -> Usage:
        models = self.models.values()
        cached_tokens = sum(model.cache_read_input_tokens for model in models)
        uncached_tokens = sum(model.input_tokens + model.cache_creation_input_tokens for model in models)
        micro_dollars = None if self.total_cost_usd is None else round(self.total_cost_usd * 1e6)
        return Usage(
            uncached_tokens + cached_tokens, cached_tokens, sum(model.output_tokens for model in models), micro_dollars
        )


Event = AssistantEvent | UserEvent | SystemEvent | StreamEvent | RateLimitEvent | ResultEvent


class Claude(Profile):
    program = "claude"
    login_command = ("claude", "auth", "login")
    conversation_id_key = "session_id"
    home_paths = (".claude", ".claude.json")
    variables = (
        *("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
        *("ANTHROPIC_BASE_URL", "ANTHROPIC_CUSTOM_HEADERS", "ANTHROPIC_MODEL", "CLAUDE_CONFIG_DIR"),
        *("ANTHROPIC_*_MODEL", "ANTHROPIC_PROFILE", "CLAUDE_CODE_USE_*", "CLAUDE_CODE_SKIP_*_AUTH"),
        *("ANTHROPIC_BEDROCK_*", "ANTHROPIC_AWS_*", "ANTHROPIC_VERTEX_*", "ANTHROPIC_GOOGLE_*", "ANTHROPIC_FOUNDRY_*"),
        *("AWS_BEARER_TOKEN_BEDROCK", "CLAUDE_CODE_CLIENT_*"),
    )
    provider_switches: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "CLAUDE_CODE_USE_BEDROCK": AWS_VARIABLES,
        "CLAUDE_CODE_USE_MANTLE": AWS_VARIABLES,
        "CLAUDE_CODE_USE_ANTHROPIC_AWS": AWS_VARIABLES,
        "CLAUDE_CODE_USE_VERTEX": GOOGLE_CLOUD_VARIABLES,
        "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD": GOOGLE_CLOUD_VARIABLES,
        "CLAUDE_CODE_USE_FOUNDRY": AZURE_VARIABLES,
    }

    def build_arguments(self, request: InvocationRequest) -> Iterator[str]:
        yield "-p"
        if request.readonly:
            yield from ("--permission-mode", "dontAsk", "--tools", "Read,Grep,Glob", "--strict-mcp-config")
            # Even the base's hooks can run the candidate's code, and a builder writes the automatic memory.
            yield from ("--settings", '{"disableAllHooks":true,"autoMemoryEnabled":false}')
        else:
            # Claude Code refuses bypassPermissions when it runs as root.
            yield from ("--permission-mode", "acceptEdits", "--allowedTools", "Bash")
            yield from ("--permission-prompts", "none")
        for directory in request.readable_directories:
            yield from ("--add-dir", str(directory))
        if request.denied_prefixes:
            yield from ("--disallowedTools", *(f"Bash({prefix}:*)" for prefix in request.denied_prefixes))
        yield from ("--output-format", "stream-json", "--verbose", "--include-partial-messages")

    def build_settings(self, request: InvocationRequest) -> dict[str, str]:
        # The default of ten retries takes minutes. With none, one dropped request would fail a long step.
        return {"CLAUDE_CODE_MAX_RETRIES": request.env.get("CLAUDE_CODE_MAX_RETRIES", "2")}

    def describe_event(self, line: str) -> str | None:
        match try_decode(line, Event):
            case AssistantEvent(Message([*_, block])):
                return format_tool_call(block.name, block.input) if block.type == "tool_use" else block.text
            case SystemEvent("api_retry") as retry:
                return f"retrying after {retry.error_status or 'a connection failure'}"
        return None

    def parse_stdout_line(self, line: str, summary: StreamSummary) -> None:
        match try_decode(line, Event):
            case SystemEvent("api_retry") as retry:
                fault = classify_status(retry.error_status) or "network"
                summary.record_failure(f"it was still retrying after {retry.error}", fault, retry.requested_delay_ms)
            case RateLimitEvent(RateLimitInfo("rejected", int(reset_time))):
                summary.retry_after_ms = max(0, round((reset_time - time.time()) * 1000))
            case AssistantEvent(Message(blocks), error=None):
                summary.clear_error()
                summary.read_call_ids.update(block.id for block in blocks if is_read_tool(block.name))
            case UserEvent(Message(blocks)):
                for block in blocks:
                    if block.tool_use_id in summary.read_call_ids:
                        summary.record_read(str(block.content) if block.is_error else None)
            case AssistantEvent(error=error):
                summary.fault = _FAULT_BY_ERROR.get(error)
            case StreamEvent(
                ModelEvent(message=ModelEvent(usage=TokenCounts(uncached_tokens, cached_tokens, cache_write_tokens)))
            ):
                summary.add_usage(Usage(uncached_tokens + cached_tokens + cache_write_tokens, cached_tokens))
            case StreamEvent(ModelEvent(usage=TokenCounts(output_tokens=output_tokens))):
                summary.add_usage(Usage(output_tokens=output_tokens))
            case ResultEvent() as result:
                _record_result(result, summary)


def _record_result(result: ResultEvent, summary: StreamSummary) -> None:
    summary.usage = result.usage
    summary.is_usage_cumulative = True
    if not result.is_error and result.subtype == "success":
        summary.message = result.result
        summary.record_success()
        return
    fault = summary.fault or classify_status(result.api_error_status)
    problem = result.result or "; ".join(result.errors) or result.subtype
    summary.record_failure(
        problem, "network" if result.api_error == "connection_failed" else fault, summary.retry_after_ms
    )


PROFILE = Claude

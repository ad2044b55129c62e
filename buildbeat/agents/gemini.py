"""The profile of Gemini CLI."""

import io
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar

from msgspec import Struct, field

from buildbeat.agents._profile import InvocationRequest, Profile
from buildbeat.agents._providers import GOOGLE_CLOUD_VARIABLES
from buildbeat.agents._stream import LINE_LIMIT, Count, StreamSummary, classify_error_text, classify_status, try_decode
from buildbeat.agents._tools import format_tool_call, is_read_tool
from buildbeat.config.model import Worker
from buildbeat.kernel.usage import Fault, Usage

#: No approval mode is read-only: by leaving plan mode the model approves everything for itself.
_WRITING_TOOLS = ("write_file", "replace", "run_shell_command", "enter_plan_mode", "exit_plan_mode")
_FAULT_PATTERNS: dict[Fault, str] = {
    "quota": r"daily quota",
    "rate-limit": r"exhausted|exceeded your current quota|rate limit",
    "login": r"authentication credentials|API key not valid|API key expired",
    "service": r"overloaded|internal error|unavailable|high demand",
    "network": r"fetch failed|stream ended without",
}
_LOGIN_ERROR_PREFIXES = ("Invalid auth method", "Please set an Auth method", "When using Gemini API, you must specify")
_RETRY_PATTERN = r"Attempt (\d{1,3}) failed(?: with (?:status )?(\d)(\d\d|xx))?"


class TokenCounts(Struct):
    input_tokens: Count = 0
    cached: Count = 0
    output_tokens: Count = 0


class ErrorDetails(Struct):
    message: str = ""


class Event(Struct):
    type: str
    role: str = ""
    content: str = ""
    tool_name: str = ""
    parameters: dict[str, object] = {}
    status: str = ""
    severity: str = ""
    message: str = ""
    error: ErrorDetails = field(default_factory=ErrorDetails)
    stats: TokenCounts | None = None
    tool_id: str = ""


class Gemini(Profile):
    program = "gemini"
    login_command = ("gemini",)
    conversation_id_key = "session_id"
    home_paths = (".gemini",)
    variables = (
        *("GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_GEMINI_BASE_URL", "GEMINI_CLI_HOME", "GEMINI_MODEL"),
        *("GOOGLE_GENAI_*", "GOOGLE_CLOUD_PROJECT*", "GOOGLE_CLOUD_LOCATION", "GOOGLE_VERTEX_BASE_URL"),
        *("CODE_ASSIST_ENDPOINT", "GEMINI_CLI_SYSTEM_*_PATH", "GEMINI_CLI_CUSTOM_HEADERS"),
        *("GEMINI_API_KEY_AUTH_MECHANISM", "GEMINI_DEFAULT_AUTH_TYPE"),
    )
    provider_switches: ClassVar[Mapping[str, tuple[str, ...]]] = dict.fromkeys(
        ("GOOGLE_GENAI_USE_VERTEXAI", "GEMINI_CLI_USE_COMPUTE_ADC", "CLOUD_SHELL"), GOOGLE_CLOUD_VARIABLES
    )

    def read_user_variables(self, worker: Worker) -> dict[str, str]:
        """Include the user's own `.env` files, because the empty `.env` above each checkout ends Gemini's search."""
        return _read_home_dotenv(worker, ".env") | _read_home_dotenv(worker, ".gemini/.env") | dict(os.environ)

    def build_environment(self, worker: Worker) -> dict[str, str]:
        """`~/.gemini/.env` exists only for Gemini, so it gets every variable that the file defines."""
        defaults = _read_home_dotenv(worker, ".gemini/.env")
        dotenv_variables = {name: os.environ.get(name, value) for name, value in defaults.items()}
        return dotenv_variables | super().build_environment(worker)

    def build_arguments(self, request: InvocationRequest) -> Iterator[str]:
        if rules := "".join(_iter_policy_rules(request)):
            request.scratch_directory.mkdir(parents=True, exist_ok=True)
            (request.scratch_directory / "policy.toml").write_text(rules, encoding="utf-8")
            # A policy on the command line replaces the user's policies, unless they are also passed.
            user_policy_directory = Path(request.env.get("GEMINI_CLI_HOME") or Path.home()) / ".gemini/policies"
            yield from (
                "--policy",
                str(request.scratch_directory / "policy.toml"),
                "--policy",
                str(user_policy_directory),
            )
        for directory in request.readable_directories:
            yield from ("--include-directories", str(directory))
        yield from ("--output-format", "stream-json", "--skip-trust")
        yield from ("--approval-mode", "default" if request.readonly else "yolo")

    def describe_event(self, line: str) -> str | None:
        match try_decode(line, Event):
            case Event("tool_use") as event:
                return format_tool_call(event.tool_name, event.parameters)
            case Event("error" | "result") as event:
                return event.message or event.error.message
        return None

    def parse_stdout_line(self, line: str, summary: StreamSummary) -> None:
        match try_decode(line, Event):
            case Event("message", "assistant", chunk) if len(summary.message or "") < LINE_LIMIT:
                summary.message = (summary.message or "") + chunk
            case Event("tool_use", tool_name=name, tool_id=call_id) if is_read_tool(name):
                summary.read_call_ids.add(call_id)
            case Event("tool_result") as event:
                summary.message = None
                if event.tool_id in summary.read_call_ids:
                    summary.record_read(event.error.message if event.status == "error" else None)
            case Event("error", severity="error", message=message):
                summary.record_failure(message, classify_error_text(message, _FAULT_PATTERNS))
            case Event("result", stats=stats, status=status, error=ErrorDetails(message)):
                if stats:
                    summary.usage = Usage(stats.input_tokens, stats.cached, stats.output_tokens)
                if status == "success":
                    summary.record_success()
                elif message or not summary.fault:
                    summary.record_failure(message, classify_error_text(message, _FAULT_PATTERNS))

    def parse_stderr_line(self, line: str, summary: StreamSummary) -> None:
        if line.startswith(_LOGIN_ERROR_PREFIXES):
            summary.record_failure(line, "login")
        elif (status_match := re.match(r"  status: (\d{3}),?$", line)) and not summary.fault:
            summary.fault = classify_status(int(status_match[1]))
        elif self.is_retry_limit_exceeded(line) and (retry_match := re.match(_RETRY_PATTERN, line)):
            status = int(retry_match[2] + retry_match[3].replace("x", "0")) if retry_match[2] else None
            summary.record_failure(
                line, classify_status(status) or classify_error_text(line, _FAULT_PATTERNS) or "network"
            )

    def is_retry_limit_exceeded(self, line: str) -> bool:
        """Gemini's retry limit is configurable only in the user's settings file."""
        retry_match = re.match(_RETRY_PATTERN, line)
        return bool(retry_match and int(retry_match[1]) >= 2)


def _read_home_dotenv(worker: Worker, relative_path: str) -> dict[str, str]:
    variables = {**os.environ, **worker.env}
    path = Path(variables.get("GEMINI_CLI_HOME") or variables.get("HOME") or Path.home(), relative_path)
    if not path.is_file():
        return {}
    from dotenv.parser import parse_stream

    bindings = parse_stream(io.StringIO(path.read_text("utf-8-sig", errors="replace")))
    return {binding.key: binding.value for binding in bindings if binding.key and binding.value is not None}


def _iter_policy_rules(request: InvocationRequest) -> Iterator[str]:
    rule_header = '[[rule]]\ndecision = "deny"\npriority = 999\n'
    if request.readonly:
        yield f"{rule_header}toolName = {json.dumps(_WRITING_TOOLS)}\n"
    elif request.denied_prefixes:
        prefixes = json.dumps(request.denied_prefixes, ensure_ascii=False)
        yield f'{rule_header}toolName = "run_shell_command"\ncommandPrefix = {prefixes}\n'


PROFILE = Gemini

"""The base class of agent profiles, which build an agent's command line and parse its output."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import ClassVar

from msgspec import Struct

from buildbeat.agents._stream import StreamSummary, format_single_line, iter_lines, try_decode
from buildbeat.config.model import Worker

_PROXY_VARIABLES = ("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY")
_NETWORK_VARIABLES = (
    *_PROXY_VARIABLES,
    *map(str.lower, _PROXY_VARIABLES),
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "NODE_EXTRA_CA_CERTS",
)

_TRUE_VALUES = ("1", "true", "yes", "on")
_CHECKOUT_PREFIX_PATTERN = r" /[^\n]*?/(?:\.buildbeat/worktrees|\d+/checkout)/[^/]+/"

_COMMANDS_BY_ACTION = {
    "push": ("git push", "docker push"),
    "merge": ("gh pr merge", "glab mr merge"),
    "publish": (
        *(f"{tool} publish" for tool in ("npm", "pnpm", "yarn", "bun", "cargo", "uv", "poetry", "hatch")),
        *("twine upload", "gem push", "gh release create", "docker push"),
    ),
    "deploy": (
        *(f"{tool} deploy" for tool in ("make", "npm run", "fly", "vercel", "netlify", "wrangler", "cdk")),
        *("kubectl apply", "helm install", "helm upgrade", "terraform apply", "pulumi up"),
    ),
}


class Invocation(Struct, frozen=True):
    argv: tuple[str, ...]
    #: Overrides the worker's environment. It already includes `worker.env`.
    env: dict[str, str]


class InvocationRequest(Struct, frozen=True):
    """The parameters from which a profile builds an `Invocation`."""

    worker: Worker
    readonly: bool
    #: The prefixes of shell commands that the agent must refuse.
    denied_prefixes: tuple[str, ...]
    scratch_directory: Path
    readable_directories: tuple[Path, ...]
    #: The agent's own variables and the worker's `env:`.
    env: Mapping[str, str]


class Profile(ABC):
    """Use one instance per attempt, because `is_retry_limit_exceeded` may count failures across calls."""

    program: str
    #: The command that fixes a login failure.
    login_command: tuple[str, ...]
    #: The paths of the agent's state and credentials, relative to HOME.
    home_paths: tuple[str, ...]
    #: Glob patterns for the names of the agent's API key, URL and home directory variables.
    variables: tuple[str, ...]
    #: Each variable that selects a cloud provider, with the patterns of that provider's variables.
    provider_switches: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    #: The event key that holds the conversation id. None if the agent cannot resume a conversation.
    conversation_id_key: str | None = None

    @abstractmethod
    def build_arguments(self, request: InvocationRequest) -> Iterator[str]:
        """Yield the arguments that precede the model and `worker.argv`. The last option must not be variadic."""

    @abstractmethod
    def describe_event(self, line: str) -> str | None:
        """Return the activity that the JSON event `line` describes, or None."""

    @abstractmethod
    def parse_stdout_line(self, line: str, summary: StreamSummary) -> None:
        """Update `summary` from one `line` of stdout."""

    def build_settings(self, request: InvocationRequest) -> dict[str, str]:
        """Return the environment variables that configure the agent for `request`."""
        return {}

    def build_resume_arguments(self, conversation: str) -> tuple[str, ...]:
        """Return the trailing arguments that resume the conversation with the id `conversation`."""
        return (f"--resume={conversation}",)

    def parse_stderr_line(self, line: str, summary: StreamSummary) -> None:  # noqa: B027
        """Update `summary` from one `line` of stderr, for failures that the agent does not report on stdout."""

    def is_retry_limit_exceeded(self, line: str) -> bool:
        """Return whether the agent must be terminated, because output `line` shows retries that no setting limits."""
        return False

    def list_passed_variables(self, model: str | None) -> tuple[str, ...]:
        return (*self.variables, *_NETWORK_VARIABLES)

    def read_user_variables(self, worker: Worker) -> dict[str, str]:
        """Return the user's variables, of which the agent gets those that match its patterns."""
        return dict(os.environ)

    def list_enabled_switches(self, worker: Worker) -> list[str]:
        """Return the keys of `provider_switches` that are set to a true value for `worker`."""
        values = self.read_user_variables(worker) | worker.env
        return [name for name in self.provider_switches if values.get(name, "").strip().lower() in _TRUE_VALUES]

    def build_environment(self, worker: Worker) -> dict[str, str]:
        patterns = [*self.list_passed_variables(worker.model), *self.provider_switches]
        for switch in self.list_enabled_switches(worker):
            patterns += self.provider_switches[switch]
        variables = self.read_user_variables(worker)
        names = [name for name in variables if any(fnmatchcase(name, pattern) for pattern in patterns)]
        return {name: variables[name] for name in names} | worker.env

    def build_sandbox_probe(self, worker: Worker) -> tuple[str, ...]:
        """Return a command that fails if the sandbox in which the agent reviews cannot start. Empty if it has none."""
        return ()

    def build_invocation(
        self, worker: Worker, *, readonly: bool, denied: Sequence[str], scratch: Path, readable: Sequence[Path] = ()
    ) -> Invocation:
        """Return the agent's command. `readable` lists directories outside the worktree that the prompt refers to."""
        env = self.build_environment(worker)
        denied_prefixes = dict.fromkeys(
            prefix for action in denied for prefix in _COMMANDS_BY_ACTION.get(action, (action,))
        )
        request = InvocationRequest(worker, readonly, tuple(denied_prefixes), scratch, tuple(readable), env)
        model = (f"--model={worker.model}",) if worker.model else ()
        argv = (self.program, *self.build_arguments(request), *model, *worker.argv)
        return Invocation(argv, env | self.build_settings(request))

    def describe_line(self, line: str) -> str | None:
        if not line.startswith('{"'):
            return line.rstrip() or None
        activity = self.describe_event(line) or ""
        return format_single_line(re.sub(_CHECKOUT_PREFIX_PATTERN, " ", activity[:2000])) or None

    def read_summary(self, stdout: Path, stderr: Path) -> StreamSummary:
        summary = StreamSummary()
        for line in iter_lines(stdout):
            self.parse_stdout_line(line, summary)
            summary.conversation_id = self._parse_conversation_id(line) or summary.conversation_id
        if summary.problem and not summary.fault:
            for line in iter_lines(stderr):
                self.parse_stderr_line(line, summary)
        return summary

    def _parse_conversation_id(self, line: str) -> str | None:
        event = try_decode(line, dict[str, object]) if self.conversation_id_key else None
        conversation_id = event.get(self.conversation_id_key) if isinstance(event, dict) else None
        if isinstance(conversation_id, str) and re.fullmatch(r"\w[\w-]{7,99}", conversation_id, re.ASCII):
            return conversation_id
        return None

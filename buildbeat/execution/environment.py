"""Builds a worker's environment variables, and finds the secrets among them."""

import re
from collections.abc import Mapping

from buildbeat.git.command import get_git_environment

#: Identifies the processes of an attempt. Its value is `LiveFiles.marker`.
MARKER_VARIABLE = "BUILDBEAT_WORKER"
_SECRET_NAME_PATTERN = r"(KEY|TOKEN|SECRET|PASSWORD|HEADERS)(_|$)"
_URL_PASSWORD_PATTERN = r"^(?:[\w+.:-]+://)?[^/:@]*:([^/]+)@"
_ALLOWED_VARIABLES = ("PATH", "HOME", "LANG", "LC_ALL", "TMPDIR", "TERM", "USER", "SHELL")
#: Without these switches, a command that wraps Claude Code would send the code to the provider of a stored login.
_PROVIDER_SWITCH_PREFIX = "CLAUDE_CODE_USE_"


def extract_secrets(env: Mapping[str, str]) -> tuple[str, ...]:
    """Return the API keys and URL passwords in `env`.

    A key shorter than 8 characters is a placeholder, and redacting it would corrupt unrelated log text.
    """
    keys = [value for name, value in env.items() if re.search(_SECRET_NAME_PATTERN, name.upper()) and len(value) >= 8]
    passwords = [password for value in env.values() for password in re.findall(_URL_PASSWORD_PATTERN, value)]
    # A password such as `test` or `postgres` is redacted only inside its URL.
    url_secrets = [f":{password}@" if re.fullmatch("[a-z]{,8}", password) else password for password in passwords]
    return tuple(dict.fromkeys(keys + url_secrets))


def build_worker_environment(extra: Mapping[str, str], inherit: bool) -> dict[str, str]:
    """Return the allowlisted variables, overridden by `extra`.

    With `inherit`, include every variable except those that redirect Git or buildbeat.
    """
    inherited = {
        name: value
        for name, value in get_git_environment().items()
        if name in _ALLOWED_VARIABLES
        or name.startswith(_PROVIDER_SWITCH_PREFIX)
        or (inherit and not name.startswith("BUILDBEAT_"))
    }
    return {**inherited, **extra}

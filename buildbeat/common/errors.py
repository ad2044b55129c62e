"""Expected errors. Each has a message and the commands to run next."""

from typing import get_args

from msgspec import Struct


class Hint(Struct, frozen=True):
    """A suggested command that can be pasted as it is. `why` is the caption shown above it."""

    argv: tuple[str, ...]
    why: str = ""


def create_hint(*args: str, why: str = "") -> Hint:
    """Return a hint for the buildbeat command `args`. The caller that prints it adds `--repo` if needed."""
    return Hint(("buildbeat", *args), why)


class BuildbeatError(Exception):
    """The base class of every error that is reported without a traceback."""

    exit_code = 1

    def __init__(self, message: str, *hints: Hint) -> None:
        super().__init__(message)
        self.hints = hints


class Refused(BuildbeatError):
    """The request is well formed, but the current state does not allow it."""


class Busy(Refused):
    """Another process holds a lock that the request needs."""


class Damaged(BuildbeatError):
    """A stored record is corrupt or fails verification."""


class BadInput(BuildbeatError):
    """The command line or a config file is invalid."""

    exit_code = 2


def require_choice(parameter: str, value: object, literal_type: object) -> None:
    """Raise BadInput unless `value` is a member of `literal_type`."""
    choices = get_args(literal_type)
    if value not in choices:
        raise BadInput(f"{parameter} must be one of {', '.join(choices)}, not {value!r}")

"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from buildbeat.common.errors import BadInput
from buildbeat.services.context import RequestContext

#: Declared as `context`, without a default. Adds `--repo`.
ContextOption = Annotated[RequestContext, "--repo"]
#: Declared as `context`, without a default. Adds `--repo` and `--by`, for a command that records the user's name.
UserContextOption = Annotated[RequestContext, "--repo", "--by"]

DirectoryOption = Annotated[Path | None, "the repository (default: the one that contains this directory)", "PATH"]
ByOption = Annotated[str | None, "the name to record (default: Git's user.name)", "NAME"]
VerboseOption = Annotated[bool, "log Git commands and spawned commands to stderr"]
RunOption = Annotated[str | None, "the Run (default: the only open Run)", "RUN"]
WorkOption = Annotated[str | None, "the Work", "WORK"]
OpenWorkOption = Annotated[str | None, "the Work (default: the Work of the only open Run)", "WORK"]
JsonOption = Annotated[bool, "print JSON"]
ConfigOption = Annotated[Path | None, "a run config that overrides .buildbeat/project.yaml", "FILE"]
ReasonOption = Annotated[str | None, "the reason to record", "TEXT"]
NoteOption = Annotated[str | None, "a note to record with the decision", "TEXT"]
EpicOption = Annotated[str | None, "only the cards of this epic", "NAME"]
WaitOption = Annotated[bool, "wait for a conflicting Run instead of failing"]
DetachOption = Annotated[bool, "continue the Run in the background"]
StallOption = Annotated[
    float | None, "minutes without activity after which a step is STALLED (default: the Run's setting)", "MINUTES"
]


def convert_stall_minutes(minutes: float | None) -> int | None:
    """Return the value of `--stall-after` in milliseconds."""
    if minutes is None:
        return None
    return max(1, round(require_positive(minutes, "--stall-after") * 60_000))


def require_positive(number: float, option: str) -> float:
    if not 0 < number < 1e9:
        raise BadInput(f"{option} must be a positive number, not {number}")
    return number

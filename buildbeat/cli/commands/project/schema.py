"""`schema`."""

from typing import Annotated

from buildbeat.cli.output import print_json
from buildbeat.services.schemas import ConfigKind, build_config_schema


def print_schema(
    kind: Annotated[
        ConfigKind, "project (the default), agents, notify, observe, workflow or policy", "KIND"
    ] = "project",
) -> None:
    """Print the JSON Schema of a config file, for validation and completion in an editor.

    The `project` schema also describes a run config.
    """
    print_json(build_config_schema(kind))

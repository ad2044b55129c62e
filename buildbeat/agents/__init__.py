"""Adapters for agent CLIs. Each public module is named after its agent and exports its class as `PROFILE`."""

import importlib

from buildbeat.agents._profile import Invocation, Profile
from buildbeat.common.errors import BadInput
from buildbeat.config.model import list_agent_names

__all__ = ["Invocation", "Profile", "list_home_paths", "load_profile"]


def load_profile(name: str) -> Profile:
    """Return a new instance of the profile `name`. Raise BadInput if it does not exist."""
    agent_names = list_agent_names()
    if name not in agent_names:
        raise BadInput(f"Unknown agent profile {name!r}. Use one of: {', '.join(agent_names)}.")
    profile: Profile = importlib.import_module(f"{__name__}.{name}").PROFILE()
    return profile


def list_home_paths() -> tuple[str, ...]:
    """Return the paths, relative to HOME, in which any agent stores its state and credentials."""
    return tuple(path for name in list_agent_names() for path in load_profile(name).home_paths)

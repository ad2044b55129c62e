"""Checks that the machine meets a config's requirements, and loads the resources that a Run's steps share."""

from anyio.to_thread import run_sync

from buildbeat.config.model import RunConfig
from buildbeat.execution.local import sandbox
from buildbeat.runner.attempt.prompts import load_project_prompts
from buildbeat.runner.requirements import enforce_requirements
from buildbeat.runner.resources import RunResources


async def load_resources(config: RunConfig) -> RunResources:
    """Raise Refused, before anything is created, if the machine cannot execute a Run with `config`."""
    await enforce_requirements(config)
    if config.sandbox == "required":
        await run_sync(sandbox.resolve_level, config.sandbox)
    return RunResources(config=config, prompts=load_project_prompts(config))

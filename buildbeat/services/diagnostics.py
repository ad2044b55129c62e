"""Checks a project's configuration and workers without creating a Run."""

from collections.abc import Callable
from pathlib import Path

from anyio.to_thread import run_sync
from msgspec import Struct

from buildbeat.backlog.card_plans import get_card_tags
from buildbeat.common.errors import BuildbeatError, Refused
from buildbeat.config.model import RunConfig
from buildbeat.diagnostics import preflight
from buildbeat.diagnostics.check import Diagnostic, convert_error
from buildbeat.diagnostics.doctor import run_diagnostics
from buildbeat.notify import list_channels
from buildbeat.pool.dispatch import dispatch_manual_start, route_run
from buildbeat.runner.requirements import probe_requirements
from buildbeat.runner.work_config import load_work_config
from buildbeat.services.context import RequestContext
from buildbeat.store.layout import Repo


class PreflightResult(Struct, frozen=True, kw_only=True):
    role: str
    exit_code: int | None
    #: A failure that `exit_code` does not show.
    problem: str | None


async def diagnose_project(
    context: RequestContext,
    *,
    work_id: str | None = None,
    config_path: Path | None = None,
    attempt_new: bool = False,
    baseline: bool = False,
) -> list[Diagnostic]:
    """Check the conditions of `start_run` with the same arguments. `baseline` also runs the checks on the base."""
    repository = context.repository
    config, dispatch_error = await run_sync(_load_dispatched_config, repository, config_path, work_id)
    diagnostics = await run_diagnostics(repository, config, attempt_new=attempt_new, baseline=baseline)
    diagnostics += _check_notifications(repository)
    if dispatch_error:
        diagnostics.append(convert_error("start", dispatch_error))
    return sorted(diagnostics, key=lambda diagnostic: diagnostic.topic == "start")


async def run_preflight(
    context: RequestContext,
    step_id: str,
    *,
    work_id: str | None = None,
    config_path: Path | None = None,
    on_output: Callable[[str], None],
) -> PreflightResult:
    """Run the worker of `step_id` in the main checkout, and pass each line of its output to `on_output`."""
    config, _ = await run_sync(_load_dispatched_config, context.repository, config_path, work_id)
    role, _worker = preflight.get_step_worker(config, step_id)
    for requirement in await probe_requirements(config):
        if not requirement.is_met:
            context.listener.on_warning(f"`requires:` is not met by {requirement.name}: {requirement.detail}")
    context.listener.on_progress(f"running the {role} of {step_id} in the main checkout")
    exit_status, problem = await preflight.run_preflight(context.repository, config, step_id, on_output)
    return PreflightResult(role=role, exit_code=exit_status.code, problem=problem)


def _load_dispatched_config(
    repository: Repo, config_path: Path | None, work_id: str | None
) -> tuple[RunConfig, Refused | None]:
    """Return the config that `start_run` would use, and the error that it would raise if a role has no agent."""
    config = load_work_config(repository, config_path, work_id, {})
    try:
        return dispatch_manual_start(config), None
    except Refused as error:
        return route_run(repository, config, get_card_tags(repository, config), ignore_suspensions=True).config, error


def _check_notifications(repository: Repo) -> list[Diagnostic]:
    topic = "notifications"
    try:
        channels = list_channels(repository)
    except BuildbeatError as error:
        return [convert_error(topic, error)]
    if not channels:
        return [Diagnostic(topic, "ok", "no channel is configured, so a waiting Run appears only in `inbox`")]
    diagnostics = []
    for channel in channels:
        text = f"{channel.id} ({channel.type}): {channel.problem or ', '.join(channel.events)}"
        diagnostics.append(Diagnostic(topic, "warn" if channel.problem else "ok", text))
    return diagnostics

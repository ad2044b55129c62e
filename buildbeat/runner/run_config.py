"""Loads the config of an existing Run, and freezes the rules of a Run that the npm tool started."""

from pathlib import Path

from msgspec.structs import replace

from buildbeat.common.errors import BadInput, Refused
from buildbeat.config.checks import match_frozen_checks
from buildbeat.config.model import RunConfig
from buildbeat.config.pool import apply_role_assignments
from buildbeat.config.run import list_work_configs, load_config
from buildbeat.git.merge.target_branches import find_containing_branch
from buildbeat.git.repository import resolve_branch
from buildbeat.kernel.events import FrozenConfig, RulesFrozen
from buildbeat.kernel.run.state import RunState
from buildbeat.runner.session import Session
from buildbeat.runner.work_config import apply_fallback_workers
from buildbeat.store.layout import Repo


def create_frozen_config(repo: Repo, config: RunConfig, target: str | None = None) -> FrozenConfig:
    target = target or resolve_branch(repo.root, config.base) or resolve_branch(repo.root, "HEAD")
    target = target or find_containing_branch(repo.root, config.base)
    config_ref = repo.get_relative_path(config.path.resolve()) if config.path else None
    return FrozenConfig(config.rules, config_ref, target, config.redact, config.dispatch, config.backlog)


def load_run_config(repo: Repo, state: RunState, path: Path | None) -> RunConfig:
    """Return the Run's config. If the Run is frozen, its rules and role assignments come from the ledger.

    The config file then provides only the workers and the settings.
    """
    config = load_declared_config(repo, state, path)
    frozen = state.frozen
    if frozen is None:
        return config
    config = replace(config, repo=repo.root, workers=match_frozen_checks(config.workers, frozen.rules))
    return apply_fallback_workers(apply_role_assignments(config, frozen.dispatch), frozen.rules)


def load_declared_config(repo: Repo, state: RunState, path: Path | None) -> RunConfig:
    """Return the Run's config as its file declares it, without the role assignments of the agent pool."""
    if state.frozen is None:
        return _find_matching_config(repo, state, path)
    if path is None and state.frozen.config:
        path = repo.root / state.frozen.config
        if not path.is_file():
            raise Refused(
                f"the config of {state.id}, {state.frozen.config}, does not exist; specify another with --config"
            )
    return _require_same_work(load_config(repo.root, path), state)


async def freeze_rules(session: Session, path: Path | None) -> None:
    if session.state.frozen is None:
        config = load_run_config(session.repo, session.state, path)
        await session.append_events(RulesFrozen(create_frozen_config(session.repo, config)))


def _require_same_work(config: RunConfig, state: RunState) -> RunConfig:
    if config.path and config.work not in (None, state.work):
        raise BadInput(f"{config.path} is for the Work {config.work}, but {state.id} belongs to {state.work}")
    return config


def _find_matching_config(repo: Repo, state: RunState, path: Path | None) -> RunConfig:
    """Return the config whose workflow digest matches an unfrozen Run. Raise Refused if there is no unique match."""
    created_event = state.created
    overrides = {"riskPreset": created_event.risk_preset} | (
        {"entry": created_event.entry} if created_event.entry else {}
    )
    matches = []
    for config_path in [path] if path else list_work_configs(repo.get_work_directory(state.work)):
        try:
            config = _require_same_work(load_config(repo.root, config_path, overrides), state)
        except BadInput:
            if path:
                raise
            continue
        if config.workflow_digest == created_event.workflow_digest:
            matches.append(config)
    matches = [config for config in matches if config.run and state.id.startswith(config.run)] or matches
    if len({repr(config.rules) for config in matches}) == 1:
        return matches[0]
    if path:
        reason = f"{path} has a different workflow"
    else:
        reason = f"{len(matches) or 'no'} run configs of {state.work} match its workflow"
    raise Refused(f"the npm tool started {state.id}, and {reason}; specify its original config with --config")

"""Loads the config that applies to a Work, and adapts it to the Run that is about to start."""

from pathlib import Path

from msgspec.structs import replace

from buildbeat.common.errors import BadInput, Refused
from buildbeat.config.model import RunConfig
from buildbeat.config.presets import bind_policy_to_workflow
from buildbeat.config.run import list_work_configs, load_config
from buildbeat.kernel.policy import ArtifactAccepted, Policy, Rule
from buildbeat.kernel.rules import Rules
from buildbeat.kernel.run.hints import suggest_review_with_fixer
from buildbeat.store.layout import Repo
from buildbeat.store.runs.history import list_runs
from buildbeat.store.works.work import is_planned_by_review

_DRAFT_POLICY = Policy(
    "policy",
    1,
    "draft-accepted",
    "pre",
    "build",
    "LOCAL_ENFORCED",
    Rule(artifact_accepted=ArtifactAccepted("plan")),
)


def load_work_config(repo: Repo, path: Path | None, work: str | None, overrides: dict[str, object]) -> RunConfig:
    """Load `path`. Without it, load the Work's `run-config.yaml` if that exists, or else the project's defaults."""
    if work and not path:
        config_paths = list_work_configs(repo.get_work_directory(work))
        path = next((config_path for config_path in config_paths if config_path.stem == "run-config"), None)
    config = load_config(repo.root, path, overrides)
    if work and config.path and config.work not in (None, work):
        raise BadInput(f"{config.path} is for the Work {config.work}, not {work}")
    return replace(config, work=work or config.work)


def reload_config(repo: Repo, config: RunConfig, overrides: dict[str, object]) -> RunConfig:
    """Load `config` again with `overrides`, keeping its Work, its base and any requirement to accept a draft."""
    new_config = replace(load_work_config(repo, config.path, config.work, overrides), base=config.base)
    if _has_draft_policy(config.rules):
        return replace(new_config, rules=require_draft_acceptance(new_config.rules))
    return new_config


def apply_fallback_workers(config: RunConfig, frozen: Rules | None = None) -> RunConfig:
    """Assign each role that has no worker the worker of its fallback role."""
    fallback_roles = (frozen or config.rules).workflow.fallback_roles.items()
    fallback_workers = {
        role: config.workers[fallback_role] for role, fallback_role in fallback_roles if fallback_role in config.workers
    }
    return replace(config, workers=fallback_workers | config.workers)


def require_buildable_plan(repo: Repo, work: str) -> None:
    """Raise Refused if `review` generated the plan of `work`."""
    if not is_planned_by_review(repo, work):
        return
    runs = [run for run in list_runs(repo) if run.work == work and run.candidate]
    review_hints = (
        suggest_review_with_fixer(run.candidate or "", work, run.base, run.config, "review the commits and fix them")
        for run in runs[-1:]
    )
    plan_path = repo.get_relative_path(repo.get_artifact_path(work, "plan"))
    raise Refused(
        f"`review` generated {plan_path}, so there is nothing to build; replace it with your own plan", *review_hints
    )


def _has_draft_policy(rules: Rules) -> bool:
    return any(policy.name == _DRAFT_POLICY.name for policy in rules.policies)


def require_draft_acceptance(rules: Rules) -> Rules:
    """Return `rules` with a policy that requires acceptance of the drafted plan, under any risk preset.

    No user has read a generated draft. If no planner is configured, the builder writes the draft.
    """
    steps = tuple(
        replace(step, stand_in=step.stand_in or "builder") if step.writes_artifact else step
        for step in rules.workflow.steps
    )
    draft_policies = bind_policy_to_workflow(_DRAFT_POLICY, rules)
    remaining_policies = (
        policy for policy in rules.policies if replace(policy, name=_DRAFT_POLICY.name) not in draft_policies
    )
    return replace(
        rules, policies=(*remaining_policies, *draft_policies), workflow=replace(rules.workflow, steps=steps)
    )

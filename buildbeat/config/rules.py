"""Builds the rules that a Run freezes from the merged settings, and validates every reference to a step."""

from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from buildbeat.config import presets
from buildbeat.config.layers import Layers
from buildbeat.config.model import Worker
from buildbeat.config.yaml.conversion import Key, find_closest_match, format_suggestion
from buildbeat.config.yaml.document import ConfigErrors, read_document
from buildbeat.kernel.policy import BudgetKind, Policy
from buildbeat.kernel.rules import Rules
from buildbeat.kernel.workflow import Workflow

DEFAULT_WORKFLOW = "software-delivery"
DEFAULT_RISK_PRESET = "standard"
DEFAULT_MAX_ATTEMPTS = 4
DEFAULT_REVIEW_ROUNDS = 6
#: The condition and the policy imply each other.
UI_CONDITION = "ui-delivery"
UI_GATE = "ui-render-gate"

_STANDARD_ROLES = ("planner", "builder", "verifier", "reviewer", "fixer", "readback", "observe")


class AttemptLimit(NamedTuple):
    maximum: int
    #: A description of the setting that `maximum` came from.
    source: str


def select_workflow(layers: Layers, errors: ConfigErrors) -> tuple[Workflow, str] | None:
    """Return the configured workflow and its file's digest, or None after adding an error."""
    if layers.has_error("workflow"):
        return None
    path = _find_workflow_file(layers)
    return presets.read_workflow(path, errors) if path else None


def build_rules(layers: Layers, workflow: Workflow, workers: dict[str, Worker], errors: ConfigErrors) -> Rules:
    settings = layers.settings
    budgets = settings.budgets
    _validate_step_references(layers, workflow)
    _validate_conditions(layers, workflow)
    _validate_roles(layers, workflow)
    conditions = list(settings.conditions or ())
    if UI_GATE in (settings.policies or ()):
        conditions.append(UI_CONDITION)
    step_ids = [step.id for step in workflow.steps]
    check_steps = [step for step in workflow.steps if step.kind == "check"]
    rules = Rules(
        workflow=workflow,
        entry=settings.entry if settings.entry and settings.entry in step_ids else workflow.entry,
        max_attempts={step_id: limit.maximum for step_id, limit in get_attempt_limits(layers, workflow).items()},
        review_rounds_per_work=budgets.review_rounds_per_work or DEFAULT_REVIEW_ROUNDS,
        conditions=tuple(dict.fromkeys(conditions)),
        allowed_paths=settings.allowed_paths,
        protected_paths=settings.protected_paths or (),
        review_triage=settings.review_triage == "required",
        tcr_required=settings.tcr == "required",
        run_caps=_build_usage_limits(budgets.time_ms, budgets.tokens, budgets.dollars),
        work_caps=_build_usage_limits(None, budgets.tokens_per_work, budgets.dollars_per_work),
        checks={step.id: workers[step.worker].digest for step in check_steps if step.worker in workers},
    )
    has_tcr_step = any(map(rules.needs_tcr, workflow.steps))
    if rules.tcr_required and not has_tcr_step and not layers.is_default_for_other_workflow("tcr"):
        layers.add_error(("tcr",), f"has no effect: workflow {workflow.name} has no step whose worker is builder")
    preset_stops, preset_policies = _load_risk_preset(layers, rules, errors)
    stop_at = tuple(dict.fromkeys((*preset_stops, *(settings.stop_at or ()))))
    return structs.replace(rules, stop_at=stop_at, policies=(*preset_policies, *_load_policies(layers, rules, errors)))


def get_attempt_limits(layers: Layers, workflow: Workflow) -> dict[str, AttemptLimit]:
    """Return the attempt limit of each step, by step id."""
    settings = layers.settings
    review_limit = AttemptLimit(DEFAULT_REVIEW_ROUNDS, "default")
    if review_rounds := settings.budgets.review_rounds_per_work:
        review_limit = _create_configured_limit(layers, review_rounds, "budgets", "reviewRoundsPerWork")
    step_limit = AttemptLimit(DEFAULT_MAX_ATTEMPTS, "default")
    if settings.max_attempts_per_step:
        step_limit = _create_configured_limit(layers, settings.max_attempts_per_step, "maxAttemptsPerStep")
    limits = {step.id: review_limit if step.kind == "review" else step_limit for step in workflow.steps}
    for step_id, maximum in workflow.budgets.max_attempts.items():
        limits[step_id] = AttemptLimit(maximum, f"workflow {workflow.name}")
    for step_id, maximum in settings.budgets.max_attempts.items():
        if step_id in limits:
            limits[step_id] = _create_configured_limit(layers, maximum, "budgets", "maxAttempts", step_id)
    return limits


def get_cached_steps(layers: Layers, workflow: Workflow) -> frozenset[str]:
    check_ids = {step.id for step in workflow.steps if step.kind == "check"}
    return frozenset(check_ids.intersection(layers.settings.cache or ()))


def _create_configured_limit(layers: Layers, maximum: int, *key: str) -> AttemptLimit:
    source_path = layers.get_source(*key).path
    return AttemptLimit(maximum, f"{'.'.join(key[:2])} in {source_path.name if source_path else 'the command line'}")


def _build_usage_limits(time_ms: int | None, tokens: int | None, dollars: float | None) -> dict[BudgetKind, int]:
    limits: dict[BudgetKind, int | None] = {"time": time_ms, "tokens": tokens, "cost": round((dollars or 0) * 1e6)}
    return {kind: limit for kind, limit in limits.items() if limit}


def _find_workflow_file(layers: Layers) -> Path | None:
    return _find_preset_or_file(layers, ("workflow",), "workflows", layers.settings.workflow or DEFAULT_WORKFLOW)


def _find_preset_or_file(layers: Layers, key: Key, preset_kind: presets.PresetKind, name: str) -> Path | None:
    """Return the path of the preset or file `name`, or None after adding an error for `key`."""
    if preset_path := presets.find_preset_path(preset_kind, name):
        return preset_path
    path = layers.resolve_path(str(key[0]), name)
    if path.is_file():
        return path
    suggestion = format_suggestion(name, presets.list_preset_names(preset_kind))
    layers.add_error(key, f"there is no file {path} and no preset {name}; {suggestion}")
    return None


def _load_risk_preset(layers: Layers, rules: Rules, errors: ConfigErrors) -> tuple[list[str], list[Policy]]:
    """Return the steps that the risk preset stops before, and its policies bound to the workflow."""
    name = layers.settings.risk_preset or DEFAULT_RISK_PRESET
    path = presets.find_preset_path("risk", name)
    if path is None:
        suggestion = format_suggestion(name, presets.list_preset_names("risk"))
        layers.add_error(("riskPreset",), f"there is no risk preset {name}; {suggestion}")
        return [], []
    preset = read_document(path, presets.RiskPreset, errors).value
    if preset is None:
        return [], []
    stop_steps = [step.id for step in rules.workflow.steps if step.id in preset.stop_at]
    if len(stop_steps) < len(preset.stop_at) and layers.settings.stop_at is None:
        message = f"{name} stops before {', '.join(preset.stop_at)}, which workflow {rules.workflow.name} lacks"
        layers.add_error(("riskPreset",), f"{message}; set stopAt to the steps to stop before")
    policies = []
    for policy in preset.policies:
        policies += presets.bind_policy_to_workflow(policy, rules)
    return stop_steps, policies


def _list_policy_files(layers: Layers, rules: Rules, errors: ConfigErrors) -> list[Path]:
    """Return the policy files of the config and of a custom workflow, without duplicates."""
    names = list(layers.settings.policies or ())
    if UI_CONDITION in rules.conditions:
        names.append(UI_GATE)
    paths = [
        _find_preset_or_file(layers, ("policies", names.index(name)), "policies", name) for name in dict.fromkeys(names)
    ]
    workflow_path = _find_workflow_file(layers)
    if workflow_path and workflow_path != presets.find_preset_path("workflows", workflow_path.stem):
        paths += presets.list_workflow_policies(workflow_path, errors)
    return [path for path in dict.fromkeys(paths) if path]


def _load_policies(layers: Layers, rules: Rules, errors: ConfigErrors) -> list[Policy]:
    policies: list[Policy] = []
    for path in _list_policy_files(layers, rules, errors):
        document = read_document(path, Policy, errors)
        if document.value is None:
            continue
        if path == presets.find_preset_path("policies", path.stem):
            policies += presets.bind_policy_to_workflow(document.value, rules)
        else:
            presets.validate_policy(document, rules.workflow)
            policies.append(document.value)
    return policies


def _validate_step_references(layers: Layers, workflow: Workflow) -> None:
    """A default that refers to another workflow's step is ignored, except in `stopAt`, which is a safeguard."""
    settings = layers.settings
    step_ids = [step.id for step in workflow.steps]
    step_keys: list[tuple[str, ...]] = [("budgets", "maxAttempts", name) for name in settings.budgets.max_attempts]
    step_keys += [("cache", name) for name in settings.cache or ()]
    references: list[tuple[Key, str]] = [
        (key, key[-1]) for key in step_keys if not layers.is_default_for_other_workflow(*key)
    ]
    references += [(("stopAt", index), name) for index, name in enumerate(settings.stop_at or ())]
    if settings.entry and not layers.is_default_for_other_workflow("entry"):
        references.append((("entry",), settings.entry))
    for key, name in references:
        if name not in step_ids:
            layers.add_error(key, f"workflow {workflow.name} has no step {name}; {format_suggestion(name, step_ids)}")
        elif key[0] == "cache" and (kind := workflow.get_step(name).kind) != "check":
            layers.add_error(key, f"only a check can be cached, and {name} is a {kind} step")


def _validate_conditions(layers: Layers, workflow: Workflow) -> None:
    valid_conditions = sorted({UI_CONDITION, *(step.required_when for step in workflow.steps if step.required_when)})
    for index, name in enumerate(layers.settings.conditions or ()):
        if name not in valid_conditions:
            suggestion = format_suggestion(name, valid_conditions)
            layers.add_error(("conditions", index), f"no step has requiredWhen: {name}; {suggestion}")


def _validate_roles(layers: Layers, workflow: Workflow) -> None:
    """An unused worker may belong to another workflow, but one that resembles a missing role is reported as a typo."""
    roles_by_step = {step.id: step.worker for step in workflow.steps if step.worker}
    valid_roles = {*roles_by_step.values(), *_STANDARD_ROLES}
    for role in layers.settings.workers:
        if role in valid_roles or layers.is_default_for_other_workflow("workers", role):
            continue
        intended_role = roles_by_step.get(role) or find_closest_match(role, roles_by_step.values(), cutoff=0.8)
        source_settings = layers.get_source("workers", role).value
        if intended_role and source_settings and intended_role not in source_settings.workers:
            layers.add_error(("workers", role), f"no step uses this worker; did you mean {intended_role}?")

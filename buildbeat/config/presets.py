"""Finds, reads and validates workflows, policies and risk presets, and binds preset policies to a workflow."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec import convert, field, structs, to_builtins

from buildbeat.common.record import Name, Positive, Record
from buildbeat.common.resources import get_resource_path
from buildbeat.config.yaml.conversion import Key, format_suggestion
from buildbeat.config.yaml.document import ConfigErrors, Document, read_document
from buildbeat.kernel.policy import Policy, Rule
from buildbeat.kernel.rules import Rules
from buildbeat.kernel.workflow import StepBudgets, Workflow

PresetKind = Literal["workflows", "risk", "policies"]

#: The values that the npm tool's format gives these keys. They describe what every Run does.
_MAX_SAME_FAILURE = 2
_FROM_CONFIG = "project-config"
#: The npm tool's names for the risk preset's policies and the denied actions, which apply to every Run.
_BUILT_IN_POLICIES = ("default", "protected-actions")


class RiskPreset(Record, frozen=True):
    kind: Literal["risk-preset"]
    version: Literal[1]
    name: Name
    stop_at: tuple[Name, ...] = ()
    policies: tuple[Policy, ...] = ()


class FileBudgets(StepBudgets, frozen=True):
    max_same_failure: Positive = _MAX_SAME_FAILURE
    step_timeout: str = _FROM_CONFIG
    run_budget: str = _FROM_CONFIG


class PolicyReference(Record, frozen=True):
    ref: str


class WorkflowFile(Workflow, frozen=True):
    """Adds the keys that are resolved when the config is loaded."""

    budgets: FileBudgets = field(default_factory=FileBudgets)
    policies: tuple[str | PolicyReference, ...] = ()


def list_preset_names(preset_kind: PresetKind) -> list[str]:
    return sorted(path.stem for path in get_resource_path("presets", preset_kind).glob("*.yaml"))


def find_preset_path(preset_kind: PresetKind, name: str) -> Path | None:
    name = "software-delivery" if (preset_kind, name) == ("workflows", "verified") else name
    return get_resource_path("presets", preset_kind, f"{name}.yaml") if name in list_preset_names(preset_kind) else None


def read_workflow(path: Path, errors: ConfigErrors) -> tuple[Workflow, str] | None:
    """Return the workflow and its file's digest, or None after adding the file's errors to `errors`."""
    document = read_document(path, WorkflowFile, errors)
    if document.value is None or document.invalid_keys:
        return None
    workflow = convert(to_builtins(document.value), Workflow)
    document.add_errors(workflow.iter_errors())
    document.add_errors(_iter_ineffective_settings(document.value))
    return None if document.invalid_keys else (workflow, document.digest)


def list_workflow_policies(workflow_path: Path, errors: ConfigErrors) -> list[Path]:
    """Return the policy files that the workflow file lists under `policies`."""
    document = read_document(workflow_path, WorkflowFile, errors)
    paths = []
    for index, entry in enumerate(document.value.policies if document.value else ()):
        name = entry if isinstance(entry, str) else entry.ref
        if path := _find_policy(name, workflow_path):
            paths.append(path)
        elif name not in _BUILT_IN_POLICIES:
            message = f"there is no policy {name} next to this file, in .buildbeat/policies or among the presets"
            document.add_error(("policies", index), message)
    return paths


def _find_policy(name: str, workflow_path: Path) -> Path | None:
    repository = next((parent for parent in workflow_path.parents if (parent / ".git").exists()), workflow_path.parent)
    directories = (workflow_path.parent, repository / ".buildbeat/policies")
    paths = (directory / f"{name}{suffix}" for directory in directories for suffix in ("", ".yaml", ".yml"))
    return next((path.resolve() for path in paths if path.is_file()), None) or find_preset_path("policies", name)


def _iter_ineffective_settings(workflow: WorkflowFile) -> Iterator[tuple[Key, str]]:
    budgets = workflow.budgets
    if budgets.max_same_failure != _MAX_SAME_FAILURE:
        message = f"must be {_MAX_SAME_FAILURE}: a Run stops when a step fails twice on one tree; see maxAttempts"
        yield ("budgets", "maxSameFailure"), message
    if budgets.step_timeout != _FROM_CONFIG:
        yield ("budgets", "stepTimeout"), f"must be {_FROM_CONFIG}; set stepTimeoutMs in the config"
    if budgets.run_budget != _FROM_CONFIG:
        yield ("budgets", "runBudget"), f"must be {_FROM_CONFIG}; set budgets.timeMs, tokens or dollars in the config"
    for index, step in enumerate(workflow.steps):
        if step.required_when and not step.optional:
            yield ("steps", index, "requiredWhen"), "has no effect without `optional: true`"
        if step.stand_in and not step.worker:
            yield ("steps", index, "standIn"), "has no effect on a step without a worker"
        if step.instructions and not step.worker:
            yield ("steps", index, "instructions"), "has no effect on a step without a worker"
    for index, edge in enumerate(workflow.transitions):
        if edge.source in workflow.terminal and edge.on != "succeeded":
            yield ("transitions", index), f"has no effect: terminal step {edge.source} is a decision"


def bind_policy_to_workflow(policy: Policy, rules: Rules) -> list[Policy]:
    """Return a preset's `policy` bound to the workflow's terminal steps or first write step, regardless of names."""
    if policy.type == "transition":
        subjects = [f"enter-{name}" for name in rules.workflow.terminal]
    else:
        steps = rules.list_steps_from(rules.entry)
        subjects = [step.id for step in steps if step.kind == "write" and step.worker and not step.writes_artifact][:1]
    return [structs.replace(policy, applies_to=subject) for subject in subjects]


def validate_policy(document: Document[Policy], workflow: Workflow) -> None:
    """Report steps and transitions that `workflow` lacks: the policy would never apply, or its result never change."""
    policy = document.value
    if policy is None:
        return
    steps = [step.id for step in workflow.steps]
    worker_steps = [step.id for step in workflow.steps if step.worker]
    enter_transitions = [f"enter-{name}" for name in steps]
    transitions = enter_transitions + [f"resume-{name}" for name in steps]
    references: list[tuple[Key, str, str, list[str]]] = []
    if policy.type == "transition":
        references.append((("appliesTo",), policy.applies_to, "transition", transitions))
    elif policy.type != "action":
        references.append((("appliesTo",), policy.applies_to, "step with a worker named", worker_steps))
    for key, rule in _walk_rules(("rule",), policy.rule):
        if rule.attempts_below:
            references.append(((*key, "attempts.lt", "step"), rule.attempts_below.step, "step", steps))
        if rule.human_approved:
            name = rule.human_approved.transition
            references.append(((*key, "human.approved", "transition"), name, "transition", transitions))
    for key, name, description, valid_names in references:
        if name not in valid_names:
            document.add_error(
                key, f"workflow {workflow.name} has no {description} {name}; {format_suggestion(name, valid_names)}"
            )


def _walk_rules(key: Key, rule: Rule) -> Iterator[tuple[Key, Rule]]:
    yield key, rule
    if rule.negated:
        yield from _walk_rules((*key, "not"), rule.negated)
    for index, child in enumerate(rule.all or rule.any or ()):
        yield from _walk_rules((*key, "all" if rule.all else "any", index), child)

"""Applies strict shell semantics to the commands whose exit status is a verdict: checks, setup and requirements."""

from collections.abc import Iterator, Mapping
from itertools import product

from msgspec.structs import replace

from buildbeat.config.layers import Layers
from buildbeat.config.model import Worker
from buildbeat.config.shell import UnsupportedScript, make_argv_strict
from buildbeat.config.yaml.conversion import Key
from buildbeat.kernel.rules import Rules
from buildbeat.kernel.workflow import Step, Workflow


def validate_shell_lines(layers: Layers, workflow: Workflow, workers: Mapping[str, Worker]) -> None:
    """Report each line that cannot be made strict, so that it is refused before a Run starts."""
    for key, argv in _iter_strict_commands(layers, workflow, workers):
        try:
            make_argv_strict(argv)
        except UnsupportedScript as error:
            layers.add_error(key, str(error))


def _iter_strict_commands(
    layers: Layers, workflow: Workflow, workers: Mapping[str, Worker]
) -> Iterator[tuple[Key, tuple[str, ...]]]:
    for step in workflow.steps:
        if step.worker and step.worker in workers and _is_strict(step, workers[step.worker]):
            yield ("workers", step.worker), workers[step.worker].argv
    setup = layers.settings.setup or ()
    for line in (setup,) if isinstance(setup, str) else setup:
        yield ("setup",), ("sh", "-c", line)
    for index, requirement in enumerate(layers.settings.requires or ()):
        if requirement.probe:
            yield ("requires", index, "probe"), ("bash", "-c", requirement.probe)


def _is_strict(step: Step, worker: Worker) -> bool:
    return step.kind in ("check", "readback") and not worker.agent


def get_executed_argv(step: Step, worker: Worker, argv: tuple[str, ...]) -> tuple[str, ...]:
    """Return what runs for `argv`, which is the worker's command with its placeholders expanded."""
    return make_argv_strict(argv) if _is_strict(step, worker) else argv


def match_frozen_checks(workers: Mapping[str, Worker], rules: Rules) -> dict[str, Worker]:
    """A stored digest covers the shell and its options too. An unchanged line keeps those that its Run froze."""
    matched_workers = dict(workers)
    for step_id, frozen_digest in rules.checks.items():
        role = rules.get_step(step_id).worker or ""
        worker = workers.get(role)
        if worker is None or worker.line is None:
            continue
        for shell, options in product(("sh", "bash"), ("-c", "-ec")):
            variant = replace(worker, argv=(shell, options, worker.line))
            if variant.digest == frozen_digest:
                matched_workers[role] = variant
    return matched_workers

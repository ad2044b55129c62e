"""Loads and validates a Run's config, so that errors are reported before anything runs."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from buildbeat.common.errors import BadInput, create_hint
from buildbeat.common.text import translate_regex
from buildbeat.config import rules
from buildbeat.config.checks import validate_shell_lines
from buildbeat.config.commit import CommitSettings
from buildbeat.config.layers import Layers
from buildbeat.config.model import Envelope, RunConfig, Worker
from buildbeat.config.settings import Settings, WorkerSettings
from buildbeat.config.yaml.conversion import Key, format_suggestion
from buildbeat.config.yaml.document import ConfigErrors, Document, create_document, read_document
from buildbeat.kernel.events import BACKLOG_FILE

PROJECT_FILE = ".buildbeat/project.yaml"
DEFAULT_STALL_AFTER_MS = 15 * 60 * 1000


def load_config(repo: Path | None, path: Path | None, overrides: Mapping[str, object] = {}) -> RunConfig:
    """Merge the project's defaults, the run config at `path` and `overrides`, in increasing precedence.

    `repo` is the enclosing repository, if there is one. The run config's `repo` key overrides it.
    """
    try:
        return _load_config(repo, path, overrides)
    except OSError as error:
        raise BadInput(f"cannot access a path in the config: {error}") from None


def _load_config(repo: Path | None, path: Path | None, overrides: Mapping[str, object]) -> RunConfig:
    errors = ConfigErrors()
    run_document = read_document(path, Settings, errors) if path else None
    repo = _resolve_repository(repo, run_document, errors)
    layers = _load_layers(repo, run_document, create_document(overrides, Settings, errors), errors)
    settings = layers.settings
    workers = _create_workers(layers)
    envelope = _resolve_envelope(layers)
    writable_paths = _resolve_writable_paths(repo, layers)
    selected_workflow = rules.select_workflow(layers, errors)
    if selected_workflow is None:
        raise errors.to_exception()
    workflow, workflow_digest = selected_workflow
    validate_shell_lines(layers, workflow, workers)
    run_rules = rules.build_rules(layers, workflow, workers, errors)
    if errors:
        raise errors.to_exception()
    return RunConfig(
        repo=repo,
        path=run_document.path if run_document else None,
        work=settings.work,
        run=settings.run,
        base=settings.base or "HEAD",
        rules=run_rules,
        workflow_digest=workflow_digest,
        risk_preset=settings.risk_preset or rules.DEFAULT_RISK_PRESET,
        budget_sources={step: limit.source for step, limit in rules.get_attempt_limits(layers, workflow).items()},
        workers=workers,
        supersede=settings.supersede != "off",
        parallel=bool(settings.parallel),
        stall_after_ms=settings.stall_after_ms or DEFAULT_STALL_AFTER_MS,
        cached_steps=rules.get_cached_steps(layers, workflow),
        redact=tuple(map(translate_regex, settings.redact or ())),
        envelope=envelope,
        requires=tuple(
            replace(requirement, expect=requirement.expect and translate_regex(requirement.expect))
            for requirement in settings.requires or ()
        ),
        setup=(settings.setup,) if isinstance(settings.setup, str) else settings.setup or (),
        sandbox=settings.sandbox or "auto",
        commit=settings.commit or CommitSettings(),
        writable_paths=writable_paths,
        backlog=resolve_backlog_path(repo, layers.get_source("backlog").path or repo, settings.backlog or BACKLOG_FILE),
        step_timeout_ms=settings.step_timeout_ms,
    )


def resolve_backlog_path(repo: Path, config_path: Path, backlog: str) -> str:
    """Return `backlog` relative to `repo`. If it starts with `..`, it is resolved from the config's directory."""
    base_directory = config_path.absolute().parent if backlog.startswith("..") else repo
    return os.path.relpath(base_directory / backlog, repo)


def list_work_configs(work_directory: Path) -> list[Path]:
    """Return the run configs in `work_directory`, with `run-config.yaml` first."""
    paths = (path for path in work_directory.glob("run-config*") if path.suffix in (".yaml", ".yml"))
    return sorted(filter(Path.is_file, paths), key=lambda path: (path.stem, path.suffix))


def _resolve_repository(
    enclosing_repo: Path | None, run_document: Document[Settings] | None, errors: ConfigErrors
) -> Path:
    if run_document and run_document.path and run_document.value and run_document.value.repo:
        configured_path = (run_document.path.parent / run_document.value.repo).resolve()
        if not configured_path.is_dir():
            run_document.add_error(("repo",), f"directory {configured_path} does not exist")
        return configured_path
    if enclosing_repo:
        return enclosing_repo
    if run_document is None:
        raise BadInput("this is not a Git repository; run the command inside one, or pass --repo")
    if run_document.value and ("repo",) not in run_document.invalid_keys:
        run_document.add_error(("repo",), "is required outside a Git repository, unless --repo is passed")
    raise errors.to_exception()


def _load_layers(
    repo: Path, run_document: Document[Settings] | None, overrides_document: Document[Settings], errors: ConfigErrors
) -> Layers:
    project_path = repo / PROJECT_FILE
    documents = [run_document] if run_document else []
    is_project_file = run_document and run_document.path and run_document.path.resolve() == project_path.resolve()
    if project_path.exists() and not is_project_file:
        documents.insert(0, _read_project_defaults(repo, errors))
    if not documents:
        raise BadInput(
            f"{repo} has no {PROJECT_FILE}, and no run config was passed with --config",
            create_hint("init", why="detect the agents and the test command, and create it"),
        )
    for document in (*documents, overrides_document):
        document.add_errors(document.value.iter_errors() if document.value else ())
    if any(document.value is None for document in documents):
        raise errors.to_exception()
    return Layers([*documents, overrides_document])


def _read_project_defaults(repo: Path, errors: ConfigErrors) -> Document[Settings]:
    path = repo / PROJECT_FILE
    document = read_document(path, Settings, errors)
    configured_repo = document.value.repo if document.value else None
    if configured_repo and (path.parent / configured_repo).resolve() != repo.resolve():
        document.add_error(("repo",), "the project's defaults cannot refer to another repository")
    return document


def _create_workers(layers: Layers) -> dict[str, Worker]:
    settings = layers.settings
    if not settings.workers and not any(document.invalid_keys for document in layers.documents):
        layers.add_error(("workers",), "is required: define at least one, such as `verifier: pytest -q`")
    workers = {}
    for role, worker in settings.workers.items():
        worker_settings = worker if isinstance(worker, WorkerSettings) else WorkerSettings(run=worker)
        workers[role] = worker_settings.create_worker(settings.step_timeout_ms)
        _validate_variables(layers, ("workers", role), worker_settings.run or worker_settings.command or "")
        for index, argument in enumerate(worker_settings.args):
            _validate_variables(layers, ("workers", role, "args", index), argument)
    return workers


def _validate_variables(layers: Layers, key: Key, text: str) -> None:
    variables = layers.settings.envelope.vars if layers.settings.envelope else {}
    for name in re.findall(r"\{vars\.([\w.-]+)\}", text):
        if name not in variables and not layers.has_error("envelope"):
            layers.add_error(
                key, f"{{vars.{name}}} is not defined in envelope.vars; {format_suggestion(name, variables)}"
            )


def _resolve_writable_paths(repo: Path, layers: Layers) -> tuple[Path, ...]:
    paths = []
    for index, text in enumerate(layers.settings.writable_paths or ()):
        key = ("writablePaths", index)
        path = Path(os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser raises for an unknown user
        if not path.is_absolute() or re.search(r"[$*]", text):
            layers.add_error(key, f"{text} must start with / or ~/, and contain no variable or wildcard")
        elif path.resolve().is_relative_to(repo.resolve()):
            layers.add_error(key, f"{text} is inside the main checkout, which is always read-only in the sandbox")
        paths.append(path)
    return tuple(paths)


def _resolve_envelope(layers: Layers) -> Envelope | None:
    envelope = layers.settings.envelope
    if envelope is None:
        return None
    directory = layers.resolve_path("envelope", envelope.prompts)
    if not envelope.pin and not directory.is_dir():
        layers.add_error(("envelope", "prompts"), f"directory {directory} does not exist")
    return Envelope(directory, envelope.pin, envelope.vars)

"""Creates `.buildbeat/project.yaml` and the instruction files for interactive agents. Never overwrites a file."""

import re
import shutil
import sys
from pathlib import Path
from string import Template
from tempfile import TemporaryDirectory

import yaml
from msgspec import Struct

from buildbeat import agents
from buildbeat.common.errors import BadInput, create_hint
from buildbeat.common.resources import get_resource_path
from buildbeat.config.model import Worker, list_agent_names
from buildbeat.config.run import PROJECT_FILE, load_config
from buildbeat.config.toolchains.detection import detect_toolchains
from buildbeat.config.toolchains.manifests import Toolchain, read_text
from buildbeat.git.command import run_git, split_fields
from buildbeat.store.layout import Repo


class InitChoices(Struct, frozen=True, kw_only=True):
    agent: Worker | None
    reviewer: Worker | None
    test: str
    setup: tuple[str, ...]


def list_installed_agents() -> list[str]:
    return [name for name in list_agent_names() if shutil.which(agents.load_profile(name).program)]


def detect_project_toolchains(repo: Repo) -> list[Toolchain]:
    output = run_git(repo.root, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    return detect_toolchains(repo.root, dict.fromkeys(split_fields(output)).keys())


def parse_worker(text: str, model: str | None = None) -> Worker | None:
    """Parse an agent name, a command line or `none`. A single word that is not on PATH counts as an agent name."""
    text = text.strip()
    is_command_line = re.search(r"[\s/]", text.partition(":")[0]) or shutil.which(text)
    if text.partition(":")[0] in list_agent_names() or not (is_command_line or text == "none"):
        return _create_agent_worker(text, model)
    if model:
        raise BadInput(f"--model requires an agent ({', '.join(list_agent_names())}), not a command line")
    return None if text == "none" else Worker(line=text)


def _create_agent_worker(name: str, model: str | None) -> Worker:
    """Return the worker for `name`, which is AGENT or AGENT:MODEL. Build its command to detect errors early."""
    name, _, inline_model = name.partition(":")
    profile = agents.load_profile(name)
    worker = Worker(agent=name, model=inline_model or model)
    with TemporaryDirectory() as temporary_directory:
        try:
            profile.build_invocation(worker, readonly=False, denied=(), scratch=Path(temporary_directory))
        except BadInput as error:
            raise BadInput(f"{error}\nFor init, specify it as {name}:MODEL.", create_hint("init", "--help")) from None
    return worker


def write_project(repo: Repo, choices: InitChoices) -> Path:
    text = Template(_read_template("project.yaml")).substitute(
        agent=_format_inline_yaml(_serialize_worker(choices.agent)),
        reviewer=_format_inline_yaml(_serialize_worker(choices.reviewer)),
        test=_format_inline_yaml(choices.test),
        setup="".join(f"\n  - {_format_inline_yaml(line)}" for line in choices.setup) or " []",
    )
    text = re.sub(r"(?m)^  (\w+): null$", r"  # \1: not configured, so a Run waits for `buildbeat step submit`", text)
    path = _create_file(repo.root / PROJECT_FILE, text)
    try:
        load_config(repo.root, None)
    except BadInput:
        path.unlink()
        raise
    return path


def add_agents_section(repo: Repo) -> tuple[Path, bool]:
    """Append the buildbeat section to AGENTS.md if it is missing. Return the path and whether it was added."""
    path = repo.root / "AGENTS.md"
    section = _read_template("agents.md")
    current_text = read_text(path)
    heading = section.partition("\n")[0]
    if heading in current_text:
        return path, False
    separator = ""
    if current_text:
        separator = "\n" if current_text.endswith("\n") else "\n\n"
    with path.open("a", encoding="utf-8") as file:
        file.write(separator + section)
    return path, True


def add_skill(repo: Repo, agent: str | None) -> tuple[Path, bool]:
    """Create the skill file if it is missing. Return the path and whether it was created.

    Claude Code has its own skills directory; the other agents share one.
    """
    path = repo.root / (".claude" if agent == "claude" else ".agents") / "skills/buildbeat/SKILL.md"
    if path.exists():
        return path, False
    _create_file(path, _read_template("skill.md") + _read_template("agents.md").removeprefix("#"))
    return path, True


def _serialize_worker(worker: Worker | None) -> object:
    if worker is None or worker.line:
        return worker and worker.line
    return {"agent": worker.agent} | ({"model": worker.model} if worker.model else {})


def _format_inline_yaml(value: object) -> str:
    """Return `value` as single-line YAML, quoted only where necessary."""
    style = '"' if isinstance(value, str) and not value.isprintable() else None
    text = yaml.safe_dump(value, default_flow_style=True, default_style=style, width=sys.maxsize, allow_unicode=True)
    return text.partition("\n")[0]


def _create_file(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    return path


def _read_template(name: str) -> str:
    return get_resource_path("templates", "project", name).read_text("utf-8")

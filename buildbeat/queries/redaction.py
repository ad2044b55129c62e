"""Redacts text for publication: matches of `redact`, included secrets and local paths."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path

from buildbeat.common.text import Redactor, split_secrets
from buildbeat.kernel.run.state import RunState
from buildbeat.store.layout import Repo


def create_public_redactor(repo: Repo, patterns: Sequence[str]) -> Callable[[str], str]:
    """The repository and its worktrees become `.`, and the home directory becomes `~`."""
    redactor = Redactor(patterns)
    worktrees, root, home = (re.escape(str(path)) for path in (repo.worktrees, repo.root, Path.home()))
    local_paths = re.compile(rf"(?<![\w.~])(?:({worktrees}/[\w.-]+|{root})(?![\w-]|\.\w)|{home}(?=/\S))")
    return lambda text: local_paths.sub(lambda match: "." if match[1] else "~", redactor.redact_text(text))


def get_redact_patterns(repo: Repo, work: str, config: str | None, state: RunState | None) -> tuple[str, ...]:
    return (*(state.redact if state else ()), *read_configured_patterns(repo, work, config))


def read_secret_patterns(repo: Repo) -> tuple[str, ...]:
    """Return patterns for the secrets in included files. They contain the secrets, so they must never be stored."""
    from buildbeat.execution.included_secrets import read_included_secrets

    return tuple(map(re.escape, split_secrets(read_included_secrets(repo))))


def read_configured_patterns(repo: Repo, work: str, config: str | None) -> tuple[str, ...]:
    """Return the current patterns of each config that the Run may have used. Run-records and npm ledgers have none."""
    paths = [repo.project_file, *([repo.root / config] if config else ())]
    paths += sorted(repo.get_work_directory(work).glob("run-config*.y*ml")) if work else ()
    return tuple(
        dict.fromkeys(
            pattern for path in paths if path.is_file() for pattern in _parse_patterns(path, path.read_bytes())
        )
    )


@lru_cache(maxsize=64)
def _parse_patterns(path: Path, content: bytes) -> tuple[str, ...]:
    """Most configs have no `redact` key, and are not parsed. `content` is part of the cache key."""
    if b"redact" not in content:
        return ()
    from buildbeat.config.settings import read_redact_patterns

    return read_redact_patterns(path)

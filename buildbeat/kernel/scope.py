"""Decides which paths a worker may change."""

import posixpath
import re
from collections.abc import Iterable, Sequence

from buildbeat.kernel.rules import Rules
from buildbeat.kernel.workflow import Step

_TEST_PATH = (
    r"(^|/)(tests?|specs?|__tests__|__snapshots__|testdata|e2e)/"
    r"|(^|/)(test_[^/]*|tests?\.\w+|[^/]*[._-](test|spec)s?\.\w+|[^/]*[a-z]Tests?\.\w+)$"
    r"|(^|/)conftest\.py$"
)
_MANIFEST_PATH = (
    r"(^|/)(pyproject\.toml|setup\.(py|cfg)|[^/]*requirements.*\.txt|Pipfile|package(-lock)?\.json|[^/]*\.lockb?"
    r"|pnpm-(lock|workspace)\.yaml|npm-shrinkwrap\.json|Cargo\.toml|go\.(mod|sum)|Gemfile|composer\.json|\.gitmodules"
    r"|pom\.xml|build\.gradle(\.kts)?)$"
)


_WORK_RECORDS = (
    "intent.md",
    "spec.md",
    "plan.md",
    "decisions.jsonl",
    "review-findings.jsonl",
    "deliveries.jsonl",
    "runs",
)


def filter_out_of_scope(rules: Rules, work: str, paths: Iterable[str]) -> list[str]:
    """Return the `paths` that no worker may change. The Work's records and buildbeat's config are always protected."""
    work_directory = f"delivery/work/{work}"
    protected_paths = [*rules.protected_paths, ".buildbeat", *(f"{work_directory}/{name}" for name in _WORK_RECORDS)]
    return [
        path
        for path in paths
        if path.startswith(f"{work_directory}/run-config") or _is_forbidden(path, rules.allowed_paths, protected_paths)
    ]


def filter_outside_step(step: Step, paths: Iterable[str]) -> list[str]:
    """Return the `paths` that the scope of `step` does not allow."""
    return [path for path in paths if _is_forbidden(path, step.allowed_paths, step.protected_paths)]


def matches_path(patterns: Sequence[str], path: str) -> bool:
    """Return whether a pattern matches `path` or a parent directory. Patterns are anchored at the repository root."""
    return any(_matches_pattern(posixpath.normpath(pattern).removesuffix("/**"), path) for pattern in patterns)


def is_manifest(path: str) -> bool:
    return bool(re.search(_MANIFEST_PATH, path))


def format_list(items: Sequence[str], limit: int = 20) -> str:
    """Join the first `limit` of `items` with commas, and count the rest."""
    text = ", ".join(items[:limit])
    return f"{text} and {len(items) - limit} more" if len(items) > limit else text


def _is_forbidden(path: str, allowed_paths: Sequence[str] | None, protected_paths: Sequence[str]) -> bool:
    if matches_path(protected_paths, path):
        return True
    return allowed_paths is not None and not matches_path(allowed_paths, path)


def _matches_pattern(pattern: str, path: str) -> bool:
    if pattern == "<tests>":
        return bool(re.search(_TEST_PATH, path))
    if pattern in (".", "**", path) or path.startswith(f"{pattern}/"):
        return True
    if brace_match := re.fullmatch(r"(.*)\{([^{}]*,[^{}]*)\}(.*)", pattern):
        prefix, alternatives, suffix = brace_match.groups()
        if matches_path([f"{prefix}{alternative}{suffix}" for alternative in alternatives.split(",")], path):
            return True
    if not set("*?[") & set(pattern):
        return False
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines([f"/{pattern}"]).match_file(path.replace("\n", "?"))

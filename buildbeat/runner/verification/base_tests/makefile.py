"""Reads enough of a Makefile or justfile to tell which commands a target runs."""

import re
from collections import defaultdict
from collections.abc import Collection

from msgspec import Struct

_ASSIGNMENT = re.compile(r"(?:export\s+|override\s+)?([\w.-]+)\s*([:?+]*)=\s*(.*)")
_RULE = re.compile(r"@?([^\s:#][^:#]*)::?([^;#]*)(?:;(.*))?")
_INCLUDE = re.compile(r"(?:-?include|import)\s+(.*)")
_VARIABLE = re.compile(r"(?<!\$)\$[({]([\w.-]+)[)}]|\{\{\s*([\w-]+)\s*\}\}")
_MAX_EXPANSION_DEPTH = 4
_MAX_LINE_LENGTH = 20_000


class Recipes(Struct, frozen=True):
    #: Whether the file has a rule for one of the requested targets.
    has_target: bool
    lines: list[str]


def list_includes(text: str) -> list[str]:
    matches = filter(None, map(_INCLUDE.fullmatch, text.splitlines()))
    return [name.strip("'\"") for match in matches for name in match[1].split()]


def collect_recipes(text: str, targets: Collection[str]) -> Recipes:
    """Return the recipe lines of `targets` and their prerequisites. Without `targets`, use the default goal."""
    variables = {"MAKE": "make"}
    prerequisites, recipes = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    current_targets: list[str] = []
    for line in re.sub(r"\\\r?\n\s*", " ", text).splitlines():
        if line.startswith("\t") or (line.startswith(" ") and not _ASSIGNMENT.fullmatch(line.strip())):
            for target in current_targets:
                recipes[target].append(line.strip().lstrip("@+-"))
        elif assignment := _ASSIGNMENT.fullmatch(line.strip()):
            name, operator, value = assignment.groups()
            variables[name] = f"{variables.get(name, '')} {value}" if operator == "+" else value
        elif rule := _RULE.match(line):
            current_targets = _expand_variables(rule[1], variables).split()
            for target in current_targets:
                prerequisites[target] += _expand_variables(rule[2], variables).split()
                recipes[target] += filter(None, [rule[3]])
    first_targets = [target for target in prerequisites if not target.startswith(".")][:1]
    reached = list(targets) or variables.get(".DEFAULT_GOAL", "").split() or first_targets
    has_target = any(target in prerequisites or "%" in prerequisites for target in reached)
    for target in reached:  # the list grows during the loop
        reached += [name for name in dict.fromkeys(prerequisites.get(target, ())) if name not in reached]
    lines = (line for target in reached for line in recipes.get(target, ()))
    return Recipes(has_target, [_expand_variables(line, variables).replace("$$", "$") for line in lines])


def _expand_variables(line: str, variables: dict[str, str]) -> str:
    for _ in range(_MAX_EXPANSION_DEPTH):
        line = _VARIABLE.sub(lambda match: variables.get(match[1] or match[2], match[0]), line)[:_MAX_LINE_LENGTH]
    return line

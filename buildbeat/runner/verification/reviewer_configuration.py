"""Finds the files that configure a reviewer, so that it can run with the base's versions of them.

The rules cover every supported agent whichever one reviews, because a plain command can wrap any of them and the agents
read each other's files. References are followed in the base only: the candidate cannot add one.
"""

import posixpath
import re
from collections.abc import Iterable, Iterator
from fnmatch import translate

from msgspec import Struct

from buildbeat.git.snapshot import BlobStore, Snapshot
from buildbeat.kernel.path_roles import iter_parents
from buildbeat.runner.verification.base_tests.command_files import resolve_command

#: Case-insensitive, as the default file system of macOS is.
_CONFIGURATION_PATH = re.compile(
    r"^\.env$|(^|/)(\.(claude|codex|gemini|opencode|agents)(/|$)"
    r"|((CLAUDE|AGENTS|GEMINI)(\.local|\.override)?\.md|CONTEXT\.md|opencode\.jsonc?|\.mcp\.json"
    r"|\.(gemini|rg)?ignore)$)",
    re.IGNORECASE,
)
_SETTINGS_SUFFIXES = (".json", ".jsonc", ".toml")
_IMPORT = re.compile(r"(?<![\w`])@((?:\\ |[^\s`#)\]])+)")
_STRING = r""""(?:\\.|[^"\\])*"|'[^']*'"""
_VALUE = rf"""["']?\s*[:=]\s*({_STRING}|\[(?:{_STRING}|[^\]"'])*\])"""
#: The keys of agent settings whose values are paths or glob patterns.
_PATH_SETTING = re.compile(rf"\b(?:instructions|plugin|paths|\w+_file|\w*[fF]ile[nN]ames?){_VALUE}")
_FILE_SUBSTITUTION = re.compile(r"\{file:([^}]+)\}")
#: The keys whose values start a program. A command and its arguments can be separate keys.
_COMMAND_SETTING = re.compile(rf"\b(?:command|args|notify|\w+Helper|\w+Refresh){_VALUE}")
#: Any other file that a reviewer's script runs may be the program under review, which must stay the candidate's.
_INDIRECT_SCRIPT = re.compile(r"(^|[/_.-])review(er)?([/_.-]|$)|(makefile|justfile)$", re.IGNORECASE)
_SYMLINK_MODE = "120000"


class ReviewerConfiguration(Struct, frozen=True):
    #: Matches the paths that the base's configuration loads as instructions, settings or plugins.
    references: re.Pattern[str]
    #: The tracked scripts that the reviewer's command or the base's settings execute.
    script_paths: frozenset[str] = frozenset()

    def contains_path(self, path: str) -> bool:
        return path in self.script_paths or bool(_CONFIGURATION_PATH.search(path) or self.references.fullmatch(path))


def find_reviewer_configuration(
    base_files: Snapshot, store: BlobStore, command_line: str, argument_paths: list[str]
) -> ReviewerConfiguration:
    """`command_line` starts the reviewer. `argument_paths` are the arguments of an agent that may name files."""
    patterns = {posixpath.normpath(path) for path in argument_paths if posixpath.normpath(path) in base_files}
    command_lines = [command_line]
    directories = {parent for path in base_files for parent in iter_parents(path)}
    visited_paths: set[str] = set()
    while True:
        configuration = ReviewerConfiguration(_compile_references(patterns))
        paths = [path for path in base_files if path not in visited_paths and configuration.contains_path(path)]
        visited_paths.update(paths)
        pattern_count = len(patterns)
        store.prefetch_texts(base_files[path] for path in paths)
        for path in paths:
            text = store.read_text(base_files[path])
            if base_files[path].mode == _SYMLINK_MODE:
                patterns.update(_resolve_reference(text, [posixpath.dirname(path)]))
            elif path.endswith(_SETTINGS_SUFFIXES) and _CONFIGURATION_PATH.search(path):
                patterns.update(_list_setting_references(path, text))
                command_lines += _list_setting_commands(text)
            elif path.lower().endswith(".md"):
                patterns.update(_list_imports(path, text, directories))
        if len(patterns) == pattern_count:
            break
    definition = resolve_command("\n".join(command_lines), base_files, store)
    scripts = (
        path
        for path, rank in definition.script_ranks.items()
        if rank == 1 or path in definition.arguments or _INDIRECT_SCRIPT.search(path)
    )
    return ReviewerConfiguration(configuration.references, frozenset(scripts))


def _list_imports(path: str, text: str, directories: set[str]) -> Iterator[str]:
    """Yield the targets of `@path` imports. Only a file can be imported, so `@src` does not cover a directory."""
    for reference in _IMPORT.findall(text):
        for target in _resolve_reference(reference.replace("\\ ", " ").rstrip(".,;:*"), [posixpath.dirname(path)]):
            if "*" not in target and target not in directories:
                yield target


def _list_setting_references(path: str, text: str) -> Iterator[str]:
    directories = list(iter_parents(path))[:2]
    for reference in _FILE_SUBSTITUTION.findall(text):
        yield from _resolve_reference(reference, directories)
    for value in _PATH_SETTING.findall(text):
        for reference in _list_strings(value):
            yield from _resolve_reference(reference.removeprefix("file://"), directories)
            if re.fullmatch(r"[\w.-]+\.\w+", reference):  # agents look for an instruction file in every directory
                yield f"*/{reference}"


def _list_setting_commands(text: str) -> list[str]:
    lines = [" ".join(_list_strings(value)).replace('\\"', "") for value in _COMMAND_SETTING.findall(text)]
    return [re.sub(r"\$\{?\w+\}?/", "", line) for line in lines]


def _list_strings(value: str) -> list[str]:
    return [literal[1:-1] for literal in re.findall(_STRING, value)]


def _resolve_reference(reference: str, directories: list[str]) -> Iterator[str]:
    """Yield the pattern for `reference` from each of `directories`, unless it leaves the repository."""
    for directory in directories:
        target = posixpath.normpath(posixpath.join(directory, reference.replace("**/", "*")))
        if reference and target != "." and not target.startswith(("/", "../", "~")):
            yield target


def _compile_references(patterns: Iterable[str]) -> re.Pattern[str]:
    """Match each glob pattern, everything below it, and its parents: a link in place of one would redirect it."""
    alternatives = []
    for pattern in patterns:
        alternatives += [translate(pattern), translate(f"{pattern}/*"), *map(re.escape, iter_parents(pattern))]
    return re.compile("|".join(alternatives), re.IGNORECASE)

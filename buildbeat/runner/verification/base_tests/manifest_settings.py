"""Restores the test settings in a JSON, TOML or INI manifest, and keeps its dependencies and all its other keys."""

import configparser
import io
import json
import posixpath
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from buildbeat.runner.verification.base_tests.command_files import CommandDefinition

KeyPath = tuple[str, ...]

#: By file name, a pattern for the dotted keys that are test settings.
_SETTING_KEYS = {
    "package.json": r"jest|mocha|ava|tap|c8|nyc|vitest|jasmine",
    "composer.json": r"(?!)",
    "deno.json": r"test",
    "pyproject.toml": r"tool\.(pytest|coverage|tox|nox)|project\.entry-points\.pytest11",
    "setup.cfg": r"tool:pytest|coverage:\w+|nosetests|aliases|testenv[^.]*",
    "tox.ini": r"pytest|coverage:\w+",
    "tox.toml": r"(?!)",
    "Cargo.toml": r"test|lib\.(test|doctest|harness)|package\.autotests|profile\.test|workspace\.default-members",
}
#: By program, the keys that count only if the check runs that program.
_PROGRAM_KEYS = {
    "tox": r"tox|testenv.*|env_list|env_run_base|env",
    "hatch": r"tool\.hatch\.envs",
    "poe": r"tool\.poe",
    "pdm": r"tool\.pdm\.scripts",
    "task": r"tool\.taskipy",
    "ruff": r"tool\.ruff",
    "mypy": r"(tool\.)?mypy(-.*)?",
    "pyright": r"tool\.pyright",
    "pylint": r"(tool\.)?pylint",
    "flake8": r"flake8",
    "eslint": r"eslintConfig|eslintIgnore",
}
_DEPENDENCY_KEY = re.compile(r"deps|requires|extras|(extra-)?dependencies|dependency.groups|min_?version|features")
#: The script that `npm init` writes, and others that run nothing.
_PLACEHOLDER_SCRIPT = re.compile(r"\s*(echo\b[^&;|]*(&&|;)?\s*)?(exit \d|true)?\s*")
_PARSE_ERRORS = (ValueError, RecursionError, configparser.Error)


def is_mixed_manifest(path: str) -> bool:
    return posixpath.basename(path) in _SETTING_KEYS


def restore_manifest_settings(
    path: str, base_text: str, candidate_text: str, command: CommandDefinition, *, scripts_only: bool = False
) -> str:
    """Return `candidate_text` with the test settings of `base_text`, and its scripts that `command` runs.

    With `scripts_only`, restore only the scripts that ran something in `base_text`.
    """
    try:
        base_document = _parse_document(path, base_text)
    except _PARSE_ERRORS:
        return candidate_text  # no tool could read settings from the base's version
    try:
        candidate_document = _parse_document(path, candidate_text)
    except _PARSE_ERRORS:
        return base_text
    base_values, candidate_values = dict(_flatten_table(base_document)), dict(_flatten_table(candidate_document))
    program_patterns = [pattern for program, pattern in _PROGRAM_KEYS.items() if program in command.programs]
    setting_pattern = re.compile(rf"({'|'.join([_SETTING_KEYS[posixpath.basename(path)], *program_patterns])})(\..*)?")

    def should_restore(key: KeyPath) -> bool:
        if len(key) == 2 and key[0] in ("scripts", "tasks") and key[1] in command.script_names:
            if _PLACEHOLDER_SCRIPT.fullmatch(str(base_values.get(key, ""))):
                # A hook that the candidate added can still disable the script that it surrounds.
                return not scripts_only and (key[0], re.sub("^(pre|post)", "", key[1])) in base_values.keys() - {key}
            return True
        is_setting = setting_pattern.fullmatch(".".join(key)) and not _DEPENDENCY_KEY.fullmatch(key[-1])
        return bool(is_setting) and not scripts_only

    changed_keys = [key for key in base_values | candidate_values if base_values.get(key) != candidate_values.get(key)]
    restored_keys = list(filter(should_restore, changed_keys))
    if not restored_keys:
        return candidate_text
    if restored_keys == changed_keys and base_text:
        return base_text
    document, serialize = _open_for_editing(path, candidate_text)
    for key in sorted(restored_keys, key=base_values.__contains__):  # removals first, since a key can change its type
        _set_value(document, key, base_values.get(key))
    return serialize()


def _parse_document(path: str, text: str) -> dict[str, Any]:
    text = text.removeprefix("\ufeff")
    if path.endswith(".toml"):
        return tomllib.loads(text)
    if path.endswith(".json"):
        document = json.loads(text or "{}")
        return document if isinstance(document, dict) else {}
    parser = _create_ini_parser()
    parser.read_string(text)
    return {section: dict(parser[section]) for section in parser.sections()}


def _create_ini_parser() -> configparser.ConfigParser:
    parser = configparser.ConfigParser(interpolation=None, strict=False, default_section="\0")
    parser.optionxform = str  # type: ignore[assignment, method-assign]
    return parser


def _open_for_editing(path: str, text: str) -> tuple[MutableMapping[str, Any], Callable[[], str]]:
    """Return the document and its serializer. Formatting is kept where possible, since the check may verify it."""
    if path.endswith(".toml"):
        import tomlkit

        toml_document = tomlkit.parse(text.removeprefix("\ufeff"))
        return toml_document, toml_document.as_string
    document = _parse_document(path, text)
    if path.endswith(".json"):
        indent = re.search(r"\n([ \t]+)", text)
        return document, lambda: json.dumps(document, indent=indent[1] if indent else 2, ensure_ascii=False) + "\n"

    def serialize_ini() -> str:
        parser, output = _create_ini_parser(), io.StringIO()
        parser.read_dict(document)
        parser.write(output)
        return output.getvalue()

    return document, serialize_ini


def _flatten_table(table: Mapping[str, Any], prefix: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_table(value, (*prefix, name))
        else:
            yield (*prefix, name), value


def _set_value(table: MutableMapping[str, Any], key: KeyPath, value: object) -> None:
    """Set `key` to `value`. None removes the key, and each table that this leaves empty."""
    name = key[0]
    if len(key) > 1:
        if not isinstance(table.get(name), Mapping):
            table[name] = {}
        _set_value(table[name], key[1:], value)
        if not table[name]:
            del table[name]
    elif value is None:
        del table[name]
    else:
        table[name] = value

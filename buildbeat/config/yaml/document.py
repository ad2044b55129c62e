"""Reads a YAML file into a struct. All errors are reported together, as `file:line: key: message`."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar

from msgspec import inspect

from buildbeat.common.errors import BadInput
from buildbeat.common.record import compute_digest
from buildbeat.config.yaml.conversion import INVALID, Converter, Key
from buildbeat.config.yaml.syntax import MAX_BYTES, Node, YamlSyntaxError, create_node, parse_yaml

T = TypeVar("T")
#: The result of a validation function: the key path and the message of each error.
ValidationErrors = Iterable[tuple[Key, str]]

MAX_REPORTED_ERRORS = 50

_get_type_info: Callable[[type], inspect.Type] = cache(inspect.type_info)


class ConfigErrors:
    """Collects the errors of a set of files that are read together."""

    def __init__(self) -> None:
        self._errors: dict[tuple[str, int, str], None] = {}

    def __bool__(self) -> bool:
        return bool(self._errors)

    def add_error(self, source: str, line: int, key: str, message: str) -> None:
        text = f"{key}: {message}" if key else message
        escaped_text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
        self._errors[source, line, escaped_text] = None
        if len(self._errors) > MAX_REPORTED_ERRORS:
            raise self.to_exception()

    def to_exception(self) -> BadInput:
        reported_errors = sorted(list(self._errors)[:MAX_REPORTED_ERRORS], key=lambda error: error[:2])
        lines = [f"{source}{f':{line}' if line else ''}: {text}" for source, line, text in reported_errors]
        if len(self._errors) > MAX_REPORTED_ERRORS:
            lines.append("and more")
        return BadInput("\n".join(lines))


class Document(Generic[T]):
    """One file's struct, without its invalid keys. `add_error` reports an error at a key's line."""

    def __init__(self, path: Path | None, errors: ConfigErrors) -> None:
        self.path = path
        self.value: T | None = None
        self.digest = ""
        #: The keys that have errors.
        self.invalid_keys: list[Key] = []
        self._errors = errors
        self._root = Node("", 0)

    @property
    def name(self) -> str:
        """The file's path for messages: relative to the working directory if it is inside it."""
        if self.path is None:
            return "the command line"
        working_directory = Path.cwd()
        return str(
            self.path.relative_to(working_directory) if self.path.is_relative_to(working_directory) else self.path
        )

    def add_error(self, key: Key, message: str) -> None:
        self.invalid_keys.append(key)
        dotted_key = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in key)
        self._errors.add_error(self.name, self._get_line_number(key), dotted_key.removeprefix("."), message)

    def add_errors(self, errors: ValidationErrors) -> None:
        for key, message in errors:
            self.add_error(key, message)

    def _get_line_number(self, key: Key) -> int:
        node = self._root
        for part in key:
            children: Mapping[Any, Node] = node.value if isinstance(node.value, dict) else {}
            if isinstance(node.value, list):
                children = dict(enumerate(node.value))
            if part not in children:
                break
            node = children[part]
        return node.line

    def _convert_root(self, root: Node, struct_type: type[T]) -> "Document[T]":
        self._root = root
        value = Converter(self.add_error).convert_node(root, _get_type_info(struct_type), ())
        self.value = None if value is INVALID else value
        return self


def read_document(path: Path, struct_type: type[T], errors: ConfigErrors) -> Document[T]:
    """Read one of several files that are validated together. The caller raises `errors.to_exception()` at the end."""
    document: Document[T] = Document(Path(os.path.normpath(path.absolute())), errors)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        root, duplicate_keys = parse_yaml(data)
    except OSError as error:
        errors.add_error(document.name, 0, "", f"cannot be read: {error.strerror}")
    except YamlSyntaxError as error:
        errors.add_error(document.name, error.line, "", str(error))
    else:
        for line, key, message in duplicate_keys:
            errors.add_error(document.name, line, key, message)
        document.digest = compute_digest(data)
        document._convert_root(root, struct_type)
    return document


def create_document(values: Mapping[str, object], struct_type: type[T], errors: ConfigErrors) -> Document[T]:
    """Return a document for `values` from flags or the API, validated like a file."""
    return Document[T](None, errors)._convert_root(create_node(values), struct_type)


def load_document(path: Path, struct_type: type[T], check: Callable[[T], ValidationErrors] | None = None) -> T:
    """Load a single file or raise BadInput. `check` yields more errors; it is called only if conversion succeeds."""
    errors = ConfigErrors()
    document = read_document(path, struct_type, errors)
    if check and document.value is not None and not document.invalid_keys:
        document.add_errors(check(document.value))
    if errors or document.value is None:
        raise errors.to_exception()
    return document.value

"""Converts a tree of strings to the expected struct, and reports every error instead of only the first."""

import math
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import inspect as types

from buildbeat.config.yaml.syntax import Node

Key = tuple[str | int, ...]

#: The result for a value whose error has been reported.
INVALID: Any = object()

NUMBER_PATTERN = r"[-+]?(\d{1,30}(_\d{3}){0,9}(\.\d*)?|\.\d+)([eE][-+]?\d{1,2})?"
_BOOLEANS = {"true": True, "false": False}
_BOUND_DESCRIPTIONS = {"ge": "at least", "gt": "more than", "le": "at most", "lt": "less than"}
_MAPPING_TYPES = (types.StructType, types.DictType)


def find_closest_match(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    from difflib import get_close_matches

    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    return next(
        (
            choices_by_lowercase[match]
            for match in get_close_matches(word[:100].lower(), choices_by_lowercase, 1, cutoff)
        ),
        None,
    )


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return the suggestion that ends an error message about `word`, which is not one of `choices`."""
    choice_list = list(choices)
    if closest_match := find_closest_match(word, choice_list):
        return f"did you mean {closest_match}?"
    return f"choose from {', '.join(choice_list)}" if choice_list else "there are none"


class Converter:
    """A struct is still created if only optional keys are invalid, so that the caller's validation can continue."""

    def __init__(self, add_error: Callable[[Key, str], None]) -> None:
        self.add_error = add_error

    def convert_node(self, node: Node, expected_type: types.Type, key: Key, description: str | None = None) -> Any:
        try:
            return self._convert_value(node, expected_type, key, description)
        except ValueError as error:
            self.add_error(key, str(error))
            return INVALID

    def _convert_value(self, node: Node, expected_type: types.Type, key: Key, description: str | None) -> Any:
        match expected_type, node.value:
            case types.Metadata(), _:
                return self._convert_value(
                    node, expected_type.type, key, (expected_type.extra_json_schema or {}).get("description")
                )
            case types.UnionType(), _:
                return self._convert_union(node, expected_type, key, description)
            case types.AnyType(), _:
                return _convert_untyped(node)
            case types.StructType(), _:
                return self._convert_struct(_get_entries(node), expected_type, key)
            case types.DictType(), _:
                return self._convert_dict(_get_entries(node), expected_type, key)
            case types.VarTupleType(), _:
                return self._convert_list(node, expected_type, key)
            case _, str(text) if not node.is_blank:
                return _convert_scalar(text, node.quoted, expected_type, description)
        if node.is_blank:
            raise ValueError("has no value; text that is empty or starts with # needs quotes")
        syntax = "contains ': ' or starts with {" if isinstance(node.value, dict) else "starts with [ or '- '"
        raise ValueError(f"expected one value, found {_describe_node(node)}; text that {syntax} needs quotes")

    def _convert_union(self, node: Node, expected_type: types.UnionType, key: Key, description: str | None) -> Any:
        if node.is_null and expected_type.includes_none:
            return None
        options = [option for option in expected_type.types if not isinstance(option, types.NoneType)]
        matching_options = [option for option in options if _get_node_type(option) is type(node.value)] or options[:1]
        if node.is_blank:
            matching_options = [option for option in options if _get_node_type(option) is not str] or options
        for option in matching_options[:-1]:
            if (value := Converter(lambda *_: None).convert_node(node, option, key)) is not INVALID:
                return value
        return self._convert_value(node, matching_options[-1], key, description)

    def _convert_struct(self, entries: dict[str, Node], expected_type: types.StructType, key: Key) -> Any:
        fields = {field.encode_name: field for field in expected_type.fields}
        values = {}
        for name, node in entries.items():
            if (field := fields.get(name)) is None:
                self.add_error((*key, name), f"unknown key; {format_suggestion(name, fields)}")
            elif not node.is_null or field.required or getattr(field.type, "includes_none", False):
                values[field.name] = self.convert_node(node, field.type, (*key, name))
        if not (key or entries) and any(field.required for field in expected_type.fields):
            raise ValueError("the file is empty")
        unknown_keys = entries.keys() - fields.keys()
        misspelled_keys = {find_closest_match(name, fields) for name in unknown_keys}
        for name, field in fields.items():
            if field.required and name not in entries and name not in misspelled_keys:
                self.add_error((*key, name), "is required")
        valid_values = {name: value for name, value in values.items() if value is not INVALID}
        if any(field.required and field.name not in valid_values for field in expected_type.fields):
            return INVALID
        try:
            return expected_type.cls(**valid_values)
        except ValueError:
            if unknown_keys or len(valid_values) < len(values):
                return INVALID  # the struct's own error would only repeat those reported above
            raise

    def _convert_dict(self, entries: dict[str, Node], expected_type: types.DictType, key: Key) -> Any:
        _validate_length(len(entries), expected_type)
        pairs = [
            (
                self.convert_node(Node(name, node.line, quoted=True), expected_type.key_type, (*key, name)),
                self.convert_node(node, expected_type.value_type, (*key, name)),
            )
            for name, node in entries.items()
        ]
        return {name: value for name, value in pairs if name is not INVALID and value is not INVALID}

    def _convert_list(self, node: Node, expected_type: types.VarTupleType, key: Key) -> Any:
        nodes = [] if node.is_blank else node.value
        if not isinstance(nodes, list):
            raise ValueError(f"expected a list, found {_describe_node(node)}; write [a, b] or one '- item' per line")
        _validate_length(len(nodes), expected_type)
        if _get_node_type(expected_type.item_type) is str:
            nodes = [Node("-", item.line) if _is_lone_dash(item) else item for item in nodes]
        items = [self.convert_node(item, expected_type.item_type, (*key, index)) for index, item in enumerate(nodes)]
        return INVALID if any(item is INVALID for item in items) else tuple(items)


def _get_node_type(expected_type: types.Type) -> type:
    if isinstance(expected_type, types.Metadata):
        return _get_node_type(expected_type.type)
    if isinstance(expected_type, _MAPPING_TYPES):
        return dict
    return list if isinstance(expected_type, types.VarTupleType) else str


def _is_lone_dash(item: Node) -> bool:
    """Return whether `item` is `- -`: the usual argument for stdin, which YAML parses as a list with an empty item."""
    return isinstance(item.value, list) and len(item.value) == 1 and item.value[0].is_blank


def _describe_node(node: Node) -> str:
    if isinstance(node.value, str):
        return _quote_text(node.value)
    return "a list" if isinstance(node.value, list) else "a map"


def _quote_text(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:60] + "…")


def _get_entries(node: Node) -> dict[str, Node]:
    if node.is_blank:
        return {}
    if not isinstance(node.value, dict):
        raise ValueError(f"expected `key: value` lines, found {_describe_node(node)}")
    return node.value


def _convert_untyped(node: Node) -> object:
    if isinstance(node.value, dict):
        return {name: _convert_untyped(item) for name, item in node.value.items()}
    return [_convert_untyped(item) for item in node.value] if isinstance(node.value, list) else node.value


def _convert_scalar(text: str, is_quoted: bool, expected_type: types.Type, description: str | None) -> object:
    match expected_type:
        case types.StrType():
            if "\0" in text:
                raise ValueError("contains a NUL character")
            _validate_length(len(text), expected_type)
            if expected_type.pattern and not re.search(expected_type.pattern, text):
                raise ValueError(f"{_quote_text(text)} is not allowed here: use {description or expected_type.pattern}")
            return text
        case types.BoolType():
            if is_quoted or text.lower() not in _BOOLEANS:
                raise ValueError(f"expected true or false, without quotes; found {_quote_text(text)}")
            return _BOOLEANS[text.lower()]
        case types.IntType() | types.FloatType():
            return _parse_number(text, expected_type)
        case types.LiteralType():
            return _parse_choice(text, {str(value): value for value in expected_type.values})
    raise TypeError(f"a config file cannot contain {expected_type}")


def _parse_choice(text: str, choices: dict[str, Any]) -> object:
    name = re.sub(r"^(\d+)\.0+$", r"\1", text)
    if name not in choices:
        raise ValueError(f"expected {' or '.join(choices)}, found {_quote_text(text)}")
    return choices[name]


def _parse_number(text: str, expected_type: types.IntType | types.FloatType) -> float:
    is_integer_type = isinstance(expected_type, types.IntType)
    number = float(text) if re.fullmatch(NUMBER_PATTERN, text) else math.nan
    if math.isnan(number) or (is_integer_type and not number.is_integer()):
        noun = "an integer" if is_integer_type else "a number"
        raise ValueError(f"expected {noun} with no unit or commas, found {_quote_text(text)}")
    for name, description in _BOUND_DESCRIPTIONS.items():
        bound = getattr(expected_type, name)
        if bound is not None and not getattr(operator, name)(number, bound):
            raise ValueError(f"must be {description} {bound}, not {text}")
    return int(number) if is_integer_type else number


def _validate_length(length: int, expected_type: types.StrType | types.DictType | types.CollectionType) -> None:
    if length < (expected_type.min_length or 0):
        raise ValueError("must not be empty" if length == 0 else f"is shorter than {expected_type.min_length}")
    if expected_type.max_length is not None and length > expected_type.max_length:
        raise ValueError(f"is longer than {expected_type.max_length}")

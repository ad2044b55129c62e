"""Generates a JSON Schema from the struct that a config file is converted to.

The schema describes the file as an ordinary YAML parser reads it. buildbeat reads every scalar as text, so the schema
also accepts a number or boolean where text is expected. Constraints that involve several keys are not included.
"""

from typing import Any

from msgspec import inspect

from buildbeat.config.key_descriptions import KEY_DESCRIPTIONS, KeyDescriptions, get_key_description
from buildbeat.config.yaml.conversion import NUMBER_PATTERN

Schema = dict[str, Any]

_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_BOUND_KEYWORDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def build_json_schema(struct_type: type, descriptions: KeyDescriptions = KEY_DESCRIPTIONS) -> dict[str, Any]:
    """Return the schema of a YAML file that converts to `struct_type`."""
    struct_info = inspect.type_info(struct_type)
    if not isinstance(struct_info, inspect.StructType):
        raise TypeError(f"{struct_type} is not a msgspec struct")
    builder = _SchemaBuilder(descriptions)
    schema = {"$schema": _DIALECT, **builder.build_object(struct_info)}
    if builder.definitions:
        schema["$defs"] = builder.definitions
    return schema


class _SchemaBuilder:
    def __init__(self, descriptions: KeyDescriptions) -> None:
        self._descriptions = descriptions
        #: The schema of each nested struct, by class name.
        self.definitions: dict[str, Schema] = {}

    def build_object(self, struct_info: inspect.StructType) -> Schema:
        properties = {field.encode_name: self._build_property(struct_info.cls, field) for field in struct_info.fields}
        schema: Schema = {"type": "object", "properties": properties, "additionalProperties": False}
        if required_keys := [field.encode_name for field in struct_info.fields if field.required]:
            schema["required"] = required_keys
        return schema

    def _build_property(self, struct_type: type, field: inspect.Field) -> Schema:
        schema = self._build_schema(field.type)
        if not field.required:
            schema = _combine_alternatives([schema, {"type": "null"}])
        if description := get_key_description(self._descriptions, struct_type, field.encode_name):
            schema = {"description": description, **schema}
        if isinstance(field.default, str | int | float):
            schema["default"] = field.default
        return schema

    def _build_schema(self, type_info: inspect.Type) -> Schema:
        match type_info:
            case inspect.Metadata():
                return self._build_schema(type_info.type)
            case inspect.UnionType():
                return _combine_alternatives([self._build_schema(member) for member in type_info.types])
            case inspect.StructType():
                return self._build_reference(type_info)
            case inspect.DictType():
                return {
                    "type": "object",
                    "propertyNames": self._build_schema(type_info.key_type),
                    "additionalProperties": self._build_schema(type_info.value_type),
                    **_get_length_limits(type_info, "Properties"),
                }
            case inspect.VarTupleType():
                return self._build_array(type_info)
        return _build_scalar(type_info)

    def _build_reference(self, struct_info: inspect.StructType) -> Schema:
        name = struct_info.cls.__name__.lstrip("_")
        if name not in self.definitions:
            self.definitions[name] = {}  # reserves the name, which ends the recursion of a self-referential struct
            self.definitions[name] = self.build_object(struct_info)
        return {"$ref": f"#/$defs/{name}"}

    def _build_array(self, type_info: inspect.VarTupleType) -> Schema:
        item_schema = self._build_schema(type_info.item_type)
        if isinstance(type_info.item_type, inspect.StrType):
            # YAML reads the argument `- -` as a nested list that contains null.
            item_schema = _combine_alternatives([item_schema, {"const": [None]}])
        return {"type": "array", "items": item_schema, **_get_length_limits(type_info, "Items")}


def _build_scalar(type_info: inspect.Type) -> Schema:
    match type_info:
        case inspect.AnyType():
            return {}
        case inspect.NoneType():
            return {"type": "null"}
        case inspect.BoolType():
            return {"type": "boolean"}
        case inspect.StrType():
            schema = {"type": ["string", "number", "boolean"], **_get_length_limits(type_info, "Length")}
            return {**schema, "pattern": type_info.pattern.replace(r"\Z", "$")} if type_info.pattern else schema
        case inspect.IntType() | inspect.FloatType():
            return _build_number(type_info)
        case inspect.LiteralType():
            # A YAML 1.1 parser reads `off` as false.
            return {"enum": [*type_info.values, False] if "off" in type_info.values else list(type_info.values)}
    raise TypeError(f"a config file cannot contain {type_info}")


def _build_number(type_info: inspect.IntType | inspect.FloatType) -> Schema:
    """Depending on the YAML version, `1e6` or `900_000` is read as a string, so numeric strings are accepted."""
    number_type = "integer" if isinstance(type_info, inspect.IntType) else "number"
    schema: Schema = {"type": [number_type, "string"], "pattern": f"^{NUMBER_PATTERN}$"}
    for attribute, keyword in _BOUND_KEYWORDS.items():
        if (bound := getattr(type_info, attribute)) is not None:
            schema[keyword] = bound
    return schema


def _get_length_limits(type_info: inspect.StrType | inspect.DictType | inspect.CollectionType, unit: str) -> Schema:
    limits = {f"min{unit}": type_info.min_length, f"max{unit}": type_info.max_length}
    return {keyword: limit for keyword, limit in limits.items() if limit is not None}


def _combine_alternatives(schemas: list[Schema]) -> Schema:
    """Return one flat `anyOf` without duplicates."""
    alternatives: list[Schema] = []
    for schema in schemas:
        alternatives += [member for member in schema.get("anyOf", [schema]) if member not in alternatives]
    return {"anyOf": alternatives}

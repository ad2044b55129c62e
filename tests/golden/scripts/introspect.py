"""Print the encoded keys of every struct and the signatures of `buildbeat.api` as JSON. Runs in the fork server."""

import inspect
import json
import sys

import msgspec
from msgspec import inspect as types

from buildbeat import api


def iter_leaf_types(type_info):
    """Yield the types inside unions, collections and annotations."""
    match type_info:
        case types.Metadata():
            children = [type_info.type]
        case types.UnionType():
            children = type_info.types
        case types.CollectionType():
            children = [type_info.item_type]
        case types.TupleType():
            children = type_info.item_types
        case types.DictType():
            children = [type_info.value_type]
        case _:
            yield type_info
            return
    for child in children:
        yield from iter_leaf_types(child)


def list_enum_values(type_info):
    values = []
    for leaf in iter_leaf_types(type_info):
        if isinstance(leaf, types.LiteralType):
            values += leaf.values
        elif isinstance(leaf, types.EnumType):
            values += [member.value for member in leaf.cls]
    return values


def list_encoded_keys(struct):
    """Return `key` for each field, and `key=value` for the tag and for each value of a Literal or Enum field."""
    entries = set(struct.__struct_encode_fields__)
    config = struct.__struct_config__
    if config.tag is not None:
        entries.add(f"{config.tag_field}={config.tag}")
    try:
        fields = types.type_info(struct).fields
    except (NameError, TypeError):  # msgspec cannot decode this struct, so only its keys are listed
        fields = ()
    for field in fields:
        entries.update(f"{field.encode_name}={value}" for value in list_enum_values(field.type))
    return sorted(entries)


def describe_structs():
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "buildbeat"]
    return {
        f"{module.__name__}.{name}": list_encoded_keys(value)
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, msgspec.Struct) and value.__module__ == module.__name__
    }


def iter_attribute_paths(struct_type, prefix, ancestors=()):
    for field in struct_type.fields:
        path = f"{prefix}.{field.name}"
        yield path
        for leaf in iter_leaf_types(field.type):
            if isinstance(leaf, types.StructType) and leaf.cls not in ancestors:
                yield from iter_attribute_paths(leaf, path, (*ancestors, struct_type.cls))


def describe_function(function):
    entries = ["async" if inspect.iscoroutinefunction(function) else "sync"]
    required_names = []
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        entry = f"{parameter.kind.name.lower()} {parameter.name}"
        if parameter.kind is not parameter.KEYWORD_ONLY:
            entry += f" at index {index}"
        if parameter.default is not parameter.empty:
            entry += f" = {parameter.default!r}"
        elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            required_names.append(parameter.name)
        entries.append(entry)
    return [*entries, f"required: {', '.join(required_names)}"]


def describe_api():
    exports = {name: getattr(api, name) for name in api.__all__}
    return {
        "__all__": sorted(exports),
        "RunView": sorted(set(iter_attribute_paths(types.type_info(api.RunView), "view"))),
        **{name: describe_function(value) for name, value in exports.items() if inspect.isfunction(value)},
    }


if __name__ == "__main__":
    print(json.dumps({"structs": describe_structs, "api": describe_api}[sys.argv[1]]()))

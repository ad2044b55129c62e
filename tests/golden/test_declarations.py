"""Every released command, option, API name and encoded key still exists. Additions are allowed."""

from tests.golden.declarations import describe_command, introspect_package
from tests.golden.support import assert_compatible, load_expected


def test_commands_keep_their_options_and_arguments(workspace):
    expected_commands = load_expected("commands")
    commands = {name: describe_command(workspace, name) for name in expected_commands}
    # An option may become optional, but none may become required.
    new_requirements = [
        f"{name}: {entry}"
        for name, entries in commands.items()
        for entry in entries
        if entry.startswith("required ") and entry not in expected_commands[name]
    ]
    assert not new_requirements
    missing_entries = [
        f"{name}: {entry}"
        for name, entries in expected_commands.items()
        for entry in entries
        if not entry.startswith("required ") and entry not in commands[name]
    ]
    assert not missing_entries


def test_api_keeps_its_signatures_and_attributes(workspace):
    assert_compatible("api", introspect_package(workspace, "api"))


def test_each_released_key_set_is_encoded_by_a_struct(workspace):
    """The labels in `structs.json` are the released class names. They appear only in the failure message."""
    key_sets = [set(keys) for keys in introspect_package(workspace, "structs").values()]
    missing_keys = {
        label: min((set(expected_keys) - keys for keys in key_sets), key=len)
        for label, expected_keys in load_expected("structs").items()
    }
    assert not {label: keys for label, keys in missing_keys.items() if keys}

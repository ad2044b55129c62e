"""The generated JSON Schema accepts the files that buildbeat accepts, and describes every key."""

import re
from pathlib import Path
from typing import get_args

import pytest
import yaml
from jsonschema import Draft202012Validator
from msgspec import structs

from buildbeat.common.errors import BadInput
from buildbeat.common.resources import get_resource_path
from buildbeat.config.pool import PoolFile
from buildbeat.config.presets import RiskPreset, WorkflowFile
from buildbeat.config.schema import build_json_schema
from buildbeat.config.settings import Settings
from buildbeat.config.yaml.document import load_document
from buildbeat.kernel.policy import Policy
from buildbeat.services.schemas import ALL_KEY_DESCRIPTIONS, ConfigKind, build_config_schema

REPOSITORY_ROOT = Path(__file__).parents[2]


def list_schema_errors(struct_type, text):
    schema = build_json_schema(struct_type)
    Draft202012Validator.check_schema(schema)
    # PyYAML implements YAML 1.1, which reads the key `on` as true.
    document = yaml.safe_load(re.sub(r"\bon:", '"on":', text))
    return [error.message for error in Draft202012Validator(schema).iter_errors(document)]


def is_loadable(struct_type, text, directory):
    path = directory / "config.yaml"
    path.write_text(text)
    try:
        load_document(path, struct_type)
    except BadInput:
        return False
    return True


@pytest.mark.parametrize(
    "text",
    [
        "sandbox: off",
        "sandbox: 'off'",
        "workers: {verifier: {run: pytest, env: {CI: 1, DEBUG: true, VERSION: 3.10}}}",
        "workers: {planner: null, verifier: true}",
        "workers:\n  builder:\n    command: cat\n    args:\n      - -\n      - 5",
        "budgets: {dollars: 0.5, tokens: 1e6, timeMs: 900_000}",
        "budgets:\nprotectedPaths:",
        "requires: [{command: python3, min: 3.10}]",
        "setup: [uv sync, npm install]",
    ],
)
def test_schema_accepts_what_the_loader_accepts(text, tmp_path):
    assert is_loadable(Settings, text, tmp_path)
    assert list_schema_errors(Settings, text) == []


@pytest.mark.parametrize(
    "text",
    [
        "paralel: true",
        "risk_preset: fast",
        "workers: {builder: {agent: claude, modle: sonnet}}",
        "workers: {verifier: {run: pytest, env: {1A: x}}}",
        "sandbox: always",
        "parallel: 'true'",
        "stallAfterMs: 0",
        "stallAfterMs: 15m",
        "allowedPaths: src",
        "envelope: {pin: abcdef0}",
    ],
)
def test_schema_rejects_what_the_loader_rejects(text, tmp_path):
    assert not is_loadable(Settings, text, tmp_path)
    assert list_schema_errors(Settings, text)


@pytest.mark.parametrize(
    ("directory", "struct_type"), [("workflows", WorkflowFile), ("risk", RiskPreset), ("policies", Policy)]
)
def test_presets_validate(directory, struct_type):
    paths = list(get_resource_path("presets", directory).glob("*.yaml"))
    assert paths
    for path in paths:
        assert list_schema_errors(struct_type, path.read_text()) == [], path


@pytest.mark.parametrize("struct_type", [Settings, PoolFile])
def test_documented_examples_validate(struct_type, tmp_path):
    pages = [REPOSITORY_ROOT / "README.md", *(REPOSITORY_ROOT / "docs").rglob("*.md")]
    blocks = [block for page in pages for block in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)]
    examples = [block for block in blocks if is_loadable(struct_type, block, tmp_path)]
    assert examples
    for example in examples:
        assert list_schema_errors(struct_type, example) == [], example


@pytest.mark.parametrize("kind", get_args(ConfigKind))
def test_every_key_has_a_description(kind):
    schema = build_config_schema(kind)
    for object_schema in (schema, *schema["$defs"].values()):
        assert [key for key, value in object_schema["properties"].items() if "description" not in value] == []


def test_every_description_belongs_to_a_key():
    for struct_type, descriptions in ALL_KEY_DESCRIPTIONS.items():
        assert descriptions.keys() <= {field.encode_name for field in structs.fields(struct_type)}

"""Builds the JSON Schema of each config file from the struct that the file is decoded to."""

from typing import Any, Literal

from buildbeat.config.key_descriptions import KEY_DESCRIPTIONS
from buildbeat.config.pool import PoolFile
from buildbeat.config.presets import WorkflowFile
from buildbeat.config.schema import build_json_schema
from buildbeat.config.settings import Settings
from buildbeat.kernel.policy import Policy
from buildbeat.notify.config import NotifySettings
from buildbeat.notify.key_descriptions import NOTIFY_KEY_DESCRIPTIONS
from buildbeat.observe.config import ObserveSettings
from buildbeat.observe.key_descriptions import OBSERVE_KEY_DESCRIPTIONS

ConfigKind = Literal["project", "agents", "notify", "observe", "workflow", "policy"]

ALL_KEY_DESCRIPTIONS = {**KEY_DESCRIPTIONS, **NOTIFY_KEY_DESCRIPTIONS, **OBSERVE_KEY_DESCRIPTIONS}
_STRUCT_TYPES: dict[ConfigKind, type[Any]] = {
    "project": Settings,
    "agents": PoolFile,
    "notify": NotifySettings,
    "observe": ObserveSettings,
    "workflow": WorkflowFile,
    "policy": Policy,
}


def build_config_schema(kind: ConfigKind) -> dict[str, Any]:
    return build_json_schema(_STRUCT_TYPES[kind], ALL_KEY_DESCRIPTIONS)

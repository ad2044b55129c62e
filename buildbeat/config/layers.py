"""Merges the project's defaults, a run config and the command line."""

from pathlib import Path
from typing import Any

from msgspec import structs

from buildbeat.config.settings import Budgets, Settings
from buildbeat.config.yaml.conversion import Key
from buildbeat.config.yaml.document import Document

#: The number of key components by which a setting is merged. Every other setting is replaced as a whole.
_MERGE_DEPTHS = {"workers": 2, "budgets": 3}


class Layers:
    """The merged settings, and the document that each key came from. Later documents take precedence."""

    def __init__(self, documents: list[Document[Settings]]) -> None:
        self.documents = [document for document in documents if document.value]
        self.settings = _merge_settings([document.value for document in documents if document.value])

    def get_source(self, *key: str | int) -> Document[Settings]:
        """Return the last document that sets `key`, or the last file if none does."""
        files = [document for document in self.documents if document.path]
        return next((document for document in reversed(self.documents) if _has_key(document.value, key)), files[-1])

    def add_error(self, key: Key, message: str) -> None:
        self.get_source(*key).add_error(key, message)

    def has_error(self, name: str) -> bool:
        """Return whether any document has an error under the top-level key `name`."""
        return any(key[:1] == (name,) for document in self.documents for key in document.invalid_keys)

    def resolve_path(self, name: str, text: str) -> Path:
        """Resolve `text` relative to the file that sets the key `name`."""
        source_path = self.get_source(name).path
        base_directory = source_path.parent if source_path else Path()
        return (base_directory / text).resolve()

    def is_default_for_other_workflow(self, *key: str) -> bool:
        """Return whether `key` comes from a lower layer than the one that selects the workflow."""
        if self.settings.workflow is None:
            return False
        return self.documents.index(self.get_source(*key)) < self.documents.index(self.get_source("workflow"))


def _merge_settings(layers: list[Settings]) -> Settings:
    budget_fields = _merge_fields([layer.budgets for layer in layers])
    budget_fields["max_attempts"] = {
        step: limit for layer in layers for step, limit in layer.budgets.max_attempts.items()
    }
    workers = {role: worker for layer in layers for role, worker in layer.workers.items()}
    return structs.replace(
        Settings(**_merge_fields(layers)),
        budgets=Budgets(**budget_fields),
        workers={role: worker for role, worker in workers.items() if worker},
    )


def _merge_fields(layers: list[Any]) -> dict[str, Any]:
    """Return the last value that is not None for each field of the structs in `layers`."""
    return {name: value for layer in layers for name, value in structs.asdict(layer).items() if value is not None}


def _has_key(value: Any, key: Key) -> bool:
    for component in key[: _MERGE_DEPTHS.get(str(key[0]), 1)]:
        if not isinstance(value, dict):
            value = dict(zip(value.__struct_encode_fields__, structs.astuple(value), strict=True))
        value = value.get(component)
        if value in (None, {}):
            # An empty mapping is the default of the merged keys, but an explicit value of `cache`.
            return value == {} and component == "cache"
    return True

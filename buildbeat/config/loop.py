"""Loads the backlog, loop and delivery settings. They require no workers, and no config file."""

from pathlib import Path

from msgspec import Struct

from buildbeat.config.run import PROJECT_FILE, resolve_backlog_path
from buildbeat.config.settings import DeliverySettings, LoopSettings, Settings
from buildbeat.config.yaml.document import load_document
from buildbeat.kernel.events import BACKLOG_FILE


class LoopConfig(Struct, frozen=True):
    backlog: Path
    settings: LoopSettings
    #: The run config that overrides the project's defaults for every card.
    path: Path | None
    delivery: DeliverySettings


def load_loop(root: Path, path: Path | None = None) -> LoopConfig:
    config_files = [root / PROJECT_FILE] if (root / PROJECT_FILE).exists() else []
    if path:
        config_files.append(path)
    backlog = root / BACKLOG_FILE
    loop_settings = LoopSettings()
    delivery_settings = DeliverySettings()
    for config_file in config_files:
        settings = load_document(config_file, Settings, Settings.iter_errors)
        if settings.backlog:
            backlog = root / resolve_backlog_path(root, config_file, settings.backlog)
        loop_settings = settings.loop or loop_settings
        delivery_settings = settings.delivery or delivery_settings
    return LoopConfig(backlog, loop_settings, path, delivery_settings)

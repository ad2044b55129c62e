"""Finds `presets/` and `templates/`: inside the package when installed, next to it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def get_resource_path(directory: str, *parts: str) -> Path:
    root = _PACKAGE if (_PACKAGE / directory).is_dir() else _PACKAGE.parent
    return root.joinpath(directory, *parts)

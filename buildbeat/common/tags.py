"""Parses tags of the form `key:a,b`."""

from collections.abc import Sequence


def get_tag_values(tags: Sequence[str], key: str) -> list[str]:
    """Return the comma-separated values of every tag that starts with `key:`."""
    value_lists = (tag[len(key) + 1 :] for tag in tags if tag.lower().startswith(f"{key}:"))
    return [value for value_list in value_lists for value in value_list.split(",") if value]

"""Reads a repository's Git settings and formats the config files of the checkouts that buildbeat creates."""

import os
from collections.abc import Sequence
from pathlib import Path

from buildbeat.git.command import run_git, split_fields

BLOCKED_URL = "protected://push-blocked-by-buildbeat"


def list_settings(root: Path) -> list[tuple[str, str]]:
    """Return each key and value that applies in `root`, in the order in which Git reads them."""
    return _parse_settings(run_git(root, "config", "--list", "-z"))


def list_file_settings(path: Path) -> list[tuple[str, str]]:
    """Return each key and value in the config file `path`, without those of the files that it includes."""
    return _parse_settings(run_git(path.parent, "config", "--file", str(path), "--no-includes", "--list", "-z"))


def format_settings(settings: Sequence[tuple[str, str]]) -> bytes:
    """Return the content of a config file that sets each key in `settings` to its value."""
    lines = []
    for key, value in settings:
        section, _, remainder = key.partition(".")
        subsection, _, name = remainder.rpartition(".")
        lines.append(f"[{section} {quote_value(subsection)}]\n" if subsection else f"[{section}]\n")
        lines.append(f"{name} = {quote_value(value)}\n")
    return os.fsencode("".join(lines))


def format_push_block(settings: Sequence[tuple[str, str]]) -> list[str]:
    """Return the config lines that make `git push` fail for every remote in `settings`."""
    lines = [f'[url "{BLOCKED_URL}/"]', "pushInsteadOf ="]
    # A push URL cannot be removed by a later config file, only added to or rewritten.
    lines += [f"insteadOf = {quote_value(url)}" for key, url in settings if _is_remote_key(key, "pushurl") and url]
    for remote in dict.fromkeys(key[7:-4] for key, _ in settings if _is_remote_key(key, "url")):
        lines += [f"[remote {quote_value(remote)}]", f"pushurl = {BLOCKED_URL}"]
    return lines


def quote_value(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def _parse_settings(listing: str) -> list[tuple[str, str]]:
    """Parse the output of `git config --list -z`. A key without a value means true."""
    entries = (entry.partition("\n") for entry in split_fields(listing))
    return [(key, value if separator else "true") for key, separator, value in entries]


def _is_remote_key(key: str, name: str) -> bool:
    return key.startswith("remote.") and key.endswith(f".{name}")

"""Decides whether a change to tracked files could change the result of setup."""

import os
import posixpath
import re
import time
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path, PurePosixPath

from buildbeat.kernel.scope import is_manifest

#: Files that installers and Git look for, so that adding one can change the result.
_OPTIONAL_INPUT = re.compile(
    r"(^|/)(\.(npmrc|yarnrc(\.yml)?|pnpmfile\.cjs|nvmrc|(python|node|ruby)-version|tool-versions|gitattributes)"
    r"|(uv|poetry|bunfig)\.toml|[^/]*\.patch)$"
)
#: Packaging tools copy these into metadata, on which no check depends.
_METADATA = re.compile(r"(^|/)(README|LICEN[CS]E|COPYING|NOTICE|AUTHORS|CHANGE(LOG|S)|HISTORY)([.-][^/]*)?$")
#: Longer than the tick of the clock that Linux stamps files with.
_CLOCK_TICK_SECONDS = 0.011


def can_affect_setup(changes: Mapping[str, str], lines: Sequence[str], read_paths: Set[str] | None) -> bool:
    """`changes` maps paths to Git's status letters. `read_paths` is None if setup may have read any file."""
    if read_paths is None:
        return bool(changes)
    named_paths = {token.removeprefix("./") for token in re.split(r"""[\s'"=;&|<>]+""", " ".join(lines))}
    source_paths = [path for path in read_paths if not _is_declaration(path)]
    source_groups = set(map(_get_source_group, source_paths))
    # A setup that reads one file of a directory may copy or package all of it.
    source_directories = tuple({f"{posixpath.dirname(path)}/" for path in source_paths if "/" in path})
    return any(
        _is_declaration(path)
        or path in named_paths
        or path in read_paths
        or (status == "A" and (_get_source_group(path) in source_groups or path.startswith(source_directories)))
        for path, status in changes.items()
    )


class AccessTracker:
    """Finds the files that a command reads, by their access times. The files must be newly written.

    Under `relatime` only the first read after a write updates the access time.
    """

    def __init__(self, directory: Path, paths: Iterable[str], probe_path: Path) -> None:
        self._directory = directory
        self._access_times = {path: self._get_access_time(path) for path in paths if not _METADATA.search(path)}
        probe_path.unlink(missing_ok=True)
        probe_path.write_bytes(b"probe")
        creation_time = probe_path.stat().st_atime_ns
        time.sleep(_CLOCK_TICK_SECONDS)
        probe_path.read_bytes()
        self._is_supported = probe_path.stat().st_atime_ns > creation_time

    def list_read_paths(self) -> frozenset[str] | None:
        """Return None if the file system records no access times."""
        if not self._is_supported:
            return None
        return frozenset(
            path for path, access_time in self._access_times.items() if self._get_access_time(path) != access_time
        )

    def _get_access_time(self, path: str) -> int | None:
        try:
            return os.lstat(f"{self._directory}/{path}").st_atime_ns
        except (FileNotFoundError, NotADirectoryError):
            return None


def _is_declaration(path: str) -> bool:
    return is_manifest(path) or bool(_OPTIONAL_INPUT.search(path))


def _get_source_group(path: str) -> tuple[str, str]:
    """A setup that reads `src/a.ts` is assumed to read a new `src/b/c.ts` as well."""
    top_directory, separator, _ = path.partition("/")
    return top_directory if separator else "", PurePosixPath(path).suffix

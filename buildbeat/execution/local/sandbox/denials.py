"""Finds the paths of denied writes in a failed command's output.

The kernel does not report a denial to anyone but the command, so its error messages are the only source. The caller
checks each path against the sandbox's mounts.
"""

import re
from collections.abc import Iterator, Sequence

#: Node's recursive mkdir reports ENOENT on a read-only file system.
_ERROR = re.compile(r"(?i:read-only file ?system)|\bEROFS\b|\bENOENT\b(?=.*\bmkdir\b)")
#: A warning did not end the command, and a test's title, source or assertion only quotes an error.
_INCIDENTAL_TEXT = re.compile(
    r"(?i:warn(ing)?\b|\b(ignor(ed|ing)|skipp(ed|ing)|falling back|assert(ion)?(error)?|expect(ed)?|mock(ed)?)\b)"
    r"|\bPASS(ED)?\b|\b(OSError|Error)\(|^\s*(ok\b|[✓✔√]|[-+] |# Subtest)"
)
_QUOTED_PATH = re.compile(r"""['"`‘](/[^'"`’\n]*)['"`’]""")
_BARE_PATH = re.compile(r"(?:^|\s)(/[^:\n]*?)[\s:(]*$")
_TRAILING_PATH = re.compile(r"(?:^|\s)(/[^:\n]*)$")
_CAUSE_PREFIX = re.compile(r"\W*((caused by|cause)\W*)?(\d+: )?", re.IGNORECASE)
_CAUSE_DISTANCE = 3


def list_denied_paths(lines: Sequence[str]) -> Iterator[str]:
    """Yield the absolute paths in the read-only errors of `lines`, starting with the last error."""
    for index in reversed(range(len(lines))):
        line = lines[index]
        error = _ERROR.search(line)
        if not error or _is_incidental(line):
            continue
        before = line[: error.start()]
        after = line[error.end() :]
        if paths := _QUOTED_PATH.findall(after) or _list_final_paths(before) or _TRAILING_PATH.findall(after):
            yield from paths
        elif _CAUSE_PREFIX.fullmatch(before):
            # Cargo and uv print the operation first and its cause on a later line.
            for earlier_line in reversed(lines[max(index - _CAUSE_DISTANCE, 0) : index]):
                if _is_incidental(earlier_line):
                    break
                yield from _list_final_paths(earlier_line)


def _is_incidental(line: str) -> bool:
    return bool(_INCIDENTAL_TEXT.search(re.sub(r"/\S+", "", line)))


def _list_final_paths(text: str) -> list[str]:
    """Return the paths in the last clause of `text`. An earlier clause names the program or script."""
    clause = text.rstrip(" :(").rpartition(": ")[2]
    return _QUOTED_PATH.findall(clause)[-1:] or _BARE_PATH.findall(clause)

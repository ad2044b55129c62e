"""Line-based comparisons between two versions of a test or script."""

import difflib
import re
from collections import Counter
from collections.abc import Collection

from buildbeat.kernel.path_roles import get_stem

_BOILERPLATE = re.compile(r"""(import|from|use|package)\b|.*\brequire\(|#|//|['"]use strict|\W*$""")
_FILE_NAME = re.compile(r"[\w$(){}./][\w$(){}./-]*\.\w+")
_LIBRARY_OPTION = re.compile(r"-[lLI][\w./+-]+")


def extract_statements(text: str) -> set[str]:
    """Return the lines of `text` that identify it: no imports, comments, indentation or bare punctuation."""
    return {line for line in map(str.strip, text.splitlines()) if not _BOILERPLATE.match(line)}


def is_mostly_contained(statements: set[str], other_statements: set[str]) -> bool:
    """Use the similarity threshold of Git's rename detection: one half."""
    return bool(statements) and 2 * len(statements & other_statements) >= len(statements)


def has_only_insertions(old_text: str, new_text: str) -> bool:
    remaining_lines = iter(new_text.splitlines())
    return all(line in remaining_lines for line in old_text.splitlines())


def restore_script(base_text: str, candidate_text: str, source_stems: Collection[str]) -> str:
    """Return `base_text` with the candidate's edits to lists of source files, which the build needs.

    `source_stems` are the stems of the source files that the candidate adds or deletes.
    """
    base_lines, candidate_lines = base_text.splitlines(keepends=True), candidate_text.splitlines(keepends=True)
    lines = []
    for _, start, end, new_start, new_end in difflib.SequenceMatcher(None, base_lines, candidate_lines).get_opcodes():
        old_hunk, new_hunk = "".join(base_lines[start:end]), "".join(candidate_lines[new_start:new_end])
        old_words, new_words = Counter(old_hunk.split()), Counter(new_hunk.split())
        changed_words = ((old_words - new_words) + (new_words - old_words)).keys() - {"\\"}
        is_build_edit = all(
            (_FILE_NAME.fullmatch(word) and get_stem(word) in source_stems) or _LIBRARY_OPTION.fullmatch(word)
            for word in changed_words
        )
        lines.append(new_hunk if changed_words and is_build_edit else old_hunk)
    return "".join(lines)

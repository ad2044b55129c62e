"""Restores the tests and test settings that are blocks inside a source or build file, and keeps the rest of it."""

import re
from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

_COMMENT_OR_STRING = r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\])*"'
_RUST_LITERAL = re.compile(rf"""\b[bc]?r(#*)".*?"\1|'(?:\\.[^']*|[^'\\])'|{_COMMENT_OR_STRING}""", re.DOTALL)
_SCRIPT_LITERAL = re.compile(rf"'(?:\\.|[^'\\\n])*'|`(?:\\.|[^`\\])*`|{_COMMENT_OR_STRING}", re.DOTALL)
_RUST_ITEM = re.compile(
    r"(?P<attributes>(?:#\[[^\]]*\]\s*)*)(?:\bpub(?:\([^)]*\))?\s+)?(?:\basync\s+)?\b(?P<kind>mod|fn)\s+(?P<name>\w+)"
)
_RUST_TEST_ATTRIBUTE = re.compile(r"#\[\s*(cfg\(\s*(all\(\s*)?test\b|(\w+::)*(rs)?test\b)")
_VITE_BLOCK = re.compile(r"\btest\s*:\s*\{")
_GRADLE_BLOCK = re.compile(r"(?m)^[ \t]*(test|tasks\.test|tasks\.(named|withType)\b[^{\n]*\bTest\b[^{\n]*)\s*\{")
_MAVEN_ELEMENT = re.compile(
    r"<(skipTests|testFailureIgnore|maven\.test\.[\w.]+)>[^<]*</\1>"
    r"|maven-(surefire|failsafe)-plugin(?:(?!</plugin>).)*?(?P<element><configuration>.*?</configuration>)",
    re.DOTALL,
)
_VITE_PATH = re.compile(r"(^|/)vite\.config\.\w+$")
_GRADLE_PATH = re.compile(r"(^|/)build\.gradle(\.kts)?$")


class Block(Struct, frozen=True):
    name: str
    start: int
    end: int


def can_embed_tests(path: str) -> bool:
    return path.endswith((".rs", "pom.xml")) or bool(_VITE_PATH.search(path) or _GRADLE_PATH.search(path))


def extract_embedded_tests(path: str, text: str) -> dict[str, str]:
    """Return the text of each test block by a name that is unique in the file."""
    return {block.name: text[block.start : block.end] for block in _find_blocks(path, text, frozenset())}


def restore_embedded_tests(path: str, base_text: str, candidate_text: str) -> str:
    """Return `candidate_text` with the test blocks of `base_text` instead of its own."""
    base_blocks = extract_embedded_tests(path, base_text)
    is_vite_config = bool(_VITE_PATH.search(path))
    parts, offset = [], 0
    for block in _find_blocks(path, candidate_text, frozenset(base_blocks)):
        parts += [
            candidate_text[offset : block.start],
            base_blocks.pop(block.name, "test: {}" if is_vite_config else ""),
        ]
        offset = block.end
    parts.append(candidate_text[offset:])
    if base_blocks and (is_vite_config or path.endswith("pom.xml")):
        return base_text  # a nested block that the candidate removed has no position to return to
    return "".join([*parts, *(f"\n{text}\n" for text in base_blocks.values())])


def _find_blocks(path: str, text: str, base_names: frozenset[str]) -> Iterator[Block]:
    """Yield the outermost test blocks in order. A Rust module in `base_names` counts even without its attribute."""
    name_counts = Counter[str]()
    offset = 0
    for block in _find_rust_items(text, base_names) if path.endswith(".rs") else _find_settings(path, text):
        if block.start >= offset:
            name_counts[block.name] += 1
            offset = block.end
            yield Block(f"{block.name} {name_counts[block.name]}", block.start, block.end)


def _find_rust_items(text: str, base_names: frozenset[str]) -> Iterator[Block]:
    code = _mask_literals(_RUST_LITERAL, text)
    for item in _RUST_ITEM.finditer(code):
        name = f"{item['kind']} {item['name']}"
        if _RUST_TEST_ATTRIBUTE.search(item["attributes"]) or (item["kind"] == "mod" and f"{name} 1" in base_names):
            yield Block(name, item.start(), _find_block_end(code, item.end()))


def _find_settings(path: str, text: str) -> Iterator[Block]:
    if path.endswith("pom.xml"):
        for match in _MAVEN_ELEMENT.finditer(text):
            yield Block(match[1] or match[2], *match.span("element" if match["element"] else 0))
        return
    code = _mask_literals(_SCRIPT_LITERAL, text)
    for match in (_VITE_BLOCK if _VITE_PATH.search(path) else _GRADLE_BLOCK).finditer(code):
        yield Block("test", match.start(), _find_block_end(code, match.start()))


def _mask_literals(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda match: " " * len(match[0]), text)


def _find_block_end(code: str, start: int) -> int:
    """Return the offset after the first balanced pair of braces from `start`, or after a `;` that precedes it."""
    depth = 0
    for token in re.compile(r"[{}\[\];]").finditer(code, start):
        depth += (token[0] in "{[") - (token[0] in "}]")
        if depth == 0 and token[0] in "};":
            return token.end()
    return len(code)

"""Extracts acceptance criteria from Markdown: list items, table rows, bullets, labelled paragraphs and Gherkin."""

import re
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from markdown_it.tree import SyntaxTreeNode

_KEYWORD = r"(?i)acceptance|\bACs?(\b|\d)|验收标准|scenario|gherkin"
_SECTION_NAME = r"acceptance (?:criteri(?:a|on)|scenarios?)|ACs?|验收标准"
_SECTION_TITLE = (
    rf"(?i)[\W\d_]*({_SECTION_NAME})( (for|of) .*|(?<=\w{{5}})\s*[-–—:&/]\s.*)?[\W_]*"
    rf"(\(.*\)|（.*）|{_SECTION_NAME})?[\W_]*"
)
_LABEL = r"\*\*[^*]+\*\*[:：]?|.{1,40}[:：](\*\*)?"
_CHECKBOX = r"\[[ xX]\]\s+"
_BULLET = r"[•◦▪▫●○■□‣⁃·–—✓✔✅☐☑☒]\ufe0f?\s*|\(?[a-z]\)\s+|\(\d+\)\s+"
_NUMBERED = r"(\d+\.\d+|[A-Z]{1,4}-?\d+[.:])\s|.*\bSHALL\b"
_CRITERION_ID = r"(?i)AC[-_ #]{0,2}\d"
_SCENARIO = r"(?i)(scenario( outline| template)?|example)( [\w.-]+)?\s*:|场景.{0,3}[:：]"
_GHERKIN_STEP = r"(?i)(given|when|then|and|but)\b"
_GHERKIN_PREAMBLE = r"(?i)(feature|rule|background)\s*:"
#: A bold or colon-terminated line ranks below every heading.
_LABEL_RANK = 7


class ParsedCriteria(Struct, frozen=True):
    texts: tuple[str, ...] = ()
    #: The line numbers of criteria headings that have no criterion under them.
    empty_section_lines: tuple[int, ...] = ()


class _Kind(Enum):
    HEADING = auto()
    #: One line of a paragraph or of a Gherkin code block.
    LINE = auto()
    ITEM = auto()
    CHECKBOX = auto()
    ROW = auto()


class _Block(Struct, frozen=True):
    kind: _Kind
    text: str
    line: int
    #: Set for a block that can start or end a section; 1 is the outermost.
    rank: int | None = None
    #: Whether this is a later line of a paragraph.
    is_continuation: bool = False

    @property
    def plain_text(self) -> str:
        return re.sub(r"[*_`]", "", self.text).lstrip("[ ")

    @property
    def is_title(self) -> bool:
        """Whether this names one criterion, whose details may follow."""
        return bool(re.match(_CRITERION_ID, self.plain_text) or re.match(_SCENARIO, self.plain_text))


def parse_criteria(document: str) -> ParsedCriteria:
    if not re.search(_KEYWORD, document):
        return ParsedCriteria()
    from markdown_it import MarkdownIt
    from markdown_it.tree import SyntaxTreeNode

    blocks = list(_read_blocks(SyntaxTreeNode(MarkdownIt().enable("table").parse(document))))
    sections = {line: _collect_criteria(body) for line, body in _split_sections(blocks).items()}
    texts = [text for section in sections.values() for text in section] or _collect_titled_criteria(blocks)
    return ParsedCriteria(tuple(texts), tuple(line for line, section in sections.items() if not section))


def _read_blocks(parent: "SyntaxTreeNode") -> Iterator[_Block]:
    for node in parent.children:
        line = node.map[0] + 1 if node.map else 0
        if node.type == "heading":
            yield _Block(_Kind.HEADING, _get_text(node), line, int(node.tag[1]))
        elif node.type == "paragraph":
            yield from _read_paragraph(node.children[0].content, line)
        elif node.type in ("fence", "code_block"):
            yield from _read_gherkin(node.content, line)
        elif node.type == "list_item":
            yield from _read_item(node, line)
        elif node.type == "tr" and parent.type == "tbody":
            cells = [text for cell in node.children if (text := _get_text(cell))]
            if cells:
                yield _Block(_Kind.ROW, " | ".join(cells), line)
        else:
            yield from _read_blocks(node)


def _get_text(node: "SyntaxTreeNode") -> str:
    return " ".join(" ".join(child.content for child in node.walk() if child.type == "inline").split())


def _read_paragraph(content: str, first_line: int) -> Iterator[_Block]:
    lines = [" ".join(line.split()) for line in re.split(r"\n|<br\s*/?>", content)]
    for index, text in enumerate(lines):
        line = first_line + index
        if inline_section := re.fullmatch(rf"(?i)(\**(?:{_SECTION_NAME})\**[:：]\**) (.+)", text):
            yield _Block(_Kind.LINE, inline_section[1], line, _LABEL_RANK)
            yield _Block(_Kind.ITEM, " ".join([inline_section[2], *lines[index + 1 :]]), line)
            return
        is_label = (
            (re.fullmatch(_LABEL, text) and (len(lines) == 1 or re.fullmatch(_SECTION_TITLE, text)))
            or (index == 0 and re.match(r"\*\*[^*]{1,40}(:\*\*|\*\*:)", text))
            or (len(lines) == 1 and re.fullmatch(r"(?i)acceptance (criteria|scenarios)", text))
        )
        yield _Block(_Kind.LINE, text, line, _LABEL_RANK if is_label else None, is_continuation=index > 0)


def _read_gherkin(content: str, line: int) -> Iterator[_Block]:
    """Yield the lines of a code block that contains Gherkin steps. Any other code block is an example."""
    lines = [" ".join(text.split()) for text in content.splitlines() if text.strip()[:1] not in ("", "#", "@")]
    is_step_list = any(re.match(r"(?i)(given|when) ", text) for text in lines)
    if is_step_list and any(re.search(r"(?i)\bthen ", text) for text in lines):
        for index, text in enumerate(lines):
            yield _Block(_Kind.LINE, text, line, is_continuation=index > 0)


def _read_item(item: "SyntaxTreeNode", line: int) -> Iterator[_Block]:
    if not item.children or item.children[0].type != "paragraph":
        yield from _read_blocks(item)
        return
    text = _get_text(item.children[0])
    nested = list(_read_blocks(item))[len(list(_read_paragraph(item.children[0].children[0].content, line))) :]
    if nested and re.fullmatch(_SECTION_TITLE, text):
        yield _Block(_Kind.LINE, text, line, _LABEL_RANK)
        yield from nested
        yield _Block(_Kind.HEADING, "", line, _LABEL_RANK)
        return
    has_nested_section = any(block.rank and re.fullmatch(_SECTION_TITLE, block.text) for block in nested)
    checkboxes = [block for block in nested if block.kind is _Kind.CHECKBOX]
    steps = [block.text for block in nested if re.match(_GHERKIN_STEP, block.plain_text) and block not in checkboxes]
    if checkbox := re.match(_CHECKBOX, text):
        yield _Block(_Kind.CHECKBOX, " ".join([text[checkbox.end() :], *steps]), line)
    elif not checkboxes:
        yield _Block(_Kind.ITEM, " ".join([text, *steps]), line)
    yield from nested if has_nested_section else checkboxes


def _split_sections(blocks: Sequence[_Block]) -> dict[int, list[_Block]]:
    """Return the blocks under each criteria heading, by the heading's line number."""
    sections: dict[int, list[_Block]] = {}
    body: list[_Block] = []
    section_rank = None
    for block in blocks:
        is_detail = block.is_title or (block.kind is _Kind.LINE and re.match(_GHERKIN_STEP, block.plain_text))
        is_boundary = block.rank is not None and not is_detail and block.rank <= (section_rank or _LABEL_RANK)
        is_lead_in = block.kind is _Kind.LINE and not body and not block.text.startswith("**")
        if is_boundary and re.fullmatch(_SECTION_TITLE, block.text):
            section_rank = block.rank
            body = sections[block.line] = []
        elif is_boundary and not is_lead_in:
            section_rank = None
        elif section_rank and (body or not _is_prose(block)):
            body.append(block)
    return sections


def _is_prose(block: _Block) -> bool:
    is_preamble = re.match(_GHERKIN_PREAMBLE, block.plain_text)
    return block.kind is _Kind.LINE and not is_preamble and not _is_criterion_start(block, "")


def _is_criterion_start(block: _Block, open_text: str) -> bool:
    """`open_text` is the criterion that `block` could continue, or empty."""
    if block.is_title or block.kind is _Kind.CHECKBOX:
        return True
    if step := re.match(_GHERKIN_STEP, block.plain_text):
        has_outcome = re.search(r"(?i)\b(then|shall)\b", re.sub(r"[*_]", "", open_text))
        if step[1].lower() in ("given", "when"):
            return not open_text or (bool(has_outcome) and not block.is_continuation) or _is_new_line(block, open_text)
        if open_text:
            return False
    return block.kind in (_Kind.ITEM, _Kind.ROW) or bool(re.match(f"{_BULLET}|{_NUMBERED}", block.plain_text))


def _is_new_line(block: _Block, open_text: str) -> bool:
    """Return whether a later line of a paragraph starts another scenario or requirement."""
    is_complete = re.search(r"(?i)\b(then|shall)\b", open_text)
    return bool(is_complete) and (block.plain_text.lower().startswith("given") or "SHALL" in block.text)


def _collect_criteria(blocks: Sequence[_Block]) -> list[str]:
    criteria: list[list[_Block]] = []
    current: list[_Block] = []
    is_in_preamble = False
    for block in blocks:
        if re.match(_GHERKIN_PREAMBLE, block.plain_text) and block.kind is not _Kind.ITEM:
            is_in_preamble = True
            current = []
            continue
        if is_in_preamble and block.is_continuation and not block.is_title:
            continue
        is_in_preamble = False
        has_title = bool(current) and current[0].is_title and current[0].kind in (_Kind.HEADING, _Kind.LINE)
        is_detail = has_title and not block.is_title and block.kind not in (_Kind.HEADING, _Kind.CHECKBOX)
        open_text = " ".join(part.text for part in current)
        if is_detail:
            current.append(block)
        elif _is_criterion_start(block, open_text if _can_accept_steps(current) else ""):
            if block.kind is _Kind.CHECKBOX and has_title and len(current) == 1:
                criteria.pop()  # the title only groups the checkboxes
            current = [block]
            criteria.append(current)
        elif current and (block.is_continuation or re.match(_GHERKIN_STEP, block.plain_text)):
            current.append(block)
        else:
            current = []
    return [re.sub(f"^(?:{_BULLET})", "", " ".join(block.text for block in parts)) for parts in criteria]


def _can_accept_steps(criterion: Sequence[_Block]) -> bool:
    """Return whether `criterion` is a scenario with one step per block. An item that starts with When is complete."""
    if not criterion or criterion[0].kind in (_Kind.CHECKBOX, _Kind.ROW):
        return False
    first_step = "(?i)given|scenario" if criterion[0].kind is _Kind.ITEM else "(?i)given|when"
    return bool(re.match(first_step, criterion[0].plain_text))


def _collect_titled_criteria(blocks: Sequence[_Block]) -> list[str]:
    """Without a criteria section, read what is unambiguous: `AC1: …`, and scenarios that have Gherkin steps."""
    criteria: list[list[_Block]] = []
    current: list[_Block] = []
    for block in blocks:
        has_id = re.match(rf"{_CRITERION_ID}[\d.]*\]?\s*[:：.–—-]", block.plain_text)
        if has_id or re.match(_SCENARIO, block.plain_text):
            current = [block]
            criteria.append(current)
        elif block.kind is not _Kind.HEADING and (block.is_continuation or re.match(_GHERKIN_STEP, block.plain_text)):
            current.append(block)
        else:
            current = []
    return [
        " ".join(block.text for block in parts)
        for parts in criteria
        if re.match(_CRITERION_ID, parts[0].plain_text)
        or any(re.match("(?i)then ", block.plain_text) for block in parts)
    ]

"""Keeps the base's doctests in a Python or Rust source file whose documentation the candidate rewrote."""

import re

_PYTHON_DOCSTRING = re.compile(r"""(?ms)^[ \t]*([rRuU]?("{3}|'{3}).*?\2)""")
_PYTHON_EXAMPLE = re.compile(r"(?m)^[ \t]*>>> .*(?:\n[ \t]*(?!\"{3}|'{3}|>>> )\S.*)*")
_RUST_EXAMPLE = re.compile(r"(?m)^[ \t]*//[/!] *```.*\n(?:[ \t]*//[/!].*\n)*?[ \t]*//[/!] *```")


def append_replaced_doctests(path: str, base_text: str, candidate_text: str) -> str:
    """Return `candidate_text`, followed by one new item for each doctest of `base_text` that it lacks.

    An example does not depend on the item that it documents, so a new item can carry it.
    """
    if path.endswith(".rs"):
        candidate_examples = set(map(_normalize_whitespace, _RUST_EXAMPLE.findall(candidate_text)))
        examples = [e for e in _RUST_EXAMPLE.findall(base_text) if _normalize_whitespace(e) not in candidate_examples]
        comments = [re.sub(r"(?m)^[ \t]*//[/!]", "///", example) for example in examples]
        items = [f"\n{text}\n#[cfg(doctest)]\npub struct BaseDoctest{index};\n" for index, text in enumerate(comments)]
    else:
        candidate_examples = _extract_python_examples(candidate_text)
        docstrings = [text for text, _ in _PYTHON_DOCSTRING.findall(base_text)]
        replaced = [text for text in docstrings if not _extract_python_examples(text) <= candidate_examples]
        items = [f"\n\ndef _base_doctest_{index}() -> None:\n    {text}\n" for index, text in enumerate(replaced)]
    return "".join([candidate_text, *items])


def _extract_python_examples(text: str) -> set[str]:
    return set(map(_normalize_whitespace, _PYTHON_EXAMPLE.findall(text)))


def _normalize_whitespace(text: str) -> str:
    return " ".join(text.split())

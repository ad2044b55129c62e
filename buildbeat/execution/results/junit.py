"""Parses a verifier's JUnit XML report. It counts the test cases, since tools compute the totals differently."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO
from xml.etree.ElementTree import Element, ParseError, iterparse, parse, tostring

from buildbeat.common.errors import BadInput
from buildbeat.common.text import REDACTED, Redactor, strip_control_sequences, truncate_line
from buildbeat.kernel.events import TestReport

MAX_FAILING = 50


def read_report(path: Path) -> TestReport:
    """Return the test counts in `path` and the first MAX_FAILING failures. The total includes skipped tests."""
    total = failed = skipped = 0
    failing: list[str] = []
    for case in _iter_cases(path):
        total += 1
        if (failure := _find_failure(case)) is not None:
            failed += 1
            if failed <= MAX_FAILING:
                failing.append(_describe_failure(case, failure))
        elif _is_skipped(case):
            skipped += 1
    return TestReport(total=total, failed=failed, skipped=skipped, failing=tuple(failing))


def read_test_outcomes(path: Path) -> dict[str, bool]:
    """Return whether each test in `path` passed, by test name."""
    return {_get_case_name(case): _find_failure(case) is None and not _is_skipped(case) for case in _iter_cases(path)}


def redact_report(path: Path, redactor: Redactor) -> bytes:
    """Return the report at `path` with secrets redacted.

    Values are redacted after parsing. In raw XML, a secret with `&` would not match, and a pattern could remove a tag.
    """

    def sanitize_text(text: str) -> str:
        """A control character from a character reference would be written unescaped, and corrupt the next markup."""
        return strip_control_sequences(redactor.redact_text(text))

    with _open_report(path) as file:
        root = parse(file).getroot()
    for element in root.iter():
        element.text = element.text and sanitize_text(element.text)
        element.tail = element.tail and sanitize_text(element.tail)
        values = {name: sanitize_text(value) for name, value in element.items()}
        # A redaction pattern may match a value only together with the adjacent attributes.
        redacted_attributes = redactor.redact_text(" ".join(f'{name}="{value}"' for name, value in values.items()))
        element.attrib = {name: value if value in redacted_attributes else REDACTED for name, value in values.items()}
    try:
        return tostring(root, encoding="unicode").encode()
    except RecursionError:
        raise BadInput(f"The test report {path} is nested too deeply.") from None


class _SanitizingReader:
    """Strips control sequences. Node writes colour codes to its report, although XML forbids them."""

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def read(self, size: int = -1) -> str:
        return strip_control_sequences(self._file.read(size))


@contextmanager
def _open_report(path: Path) -> Iterator[_SanitizingReader]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        yield _SanitizingReader(file)


def _iter_cases(path: Path) -> Iterator[Element]:
    """Yield each test case in `path`, and each test suite that has its own error."""
    try:
        with _open_report(path) as file:
            for _, element in iterparse(file):
                tag = element.tag.rpartition("}")[2]
                if tag == "testcase" or (tag == "testsuite" and _find_failure(element) is not None):
                    yield element
                    element.clear()
    except OSError as error:
        raise BadInput(f"The test report {path} cannot be read: {error.strerror}.") from None
    except ParseError as error:
        raise BadInput(f"The test report {path} is not valid XML: {error}.") from None
    if tag not in ("testsuites", "testsuite"):
        raise BadInput(f"The test report {path} is not JUnit XML: its root is <{truncate_line(tag, 80)}>.")


def _is_skipped(case: Element) -> bool:
    return case.find("{*}skipped") is not None or case.get("status") == "notrun"


def _find_failure(case: Element) -> Element | None:
    if case.find("{*}skipped[@type='todo']") is not None:  # Node lets a to-do test fail
        return None
    return next(iter(case.findall("{*}failure") + case.findall("{*}error")), None)


def _get_case_name(case: Element) -> str:
    class_name = case.get("classname", "")
    name = case.get("name", "")
    is_qualified = class_name not in ("", "test", name)  # Node names every class "test"
    return strip_control_sequences(f"{class_name}.{name}" if is_qualified else name)


def _describe_failure(case: Element, failure: Element) -> str:
    message = strip_control_sequences(failure.get("message") or failure.text or "").strip().partition("\n")[0]
    return truncate_line(f"{_get_case_name(case)}: {message or 'failed'}", 400)

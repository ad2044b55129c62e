import hashlib

import pytest

from buildbeat.kernel.findings import Finding, is_similar


def test_fingerprint_ignores_case_and_repeated_whitespace():
    assert Finding("P1", " Bad\n  Thing ").fingerprint == hashlib.sha256(b"p1| bad thing").hexdigest()[:16]


@pytest.mark.parametrize(
    ("first", "second", "is_equal"),
    [
        ("P1 Doesn't close the end-date.", "P1 doesnt close the end date", True),
        ("P1 uses a < b", "P1 uses a > b", False),
        ("P1 leaks a file", "P0 leaks a file", False),
        ("P1 leaks a file", "P1 leaks the file", False),
    ],
)
def test_normalized_summary_ignores_only_case_and_punctuation(first, second, is_equal):
    assert (
        Finding(first[:2], first[3:]).normalized_summary == Finding(second[:2], second[3:]).normalized_summary
    ) is is_equal


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("SQL injection in the search query", "The search query is open to SQL injection attacks", True),
        ("日期筛选未覆盖结束日期边界", "结束日期边界未被日期筛选覆盖", True),
        ("problem 1", "problem 2", False),
        ("The export drops the header row", "The export is slow on large files", False),
    ],
)
def test_reworded_findings_are_similar(first, second, expected):
    assert is_similar(Finding("P1", first), Finding("P1", second)) is expected


def test_findings_in_different_files_are_not_similar():
    assert not is_similar(Finding("P1", "no null check", "a.py"), Finding("P1", "no null check", "b.py"))

"""Locating the status cell that a worker must not change."""

import pytest

from buildbeat.common.card_table import find_status_cell

HEADER = "| ID | Title | Depends on | Status |\n|---|---|---|---|\n"


@pytest.mark.parametrize(
    "text",
    [
        f"{HEADER}| US-2 | b | US-1 | done |\n| US-1 | a || todo |\n| US-10 | c | | done |\n",
        f"\ufeff{HEADER}| **[US-1](a.md)** | `a | b` \\| c | | todo |\n".replace("\n", "\r\n"),
        f"```\n{HEADER}| US-1 | example | | done |\n```\n\n{HEADER}| US-1 | a | | todo |\n",
        "状态 | Story ID\n--|--\ntodo | US-1",
    ],
)
def test_status_cell_is_located(text):
    assert text[find_status_cell(text, "US-1")].strip() == "todo"


@pytest.mark.parametrize("row_count", [0, 2])
def test_missing_or_duplicate_card_has_no_status_cell(row_count):
    assert find_status_cell(HEADER + "| US-1 | a | | todo |\n" * row_count, "US-1") is None

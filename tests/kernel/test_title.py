import pytest

from buildbeat.kernel.title import extract_title


@pytest.mark.parametrize(
    "document",
    [
        "<!-- Written from the backlog. 0123 -->\n# Port to C#\n",
        "<!--\n# A template's hint\n-->\n\n## Port to C# ##\n",
        "\ufeff# Port to C# <!-- omit in toc -->\r\n",
        "---\r\nowner: ann\r\ntags:\r\n  - a\r\n---\r\n# Port to C#\r\n",
        '---\n# metadata\ntitle: "Port to C#"\n---\n# Background\n',
        "+++\ntitle = 'Port to C#'\n+++\nText\n",
        "---\ntitle: >\n  Folded\n...\nPort to C#\n===\n",
        "---\n# Port to C#\n---\nText\n",
        "Plan\n====\n\nPort to C#\n",
        f"<!-- {'long ' * 5000} -->\nPort to C#",
    ],
    ids=range(10),
)
def test_title_skips_markup(document):
    assert extract_title(None, "# Intent\n<!-- unclosed", document) == "Port to C#"


def test_title_keeps_code_spans_and_is_truncated():
    assert extract_title("# Escape `<!--` in output\n") == "Escape `<!--` in output"
    assert extract_title("x" * 500) == "x" * 159 + "…"
    assert extract_title("# Plan\n") == ""

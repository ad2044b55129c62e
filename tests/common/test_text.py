import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from buildbeat.common.errors import BadInput
from buildbeat.common.text import MAX_MATCH_LENGTH, Redactor, hash_secrets, strip_control_sequences


@pytest.mark.parametrize(
    ("raw_output", "expected"),
    [
        ("\x1b[1;31mred\x1b[0m\tok\n", "red\tok\n"),
        ("\x1b]0;title\x07a\x1b]8;;http://x\x1b\\link\x1b]8;;\x1b\\", "alink"),
        ("\x1b]52;never ended\nnext", "\nnext"),
        ("\x9b2Ja\x1bcb\x1b(Bc\x00\x08", "abc"),
        ("a\u202eb\ud83dc", "abc"),
        ("10%\r50%\r100%\r\ndone\r", "100%\ndone"),
        ("[bold]中文 👩‍💻 <b>", "[bold]中文 👩‍💻 <b>"),
    ],
)
def test_control_sequences_are_stripped(raw_output, expected):
    assert strip_control_sequences(raw_output) == expected


@settings(derandomize=True, deadline=None)
@given(st.text(st.sampled_from("\x1b[]m0\\\r\n\x07\x9b\x90\ud800a") | st.characters()))
def test_stripped_text_has_no_control_characters(text):
    assert all(
        character in "\n\t" or unicodedata.category(character) not in ("Cc", "Cs")
        for character in strip_control_sequences(text)
    )


@pytest.mark.parametrize(
    ("pattern", "raw_output", "expected"),
    [
        (r"(token|secret)=\S+", "a token=1 secret=2\n", "a <REDACTED> <REDACTED>\n"),
        (r"(?<q>['\"])k\w+\k<q>", "'key' 'key\"", "<REDACTED> 'key\""),
        (r"BEGIN[^]*?END", "BEGIN\nx\nEND.", "<REDACTED>."),
        (r"(?<=pin )\d+", "pin 12", "pin <REDACTED>"),
        (r"x*", "axb", "a<REDACTED>b"),
    ],
)
def test_javascript_patterns_are_replaced(pattern, raw_output, expected):
    assert Redactor([pattern]).redact_text(raw_output) == expected


def test_invalid_pattern_appears_in_the_error():
    with pytest.raises(BadInput, match="oops"):
        Redactor(["(oops"])


def test_redactor_without_patterns_or_secrets_is_falsy():
    assert not Redactor(secrets=[""])
    assert Redactor(secrets=["x"])


@pytest.mark.parametrize(
    "redactor",
    [Redactor([r"sk-\w\.\w+"]), Redactor(secrets=["sk-a.bcd"]), Redactor(digests=hash_secrets(["sk-a.bcd"]))],
)
def test_secret_split_by_colour_codes_is_redacted(redactor):
    raw_output = b"\xff\x1b[1m sk-\x1b[31ma.bcd\x1b[0m s"
    assert redactor.redact_bytes(raw_output) == b"\xff\x1b[1m <REDACTED>\x1b[0m s"


def test_overlapping_secrets_are_redacted_as_one_match():
    assert Redactor(secrets=["abcd", "cdef"]).redact_text("-abcdef-") == "-<REDACTED>-"


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(
        st.sampled_from(
            [b"token=abc ", b"hun\x1b[1mter2", b"\n", b"\xff\xe4", "é中".encode() * 3000, b"x" * (MAX_MATCH_LENGTH - 5)]
        ),
        max_size=14,
    ),
    st.integers(5000, 3 * MAX_MATCH_LENGTH),
)
def test_stream_redaction_equals_redaction_of_the_whole_input(parts, chunk_size):
    redactor = Redactor([r"token=\S+"], ["hunter2"])
    data = b"".join(parts)
    chunks = [data[start : start + chunk_size] for start in range(0, len(data), chunk_size)]
    assert b"".join(redactor.redact_stream(chunks)) == redactor.redact_bytes(data)


def test_match_spanning_many_chunks_is_replaced_once():
    chunks = [b"a token=", *[b"x" * 100_000] * 9, b" b"]
    assert b"".join(Redactor([r"token=\S+"]).redact_stream(chunks)) == b"a <REDACTED> b"

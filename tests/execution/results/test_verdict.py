import json
import re

import pytest

from buildbeat.execution.results.verdict import MAX_SIZE, InvalidVerdict, read_verdict
from buildbeat.kernel.criteria import Claim, Reference
from buildbeat.kernel.findings import Finding, Verdict

PASS = '{"status": "succeeded", "findings": []}'
BLOCK = '{"findings": [{"severity": "P1", "summary": "a } \\" {", "file": "a.py", "line": "12", "x": 1.5}]}'


@pytest.mark.parametrize(
    "text",
    [
        BLOCK,
        f"\ufeff{BLOCK}\r\n",
        f'I read {{"name": x}} and {{"a": 1}}, then f() {{ "\n```json\n{BLOCK}\n```\nDone }}',
        "\x1b[32m" + BLOCK.replace(": [", ": \x1b[1m[") + "\x1b[0m",
        f"{BLOCK}\nOnce more:\n{BLOCK}",
        f"The fixture holds:\n```json\n{PASS}\n```\n{BLOCK}",
        f"{BLOCK}\nA pass would be {PASS}",
        f'{BLOCK}\nThe fixture holds:\n{{"findings": []}}',
    ],
)
def test_a_verdict_on_its_own_lines_is_read(text):
    assert read_verdict(text) == Verdict(findings=(Finding("P1", 'a } " {', "a.py", 12),))


def test_a_status_alone_is_a_verdict():
    assert read_verdict('{"status": "blocked", "why": "no access"}') == Verdict("blocked")


def test_control_sequences_and_lone_surrogates_are_removed_from_findings():
    text = '{"findings": [{"severity": "P2", "summary": "a\\ud83d\\u001b[2Jb\ud83d", "line": null}]}'
    assert read_verdict(text).findings == (Finding("P2", "ab"),)


@pytest.mark.parametrize(
    ("text", "reason_pattern"),
    [
        (" \n", "empty"),
        ("{}", "no valid JSON object"),
        ('{"looks": "good"}', "no valid JSON object"),
        ('[{"severity": "P0", "summary": "x", "status": "succeeded"}]', "no valid JSON object"),
        ('I could not open the diff. The fixture holds {"findings": []}.', "no valid JSON object"),
        (f"I could not open the diff. The fixture holds {PASS}", "no valid JSON object"),
        ('I could not open the diff. The fixture holds:\n```json\n{"findings": []}\n```', "no valid JSON object"),
        ('The API returns:\n{"status": "succeeded"}', "no valid JSON object"),
        (f"The diff has:\n+{PASS}\n> {PASS}", "no valid JSON object"),
        (f"{BLOCK}\n{PASS}", "both"),
        (f"{BLOCK}\r{PASS}", "both"),
        (f"My answer is {BLOCK}\nThe fixture holds:\n{PASS}", "both"),
        (f"{BLOCK[:-2]},]}}\n{PASS}", "both"),
        (f'{{"status": "blocked", "findings": []}}\n{PASS}', "both"),
        (f"{PASS}\nOn second thought, {BLOCK}.", "follows"),
        (f'{{"status": "failed", "earlier":\n{PASS}', "no valid JSON object"),
        (f'{{"note": "a "b"", "earlier": {PASS}, "status": "failed"}}', "no valid JSON object"),
        (f'{{"example":\n{PASS}\n}}', "no valid JSON object"),
        (f"{PASS} {BLOCK[:40]}", "no valid JSON object"),
        (f"{PASS}\n{BLOCK[:20]}", "truncated"),
        ('{"status": "succeeded", "findings": null, "issues": [{"severity": "P1"}]}', "not as a list"),
        ('{"status": "failed", "status": "succeeded"}', "duplicate key"),
        ('{"status": "ok"}', "status"),
        ('{"findings": null}', "findings"),
        ('{"findings": ["bad"]}', r"findings\[0\]"),
        ('{"findings": [{"severity": "serious", "summary": "x"}]}', "severity"),
        ('{"findings": [{"severity": "P0", "summary": " "}]}', "empty summary"),
        pytest.param('{"findings": [], "a":' + "[" * 99 + "]" * 99 + "}", "nested", id="deep"),
        pytest.param('{"a":' * 200_000, "nested", id="endless"),
        pytest.param('{"a" ' * 200_000, "malformed", id="malformed"),
        pytest.param(" " * 1_000_000 + '{"findings": []}\n' * 10_000, "no valid JSON object", id="many"),
        pytest.param(PASS + " " * MAX_SIZE, "limit", id="long"),
    ],
)
def test_ambiguous_or_malformed_verdict_is_rejected_with_the_reason(text, reason_pattern):
    with pytest.raises(InvalidVerdict) as raised:
        read_verdict(text)
    assert re.search(reason_pattern, str(raised.value).partition("The output starts")[0])


def test_error_quotes_the_sanitized_start_of_the_output():
    with pytest.raises(InvalidVerdict, match=r"starts: Looks good\.{290}$"):
        read_verdict("\x1b[1mLooks good" + "." * 9000)


@pytest.mark.parametrize(
    "text",
    [
        '{"findings": []}',
        '```json\n{"status": "succeeded"}\n```',
        '{"status": "Succeeded", "findings": null}',
        f"I read it.\n\n{json.dumps(json.loads(PASS), indent=2)}",
        f"I read it.\n```json\n{PASS}\n```\nTell me if you need more.",
        f"I read it.\n**Verdict:** `{PASS}`",
        f'The API returns {{"status": "failed"}} or {{"status": 404, ...}}.\n{PASS}',
        f'The API returns:\n```json\n{{"status": "failed", "code": 500}}\n```\n{PASS}',
        f"The fixture holds {BLOCK}, which the test expects.\n{PASS}",
        f'{PASS}\nThe API returns {{"status": "failed"}}, or:\n{{"status": "ok"}}',
    ],
)
def test_a_passing_verdict_is_not_invalidated_by_quoted_json(text):
    assert read_verdict(text) == Verdict()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        *(({"line": line}, {"line": 12}) for line in ("12-14", "L12", "~12", 12.0, [12, 14], {"start": 12})),
        *(({"line": line}, {}) for line in (None, "", "n/a", 0, -1, True, 10**30, [])),
        *(({"severity": severity}, {}) for severity in ("p1", " [P1] ", "P2 or P1", 1, "High")),
        ({"file": ["a.py", "b.py"]}, {"file": "a.py"}),
        ({"file": 7}, {}),
        ({"summary": None, "title": "Off by one"}, {}),
    ],
)
def test_an_imperfect_finding_is_normalized(fields, expected):
    finding = {"severity": "P1", "summary": "Off by one"}
    verdict = read_verdict(json.dumps({"findings": [finding | fields]}))
    assert verdict.findings == (Finding(**finding | expected),)


def test_imperfect_criteria_are_normalized():
    claims = [
        {"id": "AC-1", "status": "Met", "evidence": {"file": "a.py", "line": "3-4"}},
        {"id": "AC-2", "status": None, "evidence": None},
    ]
    verdict = read_verdict(json.dumps({"findings": [], "criteria": claims}), with_criteria=True)
    assert verdict.criteria == (Claim("AC-1", "met", (Reference(file="a.py", line=3),)), Claim("AC-2", "missing"))

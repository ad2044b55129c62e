"""The recordings are what the real CLIs printed when run against tests/real/model_server.py."""

import json
import time
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from buildbeat.agents import _stream, load_profile
from buildbeat.config.model import list_agent_names
from buildbeat.kernel.usage import Usage

RECORDINGS = Path(__file__).with_name("recordings")
parametrize_agents = pytest.mark.parametrize("agent", list_agent_names())


def read_recording(agent, case, stream="stdout"):
    path = RECORDINGS / agent / f"{case}.{stream}"
    return path.read_text().splitlines() if path.exists() else []


def summarize_recording(agent, case):
    return load_profile(agent).read_summary(
        RECORDINGS / agent / f"{case}.stdout", RECORDINGS / agent / f"{case}.stderr"
    )


@pytest.fixture
def summarize_lines(tmp_path):
    def summarize_lines(agent, stdout, stderr=()):
        for name, lines in (("out", stdout), ("err", stderr)):
            (tmp_path / name).write_text(
                "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
            )
        return load_profile(agent).read_summary(tmp_path / "out", tmp_path / "err")

    return summarize_lines


@pytest.mark.parametrize(
    ("agent", "micro_dollars"), [("claude", 10000), ("codex", None), ("gemini", None), ("opencode", 7500)]
)
def test_successful_attempt_reports_message_and_cost_even_if_it_mentions_an_error(agent, micro_dollars):
    message = "Wrote hello.txt. A 429 rate limit is handled."
    summary = summarize_recording(agent, "success")
    assert (summary.message, summary.usage, summary.problem) == (message, Usage(2000, 0, 100, micro_dollars), None)
    assert (summary.fault, summary.retry_after_ms, bool(summary.conversation_id)) == (None, None, True)


@parametrize_agents
@pytest.mark.parametrize(("case", "fault"), [("401", "login"), ("429", "rate-limit"), ("refused", "network")])
def test_service_failures_are_classified(agent, case, fault):
    summary = summarize_recording(agent, case)
    assert (summary.fault, bool(summary.problem), summary.retry_after_ms) == (fault, True, None)


@pytest.mark.parametrize("agent", ["claude", "gemini", "opencode"])
def test_failed_attempt_reports_its_usage(agent):
    assert summarize_recording(agent, "429").usage.tokens == 1050


def test_truncated_claude_stream_has_tokens_but_no_cost(summarize_lines):
    assert summarize_lines("claude", read_recording("claude", "success")[:-1]).usage == Usage(2000, 0, 100, None)


@parametrize_agents
def test_a_stream_without_its_last_event_is_not_finished(summarize_lines, agent):
    lines = read_recording(agent, "success")
    for end in range(len(lines)):
        summary = summarize_lines(agent, lines[:end])
        assert (bool(summary.problem), summary.fault) == (True, None)


@parametrize_agents
def test_progress_clears_an_earlier_failure(summarize_lines, agent):
    stdout = [line for line in read_recording(agent, "refused") if "api_retry" in line or "Reconnecting" in line]
    stderr = read_recording(agent, "refused", "stderr")[:1]
    later_lines = [line.replace('"timestamp":1', '"timestamp":2') for line in read_recording(agent, "success")]
    assert stdout or stderr
    assert (
        summarize_lines(agent, stdout + later_lines, stderr) == summarize_lines(agent, later_lines)
        and summarize_lines(agent, later_lines).problem is None
    )
    assert summarize_lines(agent, stdout + later_lines[:-1], stderr).fault is None


CLAUDE_ERROR = {"type": "result", "subtype": "success", "is_error": True}


@pytest.mark.parametrize(
    ("agent", "events", "fault"),
    [
        (
            "claude",
            [{"type": "assistant", "message": {"content": []}, "error": "billing_error"}, CLAUDE_ERROR],
            "quota",
        ),
        ("claude", [{**CLAUDE_ERROR, "api_error_status": 529}], "service"),
        ("claude", [{**CLAUDE_ERROR, "subtype": "error_max_turns"}], None),
        ("codex", [{"type": "turn.failed", "error": {"message": "Quota exceeded."}}], "quota"),
        ("codex", [{"type": "turn.failed", "error": {"message": "unexpected status 400: rate limit"}}], None),
        (
            "gemini",
            [{"type": "result", "status": "error", "error": {"message": "exhausted your daily quota"}}],
            "quota",
        ),
        ("gemini", [{"type": "result", "status": "error"}], None),
        ("opencode", [{"type": "error", "error": {"data": {"message": "Credit balance too low"}}}], "quota"),
        ("opencode", [{"type": "step_finish", "part": {"reason": "length"}}], None),
    ],
)
def test_unsuccessful_final_event_sets_a_problem(summarize_lines, agent, events, fault):
    summary = summarize_lines(agent, events)
    assert (bool(summary.problem), summary.fault) == (True, fault)


def test_gemini_reports_a_missing_login_only_on_stderr(summarize_lines):
    assert summarize_lines("gemini", [], ["Invalid auth method selected."]).fault == "login"


@pytest.mark.parametrize(
    ("hint_text", "expected_delay_ms"),
    [
        ("try again in 1m30s.", 90_000),
        ("retry in 2.5s", 2500),
        ("try again in 2 hours", 7_200_000),
        ("try again in 1 day, 2 hrs 1 minute", 93_660_000),
        ("retry after 500 milliseconds", 500),
        ("try again in 1 moment", None),
    ],
)
def test_requested_retry_delay_is_parsed(summarize_lines, hint_text, expected_delay_ms):
    summary = summarize_lines(
        "codex", [{"type": "turn.failed", "error": {"message": f"Rate limit reached, {hint_text}"}}]
    )
    assert (summary.fault, summary.retry_after_ms) == ("rate-limit", expected_delay_ms)


def test_claude_rate_limit_reset_time_sets_the_retry_delay(summarize_lines, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1000)
    limit = {"type": "rate_limit_event", "rate_limit_info": {"status": "rejected", "resetsAt": 1600}}
    assert summarize_lines("claude", [limit, *read_recording("claude", "429")[-2:]]).retry_after_ms == 600_000


@parametrize_agents
def test_line_descriptions_contain_no_json(agent):
    descriptions = list(
        filter(None, map(load_profile(agent).describe_line, [*read_recording(agent, "success"), "a warning\n"]))
    )
    assert (descriptions[0], descriptions[-1]) == ("running echo hello > hello.txt", "a warning")
    assert not any("{" in line for line in descriptions)


def test_described_path_is_relative_to_the_worktree():
    path = "/my repo/.buildbeat/worktrees/RUN-1/src/export.py"
    event = {"type": "tool_use", "tool_name": "write_file", "parameters": {"file_path": path}}
    assert load_profile("gemini").describe_line(json.dumps(event)) == "editing src/export.py"


@pytest.mark.parametrize(
    ("agent", "case", "stream", "expected_failure_count"),
    [
        ("codex", "401", "stdout", 2),
        ("gemini", "429", "stderr", 2),
        ("opencode", "429", "stderr", 1),
        ("opencode", "refused", "stderr", 3),
    ],
)
def test_unbounded_retries_exceed_the_retry_limit(agent, case, stream, expected_failure_count):
    lines = read_recording(agent, case, stream)
    failures = [line for line in lines if any(marker in line for marker in ("Reconnecting", "Attempt", "small=false"))]
    assert list(map(load_profile(agent).is_retry_limit_exceeded, failures)).index(True) + 1 == expected_failure_count


@parametrize_agents
def test_progress_between_failures_resets_retry_count(agent):
    lines = [*read_recording(agent, "refused", "stderr")[:1], *read_recording(agent, "success")] * 5
    assert not any(map(load_profile(agent).is_retry_limit_exceeded, lines))


def test_oversized_line_is_skipped_in_constant_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(_stream, "LINE_LIMIT", 1000)
    (tmp_path / "out").write_bytes(b"\xff" * 3_000_000 + b"\n" + (RECORDINGS / "codex/success.stdout").read_bytes())
    expected = summarize_recording("codex", "success")
    tracemalloc.start()
    summary = load_profile("codex").read_summary(tmp_path / "out", tmp_path / "missing")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert summary == expected
    assert peak < 500_000


def corrupt_value(draw, value):
    if isinstance(value, dict) and value and draw(st.integers(0, 4)):
        key = draw(st.sampled_from(sorted(value)))
        return {**value, key: corrupt_value(draw, value[key])}
    return draw(st.none() | st.integers() | st.floats() | st.text() | st.sampled_from([[], {}, "\ud800", 10**400]))


@parametrize_agents
@settings(max_examples=25, derandomize=True, deadline=None)
@given(data=st.data())
def test_corrupt_stream_neither_raises_nor_succeeds(agent, tmp_path_factory, data):
    events = [json.dumps(corrupt_value(data.draw, json.loads(line))) for line in read_recording(agent, "429")]
    lines = [*events, '{"a":' * 100_000, data.draw(st.text())]
    path = tmp_path_factory.mktemp("corrupt") / "out"
    path.write_bytes("\n".join(lines).encode() + data.draw(st.binary()))
    profile = load_profile(agent)
    for line in lines:
        profile.describe_line(line)
        profile.is_retry_limit_exceeded(line)
    assert profile.read_summary(path, path).problem

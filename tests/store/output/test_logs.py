import hashlib
import random
import tracemalloc

import pytest

from buildbeat.common.text import Redactor
from buildbeat.store.output.excerpt import MAX_STREAM_CHARACTERS, OMISSION_MARKER
from buildbeat.store.output.live import LiveFiles
from buildbeat.store.output.logs import (
    CHUNK_SIZE,
    FAILURE_SEARCH_BYTES,
    MAX_SEARCH_BYTES,
    compute_file_digest,
    discard_live_files,
    read_excerpt,
    seal_log,
)


@pytest.fixture
def live_files(tmp_path):
    return LiveFiles(tmp_path / "verify-1")


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "logs" / "verify-1.log"


@pytest.mark.parametrize("redactor", [Redactor(), Redactor(secrets=["never printed"])])
def test_binary_output_is_stored_unchanged(live_files, log_path, redactor):
    random_bytes = random.Random(1).randbytes(CHUNK_SIZE + 7)
    live_files.stdout.write_bytes(random_bytes)
    digest = seal_log(
        live_files, log_path, {"command": "a\nb", "exitCode": 1, "signal": None, "timedOut": False}, redactor
    )
    header = b"command: a\\nb\nexitCode: 1\nsignal: null\ntimedOut: false\n"
    assert log_path.read_bytes() == header + b"--- stdout ---\n" + random_bytes + b"\n--- stderr ---\n"
    assert digest == compute_file_digest(log_path) == f"sha256:{hashlib.sha256(log_path.read_bytes()).hexdigest()}"
    assert list(log_path.parent.iterdir()) == [log_path]


def test_live_files_remain_until_discarded(live_files, log_path):
    live_files.stderr.write_bytes(b"x")
    seal_log(live_files, log_path, {}, Redactor())
    assert live_files.stderr.exists()
    discard_live_files(live_files)
    assert not live_files.stderr.exists()


def test_a_secret_across_chunks_or_in_the_header_is_redacted(live_files, log_path):
    live_files.stdout.write_bytes(b"x" * (CHUNK_SIZE - 3) + b"hunter2!")
    seal_log(live_files, log_path, {"command": "login hunter2"}, Redactor(secrets=["hunter2"]))
    assert log_path.read_bytes().startswith(b"command: login <REDACTED>\n")
    assert log_path.read_bytes().endswith(b"x<REDACTED>!\n--- stderr ---\n")


def test_memory_is_bounded_while_redacting_a_long_match(live_files, log_path):
    live_files.stdout.write_bytes(b"token=" + b"x" * 16 * CHUNK_SIZE)
    tracemalloc.start()
    try:
        seal_log(live_files, log_path, {}, Redactor([r"token=\S+"]))
        assert tracemalloc.get_traced_memory()[1] < 10 * CHUNK_SIZE
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("stdout_count", "stderr_count"), [(9, 9), (MAX_SEARCH_BYTES, 9), (9, MAX_SEARCH_BYTES)])
def test_excerpt_includes_the_ends_of_both_streams(live_files, log_path, stdout_count, stderr_count):
    live_files.stdout.write_bytes(b"o\n" * stdout_count + b"\x1b[31m1 failed\x1b[0m\n")
    live_files.stderr.write_bytes(b"e\n" * stderr_count + b"Error\n")
    seal_log(live_files, log_path, {"command": "test"}, Redactor())
    assert read_excerpt(log_path, 6).splitlines() == [OMISSION_MARKER, "o", "1 failed", OMISSION_MARKER, "e", "Error"]


def test_empty_or_missing_log_has_an_empty_excerpt(live_files, log_path):
    assert read_excerpt(log_path) == ""
    seal_log(live_files, log_path, {"command": "true"}, Redactor())
    assert read_excerpt(log_path) == ""


def read_stdout_excerpt(live_files, log_path, lines, max_lines):
    live_files.stdout.write_text("\n".join(lines))
    seal_log(live_files, log_path, {"command": "test"}, Redactor())
    return read_excerpt(log_path, max_lines).splitlines()


def test_excerpt_within_the_line_budget_is_complete(live_files, log_path):
    lines = ["not ok 1", "", "ok 2"]
    assert read_stdout_excerpt(live_files, log_path, lines, 3) == lines


@pytest.mark.parametrize("passing_count", [100, FAILURE_SEARCH_BYTES // 4])
def test_excerpt_of_tap_output_includes_the_first_failures_and_the_summary(live_files, log_path, passing_count):
    first_failure = ["not ok 2 - adds", "  ---", "  expected: 3", "  actual: 4"]
    second_failure = ["not ok 23 - divides", "  ---", "  expected: 2", "  actual: 0"]
    lines = ["ok 1 - throws TypeError: on null", *first_failure, *["ok"] * 20, *second_failure]
    lines += [*["ok - passes"] * passing_count, "# fail 2"]
    assert read_stdout_excerpt(live_files, log_path, lines, 20) == [
        *(OMISSION_MARKER, *first_failure),
        *(OMISSION_MARKER, *second_failure),
        *(OMISSION_MARKER, *["ok - passes"] * 8, "# fail 2"),
    ]


def test_excerpt_of_a_node_crash_includes_the_error(live_files, log_path):
    error_line = "Error: Cannot find module 'left-pad'"
    stack_frames = "    at Module._load (node:internal/modules/cjs/loader:922:27)\n" * 30
    live_files.stderr.write_text(f"  throw err;\n  ^\n\n{error_line}\n{stack_frames}\nNode.js v20.11.0\n")
    excerpt = read_stdout_excerpt(live_files, log_path, ["output"] * 50, 20)
    assert len(excerpt) == 20
    assert excerpt[10:12] == [OMISSION_MARKER, error_line]
    assert excerpt[-1] == "Node.js v20.11.0"


def test_excerpt_does_not_search_beyond_the_byte_limit(live_files, log_path):
    padding = ["ok"] * FAILURE_SEARCH_BYTES
    excerpt = read_stdout_excerpt(live_files, log_path, [*padding, "not ok", *padding], 10)
    assert excerpt == [OMISSION_MARKER, *["ok"] * 9]


def test_character_limit_truncates_long_lines_and_preserves_the_failure(live_files, log_path):
    excerpt = read_stdout_excerpt(live_files, log_path, ["FAIL src/app.test.js", *["x" * 1500] * 50], 20)
    assert excerpt[0] == "FAIL src/app.test.js"
    assert all("…" in line for line in excerpt[1:])
    assert len("\n".join(excerpt)) <= MAX_STREAM_CHARACTERS

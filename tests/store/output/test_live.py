import json
import os

from msgspec.structs import replace

from buildbeat.store.output.lines import MAX_UNREAD_BYTES, TAIL_SIZE
from buildbeat.store.output.live import (
    LiveStep,
    OutputReader,
    clear_live,
    get_last_activity_time,
    get_last_output_time,
    read_live,
    read_tail,
    record_activity,
    write_live,
)

LIVE_STEP = LiveStep("verify", 2, "verifier", "make test", "2027-01-01T00:00:00.000Z")


def append_bytes(path, data):
    with path.open("ab") as file:
        file.write(data)


def test_live_json_is_written_read_and_cleared(tmp_path):
    write_live(tmp_path, LIVE_STEP)
    fields = json.loads((tmp_path / "live.json").read_text())
    assert set(fields) == {"step", "attempt", "worker", "command", "startedAt", "stdout", "stderr"}
    assert fields["stdout"] == str(tmp_path / "verify-2.stdout.live")
    assert read_live(tmp_path) == LIVE_STEP
    clear_live(tmp_path)
    assert read_live(tmp_path) is None


def test_truncated_live_json_is_read_as_none(tmp_path):
    (tmp_path / "live.json").write_text('{"step":')
    assert read_live(tmp_path) is None


def test_another_process_redacts_a_secret_that_is_not_on_disk(tmp_path):
    write_live(tmp_path, replace(LIVE_STEP, command="run hunter2", redact=(r"pin=\d+",)), ["hunter2"])
    assert "hunter2" not in (tmp_path / "live.json").read_text()
    append_bytes(LIVE_STEP.get_files(tmp_path).stdout, b"a hun\x1b[1mter2 pin=12\nthen hunte")
    assert read_tail(tmp_path, read_live(tmp_path)) == ["a <REDACTED> <REDACTED>", "then"]
    reader = OutputReader(tmp_path, read_live(tmp_path))
    assert reader.read() == ["a <REDACTED> <REDACTED>"]
    append_bytes(LIVE_STEP.get_files(tmp_path).stdout, b"r2")
    assert reader.close() == ["then <REDACTED>"]


def test_activity_is_the_newest_of_output_and_worktree_changes(tmp_path):
    write_live(tmp_path, LIVE_STEP)
    files = LIVE_STEP.get_files(tmp_path)
    files.stdout.touch()
    assert get_last_output_time(tmp_path, LIVE_STEP) is None
    append_bytes(files.stdout, b"x")
    os.utime(tmp_path / "live.json", (100, 100))
    os.utime(files.stdout, (200, 200))
    assert get_last_activity_time(tmp_path, LIVE_STEP) == 200
    record_activity(tmp_path, 300)
    assert (get_last_activity_time(tmp_path, LIVE_STEP), get_last_output_time(tmp_path, LIVE_STEP)) == (300, 200)


def test_tail_includes_both_files_and_an_incomplete_line(tmp_path):
    files = LIVE_STEP.get_files(tmp_path)
    append_bytes(files.stderr, b"warning\n")
    os.utime(files.stderr, (1, 1))
    append_bytes(files.stdout, b"old\n" * 100_000 + b"1%\r99%")
    assert read_tail(tmp_path, LIVE_STEP, 3) == ["warning", "old", "99%"]


def test_reader_waits_for_the_files_and_drains_them_after_removal(tmp_path):
    reader = OutputReader(tmp_path, LIVE_STEP)
    files = LIVE_STEP.get_files(tmp_path)
    assert reader.read() == []
    append_bytes(files.stdout, b"one\n\n\xe4\xb8")
    append_bytes(files.stderr, b"\x1b[31mbad\xff\n")
    assert reader.read() == ["one", "", "bad\ufffd"]
    append_bytes(files.stdout, b"\xad\nlast")
    files.stdout.unlink()
    assert reader.read() == ["中"]
    assert reader.close() == ["last"]


def test_reader_skips_ahead_when_too_much_output_is_unread(tmp_path):
    append_bytes(LIVE_STEP.get_files(tmp_path).stdout, b"noise\n" * MAX_UNREAD_BYTES + b"end\n")
    lines = OutputReader(tmp_path, LIVE_STEP).close()
    assert "not shown" in lines[0]
    assert set(lines[1:-1]) == {"noise"}
    assert lines[-1] == "end"


def test_unterminated_long_line_is_returned_once_and_truncated(tmp_path):
    reader = OutputReader(tmp_path, LIVE_STEP)
    stdout = LIVE_STEP.get_files(tmp_path).stdout
    lines = []
    for _ in range(5):
        append_bytes(stdout, b"x" * TAIL_SIZE)
        lines += reader.read()
    assert [len(line) for line in lines] == [len(line) for line in read_tail(tmp_path, LIVE_STEP)] == [2000]
    append_bytes(stdout, b"\nnext\n")
    assert reader.close() == ["next"]

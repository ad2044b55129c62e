from itertools import accumulate

import pytest

from buildbeat.common.errors import Damaged
from buildbeat.observe.ledger import get_write_marker_path, read_observe, replay_observe
from buildbeat.store.ledger import chain


def get_snapshot_path(observed):
    (path,) = (observed.repo.runtime / "index").glob("observe*")
    return path


def test_only_lines_after_snapshot_are_decoded(observed, monkeypatch):
    observed.run_cycles(0, 1)
    old_snapshot = get_snapshot_path(observed).read_bytes()
    observed.run_cycle()
    expected_ledger = replay_observe(observed.repo)
    decoded_lines = []
    decode_event = chain.decode_event

    def record_and_decode(line, *args):
        decoded_lines.append(line)
        return decode_event(line, *args)

    monkeypatch.setattr(chain, "decode_event", record_and_decode)
    assert read_observe(observed.repo) == expected_ledger and not decoded_lines
    get_snapshot_path(observed).write_bytes(old_snapshot)
    assert read_observe(observed.repo) == expected_ledger and len(decoded_lines) == 4


@pytest.mark.parametrize(
    "corrupt", [lambda data: b"", lambda data: data[:-1], lambda data: data.replace(b"api", b"apx")]
)
def test_damaged_snapshot_does_not_change_result(observed, corrupt):
    observed.run_cycles(0, 1)
    expected_ledger = read_observe(observed.repo)
    path = get_snapshot_path(observed)
    path.write_bytes(corrupt(path.read_bytes()))
    assert read_observe(observed.repo) == expected_ledger


def test_edit_before_snapshot_position_is_reported_and_requires_repair(observed):
    project = observed.project
    observed.run_cycles(0, 1, 0)
    project.run_cli("replay", "--observe")
    assert "is not damaged" in project.run_cli("repair", "--observe", expected_status=1)
    damaged_content = observed.ledger.read_bytes().replace(b'"status":"failed"', b'"status":"passed"')
    observed.ledger.write_bytes(damaged_content)
    with pytest.raises(Damaged, match=r"events\.jsonl:5: .*seq 4"):
        observed.run_cycle()
    assert observed.ledger.read_bytes() == damaged_content
    assert "events.jsonl:5" in project.run_cli("replay", "--observe", expected_status=1)
    observed.run_hint(project.run_cli("observe", "status", expected_status=1), "repair")
    assert [path.read_bytes() for path in observed.ledger.parent.glob("events.damaged-*")] == [damaged_content]
    assert observed.list_events("LEDGER_REPAIRED")[0]["actor"]["id"] == "tester"
    assert observed.run_cycle().cycle == 3


def test_cycle_killed_at_any_ledger_offset_does_not_break_next_cycle(observed):
    observed.run_cycle(1)
    content = observed.ledger.read_bytes()
    for offset in (
        end - missing_bytes for end in accumulate(map(len, content.splitlines(True))) for missing_bytes in (0, 50)
    ):
        observed.ledger.write_bytes(content[:offset])
        get_write_marker_path(observed.repo).touch()
        cycle_number = observed.run_cycle().cycle
        assert replay_observe(observed.repo).require_valid().state.cycles == cycle_number
        assert observed.ledger.read_bytes().startswith(content[: content.rfind(b"\n", 0, offset) + 1])


def test_partial_line_without_write_marker_is_damage(observed):
    observed.run_cycle()
    observed.ledger.write_bytes(observed.ledger.read_bytes()[:-20])
    with pytest.raises(Damaged, match=r"events\.jsonl:3: .*incomplete"):
        observed.run_cycle()


def test_concurrent_processes_leave_valid_chain(observed):
    observed.set_exit_status(1)
    processes = [observed.project.spawn_cli("observe", "run") for _ in range(4)]
    for process in processes:
        process.communicate(timeout=120)
    completed_count = sum(
        process.returncode == 3 for process in processes
    )  # a cycle that finds the probe locked exits with 1
    assert replay_observe(observed.repo).require_valid().state.cycles == completed_count >= 1
    assert len(observed.list_events("INTENT_DRAFTED")) == 1


def test_temporary_file_of_killed_draft_write_is_removed(observed):
    observed.run_cycle(1)
    path = observed.draft.path
    for suffix in ("0123456789ab", "swp"):
        path.with_name(f".{path.name}.{suffix}").touch()
    get_write_marker_path(observed.repo).touch()
    observed.run_cycle(1)
    assert sorted(file.suffix for file in path.parent.iterdir()) == [".md", ".swp"]

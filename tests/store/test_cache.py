import os
import shutil

import pytest

from buildbeat.store.cache import compute_stamp, get_cached
from buildbeat.store.layout import Repo
from buildbeat.store.locks import lock_run
from buildbeat.store.runs.history import list_runs
from tests.support.project import RUN, WORK, wait_until

WORK_DIRECTORY = f"delivery/work/{WORK}"


def edit_in_place(path, old, new):
    """Replace `old` with `new` in `path`, preserving its size and modification time."""
    original_stat, data = path.stat(), path.read_bytes()
    assert old in data and len(old) == len(new)

    def try_write():
        path.write_bytes(data.replace(old, new, 1))
        os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
        return path.stat().st_ctime_ns != original_stat.st_ctime_ns

    wait_until(try_write)


@pytest.mark.parametrize("shares_repo", [True, False], ids=["memory", "file"])
def test_only_changed_or_uncached_values_are_read_again(tmp_path, shares_repo):
    files = {name: tmp_path / name for name in "abc"}
    files["a"].write_text("one")
    files["b"].write_text("two")
    shared_repo = Repo(tmp_path)

    def query_cache():
        """Return the values, and the names of the files that were read."""
        read_names = []

        def read_file(name):
            read_names.append(name)
            return files[name].read_text() if files[name].exists() else ""

        repo = shared_repo if shares_repo else Repo(tmp_path)
        stamps = {name: compute_stamp([str(path)]) for name, path in files.items()}
        values = get_cached(repo, "test-1", str, stamps, read_file, lambda text: text != "bad")
        return list(values.values()), read_names

    assert query_cache() == (["one", "two", ""], ["a", "b", "c"])
    assert query_cache() == (["one", "two", ""], [])
    edit_in_place(files["a"], b"one", b"bad")
    files["c"].write_text("new")
    assert query_cache() == (["bad", "two", "new"], ["a", "c"])
    files["b"].unlink()
    assert query_cache() == (["bad", "", "new"], ["a", "b"])


def test_unserializable_value_is_still_returned(tmp_path):
    assert get_cached(Repo(tmp_path), "test-1", int, {"a": ()}, lambda _: 2**70) == {"a": 2**70}


def test_warm_index_detects_every_change_and_a_lost_index_gives_the_same_output(project):
    project.start_run()
    project.run_cli("approve")
    project.run_git("merge", "-q", f"run/{RUN}")
    index_directory = project.root / ".buildbeat/runtime/index"
    record_path = project.root / WORK_DIRECTORY / f"runs/{RUN}/run-record.json"
    commands = ("overview", "gc", "audit")

    def run_commands():
        return [project.run_cli(command) for command in commands]

    expected_outputs = []
    cache_paths = set(index_directory.glob("*"))
    for command in commands:
        expected_outputs.append(project.run_cli(command))
        assert set(index_directory.iterdir()) > cache_paths, f"{command} wrote no cache file"
        cache_paths = set(index_directory.iterdir())
    assert run_commands() == expected_outputs
    for path in cache_paths:
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert run_commands() == expected_outputs
    shutil.rmtree(index_directory)
    assert run_commands() == expected_outputs

    for path, old, new, command, expected_text in [
        (record_path, b'"passed"', b'"failed"', "audit", record_path.name),
        (project.get_run_directory() / "events.jsonl", b"tester", b"edited", "audit", "events.jsonl"),
        (project.get_run_directory() / "logs/verify-1.log", b"stdout", b"edited", "audit", "verify-1.log"),
        (project.root / WORK_DIRECTORY / "plan.md", b"Build", b"Scrap", "audit", "plan.md"),
        (project.root / WORK_DIRECTORY / "decisions.jsonl", b"{", b"[", "overview", "decisions.jsonl:1"),
        (record_path, b"{", b"[", "gc", record_path.name),
    ]:
        original_content = path.read_bytes()
        assert expected_text not in project.run_cli(command)
        edit_in_place(path, old, new)
        assert expected_text in project.run_cli(command, expected_status=int(command == "audit"))
        path.write_bytes(original_content)


def test_incomplete_line_is_damage_once_the_run_lock_is_released(project):
    project.start_run()
    repo = Repo(project.root)
    with lock_run(repo, RUN):
        with repo.get_ledger_path(RUN).open("ab") as ledger:
            ledger.write(b'{"v":1,')
        assert list_runs(repo)[0].status == "WAITING_HUMAN"
    assert list_runs(repo)[0].status == "DAMAGED"

"""States that only a crash or an environment fault leaves, constructed directly."""

import time

import pytest

from buildbeat.backlog.circuit_breakers import LoopEvent
from buildbeat.backlog.storage import add_card, read_backlog, read_loop_events, record_loop_event
from buildbeat.common.errors import BadInput
from buildbeat.store.layout import Repo
from buildbeat.store.ledger import chain
from tests.support.project import RUN, WORK


def test_printed_command_writes_missing_run_record(project):
    project.start_run()
    project.run_cli("approve")
    repo = Repo(project.root)
    repo.get_ledger_path(RUN).write_bytes(
        b"".join(repo.get_ledger_path(RUN).read_bytes().splitlines(keepends=True)[:-1])
    )
    repo.get_run_record_path(WORK, RUN).unlink()
    assert project.list_hints(output := project.run_cli("status")) == project.list_hints(project.run_cli("inbox"))
    assert "git merge" in project.run_hint(output, "resume")
    assert repo.get_run_record_path(WORK, RUN).exists() and not project.run_json("inbox")["items"]


def test_notes_keep_their_order_after_clock_is_set_back(tmp_path):
    repo = Repo(tmp_path)
    record_loop_event(repo, LoopEvent(chain.format_timestamp(time.time() + 3600), "pause", "tester"))
    record_loop_event(repo, LoopEvent(chain.get_current_timestamp(), "resume", "tester"))
    assert [note.action for note in read_loop_events(repo)] == ["pause", "resume"]


def test_overlong_backlog_row_is_refused(tmp_path):
    repo, path = Repo(tmp_path), tmp_path / "backlog.md"
    with pytest.raises(BadInput, match="over 10,000 characters"):
        add_card(repo, path, lambda _: "US-1", "x" * 10_000, None)
    assert not path.exists()
    path.write_text(f"| ID | Status |\n|---|---|\n| [US-1]({'x' * 100_000} | Todo |\n")
    with pytest.raises(BadInput, match=r"backlog\.md:3: "):
        read_backlog(repo, path)

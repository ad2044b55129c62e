"""The commits, reports and status cells that the loop writes for a card."""

import pytest

from bench.loop import BACKLOG
from tests.support.backlog import BUILD, get_skip_reasons, read_status_cells, run_loop, write_backlog
from tests.support.report import write_report

RUN = "RUN-US-1-01"


def test_commit_report_and_archive_use_the_card_title(project, tmp_path):
    write_backlog(project, "US-1 | Add a date filter")
    assert run_loop(project) == [RUN]
    assert project.run_git("log", "-1", "--format=%s", f"run/{RUN}") == "feat: add a date filter"
    assert "<h1>US-1: Add a date filter</h1>" in write_report(project, RUN).read_text()
    project.run_cli("report", "--output", str(tmp_path / "archive"))
    index = (tmp_path / "archive/index.html").read_text()
    plan_header = (project.root / "delivery/work/US-1/plan.md").read_text().splitlines()[0]
    assert plan_header.startswith("<!-- Written from")
    assert "Add a date filter" in index
    assert "Written from" not in index


def test_row_with_a_surplus_cell_is_reported_and_never_selected(project):
    backlog = write_backlog(project, "US-1 | Drop the table | Hold | ready after the audit")
    assert "backlog.md:3: this row has 4 cells" in project.run_cli("next")
    assert run_loop(project) == []
    project.run_cli("backlog", "add", "Another card")
    assert [card["id"] for card in project.run_json("backlog", "list")] == ["US-002"]
    assert "| Hold | ready after the audit |" in backlog.read_text()


def test_dependency_range_is_reported_and_its_card_is_not_built(project):
    rows = "| US-1 | a | | Done |\n| US-2 | b | | Hold |\n| US-3 | c | | Done |\n| US-4 | d | US-1 to US-3 | Todo |\n"
    write_backlog(project).write_text(f"| ID | Title | Depends on | Status |\n|-|-|-|-|\n{rows}")
    assert "'US-1 to US-3'" in get_skip_reasons(project)["US-4"]
    assert run_loop(project) == []


@pytest.mark.parametrize("suffix", ["", "; git commit -qam 'Mark it done'"], ids=["uncommitted", "committed"])
def test_worker_edit_of_its_own_status_cell_does_not_block_the_merge(project, suffix):
    backlog = write_backlog(
        project, "US-1 | a", builder=f"{BUILD}; sed -i.log s/Todo/Done/ {BACKLOG}; rm {BACKLOG}.log{suffix}"
    )
    project.commit_paths(BACKLOG)
    assert run_loop(project) == [RUN]
    assert read_status_cells(backlog) == ["🔨 In Progress"]
    assert project.list_candidate_files(RUN) == ["src/US-1"]
    assert project.run_json("status", "--run", RUN)["candidate"]["flags"] == []
    project.run_hint(project.run_cli("approve", "--run", RUN), "git merge")
    assert run_loop(project) == []
    assert read_status_cells(backlog) == ["✅ Done"]


def test_worker_edit_of_another_row_is_flagged(project):
    edit = f"sed -i.log s/Hold/Done/ {BACKLOG}; rm {BACKLOG}.log"
    write_backlog(project, "US-1 | a", "US-2 | b | Hold", builder=f"{BUILD}; {edit}")
    project.commit_paths(BACKLOG)
    assert run_loop(project) == [RUN]
    (flag,) = project.run_json("status", "--run", RUN)["candidate"]["flags"]
    assert BACKLOG in flag

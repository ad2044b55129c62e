"""A card whose merged candidate is reverted on the target."""

from tests.support.backlog import get_skip_kinds, read_status_cells, run_loop, write_backlog

RUN = "RUN-US-1-01"


def get_stage(project):
    return project.run_json("overview", "--work", "US-1")[0]["stage"]


def test_reverted_card_is_held_until_it_is_restored_or_released(project):
    backlog = write_backlog(project, "US-1 | a", "US-2 | b depends-on:US-1")
    assert run_loop(project) == [RUN]
    project.run_cli("approve", "--run", RUN)
    project.run_git("merge", "-q", "--squash", f"run/{RUN}")
    project.run_git("commit", "-q", "-m", "Squash")
    run_loop(project, "--cards", "US-1")
    assert read_status_cells(backlog)[0] == "✅ Done"

    project.run_git("revert", "--no-edit", "HEAD")
    assert [drift["kind"] for drift in project.run_json("audit", expected_status=1)["drift"]] == ["done-not-merged"]
    assert run_loop(project) == []
    assert get_stage(project) == "REVERTED"
    assert read_status_cells(backlog) == [
        f"🚫 Hold (reverted by {project.run_git('rev-parse', 'HEAD')[:12]})",
        "📋 Todo",
    ]
    assert get_skip_kinds(project)["US-2"] == "dependency"
    project.run_cli("gc", "--apply")
    assert project.run_git("show", f"run/{RUN}:src/US-1") == "built"

    project.run_hint(project.run_hint(project.run_cli("status", "--run", RUN), "overview"), "git revert")
    run_loop(project, "--cards", "US-1")
    assert read_status_cells(backlog)[0] == "✅ Done"
    assert get_stage(project) == "MERGED"

    project.run_git("revert", "--no-edit", "HEAD")
    backlog.write_text(backlog.read_text().replace("✅ Done", "Todo"))
    assert run_loop(project) == []
    project.run_cli("backlog", "release", "US-1")
    assert run_loop(project) == ["RUN-US-1-02"]

"""The loop's card selection, generated plans and output."""

import json

import pytest

from bench.loop import BACKLOG
from tests.support.backlog import BUILD, get_skip_kinds, get_skip_reasons, read_status_cells, run_loop, write_backlog


def test_cards_are_selected_by_kind_then_file_order_and_next_reports_skip_reasons(project):
    rows = ["REFACTOR-1 | r", "US-2 | b", "IDEA-1 | i", "US-1 | depends-on:US-7", "FIX-1 | f", "US-3 | depends-on:US-2"]
    rows += ["US-4 | h | Hold", "US-5 | c | Cut", "US-6 | manual-only:true", "US-7 | d | Done", "US-8 | x | Doing"]
    backlog = write_backlog(project, *rows, "US-9 | depends-on:US-99")
    original_content = backlog.read_bytes()
    assert get_skip_kinds(project) == {
        **dict.fromkeys(("REFACTOR-1", "US-1", "US-2"), "queued"),
        **{"IDEA-1": "kind", "US-3": "dependency", "US-4": "hold", "US-5": "cut"},
        **{"US-6": "manual", "US-7": "done", "US-8": "taken", "US-9": "problem"},
    }
    reasons = get_skip_reasons(project)
    assert "US-2" in reasons["US-3"]
    assert "line 14" in reasons["US-9"]
    assert "FIX-1" in reasons["US-2"]
    assert [card["id"] for card in project.run_json("next")["picks"]] == ["FIX-1"]
    assert "FIX-1 f" in project.run_cli("next")
    assert backlog.read_bytes() == original_content
    assert run_loop(project) == ["RUN-FIX-1-01", "RUN-US-2-01", "RUN-US-1-01", "RUN-REFACTOR-1-01"]


def test_card_has_one_open_run_and_is_done_only_after_its_merge(project):
    backlog = write_backlog(project, "US-1 | a", "US-2 | b depends-on:US-1", builder=BUILD + "; ls src > src/seen")
    assert (run_loop(project), run_loop(project)) == (["RUN-US-1-01"], [])
    project.run_cli("approve", "--run", "RUN-US-1-01")
    backlog.write_text(backlog.read_text().replace("🔨 In Progress", "✅ Done"))
    assert "marked Done, but is not merged" in project.run_cli("loop", "go")
    assert read_status_cells(backlog) == ["🔨 In Progress", "📋 Todo"]
    project.run_git("merge", "-q", "--squash", "run/RUN-US-1-01")
    project.run_git("commit", "-q", "-m", "Squash")
    assert run_loop(project) == ["RUN-US-2-01"]
    assert read_status_cells(backlog) == ["✅ Done", "🔨 In Progress"]
    assert "US-1" in project.run_git("show", "run/RUN-US-2-01:src/seen")
    assert project.run_json("backlog", "list")[1] == {
        "id": "US-2",
        "title": "b",
        "epic": None,
        "status": "in-progress",
        "dependsOn": ["US-1"],
    }


def test_dependent_card_starts_only_from_a_base_that_contains_its_dependency(project):
    write_backlog(project, "US-1 | a", "US-2 | depends-on:US-1")
    run_loop(project)
    project.run_git("remote", "add", "origin", ".")
    project.run_git("update-ref", "refs/remotes/origin/main", "run/RUN-US-1-01")
    project.run_git("branch", "-q", "--set-upstream-to", "origin/main")
    project.run_git("switch", "-q", "-c", "topic")
    project.run_git("commit", "-q", "--allow-empty", "-m", "Topic")
    assert "does not contain US-1" in get_skip_reasons(project)["US-2"]
    assert run_loop(project) == []
    project.run_git("switch", "-q", "main")
    assert run_loop(project) == ["RUN-US-2-01"]
    (created,) = project.list_events("RUN_CREATED", "RUN-US-2-01")
    assert (created["base"], created["frozen"]["target"]) == (project.run_git("rev-parse", "origin/main"), "main")


def test_row_and_linked_spec_become_the_accepted_plan(project):
    project.write_file(".roll/specs.md", "## US-1\nUse ISO dates.\n## US-2\nSomething else.\n")
    builder = "cp delivery/work/US-1/plan.md src/app.txt"
    settings = {"path": ".roll/backlog.md", "backlog": ".roll/backlog.md"}
    backlog = write_backlog(project, "[US-1](.roll/specs.md#us-1) | Filter", builder=builder, **settings)
    assert run_loop(project, "--by", "operator") == ["RUN-US-1-01"]
    plan = project.run_git("show", "run/RUN-US-1-01:src/app.txt")
    assert "US-1: Filter" in plan
    assert "ISO" in plan
    assert "else" not in plan
    assert json.loads((project.root / "delivery/work/US-1/decisions.jsonl").read_text())["by"] == "operator"
    assert project.list_events("RUN_CREATED", "RUN-US-1-01")[0]["frozen"]["dispatch"]["timeoutMs"] == 45 * 60_000
    assert read_status_cells(backlog) == ["🔨 In Progress"]
    project.run_cli("approve")


def test_changed_row_regenerates_the_plan_unless_a_user_edited_it(project):
    backlog = write_backlog(project, "US-1 | first")
    plan_path = project.root / "delivery/work/US-1/plan.md"
    run_loop(project)
    project.run_cli("stop")
    backlog.write_text(backlog.read_text().replace("first", "second"))
    run_loop(project)
    project.run_cli("stop")
    assert "second" in plan_path.read_text()
    edited_plan = plan_path.read_text() + "A manual edit.\n"
    plan_path.write_text(edited_plan)
    assert run_loop(project) == ["RUN-US-1-03"]
    assert plan_path.read_text() == edited_plan


def test_controlled_preset_requires_manual_acceptance(project):
    backlog = write_backlog(project, "US-1 | a", "US-2 | b", riskPreset="controlled")
    project.run_cli(*project.run_json("next")["others"][0]["next"][0]["argv"][1:])
    assert run_loop(project) == ["RUN-US-1-01"]
    project.run_cli("accept", "--work", "US-2", "--artifact", "intent,plan")
    backlog.write_text(backlog.read_text().replace("| b |", "| other |"))
    assert run_loop(project) == []
    assert "other" in (project.root / "delivery/work/US-2/plan.md").read_text()


def test_epic_time_limit_and_max_waiting_restrict_the_loop(project):
    write_backlog(project, loop={"maxWaiting": 2})
    for title, epic in [("a | b", "Search"), ("c", "Billing"), ("d", "search"), ("e", "Search")]:
        project.run_cli("backlog", "add", title, "--epic", epic)
    assert [card["id"] for card in project.run_json("backlog", "list", "--epic", "sea")] == [
        "US-001",
        "US-003",
        "US-004",
    ]
    assert run_loop(project, "--for", "0s") == []
    assert run_loop(project, "--epic", "Search", "--jobs", "3", "--for", "1h") != []
    assert len(project.run_json("loop", "status")["waiting"]) == 2
    assert "maxWaiting" in get_skip_reasons(project)["US-004"]


def test_add_hold_and_release_edit_one_row(project):
    assert project.run_json("loop", "status")["state"] == "ACTIVE"
    assert "backlog add" in project.run_cli("backlog", "list", expected_status=1)
    project.run_cli("backlog", "add", "a | b")
    project.run_cli("backlog", "add", "crash", "--kind", "fix", "--depends-on", "us-001")
    original_text = (project.root / BACKLOG).read_text()
    project.run_cli("backlog", "hold", "fix-001", "--reason", "not now")
    assert [tuple(card.values()) for card in project.run_json("backlog", "list")] == [
        ("US-001", "a | b", None, "todo", []),
        ("FIX-001", "crash", None, "hold", ["US-001"]),
    ]
    project.run_cli("backlog", "release", "FIX-001")
    refused_commands = ["release US-001", "hold US-002", "add x --id us-001", "add x --depends-on US-7"]
    for arguments, expected_status in [*((arguments, 1) for arguments in refused_commands), ("add x --id ../x", 2)]:
        project.run_cli("backlog", *arguments.split(), expected_status=expected_status)
    assert (project.root / BACKLOG).read_text() == original_text


@pytest.mark.parametrize(
    ("arguments", "expected_status"), [("--for 5", 2), ("--jobs 0", 2), ("--cards ,", 2), ("--cards US-7", 1)]
)
def test_invalid_option_starts_no_run(project, arguments, expected_status):
    write_backlog(project, "US-1 | a")
    project.run_cli("loop", "go", *arguments.split(), expected_status=expected_status)
    assert not (project.root / "delivery/work/US-1").exists()


def test_hints_keep_the_config_that_names_the_backlog(project):
    write_backlog(project, "US-1 | a | Hold", path="other/cards.md")
    project.write_file("other/night shift.yaml", "backlog: other/cards.md\n")
    config = ("--config", "other/night shift.yaml")
    project.run_hint(project.run_cli("loop", "go", *config), "backlog release")
    assert project.run_json("backlog", "list", *config)[0]["status"] == "todo"
    project.run_cli("loop", "pause")
    resume_output = project.run_hint(project.run_cli("loop", "go", *config, expected_status=3), "loop resume")
    assert "RUN-US-1-01 is ready for your merge decision" in project.run_hint(resume_output, "loop go")


def test_restart_hint_has_one_config_option(project):
    write_backlog(project, "US-1 | a | Todo")
    project.write_file("night.yaml", "requires: [{probe: test -f ready}]\n")
    output = project.run_cli("loop", "go", "--config", "night.yaml", expected_status=3)
    assert [hint.count("--config") for hint in project.list_hints(output) if "loop go" in hint] == [1]


def test_piped_output_reports_the_last_step_before_the_stop(project):
    write_backlog(project, "US-1 | a | Todo")
    project.write_config({"builder": "sleep 0.5; echo built > src/app.txt"})
    output = project.run_cli("loop", "go")
    assert output.index("started: a") < output.index("review #1 passed") < output.index("RUN-US-1-01 is ready")

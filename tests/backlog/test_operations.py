"""Card commands other than `loop go`, and the acceptance of a card's plan."""

import pytest

from tests.support.backlog import BUILD, get_skip_reasons, run_loop, write_backlog

pytestmark = pytest.mark.slow

PLAN = "delivery/work/US-1/plan.md"


def test_start_generates_the_plan_from_the_row_and_applies_its_tags(project):
    backlog = write_backlog(
        project, "US-1 | Filter profile:quick", builder=f"cp {PLAN} src/app.txt", workflow="verified"
    )
    assert project.run_json("agents", "route", "--work", "US-1")["profile"] == "quick"
    assert not (project.root / PLAN).exists()
    project.run_cli("start", "--work", "US-1")
    assert project.list_steps("RUN-US-1-01") == ["build", "verify"]
    backlog.write_text(backlog.read_text().replace("Filter", "Sort"))
    project.run_cli("start", "--work", "US-1")
    assert "US-1: Sort" in project.run_git("show", "run/RUN-US-1-02:src/app.txt")


@pytest.mark.parametrize(("preset", "has_edited_plan"), [("controlled", False), ("standard", True)])
def test_start_requires_acceptance_under_controlled_or_for_an_edited_plan(project, preset, has_edited_plan):
    write_backlog(project, "US-1 | a", riskPreset=preset)
    if has_edited_plan:
        project.write_file(PLAN, "Mine.\n")
    project.run_hint(project.run_cli("start", "--work", "US-1", expected_status=3), "accept")
    assert project.list_steps("RUN-US-1-01") == []


def test_loop_does_not_accept_a_plan_from_a_planner(project):
    write_backlog(project, "US-1 | Filter", workers={"planner": f"echo a draft > {PLAN}"})
    project.run_cli("start", "--work", "US-1", "--plan", expected_status=3)
    assert "Filter" in (project.root / PLAN).with_name("intent.md").read_text()
    project.run_cli("reject")
    assert run_loop(project) == []
    project.run_hint(project.run_cli("next"), "accept")
    assert run_loop(project) == ["RUN-US-1-02"]


def test_accept_hint_of_next_accepts_the_current_row(project):
    backlog = write_backlog(project, "US-1 | first", riskPreset="controlled")
    project.write_file("delivery/work/US-1/run-config.yaml", "allowedPaths: [src]\n")
    project.run_hint(project.run_cli("next"), "accept")
    backlog.write_text(backlog.read_text().replace("first", "second"))
    project.run_hint(project.run_cli("next"), "accept")
    assert get_skip_reasons(project) == {}
    assert "second" in (project.root / PLAN).read_text()


def test_generated_intent_is_updated_when_the_row_changes(project):
    backlog = write_backlog(project, "US-1 | first")
    project.run_cli("accept", "--work", "US-1")
    backlog.write_text(backlog.read_text().replace("first", "second"))
    run_loop(project)
    assert "second" in (project.root / PLAN).with_name("intent.md").read_text()


def test_unreadable_spec_blocks_only_its_card(project):
    write_backlog(project, f"[US-1]({'x' * 300}.md) | a", "US-2 | b")
    assert run_loop(project) == ["RUN-US-2-01"]


def test_printed_card_commands_succeed(project):
    write_backlog(project, "US-1 | a", "US-2 | b | Hold", builder=BUILD)
    project.run_cli("backlog", "add", "c", "--epic", "Search and sort")
    assert "US-003" in project.run_hint(project.run_cli("next", "--epic", "billing", expected_status=1), "--epic")
    project.run_hint(project.run_cli("backlog", "hold", "US-9", expected_status=1), "list")
    project.run_hint(project.run_cli("loop", "go", "--cards", "US-1"), "inbox")
    next_output = project.run_cli("next")
    project.run_hint(next_output, "status")
    project.run_hint(next_output, "release")
    resume_output = project.run_hint(project.run_cli("loop", "pause"), "resume")
    project.run_hint(resume_output, "go")
    assert project.run_json("loop", "status")["waiting"] == ["RUN-US-1-01", "RUN-US-2-01", "RUN-US-003-01"]


def test_printed_command_creates_a_missing_backlog(project):
    project.run_hint(project.run_cli("loop", "status"), "backlog", "add")
    assert project.run_json("backlog", "list")[0]["id"] == "US-001"


def test_card_with_an_unknown_profile_is_neither_added_nor_selected(project):
    assert "quik" in project.run_cli("backlog", "add", "paint `profile:quik`", expected_status=2)
    project.run_cli("backlog", "add", "paint `profile:quick`")
    backlog = project.root / "delivery/backlog.md"
    backlog.write_text(backlog.read_text().replace("quick", "quik"))
    selection = project.run_json("next")
    (skipped,) = selection["others"]
    assert (selection["picks"], skipped["id"], skipped["kind"]) == ([], "US-001", "refused")
    assert "quik" in skipped["reason"]
    assert project.run_cli("next").count("US-001") == 1

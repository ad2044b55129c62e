import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from buildbeat.common.slug import create_slug
from buildbeat.services.context import create_context
from buildbeat.services.start import prepare_run_config
from buildbeat.store.layout import validate_id
from tests.support.project import WORK

GOAL = "Add a date filter"
GOAL_WORK = "WORK-add-date-filter"
GOAL_RUN = "RUN-add-date-filter-01"
PLAN = f"delivery/work/{GOAL_WORK}/plan.md"
DRAFT_OR_BUILD = f"if [ -f {PLAN} ]; then cp {PLAN} src/app.txt; else echo drafted > {PLAN}; fi"


def list_created_works(project):
    return sorted(path.name for path in (project.root / "delivery/work").iterdir() if path.name != WORK)


def create_work(project, goal):
    return prepare_run_config(create_context(project.root), goal).work


def test_goal_is_the_accepted_plan_under_the_controlled_preset(project):
    project.write_config({"builder": f"cp {PLAN} src/app.txt"}, riskPreset="controlled")
    project.run_cli("start", GOAL, "--by", "someone")
    request = project.get_request(GOAL_RUN)
    assert request["kind"] == "final-decision"
    assert project.run_git("show", f"{request['subject']['candidate']}:src/app.txt") == GOAL
    rows = map(json.loads, (project.root / PLAN).with_name("decisions.jsonl").read_text().splitlines())
    assert [(row["transition"], row["by"]) for row in rows] == [
        ("accept-intent", "someone"),
        ("accept-plan", "someone"),
    ]


@pytest.mark.parametrize(
    ("goal", "expected"),
    [
        ("add a date filter to the CSV export, then some more", "add-date-filter-csv-export-then"),
        ("给导出加日期过滤", "给导出加日期过滤"),
        ("Ändere die Größe", "ändere-die-größe"),
        ("हिन्दी", "हनद"),
        ("--force ../../x.lock", "force-x-lock"),
        ("don't crash", "dont-crash"),
        ("🎉 !", "goal"),
        ("長" * 500, "長" * 32),
    ],
)
def test_goal_slug_is_a_short_valid_id(goal, expected):
    assert validate_id(create_slug(goal), "Work") == expected


def test_repeated_goal_creates_a_new_work_only_after_a_run(project):
    project.write_config(requires=[{"command": "no-such-program"}])
    project.run_cli("start", GOAL, expected_status=1)
    project.write_config()
    project.run_cli("start", GOAL)
    assert list_created_works(project) == [GOAL_WORK]
    assert create_work(project, GOAL) == f"{GOAL_WORK}-2"


def test_concurrent_goals_with_the_same_slug_get_separate_works(project):
    goals = [f"{GOAL}{'!' * count}" for count in range(4)]
    with ThreadPoolExecutor(4) as pool:
        work_ids = list(pool.map(lambda goal: create_work(project, goal), goals))
    assert [(project.root / "delivery/work" / work / "plan.md").read_text().strip() for work in work_ids] == goals


@pytest.mark.parametrize(
    ("args", "status", "expected_text"),
    [
        ([" \n"], 2, "the goal is empty"),
        ([WORK], 2, f"buildbeat start --work {WORK}"),
        (["--work", "work1"], 1, f"buildbeat start --work {WORK}"),
        ([GOAL, "--work", WORK], 1, "already has a different plan.md"),
        (["--plan", "--work", WORK], 1, "a draft would replace"),
        ([GOAL, "--work", "../out"], 2, "../out"),
        ([GOAL, "--config", "missing.yaml"], 2, "missing.yaml"),
    ],
)
def test_refused_start_creates_no_work_and_keeps_the_plan(project, args, status, expected_text):
    assert expected_text in project.run_cli("start", *args, expected_status=status)
    assert list_created_works(project) == []
    assert (project.root / f"delivery/work/{WORK}/plan.md").read_text() == "# Build the app\n"


def test_goal_from_file_uses_the_named_work_and_its_config(project):
    project.write_file("delivery/work/mine/run-config.yaml", "workers:\n  builder: echo own > src/app.txt\n")
    project.run_cli(
        "start", "--from-file", str(project.write_file("../goal.md", "# Goal\n\nAll of it.\n")), "--work", "mine"
    )
    assert (project.root / "delivery/work/mine/plan.md").read_text() == "# Goal\n\nAll of it.\n"
    assert (project.get_worktree("RUN-mine-01") / "src/app.txt").read_text() == "own\n"


@pytest.mark.parametrize("preset", ["fast", "controlled"])
def test_draft_plan_is_not_built_until_accepted(project, preset):
    project.write_config({"builder": DRAFT_OR_BUILD}, riskPreset=preset)
    output = project.run_cli("start", GOAL, "--plan", expected_status=3)
    assert f"accept --work {GOAL_WORK} --artifact plan" in output
    assert PLAN in output
    assert project.get_request(GOAL_RUN)["transition"] == "resume-build"
    heading = [line for line in output.splitlines() if line.startswith(GOAL_RUN)][-1]
    assert len(heading) <= 80
    assert (project.root / PLAN).read_text() == "drafted\n"
    assert "plan.md is not accepted" in project.run_cli("approve", "--resume", expected_status=1)
    assert project.list_steps(GOAL_RUN) == ["plan"]
    assert not project.list_events("DECISION_RECORDED", GOAL_RUN)
    project.write_file(PLAN, "drafted and edited\n")
    project.run_hint(project.run_cli("accept"), "approve")
    assert (project.get_worktree(GOAL_RUN) / "src/app.txt").read_text() == "drafted and edited\n"


def test_builder_drafts_the_plan_after_a_resume(project):
    project.write_config({"builder": "exit 75"})
    project.run_cli("start", GOAL, "--plan", expected_status=3)
    project.write_config({"builder": DRAFT_OR_BUILD})
    project.run_cli("approve", "--resume", expected_status=3)
    assert (project.root / PLAN).read_text() == "drafted\n"


def test_configured_planner_drafts_the_plan(project):
    project.write_config({"planner": f"echo by the planner > {PLAN}"})
    project.run_cli("start", GOAL, "--plan", expected_status=3)
    assert (project.root / PLAN).read_text() == "by the planner\n"

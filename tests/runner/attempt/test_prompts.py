"""The content of agent prompts, including the user's revisions, and the usage budgets of agents."""

import re
from pathlib import Path

import pytest

from buildbeat.common.resources import get_resource_path
from tests.support.fake_agent import CLAUDE, install_claude, read_given_prompt
from tests.support.project import RUN, WORK, make_reviewer, select_by_attempt

AGENTS = {"builder": CLAUDE, "fixer": CLAUDE, "reviewer": CLAUDE}


@pytest.fixture(autouse=True)
def fake_claude(project, monkeypatch):
    install_claude(project, monkeypatch)


def test_prompt_of_each_role_contains_its_inputs(project):
    project.write_file(f"delivery/work/{WORK}/env-facts.md", "The database is on port 6543.\n")
    verifier = "[ $(wc -l < src/app.txt) -gt 1 ] || { echo one line is too few | tr a-z A-Z; exit 1; }"
    project.write_config({**AGENTS, "verifier": verifier}, allowedPaths=["src"], protectedPaths=["src/fixed"])
    project.start_run()
    build_prompt, fix_prompt, review_prompt = (read_given_prompt(project, step) for step in ("build", "fix", "review"))
    for expected_text in ("# Build the app", "port 6543", "may change: src", "may not change: src/fixed", verifier):
        assert expected_text in build_prompt and expected_text in fix_prompt and expected_text in review_prompt
    assert "the user's decision" in build_prompt
    assert "ONE LINE IS TOO FEW" in fix_prompt and "\n+more\n" in fix_prompt
    assert "\n+more\n+more\n" in review_prompt and "`findings`" in review_prompt


def test_fixer_prompt_contains_the_findings_and_the_goal_once(project):
    finding = {"severity": "P1", "summary": "It is too quiet", "file": "src/app.txt", "line": 1}
    project.write_config({**AGENTS, "reviewer": select_by_attempt(make_reviewer(finding), make_reviewer())})
    project.run_cli("start", "be louder")
    fix_prompt = read_given_prompt(project, "fix")
    assert "It is too quiet (src/app.txt:1)" in fix_prompt and fix_prompt.count("be louder") == 1


def test_truncated_section_names_a_file_with_the_full_text(project):
    project.write_plan("長い計画 " * 20_000 + "the last step\n")
    project.write_config({**AGENTS, "builder": "seq 60000 > src/app.txt"})
    project.start_run()
    review_prompt = read_given_prompt(project, "review")
    assert len(review_prompt.encode()) < 100_000 and "## Your verdict" in review_prompt
    plan, diff = (Path(name).read_text() for name in re.findall(r"The full text is in (.*)\]", review_prompt))
    assert plan.endswith("the last step") and "+60000\n" in diff


def test_a_project_replaces_the_prompt_of_one_role(project):
    project.write_file("prompts/builder.md", "Build {vars.part} our way.\n")
    project.write_config(AGENTS, envelope={"prompts": "../prompts", "vars": {"part": "the shop"}})
    project.start_run()
    build_prompt = read_given_prompt(project, "build")
    assert build_prompt.startswith("Build the shop our way.\n") and "# Build the app" in build_prompt
    built_in_prompt = get_resource_path("templates", "prompts", "builder.md").read_text()
    assert max(built_in_prompt.splitlines(), key=len) not in build_prompt
    assert read_given_prompt(project, "review").startswith("# Review")


def test_revision_reaches_the_fixer_and_is_verified_again(project):
    project.write_config(AGENTS)
    project.start_run()
    first_candidate = project.get_request()["subject"]["candidate"]
    project.run_cli("revise", " ", expected_status=2)
    project.run_cli("revise", "Call it `--since`, not $FROM")
    assert project.list_steps() == ["build", "verify", "review", "fix", "verify", "review"]
    assert all("Call it `--since`, not $FROM" in read_given_prompt(project, step) for step in ("fix", "review"))
    project.run_cli("approve", "--candidate", first_candidate, expected_status=1)
    project.run_cli("approve", "--candidate", project.run_git("rev-parse", f"run/{RUN}"))


@pytest.mark.parametrize(("budget", "expected_text"), [({"tokens": 1000}, "1000 tokens"), ({"dollars": 0.2}, "$0.2")])
def test_run_budget_stops_before_the_next_agent_until_approved(project, budget, expected_text):
    project.write_config(AGENTS, budgets=budget)
    assert f"budget of {expected_text}" in project.start_run(expected_status=3)
    assert (project.get_request()["kind"], project.list_steps()) == ("budget", ["build", "verify"])
    project.run_cli("approve", "--resume")
    assert project.get_request()["kind"] == "final-decision"


@pytest.mark.parametrize("budget", [{"tokensPerWork": 1500}, {"dollarsPerWork": 0.4}])
def test_work_budget_counts_earlier_runs(project, budget):
    project.write_config(AGENTS, budgets=budget)
    project.start_run()
    project.start_run(expected_status=3)
    assert project.list_events("HUMAN_REQUESTED", "RUN-1-02")[-1]["kind"] == "budget"
    assert project.list_steps("RUN-1-02") == []

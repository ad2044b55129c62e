import json

import pytest

from buildbeat.config.presets import find_preset_path
from tests.support.project import RUN, WORK, make_reviewer, select_by_attempt

pytestmark = pytest.mark.slow

#: Each file in tests/ contains a word that src/app.txt must contain.
VERIFIER = 'for t in tests/*; do [ ! -f "$t" ] || grep -q "$(cat "$t")" src/app.txt || exit 1; done'
FIXER = "cat tests/* >> src/app.txt"


def write_test(word):
    return f"mkdir -p tests && echo {word} > tests/{word}"


def create_tester(*attacks, initial_tests=None):
    return (
        f"if [ {{step}} = tests ]; then {initial_tests or write_test('built')}; else {select_by_attempt(*attacks)}; fi"
    )


def start_adversarial_run(project, tester, expected_status=0, *, workers=None, **settings):
    project.write_config({"tester": tester, "verifier": VERIFIER, "fixer": FIXER, **(workers or {})}, **settings)
    args = () if "workflow" in settings else ("--profile", "adversarial")
    return project.start_run(*args, expected_status=expected_status)


def get_dispatch(project, run=RUN):
    return project.list_events("RUN_CREATED", run)[0]["frozen"]["dispatch"]


def list_round_end_causes(project):
    return [
        transition["cause"]
        for transition in project.list_events("TRANSITION")
        if transition["cause"].startswith("rounds:")
    ]


def test_quick_profile_skips_review_and_records_its_reason(project):
    project.start_run("--profile", "quick")
    assert project.list_steps() == ["build", "verify"]
    assert get_dispatch(project) == {"profile": "quick", "why": "requested with --profile"}
    project.run_cli("approve")


def test_profile_keeps_the_base_of_the_current_checkout(project, tmp_path):
    side_checkout = tmp_path / "side"
    project.run_git("worktree", "add", "-qb", "topic", str(side_checkout))
    project.run_git("commit", "-qm", "Topic", "--allow-empty", cwd=side_checkout)
    project.start_run("--profile", "quick", cwd=side_checkout)
    assert project.list_events("RUN_CREATED")[0]["base"] == project.run_git("rev-parse", "topic")


def test_verified_profile_is_the_default_workflow(project):
    project.write_config(workflow="verified")
    project.start_run()
    assert project.list_steps() == ["build", "verify", "review"]
    assert get_dispatch(project) == {"profile": "verified", "why": "the config's workflow"}


def test_builder_writes_the_spec_without_a_planner_after_a_resume(project):
    spec = f"delivery/work/{WORK}/spec.md"
    builder = f'if [ {{step}} = spec ]; then echo blue > {spec}; else grep blue "$BUILDBEAT_PROMPT" > src/app.txt; fi'
    project.write_config({"builder": builder}, stopAt=["spec"])
    project.start_run("--profile", "designed", expected_status=3)
    project.run_cli("approve", "--resume")
    assert project.list_steps() == ["spec", "build", "verify", "review"]
    assert project.run_git("diff", "--name-only", f"main..run/{RUN}") == "src/app.txt"
    assert (project.root / spec).read_text() == "blue\n"
    project.run_cli("approve")


def test_existing_spec_is_not_overwritten(project):
    spec = project.write_file(f"delivery/work/{WORK}/spec.md", "mine\n")
    project.start_run("--profile", "designed")
    assert (project.list_steps()[0], spec.read_text()) == ("build", "mine\n")
    assert "spec.md already" in get_dispatch(project)["why"]


def test_generated_plan_requires_acceptance_under_any_profile(project):
    project.write_config({"planner": "echo draft > delivery/work/WORK-paint/plan.md"})
    project.run_cli("start", "paint", "--plan", "--profile", "quick", expected_status=3)
    assert project.list_steps("RUN-paint-01") == ["plan"]
    project.run_cli("accept", "--work", "WORK-paint")
    project.run_cli("approve", "--resume")
    assert project.list_steps("RUN-paint-01") == ["plan", "build", "verify"]


def test_attacks_end_after_two_consecutive_rounds_without_a_failure(project):
    start_adversarial_run(project, create_tester("true", write_test("hole"), write_test("buil"), "true"), entry="build")
    attacks = ["attack", "attack", "verify", "fix", "verify", "attack", "verify", "attack"]
    assert project.list_steps() == ["tests", "red", "build", "verify", *attacks, "review"]
    project.run_cli("approve")


def test_tester_that_finds_no_defect_gets_two_rounds(project):
    start_adversarial_run(project, create_tester("true"))
    assert (project.list_steps().count("attack"), list_round_end_causes(project)) == (2, ["rounds:dry"])


def test_attacks_end_after_four_rounds_and_the_last_defect_is_fixed(project):
    start_adversarial_run(project, create_tester(*map(write_test, ("one", "two", "three", "four", "five"))))
    assert (project.list_steps().count("fix"), list_round_end_causes(project)) == (4, ["rounds:most"])
    assert project.run_git("show", f"run/{RUN}:src/app.txt").count("four") == 1


def test_attacks_end_at_their_time_limit(project):
    text = find_preset_path("workflows", "adversarial").read_text()
    project.write_file(".buildbeat/brief.yaml", text.replace("2700000", "1"))
    start_adversarial_run(project, create_tester(write_test("one"), write_test("two")), workflow="brief.yaml")
    assert (project.list_steps().count("attack"), list_round_end_causes(project)) == (1, ["rounds:time"])


def test_attack_rounds_do_not_restart_after_a_review(project):
    reviewer = select_by_attempt(make_reviewer("P1 wrong"), make_reviewer())
    start_adversarial_run(project, create_tester("true"), workers={"reviewer": reviewer})
    assert project.list_steps()[-4:] == ["review", "fix", "verify", "review"]


def test_tests_that_pass_on_the_base_are_returned_to_the_tester(project):
    initial_tests = select_by_attempt("mkdir tests && mkdir tests/data && touch tests/data/x", write_test("built"))
    start_adversarial_run(project, create_tester("true", initial_tests=initial_tests))
    assert project.list_steps()[:5] == ["tests", "red", "tests", "red", "build"]


@pytest.mark.parametrize(
    ("tester", "workers", "step"),
    [
        (create_tester("true", initial_tests=f"{write_test('built')}; echo built > src/app.txt"), {}, "tests"),
        (create_tester("true"), {"builder": "rm tests/built; echo x > src/app.txt"}, "build"),
        (create_tester("echo x >> src/app.txt"), {}, "attack"),
        (create_tester(write_test("hole")), {"fixer": "echo built > tests/hole"}, "fix"),
    ],
    ids=["tester", "builder", "attacker", "fixer"],
)
def test_each_role_is_limited_to_its_own_paths(project, tester, workers, step):
    start_adversarial_run(project, tester, 3, workers=workers)
    assert (project.get_request()["kind"], project.list_steps()[-1]) == ("scope-violation", step)


def test_unfixed_defect_stops_the_run(project):
    start_adversarial_run(project, create_tester(write_test("hole")), 3, workers={"fixer": "true"})
    assert project.get_request()["kind"] == "repeated-failure"


def test_infrastructure_error_does_not_consume_an_attack_round(project):
    start_adversarial_run(project, create_tester("exit 75", "true"), 3)
    project.run_cli("approve", "--resume")
    assert (project.list_steps().count("attack"), list_round_end_causes(project)) == (3, ["rounds:dry"])


@pytest.mark.parametrize("tester", [None, "echo built > src/app.txt"], ids=["none", "same-as-builder"])
def test_adversarial_falls_back_to_verified_without_a_second_agent(project, tester):
    output = start_adversarial_run(project, tester)
    assert project.list_steps() == ["build", "verify", "review"]
    assert get_dispatch(project)["profile"] == "verified"
    assert "needs a second agent" in get_dispatch(project)["why"]
    assert "needs a second agent" in output
    assert ("have the same command" in output) == bool(tester)


def test_pool_assigns_different_agents_as_tester_and_builder(project):
    pool = {"agents": {"a": "echo built > src/app.txt", "b": create_tester("true")}, "roles": {"builder": {}}}
    project.write_file(".buildbeat/agents.yaml", json.dumps(pool))
    start_adversarial_run(project, None)
    assert {role: assignment["agent"] for role, assignment in get_dispatch(project)["cast"].items()} == {
        "builder": "a",
        "tester": "b",
    }


def test_profile_precedence_is_tag_then_rule_then_config(project):
    project.write_config(workflow="designed")
    rules = [{"work": "fix-*", "profile": "quick"}, {"tag": "risky", "profile": "verified"}]
    project.write_file(".buildbeat/agents.yaml", json.dumps({"profiles": rules}))

    def get_route(work, *tags):
        route = project.run_json("agents", "route", "--work", work, *(f"--tag={tag}" for tag in tags))
        return route["profile"], route["why"]

    assert get_route("FIX-1", "profile:Verified") == ("verified", "the tag profile:verified")
    assert get_route("FIX-1", "risky") == ("quick", "the rule for work fix-*")
    assert get_route("US-1", "risky") == ("verified", "the rule for tag risky")
    assert get_route("US-1") == ("designed", "the config's workflow")
    assert "quick" in project.run_cli("agents", "route", "--tag", "profile:quik", expected_status=2)


def test_builder_change_to_the_test_configuration_is_flagged(project):
    workers = {"builder": "touch pytest.ini", "verifier": f"[ ! -f pytest.ini ] || exit 0; {VERIFIER}"}
    start_adversarial_run(project, create_tester("true"), workers=workers)
    assert "the candidate changed pytest.ini" in project.get_reasons()

import pytest

from buildbeat.kernel.run import gates
from tests.support.simulation import Simulation, build_policy, build_rules, build_workflow

TRUE = {"attempts.lt": {"step": "fix", "max": 1}}
FALSE = {"attempts.lt": {"step": "build", "max": 1}}
UNKNOWN = {"artifact.accepted": {"artifact": "spec"}}


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"all": [TRUE, TRUE]}, True),
        ({"all": [TRUE, UNKNOWN]}, None),
        ({"all": [UNKNOWN, FALSE]}, False),
        ({"any": [UNKNOWN, TRUE]}, True),
        ({"any": [FALSE, UNKNOWN]}, None),
        ({"any": [FALSE, FALSE]}, False),
        ({"not": FALSE}, True),
        ({"not": UNKNOWN}, None),
        ({"evidence.exists": {"kind": "command", "minGrade": "L2"}}, True),
        ({"evidence.exists": {"kind": "command", "minGrade": "L3"}}, False),
        ({"evidence.exists": {"kind": "screenshot"}}, False),
        ({"artifact.accepted": {"artifact": "plan"}}, True),
        ({"artifact.accepted": {"artifact": "intent"}}, False),
        ({"budget.remaining": {"kind": "time"}}, False),
        ({"budget.remaining": {"kind": "cost"}}, None),
        ({"budget.remaining": {"kind": "attempts"}}, True),
        ({"candidate.clean": True}, False),
        ({"candidate.clean": False}, True),
        ({"human.approved": {"transition": "enter-wait-merge"}}, False),
        ({"finding.maxSeverity": {"atMost": "P2"}}, True),
        ({"finding.maxSeverity": {"atMost": "P3"}}, False),
    ],
)
def test_operators_use_three_valued_logic(rule, expected):
    artifacts = {"plan": "a", "intent": "b"}
    accepted = {"plan": "a", "intent": "older"}
    run = Simulation(
        build_rules(run_caps={"time": 3000, "cost": 5}), artifacts=artifacts, accepted=accepted, is_dirty=True
    )
    assert run.run(review=[["P2 untidy"]]).is_final
    assert gates.evaluate_rule(build_policy(rule).rule, run.state, run.facts).is_satisfied is expected


def test_max_severity_is_unknown_before_a_review_and_satisfied_without_a_review_step():
    rule = build_policy({"finding.maxSeverity": {"atMost": "P2"}}).rule
    with_review_step = Simulation()
    without_review_step = Simulation(build_rules(build_workflow(["b:builder", "done"])))
    assert gates.evaluate_rule(rule, with_review_step.state, with_review_step.facts).is_satisfied is None
    assert gates.evaluate_rule(rule, without_review_step.state, without_review_step.facts).is_satisfied is True


def test_unverified_policy_never_passes():
    run = Simulation(build_rules(policies=(build_policy({"not": UNKNOWN}),)))
    assert (run.run().transition, run.steps) == ("resume-build", [])


def test_unsatisfied_action_policy_denies_the_action_to_workers():
    policies = (build_policy(UNKNOWN, "action", "migrate"), build_policy(TRUE, "action", "format"))
    run = Simulation(build_rules(policies=policies))
    assert gates.evaluate_action_policies(run.state, run.facts)[1] == (*gates.PROTECTED_ACTIONS, "migrate")

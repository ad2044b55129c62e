from msgspec.structs import replace

from buildbeat.kernel import events as ev
from buildbeat.kernel.findings import Finding
from buildbeat.kernel.run.completion import AttemptResult
from buildbeat.kernel.usage import Usage
from tests.support.simulation import Simulation, build_policy, build_rules, build_workflow

DISTINCT_FINDINGS = [
    "P1 dates drop the last day",
    "P1 header row is missing",
    "P1 commas are unquoted",
    "P1 empty file crashes",
]


def test_failed_check_and_blocking_review_each_route_to_the_fixer():
    run = Simulation()
    assert run.run(verify=["fail", "pass"], review=[["P1 wrong"], ["P2 untidy"]]).is_final
    assert run.steps == ["build", "verify", "fix", "verify", "review", "fix", "verify", "review"]


def test_write_step_after_the_review_repeats_every_required_step():
    run = Simulation(build_rules(build_workflow(["b:builder", "v:verifier", "r:reviewer", "docs:writer", "done"])))
    assert run.run(docs=["pass", "same"]).is_final
    assert run.steps == ["b", "v", "r", "docs", "v", "r", "docs"]


def test_transition_from_a_failed_check_to_the_terminal_step_does_not_reach_the_final_decision():
    request = Simulation(build_rules(build_workflow(["b:builder", "v:verifier", "done"], ["v failed done"]))).run(
        v=["fail"]
    )
    assert (request.transition, request.is_final) == ("resume-v", False)


def test_optional_step_runs_only_under_its_condition():
    steps = [{"id": "spec", "worker": "builder", "optional": True, "requiredWhen": "ui"}, "b:builder", "done"]
    for conditions, expected in (((), ["b"]), (("ui",), ["spec", "b"])):
        run = Simulation(build_rules(build_workflow(steps), conditions=conditions))
        run.run()
        assert run.steps == expected


def test_step_without_a_worker_is_completed_by_its_approval():
    run = Simulation(build_rules(build_workflow(["b:builder", "look", "v:verifier", "done"])))
    assert run.run().transition == "enter-look"
    run.approve()
    assert run.run().is_final


def test_second_failure_on_the_same_tree_stops_and_approval_resumes_the_fixer():
    run = Simulation(build_rules(attempts=9))
    assert run.run(verify=["fail"], fix=["same"]).kind == "repeated-failure"
    assert run.steps == ["build", "verify", "fix", "verify"]
    run.approve()
    assert run.run(verify=["fail"] * 3 + ["pass"], fix=["same", "pass"]).is_final


def test_check_that_fails_and_then_passes_on_one_tree_is_flagged_as_flaky():
    assert "flaky" in Simulation().run(verify=["fail", "pass"], fix=["same"]).reasons[1]


def test_empty_fix_does_not_repeat_the_review():
    run = Simulation()
    assert run.run(review=[["P1 wrong"]], fix=["same"]).kind == "review-not-converging"
    assert run.steps == ["build", "verify", "review", "fix"]


def test_infrastructure_failures_call_no_fixer_and_spend_no_budget():
    run = Simulation(build_rules(attempts=1))
    for _ in range(5):
        request = run.run(verify=["infra"])
        assert (request.kind, request.grants) == ("infra", ())
        run.approve()
    assert run.run().is_final
    assert "fix" not in run.steps


def test_exhausted_budget_stops_and_one_approval_grants_one_round():
    run = Simulation(build_rules(attempts=2))
    request = run.run(verify=["fail"])
    assert (request.transition, request.kind, request.grants) == (
        "resume-verify",
        "budget",
        (ev.Grant("verify", "run"),),
    )
    run.approve()
    assert run.run(verify=["fail"]).kind == "budget"
    assert run.steps == ["build", "verify", "fix", "verify", "fix", "verify"]


def test_successful_attempts_are_free_until_the_total_attempt_limit():
    workflow = build_workflow(["a:builder", "b:builder", "done"], ["b succeeded a", "b failed done"])
    run = Simulation(build_rules(workflow, attempts=2))
    assert run.run().kind == "budget"
    assert run.steps.count("a") == 6


def test_review_rounds_count_across_runs_and_one_approval_extends_both_limits_after_a_crash():
    rules = build_rules(review_rounds_per_work=3)
    run = Simulation(replace(rules, max_attempts={**rules.max_attempts, "review": 1}), other_runs_usage={"attempts": 2})
    request = run.run(review=[["P1 wrong"], []])
    assert (request.transition, request.kind) == ("enter-fix", "budget")
    assert set(request.grants) == {ev.Grant("review", "run"), ev.Grant("review", "work")}
    run.approve()
    run.append(ev.BudgetExtended("review", 1, 2, "D-1", grants=request.grants))
    assert run.run(review=[["P1 wrong"], []]).is_final
    assert [extension.scope for extension in run.state.extensions] == ["run", "work"]


def test_work_far_over_its_review_limit_needs_only_one_approval():
    run = Simulation(other_runs_usage={"attempts": 9})
    assert run.run().kind == "work-review-cap"
    run.approve()
    assert run.run().is_final


def test_run_continues_while_the_blocker_count_does_not_increase():
    assert Simulation().run(review=[DISTINCT_FINDINGS[:2], DISTINCT_FINDINGS[2:], []]).is_final


def test_more_blockers_than_before_stop_the_run():
    assert Simulation().run(review=[DISTINCT_FINDINGS[:1], DISTINCT_FINDINGS[1:]]).kind == "review-not-converging"


def test_reworded_finding_counts_as_recurring():
    rounds = [
        ["P1 The date filter drops records from the end date"],
        ["P0 records on the end date are dropped by filter"],
    ]
    request = Simulation().run(review=rounds)
    assert request.kind == "review-not-converging"
    assert "recurred" in request.reasons[-1]


def test_approval_skips_the_fixer_when_every_blocker_is_dismissed():
    run = Simulation(build_rules(review_triage=True))
    assert run.run(review=[["P1 Wrong, again!"]]).kind == "finding-triage"
    run.facts = replace(run.facts, dismissed=frozenset([Finding("P1", "wrong again").normalized_summary]))
    run.approve()
    assert run.run().is_final
    assert "fix" not in run.steps


def test_exhausted_time_budget_stops_and_approval_lets_each_step_run_once_more():
    run = Simulation(build_rules(run_caps={"time": 1000}))
    assert run.run(verify=["fail"]).transition == "resume-verify"
    run.approve()
    assert run.run(verify=["fail"]).kind == "budget"
    assert run.steps == ["build", "verify", "fix"]


def test_work_cost_limit_includes_earlier_runs():
    paid_result = AttemptResult(pin=ev.CandidatePinned("RUN", "base", "c", "t"), usage=Usage(micro_dollars=400))
    run = Simulation(build_rules(work_caps={"cost": 1000}), other_runs_usage={"cost": 700})
    assert run.run(build=[paid_result]).grants == (ev.Grant("review", "work", "cost"),)
    assert run.steps == ["build", "verify"]


def test_rate_limit_is_retried_a_bounded_number_of_times():
    run = Simulation()
    assert run.run(build=[AttemptResult(status="failed", infra=True, fault="rate-limit")]).kind == "infra"
    assert run.steps == ["build"] * 6


def test_approval_becomes_stale_when_the_plan_changes_before_resume():
    run = Simulation(build_rules(stop_at=("review",)))
    run.run()
    run.approve()
    run.facts = replace(run.facts, artifacts={"plan": "sha256:other"})
    assert run.run().kind == "stale"


def test_each_policy_type_is_enforced_in_its_phase():
    unsatisfied_rule = {"human.approved": {"transition": "enter-nothing"}}
    for phase, subject, transition, steps in (
        ("pre", "verify", "resume-verify", ["build"]),
        ("post", "verify", "resume-verify", ["build", "verify"]),
        ("transition", "enter-review", "enter-review", ["build", "verify"]),
    ):
        run = Simulation(build_rules(policies=(build_policy(unsatisfied_rule, phase, subject),)))
        assert (run.run().transition, run.steps) == (transition, steps)


def test_blocking_policy_ends_the_run_and_an_advisory_one_does_not():
    unsatisfied_rule = {"human.approved": {"transition": "enter-nothing"}}
    blocked = Simulation(
        build_rules(policies=(build_policy(unsatisfied_rule, onFail="BLOCK", enforcement="SERVER_ENFORCED"),))
    )
    blocked.run()
    assert (blocked.state.status, blocked.steps) == ("FAILED", [])
    assert (
        Simulation(build_rules(policies=(build_policy(unsatisfied_rule, onFail="BLOCK", enforcement="ADVISORY"),)))
        .run()
        .is_final
    )

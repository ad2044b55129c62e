"""The caption of the final approval tells the user what to read or resolve first."""

from buildbeat.kernel.run.hints import list_next_commands
from tests.support.simulation import Simulation, build_policy, build_rules


def get_approve_caption(simulation):
    commands = list_next_commands(simulation.state, simulation.facts, is_runner_active=False)
    (approve_command,) = [command for command in commands if command.argv[1] == "approve"]
    return approve_command.why


def test_final_approval_without_flags_has_the_plain_caption():
    simulation = Simulation()
    assert simulation.run().is_final
    assert get_approve_caption(simulation) == "approve"


def test_final_approval_of_a_flagged_candidate_says_to_read_the_flags():
    simulation = Simulation()
    assert simulation.run(verify=["fail", "pass"], fix=["same"]).is_final
    assert get_approve_caption(simulation) == "approve (flagged candidate: read the flags first)"


def test_final_approval_that_a_policy_would_refuse_refers_to_the_policies():
    policy = build_policy({"evidence.exists": {"kind": "screenshot"}}, "transition", "enter-wait-merge")
    simulation = Simulation(build_rules(policies=(policy,)))
    assert simulation.run().is_final
    assert get_approve_caption(simulation) == "once the policies above pass"

import pytest

from tests.support.simulation import build_workflow


@pytest.mark.parametrize(
    ("steps", "edges", "expected_message"),
    [
        (["a:builder", "b:builder", "done"], ["b succeeded a"], "no path leads from step a"),
        (["a:builder", "done", "fix:fixer"], [], "no path leads from step fix"),
        (["a:builder", "a:builder", "done"], [], "listed twice"),
        (["a:builder", "done"], ["a failed nowhere"], "there is no step nowhere"),
        (["a:builder", "done"], ["a failed done", "a failed a"], "two transitions"),
        (["a:builder", "done:verifier"], [], "cannot have a worker"),
    ],
)
def test_invalid_graph_is_reported(steps, edges, expected_message):
    assert expected_message in next(build_workflow(steps, edges).iter_errors())[1]


def test_explicit_transition_overrides_step_order():
    workflow = build_workflow(["a:builder", "b:builder", "done"], ["a succeeded done"])
    assert workflow.get_next_step("a", "succeeded") == "done"
    assert workflow.get_next_step("b", "succeeded") == "done"
    assert workflow.get_next_step("b", "failed") is None

from functools import reduce

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from buildbeat.kernel import events as ev
from buildbeat.kernel.run import reducer
from buildbeat.store.ledger import chain
from tests.support.simulation import Simulation, build_rules, build_workflow

deterministic = settings(derandomize=True, deadline=None, max_examples=60, database=None)
OUTCOMES = {
    "write": ["pass", "pass", "pass", "same", "fail", "infra"],
    "check": ["pass", "pass", "fail", "infra"],
    "review": ["pass", "pass", "fail", "infra", ["P1 one thing"], ["P0 another", "P3 taste"], ["P2 untidy"]],
}


def replay_events(events):
    return reduce(reducer.apply_event, events, None)


@st.composite
def generate_workflows(draw):
    workers = draw(st.lists(st.sampled_from(["builder", "verifier", "reviewer"]), min_size=1, max_size=5))
    names = [f"s{index}" for index in range(len(workers))]
    edge_keys = st.tuples(st.sampled_from(names), st.sampled_from(["succeeded", "failed", "findings-blocking"]))
    edges = draw(st.dictionaries(edge_keys, st.sampled_from([*names, "done"]), max_size=5))
    steps = [*map(":".join, zip(names, workers, strict=True)), "done"]
    return build_workflow(steps, [f"{source} {on} {to}" for (source, on), to in edges.items()])


def simulate_run(data, workflow=None):
    run = Simulation(build_rules(workflow, attempts=2) if workflow else None)
    while (request := run.run(lambda step: data.draw(st.sampled_from(OUTCOMES[step.kind])))) and not request.is_final:
        if len(run.state.decisions) == 4:
            break
        run.approve()
    return run


def decode_events(run):
    events = []
    for line in run.lines:
        events.append(
            chain.decode_event(line, chain.ChainPosition.advance_past(events[-1]) if events else None, ev.RUN_EVENTS)
        )
    return events


@settings(deterministic, max_examples=200)
@given(generate_workflows().filter(lambda workflow: not list(workflow.iter_errors())), st.data())
def test_any_workflow_stops_and_requests_the_final_decision_only_for_a_verified_tree(workflow, data):
    run = simulate_run(data, workflow)
    assert run.state.request
    for step in run.rules.list_required_steps() if run.state.request.is_final else ():
        latest_attempt = [
            attempt
            for attempt in run.state.list_attempts(step.id)
            if attempt.tree == run.state.tree and attempt.is_completed
        ][-1]
        assert latest_attempt.succeeded
        assert all(finding.severity > "P1" for finding in latest_attempt.findings or ())


@deterministic
@given(st.data())
def test_replay_reproduces_the_state_and_ignores_unknown_events(data):
    run = simulate_run(data)
    events = decode_events(run)
    assert replay_events(events) == run.state
    insert_index = data.draw(st.integers(1, len(events) - 1))
    events.insert(insert_index, replace(events[insert_index], type="FROM_THE_FUTURE", data=None))
    renumbered = [replace(event, seq=seq) for seq, event in enumerate(events, 1)]
    assert replay_events(renumbered) == replace(run.state, seq=run.state.seq + 1)


@deterministic
@given(st.data())
def test_run_resumes_from_any_prefix_of_its_ledger(data):
    run = simulate_run(data)
    prefix = decode_events(run)[: data.draw(st.integers(2, len(run.lines)))]
    run.state = replay_events(prefix)
    run.link = chain.ChainPosition.advance_past(prefix[-1])
    finished_attempts = [attempt for attempt in run.state.attempts if attempt.result]
    assert run.run()
    assert list(run.state.attempts[: len(finished_attempts)]) == finished_attempts


@deterministic
@given(st.data())
def test_repeated_lifecycle_event_is_rejected(data):
    events = decode_events(simulate_run(data))
    unique_event_types = (
        ev.RunCreated,
        ev.RunStarted,
        ev.WorkspaceBound,
        ev.StepStarted,
        ev.StepFinished,
        ev.DecisionRecorded,
    )
    event = data.draw(st.sampled_from([event for event in events if isinstance(event.data, unique_event_types)]))
    with pytest.raises(reducer.IllegalEvent, match=event.type):
        reducer.apply_event(replay_events(events[: event.seq]), replace(event, seq=event.seq + 1))


def test_only_compaction_may_follow_the_terminal_event():
    run = Simulation()
    run.append(ev.RunTerminal("CANCELLED", "stopped"))
    with pytest.raises(reducer.IllegalEvent, match="has ended"):
        run.append(ev.RunStarted())

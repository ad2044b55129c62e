import json

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from buildbeat.common.canonical_json import compute_javascript_digest
from buildbeat.common.record import compute_digest, compute_json_digest
from buildbeat.kernel import events as ev
from buildbeat.kernel.run import reducer
from buildbeat.store.layout import Repo
from buildbeat.store.ledger import chain
from buildbeat.store.ledger.run_ledger import read_ledger
from buildbeat.store.ledger.writer import LedgerWriter
from buildbeat.store.locks import lock_run
from tests.support.simulation import Simulation

deterministic_settings = settings(derandomize=True, deadline=None, max_examples=150, database=None)


@pytest.fixture(scope="module")
def recorded_ledger(tmp_path_factory):
    simulation = Simulation()
    repo = Repo(tmp_path_factory.mktemp("chain"))
    simulation.run(verify=["fail", "pass"], review=[["P2 untidy"]])
    repo.get_run_directory("RUN").mkdir(parents=True)
    return repo, simulation.lines


def write_and_read_ledger(repo, data):
    repo.get_ledger_path("RUN").write_bytes(data)
    return read_ledger(repo, "RUN")


@deterministic_settings
@given(st.data())
def test_any_changed_byte_is_reported_at_its_line(recorded_ledger, data):
    repo, lines = recorded_ledger
    content = bytearray(b"".join(lines))
    index = data.draw(st.integers(0, len(content) - 1))
    content[index] ^= data.draw(st.integers(1, 255))
    valid_count = content[:index].count(b"\n")
    ledger = write_and_read_ledger(repo, content)
    assert len(ledger.events) == valid_count
    assert f"events.jsonl:{valid_count + 1}: damaged after seq {valid_count}" in ledger.damage


@deterministic_settings
@given(st.data())
def test_missing_repeated_or_incomplete_line_is_reported(recorded_ledger, data):
    repo, lines = recorded_ledger
    index = data.draw(st.integers(1, len(lines) - 2))
    partial_line = lines[index][: data.draw(st.integers(1, len(lines[index]) - 1))]
    remaining_lines = data.draw(st.sampled_from([lines[index + 1 :], lines[index - 1 :], [partial_line]]))
    ledger = write_and_read_ledger(repo, b"".join([*lines[:index], *remaining_lines]))
    assert (len(ledger.events), ledger.size) == (index, len(b"".join(lines[:index])))
    assert ledger.damage


@deterministic_settings
@given(st.text(st.characters()))
def test_any_text_is_stored_in_the_form_that_javascript_verifies(text):
    line = chain.encode_event(
        chain.ChainPosition("RUN", "WORK"),
        ev.RunInterrupted(text),
        ev.KERNEL,
        chain.get_current_timestamp(),
        ev.RUN_EVENTS,
    )
    fields = json.loads(line)
    assert fields.pop("digest") == compute_javascript_digest(fields)
    assert len(chain.decode_event(line, None, ev.RUN_EVENTS).data.cause) == len(text)


def test_incremental_read_resumes_after_an_incomplete_line(recorded_ledger):
    repo, lines = recorded_ledger
    with lock_run(repo, "RUN"):
        partial_ledger = write_and_read_ledger(repo, b"".join(lines[:3]) + lines[3][:10])
        assert read_ledger(repo, "RUN", locked=True).damage
    assert (len(partial_ledger.events), partial_ledger.damage) == (3, None)
    expected_ledger = write_and_read_ledger(repo, b"".join(lines))
    repo.get_ledger_path("RUN").write_bytes(b"?" * partial_ledger.size + b"".join(lines[3:]))
    assert read_ledger(repo, "RUN", partial_ledger) == expected_ledger


def test_canonical_json_matches_javascript():
    value = {"\uff5e": [1.0, 1e21, 1e-7, 0.00001, -0.0, 12345678901234567890], "\U0001f600": "\ud83d", "a": None}
    text = '{"a":null,"\U0001f600":"\\ud83d","\uff5e":[1,1e+21,1e-7,0.00001,0,12345678901234567000]}'
    assert compute_javascript_digest(value) == compute_digest(text.encode())


def test_unknown_version_is_rejected_and_unknown_fields_are_ignored(recorded_ledger):
    repo, lines = recorded_ledger

    def encode_first_line(**fields):
        event = {**json.loads(lines[0]), **fields}
        del event["digest"]
        return json.dumps({**event, "digest": compute_json_digest(event)}).encode() + b"\n"

    assert write_and_read_ledger(repo, encode_first_line(later="field")).damage is None
    assert "$.v" in write_and_read_ledger(repo, encode_first_line(v=2)).damage


@pytest.mark.anyio
async def test_writer_accepts_concurrent_batches_and_rejects_an_illegal_batch_atomically(tmp_path):
    repo = Repo(tmp_path)
    writer = LedgerWriter(
        repo.get_ledger_path("RUN"), chain.ChainPosition("RUN", "WORK"), ev.RUN_EVENTS, None, reducer.apply_event
    )
    async with writer.run_writer_task():
        await writer.append_events(Simulation().state.created)
        with pytest.raises(reducer.IllegalEvent):
            await writer.append_events(ev.RunStarted(), ev.RunStarted())
        async with anyio.create_task_group() as group:
            for number in range(20):
                group.start_soon(writer.append_events, ev.RunInterrupted(str(number)))
    assert read_ledger(repo, "RUN").require_valid_state() == writer.state
    assert (writer.state.seq, writer.state.status) == (21, "CREATED")

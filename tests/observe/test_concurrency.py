"""Tasks that share one event loop wait for the observe locks without blocking each other."""

import signal

import anyio
import pytest

from buildbeat.observe.config import load_observe_config
from buildbeat.observe.cycle import run_cycle
from buildbeat.observe.drafts.storage import read_drafts
from buildbeat.observe.drafts.triage import triage_draft
from buildbeat.observe.journal import open_journal
from buildbeat.observe.ledger import replay_observe

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def deadlock_timeout():
    """Fail after two minutes. This needs a signal, because a blocked event loop cannot deliver a cancellation."""

    def raise_timeout(*_):
        raise TimeoutError("the event loop is blocked")

    previous_handler = signal.signal(signal.SIGALRM, raise_timeout)
    signal.alarm(120)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, previous_handler)


async def test_concurrent_cycles_both_record_their_results(observed):
    async with anyio.create_task_group() as group:
        for probe_id in ("api", "database"):
            text = f"providers: [{{id: {probe_id}, run: exit 1}}]\n"
            path = observed.project.write_file(f".buildbeat/{probe_id}.yaml", text)
            group.start_soon(run_cycle, load_observe_config(path))
    state = replay_observe(observed.repo).require_valid().state
    assert state.cycles == 2
    assert sorted(draft.header.provider for draft in read_drafts(observed.repo).valid) == ["api", "database"]


async def test_concurrent_triages_both_record_their_decisions(observed):
    await observed.run_cycle_async(1)
    async with anyio.create_task_group() as group:
        for action in ("schedule", "dismiss"):
            group.start_soon(triage_draft, observed.repo, observed.draft.header.fingerprint, action)
    actions = [event["data"]["action"] for event in observed.list_events("TRIAGE_RECORDED")]
    assert sorted(actions) == ["dismiss", "schedule"]
    assert observed.draft.header.triage.action == actions[-1]
    replay_observe(observed.repo).require_valid()


async def test_triage_waits_for_journal_that_another_task_holds(observed):
    await observed.run_cycle_async(1)
    async with anyio.create_task_group() as group, open_journal(observed.repo):
        group.start_soon(triage_draft, observed.repo, observed.draft.header.fingerprint, "dismiss")
        await anyio.wait_all_tasks_blocked()
        assert observed.draft.header.status == "draft"
    assert observed.draft.header.status == "dismissed"

"""Caches the full state of open Runs for display, so that unchanged ledgers are not replayed."""

from collections.abc import Sequence

from buildbeat.kernel.run.state import RunState
from buildbeat.store.cache import load_cache, save_cache
from buildbeat.store.layout import Repo
from buildbeat.store.ledger.run_ledger import read_ledger
from buildbeat.store.runs.summary import RunSummary

#: The field count is in the name, because fields that another version did not store would get their defaults.
_CACHE_NAME = f"states-1-{len(RunState.__struct_fields__)}"


def read_open_states(repo: Repo, runs: Sequence[RunSummary]) -> dict[str, RunState]:
    """Return the state of each open Run in `runs`, the full result of `history.list_runs`. Use it only for display."""
    open_runs = [run for run in runs if run.is_open]
    cached_states = (load_cache(repo, _CACHE_NAME, dict[str, RunState]) if open_runs else None) or {}
    stale_ids = [
        run.id for run in open_runs if run.id not in cached_states or cached_states[run.id].digest != run.digest
    ]
    cached_states |= {run: state for run in stale_ids if (state := read_ledger(repo, run).state)}
    states = {run.id: cached_states[run.id] for run in open_runs if run.id in cached_states}
    if stale_ids:
        save_cache(repo, _CACHE_NAME, states)
    return states

"""Each agent's participation in a Run. Agent suspension, health and comparisons are derived from it."""

import os
from datetime import datetime

from msgspec import Struct

from buildbeat.kernel.usage import Spend, aggregate_usage
from buildbeat.store.runs.run_record import AttemptRow, RunRecord

#: The name of a command that belongs to no pool and is no agent profile.
SHELL = "shell"
ATTENDED = "attended"


class Participation(Struct, frozen=True, array_like=True, gc=False):
    role: str
    agent: str
    attempts: int
    #: The attempts that failed with an infrastructure error or violated a rule.
    failures: int
    ms: int
    spend: Spend
    reverts: int
    #: The end of the last attempt, in seconds since the epoch.
    ended_at: float
    #: The reason why the agent was unavailable in that attempt, and the retry delay that its service requested.
    fault: str | None
    wait_ms: int | None


def list_participations(record: RunRecord) -> tuple[Participation, ...]:
    """Return one participation per role and agent. An assigned agent has one even before its first attempt."""
    assigned_agents = {
        role: assignment.agent for role, assignment in (record.dispatch.cast if record.dispatch else {}).items()
    }
    rows: dict[tuple[str, str], list[AttemptRow]] = {pair: [] for pair in assigned_agents.items()}
    for row in record.steps:
        if row.worker != "verifier" and row.status != "running":
            agent = ATTENDED if row.attendant else assigned_agents.get(row.worker) or row.agent or SHELL
            rows.setdefault((row.worker, agent), []).append(row)
    return tuple(
        _summarize_attempts(role, agent, attempt_rows, is_pooled=role in assigned_agents)
        for (role, agent), attempt_rows in rows.items()
    )


def _summarize_attempts(role: str, agent: str, rows: list[AttemptRow], *, is_pooled: bool) -> Participation:
    last_row = rows[-1] if rows else None
    exit_fault = "exit 75" if is_pooled and last_row and last_row.exit_code == os.EX_TEMPFAIL else None
    return Participation(
        role=role,
        agent=agent,
        attempts=len(rows),
        failures=sum(
            row.status != "succeeded" and row.duration_ms > 0 for row in rows
        ),  # an interruption has no duration
        ms=sum(row.duration_ms for row in rows),
        spend=aggregate_usage(row.usage for row in rows),
        reverts=sum(row.reverts for row in rows),
        ended_at=datetime.fromisoformat(last_row.started_at).timestamp() + last_row.duration_ms / 1000
        if last_row
        else 0,
        fault=(last_row.fault or exit_fault) if last_row else None,
        wait_ms=last_row.retry_after_ms if last_row else None,
    )

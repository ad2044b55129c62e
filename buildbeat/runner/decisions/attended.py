"""A step that the user or an interactive agent performs. The submission is read back like any worker's result."""

from pathlib import Path

from anyio.to_thread import run_sync
from msgspec import Struct
from msgspec.structs import replace

from buildbeat.common.errors import BadInput, Refused, create_hint
from buildbeat.config.model import Worker
from buildbeat.kernel.events import Attendant
from buildbeat.kernel.run import gates, hints
from buildbeat.kernel.run.state import RunState
from buildbeat.kernel.workflow import Step
from buildbeat.runner.assembly import load_resources
from buildbeat.runner.attempt.context import AttemptContext
from buildbeat.runner.attempt.prompts import build_prompt
from buildbeat.runner.attempt.sink import SessionSink
from buildbeat.runner.attempt.worker_input import WorkerInput, build_worker_input
from buildbeat.runner.decisions import revalidation
from buildbeat.runner.decisions.approval import (
    DecisionHandler,
    create_decision,
    get_pending_request,
    record_decision,
    require_passing_policies,
)
from buildbeat.runner.run_config import freeze_rules, load_run_config
from buildbeat.runner.session import Session, Submission, open_run
from buildbeat.runner.user import User
from buildbeat.runner.workspace.worktree import ensure_worktree, prepare_worktree
from buildbeat.store.layout import Repo


class Assignment(Struct, frozen=True, rename="camel"):
    run: str
    step: str
    kind: str
    worktree: str
    prompt: str
    input: WorkerInput


async def get_assignment(repo: Repo, run: str, config: Path | None = None) -> Assignment:
    """Return the prompt and input of the waiting step's worker. The user's edits in the worktree are preserved."""
    async with open_run(repo, run) as session:
        await freeze_rules(session, config)
        state = session.state
        step = _get_waiting_step(state)
        resources = await load_resources(load_run_config(repo, state, config))
        await ensure_worktree(session)
        await run_sync(prepare_worktree, session, replace(step, explicit_kind="write"))
        _, denied_actions = gates.evaluate_action_policies(state, await run_sync(session.read_facts))
        context = AttemptContext(
            session=session,
            resources=resources,
            sink=SessionSink(session),
            step=step,
            number=len(state.list_attempts(step.id)) + 1,
            worker=Worker(),
            denied_actions=denied_actions,
            is_attended=True,
        )
        worker_input = await run_sync(build_worker_input, context)
        prompt = await run_sync(build_prompt, context, worker_input)
    return Assignment(run, step.id, step.kind, str(session.worktree.path), prompt or "", worker_input)


def create_submission_handler(
    user: User, attendant: Attendant, result: bytes | None = None, file: Path | None = None
) -> DecisionHandler:
    """Return a handler that submits the worktree's changes or, for a review, the verdict `result` read from `file`."""

    async def submit_step(session: Session) -> None:
        state = session.state
        request = get_pending_request(state)
        step = _get_waiting_step(state)
        facts = await run_sync(session.read_facts)
        revalidation.require_same_artifacts(session, facts)
        if refusals := gates.filter_refusals(gates.evaluate_policies(state, facts, "pre", step.id)):
            raise Refused("\n".join(gates.format_refusals(refusals)), *hints.list_prerequisites(state, facts, request))
        if (step.kind == "review") != (result is not None):
            advice = "name its verdict with --verdict" if result is None else "it takes no verdict, only edits"
            raise BadInput(
                f"{state.id} is waiting at {step.id}: {advice}", create_hint("step", "show", "--run", state.id)
            )
        if step.kind == "review":
            _require_another_reviewer(state, attendant)
            await run_sync(_exclude_verdict_file, session, file)
            revalidation.require_same_candidate(session, request, await run_sync(session.worktree.read_status))
        decision = replace(create_decision(state, request, user), subject=state.create_subject(facts.head))
        await require_passing_policies(session, request, facts, decision)
        await record_decision(session, user, decision)
        session.submission = Submission(step.id, attendant, result or b"")

    return submit_step


def _exclude_verdict_file(session: Session, file: Path | None) -> None:
    """Exclude `file` from commits if it is in the worktree: a verdict is not an edit."""
    worktree = session.worktree
    if verdict_paths := [path for path in worktree.read_status().untracked if (worktree.path / path).resolve() == file]:
        worktree.exclude_paths(verdict_paths)


def _get_waiting_step(state: RunState) -> Step:
    request = get_pending_request(state)
    step = state.rules.get_step(request.step)
    if request.is_final or step.worker is None or step.kind not in ("write", "review"):
        description = (
            "a decision" if request.is_final or step.worker is None else "a check, which only the runner can perform"
        )
        raise Refused(
            f"{state.id} is waiting at {step.id}, and that is {description}", create_hint("status", "--run", state.id)
        )
    return step


def _require_another_reviewer(state: RunState, attendant: Attendant) -> None:
    write_starts = (attempt.started for attempt in state.attempts if state.rules.get_step(attempt.step).kind == "write")
    for started in write_starts:
        if started.attendant and attendant.matches_identity(started.attendant):
            raise Refused(
                f"{attendant.session or attendant.by} did the {started.step} step, so cannot also review it; "
                "have another user or a fresh session submit, under its own --by or --session"
            )

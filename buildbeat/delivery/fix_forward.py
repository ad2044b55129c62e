"""Fix-forward: a Run that starts from the published candidate, with a CI failure or a merge failure as its input."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from anyio.to_thread import run_sync
from msgspec.structs import replace

from buildbeat.common.errors import Refused
from buildbeat.common.text import Redactor
from buildbeat.config.model import RunConfig
from buildbeat.delivery.github import ci
from buildbeat.delivery.github.client import GitHub
from buildbeat.delivery.merge_hold import fetch_target_tip
from buildbeat.execution.included_secrets import read_included_secrets
from buildbeat.git.merge.target_tips import commit_trial_merge, create_trial_merge
from buildbeat.git.repository import is_ancestor
from buildbeat.kernel.delivery_events import FixStarted, Published, PublishRequest
from buildbeat.kernel.events import Cause, MergeChecked
from buildbeat.kernel.run import evidence, hints
from buildbeat.kernel.run.state import RunState
from buildbeat.kernel.scope import format_list
from buildbeat.runner.decisions.merge_cause import create_merge_cause
from buildbeat.runner.hooks import RunHooks
from buildbeat.runner.run_config import load_run_config
from buildbeat.runner.start import allocate_run_id, start_run
from buildbeat.store.ledger.delivery_ledger import DeliveryLedger
from buildbeat.store.ledger.run_ledger import read_ledger
from buildbeat.store.runs import scheduled_runs
from buildbeat.store.runs.history import list_runs


class _FixInput(NamedTuple):
    base: str
    head: str
    cause: Cause


async def start_fix_forward(ledger: DeliveryLedger, published: Published, run_hooks: RunHooks | None) -> None:
    repo = ledger.repo
    request = published.request
    state = (await run_sync(read_ledger, repo, request.run)).require_valid_state()
    config = await run_sync(_create_fix_config, ledger, request, state)
    pull = ledger.delivery_state.pull_request
    if pull is not None and pull.checks.result == "red" and "conflict" not in ledger.delivery_state.since:
        fix_input = await run_sync(_prepare_ci_fix, repo.root, request)
    else:
        merge_checks = [*state.merge_checks, *ledger.delivery_state.merge_checks]
        fix_input = await run_sync(_prepare_merge_fix, repo.root, request, merge_checks)
    flags = () if state.status == "SUCCEEDED" or not state.frozen else tuple(evidence.list_flags(state))
    redactor = Redactor(config.redact, await run_sync(read_included_secrets, repo))
    cause = replace(fix_input.cause, excerpt=redactor.redact_text(fix_input.cause.excerpt), flags=flags)
    assert config.run
    event = FixStarted(config.run, request.candidate)
    if event not in ledger.delivery_state.fixes:
        ledger.append_event(request.run, event)
    config = replace(config, base=fix_input.base)
    # The fix of a scheduled Run is marked as scheduled too, so that the loop resumes it after a kill.
    is_scheduled = request.run in scheduled_runs.list_scheduled_runs(repo)
    with scheduled_runs.mark_scheduled(repo, event.run) if is_scheduled else nullcontext():
        await start_run(config, head=fix_input.head, target=request.target, cause=cause, run_hooks=run_hooks)


def _create_fix_config(ledger: DeliveryLedger, request: PublishRequest, state: RunState) -> RunConfig:
    """Return a config with the frozen rules of the published Run, whose entry is the fix step."""
    repo = ledger.repo
    config = replace(load_run_config(repo, state, None), work=ledger.work, supersede=False)
    rules = state.rules if state.frozen else config.rules
    fix_step = rules.get_fix_step()
    restart_hint = hints.suggest_new_start(ledger.work, state.config)
    suggestions = [restart_hint] if state.terminal else [hints.suggest_adopt(request.run), restart_hint]
    if not fix_step or rules.get_step(fix_step).worker not in config.workers.keys() - set(rules.idle_workers):
        raise Refused(f"cannot start a fix-forward Run: {request.run} has no fixer", *suggestions)
    fix_rules = replace(rules, entry=fix_step)
    if skipped_steps := [
        step.id for step in rules.list_required_steps() if step not in fix_rules.list_required_steps()
    ]:
        raise Refused(
            f"a fix-forward Run that starts at {fix_step} would skip {format_list(skipped_steps)}", *suggestions
        )
    return replace(config, rules=fix_rules, run=allocate_run_id(repo, config, list_runs(repo), attempt_new=True))


def _prepare_ci_fix(root: Path, request: PublishRequest) -> _FixInput:
    github = GitHub(root, request.repository)
    checks = ci.fetch_checks(github, request.candidate)
    summary = f"CI failed on the pull request: {format_list(ci.summarize_checks(checks).names)}"
    return _FixInput(request.base, request.candidate, Cause("CI", summary, ci.format_failures(github, checks)))


def _prepare_merge_fix(root: Path, request: PublishRequest, checks: Sequence[MergeChecked]) -> _FixInput:
    """The head is the merge of the candidate with the target, including any conflict markers."""
    tip = fetch_target_tip(root, request)
    if is_ancestor(root, tip.commit, request.candidate):
        raise Refused(f"GitHub reports a conflict, but the candidate already contains {request.remote_target}")
    merge = create_trial_merge(root, request.candidate, tip)
    failures = [check for check in checks if check.candidate == request.candidate and check.status == "failed"]
    cause = create_merge_cause(root, merge, failures[-1] if failures else None)
    return _FixInput(tip.commit, commit_trial_merge(root, merge), cause)

"""Starts a Run for a goal or a Work. A goal becomes a Work whose plan is accepted."""

from difflib import get_close_matches
from itertools import count
from pathlib import Path

from anyio.to_thread import run_sync
from msgspec.structs import replace

from buildbeat.backlog.card_plans import write_card_plan_if_any
from buildbeat.common.errors import BadInput, Busy, Refused, create_hint, require_choice
from buildbeat.common.newlines import normalize_newlines
from buildbeat.common.slug import create_slug
from buildbeat.config.model import RunConfig
from buildbeat.config.profiles import Profile
from buildbeat.git.repository import find_root, resolve_branch, resolve_commit
from buildbeat.pool.dispatch import DEFAULT_PROFILE_REASON, dispatch_manual_start
from buildbeat.runner import start
from buildbeat.runner.attempt.criteria import list_empty_section_warnings
from buildbeat.runner.decisions.work_decisions import write_accepted_artifacts
from buildbeat.runner.user import identify_user
from buildbeat.runner.work_config import load_work_config, require_buildable_plan, require_draft_acceptance
from buildbeat.services.context import RequestContext, switch_repository
from buildbeat.services.hooks import create_run_hooks
from buildbeat.services.runs import RunResult, execute_run
from buildbeat.store.layout import Repo
from buildbeat.store.locks import wait_for_lock
from buildbeat.store.runs.history import list_directory, list_runs
from buildbeat.store.works.work import read_artifacts, read_decisions


async def start_run(
    context: RequestContext,
    goal: str | None = None,
    *,
    work_id: str | None = None,
    config_path: Path | None = None,
    plan_first: bool = False,
    profile: str | None = None,
    attempt_new: bool = False,
    wait: bool = False,
) -> RunResult:
    """Execute a new Run until it stops. With `plan_first`, it drafts a plan and stops for its acceptance."""
    if profile is not None:
        require_choice("profile", profile, Profile)
    create_run_hooks(context)  # validates notify.yaml before a Work is created
    config = await run_sync(
        lambda: prepare_run_config(context, goal, work_id=work_id, config_path=config_path, plan_first=plan_first)
    )
    context = switch_repository(context, await run_sync(find_root, config.repo))
    try:
        dispatched_config = await run_sync(_dispatch_run, context, config, profile)
        run_hooks = create_run_hooks(context, wait=wait)
        return await execute_run(
            context, lambda: start.start_run(dispatched_config, attempt_new=attempt_new, run_hooks=run_hooks)
        )
    except Refused as error:
        if goal is None:
            raise
        raise _add_restart_hint(context.repository, error, config, plan_first, profile) from None


def prepare_run_config(
    context: RequestContext,
    goal: str | None,
    *,
    work_id: str | None = None,
    config_path: Path | None = None,
    plan_first: bool = False,
) -> RunConfig:
    """Return the config of the Run, and create the Work for `goal`. An invalid config creates no Work."""
    repository = context.repository
    config = load_work_config(repository, config_path, work_id, {"entry": "plan"} if plan_first else {})
    if config.repo != repository.root:
        repository = Repo(find_root(config.repo))
    directory = context.working_directory
    if config.base == "HEAD" and _is_in_linked_worktree(repository, directory):
        config = replace(config, base=resolve_branch(directory, "HEAD") or resolve_commit(directory, "HEAD") or "HEAD")
    if goal is not None:
        goal = _validate_goal(repository, goal)
        config = replace(config, work=_create_work(repository, goal, config.work, plan_first, context.user))
    elif work_id:
        write_card_plan_if_any(repository, config, plan_first=plan_first, by=context.user)
        _require_existing_work(repository, work_id)
        require_buildable_plan(repository, work_id)
    if not plan_first:
        return config
    if config.work:
        _require_no_plan(repository, config.work)
    return replace(config, rules=require_draft_acceptance(config.rules))


def _dispatch_run(context: RequestContext, config: RunConfig, profile: str | None) -> RunConfig:
    config = dispatch_manual_start(config, profile)
    if config.dispatch and config.dispatch.why != DEFAULT_PROFILE_REASON:
        context.listener.on_progress(f"profile {config.dispatch.profile}: {config.dispatch.why}")
    if config.work:
        for warning in list_empty_section_warnings(context.repository, config.work):
            context.listener.on_warning(warning)
    return config


def _add_restart_hint(
    repository: Repo, error: Refused, config: RunConfig, plan_first: bool, profile: str | None
) -> Refused:
    """Return `error` with the command that starts the Work, if the goal was saved but no Run was created."""
    if not config.work or any(run.work == config.work for run in list_runs(repository)):
        return error
    arguments = ["start", "--work", config.work]
    if config.path:
        arguments += ["--config", repository.get_relative_path(config.path.resolve()), "--attempt", "new"]
    if plan_first:
        arguments.append("--plan")
    if profile:
        arguments += ["--profile", profile]
    if isinstance(error, Busy):
        arguments.append("--wait")
    message = f"{error}\nthe goal is saved and accepted as the Work {config.work}"
    return type(error)(message, *error.hints, create_hint(*arguments, why="start its Run"))


def _is_in_linked_worktree(repository: Repo, directory: Path) -> bool:
    """Return whether `directory` is in a linked worktree of `repository` that does not belong to a Run."""
    ancestors = (directory, *directory.parents)
    checkout_root = next((ancestor for ancestor in ancestors if (ancestor / ".git").exists()), repository.root)
    return (
        checkout_root != repository.root
        and (checkout_root / ".git").is_file()
        and checkout_root.parent != repository.worktrees
        and find_root(checkout_root) == repository.root
    )


def _validate_goal(repository: Repo, goal: str) -> str:
    goal = goal.strip()
    if not goal:
        raise BadInput('the goal is empty; describe the change, as in `buildbeat start "add a date filter"`')
    if goal in list_directory(repository.works):
        raise BadInput(f"{goal} is a Work, not a goal", create_hint("start", "--work", goal, why="start a Run of it"))
    return goal


def _create_work(repository: Repo, goal: str, work_id: str | None, plan_first: bool, user: str | None) -> str:
    """Write `goal` as the accepted intent and, unless `plan_first`, plan. Return the id of the Work."""
    identify_user(repository, user)
    content = f"{goal}\n".encode(errors="replace")
    with wait_for_lock(repository, "new-work"):
        work_id = work_id or _allocate_work_id(repository, f"WORK-{create_slug(goal)}", content)
        if conflicting_files := _list_conflicting_files(repository, work_id, content):
            raise Refused(
                f"{work_id} already has a different {' and '.join(conflicting_files)}, which a goal never replaces",
                create_hint("start", "--work", work_id, why="start a Run from the existing files"),
            )
        if plan_first:  # an existing plan is identical to the goal, so nothing is lost
            repository.get_artifact_path(work_id, "plan").unlink(missing_ok=True)
        artifact_names = ["intent"] if plan_first else ["intent", "plan"]
        write_accepted_artifacts(repository, work_id, dict.fromkeys(artifact_names, content), user)
    return work_id


def _allocate_work_id(repository: Repo, stem: str, content: bytes) -> str:
    """A Work that has the same goal and no Run was left by a refused start, so its id is reused."""
    ids_with_runs = {run.work for run in list_runs(repository)}

    def is_available(work_id: str) -> bool:
        if work_id in ids_with_runs:
            return False
        if not repository.get_work_directory(work_id).exists():
            return True
        contents = set(map(normalize_newlines, read_artifacts(repository, work_id).values()))
        is_closed = any(row.is_closing for row in read_decisions(repository, work_id))
        return contents == {normalize_newlines(content)} and not is_closed

    work_ids = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(filter(is_available, work_ids))


def _list_conflicting_files(repository: Repo, work_id: str, content: bytes) -> list[str]:
    artifacts = read_artifacts(repository, work_id, ("intent", "plan"))
    return [f"{name}.md" for name, data in artifacts.items() if normalize_newlines(data) != normalize_newlines(content)]


def _require_no_plan(repository: Repo, work_id: str) -> None:
    plan_path = repository.get_artifact_path(work_id, "plan")
    if plan_path.exists():
        raise Refused(
            f"a draft would replace {repository.get_relative_path(plan_path)}; move that file to draft a new plan",
            create_hint("start", "--work", work_id, why="build from the existing plan"),
        )


def _require_existing_work(repository: Repo, work_id: str) -> None:
    if repository.get_work_directory(work_id).is_dir():
        return
    ids_by_lowercase = {
        name.lower(): name for name in list_directory(repository.works) if (repository.works / name).is_dir()
    }
    hints = [
        create_hint("start", "--work", ids_by_lowercase[match], why="if you meant this Work")
        for match in get_close_matches(work_id.lower(), ids_by_lowercase, cutoff=0.5)
    ]
    hints.append(create_hint("overview", why="list the Works"))
    raise Refused(f"there is no Work {work_id}; add a goal to create it", *hints)

"""Starts a Run for existing commits. It enters at the first check, on its own branch."""

from pathlib import Path

from anyio.to_thread import run_sync
from msgspec import Struct
from msgspec.structs import replace

from buildbeat.common.errors import BadInput, Busy, Refused, create_hint
from buildbeat.common.record import compute_digest
from buildbeat.common.slug import create_slug
from buildbeat.config.model import RunConfig
from buildbeat.git.command import run_git, try_git
from buildbeat.git.repository import (
    find_merge_base,
    get_default_branch,
    get_tree_id,
    is_ancestor,
    resolve_branch,
    resolve_commit,
)
from buildbeat.git.status import read_status
from buildbeat.kernel.rules import Rules
from buildbeat.kernel.scope import format_list
from buildbeat.pool.dispatch import dispatch_manual_start
from buildbeat.runner.decisions.work_decisions import write_accepted_artifacts
from buildbeat.runner.start import start_run
from buildbeat.runner.user import identify_user
from buildbeat.runner.work_config import load_work_config
from buildbeat.services.context import RequestContext
from buildbeat.services.hooks import create_run_hooks
from buildbeat.services.runs import RunResult, execute_run
from buildbeat.store.layout import Repo
from buildbeat.store.locks import has_active_runner, wait_for_lock
from buildbeat.store.runs.history import list_runs
from buildbeat.store.works.work import REVIEW_PLAN_HEADER, is_planned_by_review


class _PreparedReview(Struct, frozen=True, kw_only=True):
    config: RunConfig
    head: str
    #: The branch that the commits will be merged into, if it is known.
    target: str | None


async def review_commits(
    context: RequestContext,
    revision: str | None = None,
    *,
    base: str | None = None,
    fix: bool = False,
    work_id: str | None = None,
    config_path: Path | None = None,
    wait: bool = False,
) -> RunResult:
    """Verify and review the commits from `base` to `revision`. The fixer runs only with `fix`."""
    run_hooks = create_run_hooks(context, wait=wait)  # validates notify.yaml before a Work is created
    review = await run_sync(_prepare_review, context, revision or "HEAD", base, fix, work_id, config_path)
    return await execute_run(
        context,
        lambda: start_run(review.config, attempt_new=True, head=review.head, target=review.target, run_hooks=run_hooks),
    )


def _prepare_review(
    context: RequestContext, revision: str, base: str | None, fix: bool, work_id: str | None, config_path: Path | None
) -> _PreparedReview:
    repository = context.repository
    checkout = _select_checkout(context)
    head = _require_commit(checkout, revision)
    branch = resolve_branch(checkout, revision)
    default_branch = get_default_branch(repository.root)
    base_revision = base or default_branch
    if not base_revision:
        raise BadInput("the repository has no default branch, such as main; name the base revision with --base")
    base_commit = _find_fork_point(checkout, base_revision, head, use_upstream=not base)
    uncommitted_paths = _list_uncommitted_paths(checkout, head)
    if get_tree_id(repository.root, base_commit) == get_tree_id(repository.root, head):
        raise _create_empty_diff_error(checkout, branch, base_revision, head, is_dirty=bool(uncommitted_paths))

    default_work_id = _derive_work_id(branch, head)
    config = load_work_config(repository, config_path, work_id or (None if config_path else default_work_id), {})
    work_id = config.work or default_work_id
    rules = _derive_review_rules(config.rules, fix)
    _write_plan(context, work_id, base_commit, head)
    target = resolve_branch(checkout, base_revision) or _find_previous_target(repository, work_id, base_commit)
    config = dispatch_manual_start(replace(config, work=work_id, base=base_commit, rules=rules))
    if uncommitted_paths:
        context.listener.on_warning(f"uncommitted changes are not reviewed: {format_list(uncommitted_paths, 5)}")
    return _PreparedReview(config=config, head=head, target=target or default_branch)


def _select_checkout(context: RequestContext) -> Path:
    """Return the working directory if it is in a worktree of the repository, because that defines HEAD."""
    arguments = ("rev-parse", "--path-format=absolute", "--git-common-dir")
    root = context.repository.root
    is_same_repository = try_git(context.working_directory, *arguments) == try_git(root, *arguments)
    return context.working_directory if is_same_repository else root


def _find_previous_target(repository: Repo, work_id: str, base_commit: str) -> str | None:
    """The hint that repeats a review passes `--base` as a commit, which does not identify the target branch."""
    runs = reversed(list_runs(repository))
    return next((run.target for run in runs if run.work == work_id and run.base == base_commit), None)


def _require_commit(checkout: Path, revision: str) -> str:
    if commit := resolve_commit(checkout, revision):
        return commit
    if ".." in revision:
        raise BadInput(f"{revision} is a range; pass its end as REV and its start as --base")
    if revision == "HEAD":
        raise BadInput("the repository has no commit yet")
    raise BadInput(f"there is no commit or branch {revision}")


def _find_fork_point(checkout: Path, base_revision: str, head: str, *, use_upstream: bool) -> str:
    """Without `use_upstream`, a base that is behind its upstream adds other users' commits to the review."""
    merge_base = find_merge_base(checkout, _require_commit(checkout, base_revision), head)
    if not merge_base:
        raise Refused(f"{head[:12]} has no history in common with {base_revision}; pass a different --base")
    upstream_base = find_merge_base(checkout, f"{base_revision}@{{upstream}}", head) if use_upstream else None
    if upstream_base and is_ancestor(checkout, merge_base, upstream_base):
        return upstream_base
    return merge_base


def _list_uncommitted_paths(checkout: Path, head: str) -> list[str]:
    status = read_status(checkout)
    if status.head != head:
        return []
    return [path for path in status.paths if not path.startswith(("delivery/", ".buildbeat/"))]


def _create_empty_diff_error(
    checkout: Path, branch: str | None, base_revision: str, head: str, *, is_dirty: bool
) -> Refused:
    short_head = head[:12]
    message = f"there is nothing to review: {branch or short_head} has no changes relative to {base_revision}"
    if is_dirty:
        return Refused(f"{message}; uncommitted changes are never reviewed, so commit them on a branch first")
    if not resolve_commit(checkout, f"{head}^"):
        return Refused(message)
    return Refused(message, create_hint("review", short_head, "--base", f"{short_head}^", why="review its last commit"))


def _derive_work_id(branch: str | None, head: str) -> str:
    """Return the same id for every review of a branch, and different ids for branches with the same slug."""
    name = branch or head[:12]
    slug = create_slug(name)
    if slug == name:
        return f"REVIEW-{slug}"
    return f"REVIEW-{slug}-{compute_digest(name.encode(errors='surrogateescape'))[-4:]}"


def _derive_review_rules(rules: Rules, fix: bool) -> Rules:
    """Return `rules` with the first check as the entry step, and the fixer disabled unless `fix`."""
    evaluation_steps = rules.list_evaluation_steps()
    if not evaluation_steps:
        raise BadInput(f"workflow {rules.workflow.name} has no check or review step, so it cannot evaluate a commit")
    fix_step = rules.get_fix_step()
    disabled_worker = rules.get_step(fix_step).worker if fix_step and not fix else None
    return replace(rules, entry=evaluation_steps[0].id, idle_workers=(disabled_worker,) if disabled_worker else ())


def _write_plan(context: RequestContext, work_id: str, base_commit: str, head: str) -> None:
    """Write the commit messages as the accepted plan, unless the Work has its own plan."""
    repository = context.repository
    identify_user(repository, context.user)
    log_options = ("--reverse", "--no-show-signature", "--format=### %h %s%n%n%b")
    log = run_git(repository.root, "log", *log_options, f"{base_commit}..{head}")
    text = f"The change is already committed. Its commit messages describe its purpose.\n\n{log.strip()}\n"
    with wait_for_lock(repository, "new-work"):
        _require_no_active_run(repository, work_id)
        if not repository.get_artifact_path(work_id, "plan").is_file() or is_planned_by_review(repository, work_id):
            write_accepted_artifacts(
                repository, work_id, {"plan": REVIEW_PLAN_HEADER + text.encode(errors="replace")}, context.user
            )


def _require_no_active_run(repository: Repo, work_id: str) -> None:
    """A new plan would make an active Run of the Work stale."""
    for run in list_runs(repository):
        if run.work == work_id and run.is_open and has_active_runner(repository, run.id):
            hint = create_hint("watch", "--run", run.id, why="follow its output")
            raise Busy(f"{run.id} of {work_id} is still running", hint)

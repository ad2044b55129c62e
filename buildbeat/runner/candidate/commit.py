"""Commits the staged changes of a Run's worktree, with the user's hooks and signing."""

import re

from anyio.to_thread import run_sync
from msgspec import Struct
from msgspec.structs import replace

from buildbeat.config.commit import PLACEHOLDER, CommitSettings
from buildbeat.config.run import PROJECT_FILE
from buildbeat.execution.environment import build_worker_environment
from buildbeat.execution.local import sandbox
from buildbeat.git import command
from buildbeat.git.worktree.private_common import PRIVATE_DIRECTORY
from buildbeat.git.worktree.worktree import Worktree, get_fallback_identity
from buildbeat.kernel import scope
from buildbeat.kernel.title import extract_title
from buildbeat.runner.attempt.context import AttemptContext, ExecutionResult
from buildbeat.runner.attempt.denied_writes import explain_denied_write
from buildbeat.runner.attempt.launch import WorkerCommand, build_process_command, build_sandbox_policy, is_sandboxed
from buildbeat.runner.attempt.results import Failure
from buildbeat.runner.workspace.git_isolation import isolate_git_state
from buildbeat.store.works.work import ARTIFACTS

#: The variables for identity, signing, and the switches of hook managers.
_GIT_VARIABLE_PATTERN = (
    r"GIT_(AUTHOR|COMMITTER|CONFIG|EXEC|SSH)\w*|EMAIL|TZ|GPG_TTY|GNUPGHOME|SSH_AUTH_SOCK|SSH_ASKPASS|(WAYLAND_)?DISPLAY"
    r"|DBUS_SESSION_BUS_ADDRESS|XDG_\w+|HUSKY|SKIP|PRE_COMMIT_HOME|LEFTHOOK"
)
#: A commit would otherwise wait for `git gc`, which then outlives the step.
_NO_MAINTENANCE_OPTIONS = ("-c", "gc.auto=0", "-c", "maintenance.auto=false")
#: Git writes this file after the pre-commit hook has passed, and before it runs the hooks that check the message.
_MESSAGE_FILE = "COMMIT_EDITMSG"


class CommitResult(Struct, frozen=True):
    head: str
    failure: Failure | None = None
    #: The tree that was staged again after a hook rewrote files.
    restaged_tree: str | None = None


async def commit_staged_changes(context: AttemptContext) -> CommitResult:
    """Commit the index. If a hook rewrites files, as formatters do, stage them and retry once."""
    worktree = context.worktree
    restaged_tree = None
    for is_last_try in (False, True):
        if not await run_sync(_has_staged_changes, worktree):
            break
        execution = await _run_git_commit(context)
        status = await run_sync(worktree.read_status)
        if status.untracked:  # the worker's files are staged, so a hook created these
            await run_sync(worktree.remove_untracked_files)
        if execution.exit_status.code != 0 and (is_last_try or not await run_sync(_has_unstaged_changes, worktree)):
            failure = await run_sync(_classify_commit_failure, context, execution)
            return CommitResult(context.state.head, failure, restaged_tree)
        execution.log_path.unlink()
        if not status.changed:
            return CommitResult(status.head)
        restaged_tree = await run_sync(worktree.stage_all)
    status = await run_sync(worktree.read_status)
    if status.changed:
        problem = f"it left changes that could not be committed: {scope.format_list(status.changed)}"
        return CommitResult(status.head, Failure.from_violation("strayed", problem), restaged_tree)
    return CommitResult(status.head)


async def _run_git_commit(context: AttemptContext) -> ExecutionResult:
    worktree = context.worktree
    env = await run_sync(build_commit_environment, worktree)
    (worktree.git_dir / _MESSAGE_FILE).unlink(missing_ok=True)
    async with isolate_git_state(context):
        options: tuple[str, ...] = ()
        if is_sandboxed(context):
            hooks_directory = worktree.git_dir / PRIVATE_DIRECTORY / "hooks"
            policy = build_sandbox_policy(context)
            wrapper_directory = sandbox.create_sandboxed_hooks(policy, hooks_directory, context.get_path("scratch"))
            options = ("-c", f"core.hooksPath={wrapper_directory}")
        argv = ("git", *options, *build_commit_arguments(_build_message(context), context.resources.config.commit))
        process_command = build_process_command(WorkerCommand(argv, env), context.worker, worktree.path)
        return await context.run_command(process_command, ("git", "commit"), ".commit")


def build_commit_arguments(message: str, settings: CommitSettings) -> list[str]:
    """Return Git's arguments for a commit with `message` and the trailers in `settings`."""
    arguments = [*_NO_MAINTENANCE_OPTIONS, "commit", "--quiet", "--message", message]
    arguments += [f"--trailer={trailer}" for trailer in settings.trailers]
    return [*arguments, "--signoff"] if settings.sign_off else arguments


def _build_message(context: AttemptContext) -> str:
    """Return a message in the Conventional Commits format, which many commit-msg hooks require."""
    state = context.state
    if context.step.kind == "check":
        subject = f"chore: keep what {context.step.id} rewrote"
    elif not state.rules.is_fixing(context.step):
        subject = f"feat: {_describe_work(context)}"[:72].rstrip(". ")
    else:
        subject = "fix: address the failed checks and review findings"
    values = {
        "subject": subject,
        "title": _describe_work(context),
        "work": state.work,
        "run": state.id,
        "step": context.name,
    }
    return re.sub(PLACEHOLDER, lambda match: values[match[1]], context.resources.config.commit.message)


def _describe_work(context: AttemptContext) -> str:
    """Return the Work's title without its id, which is in a trailer. commitlint rejects an initial capital."""
    work = context.state.work
    paths = (context.session.repo.get_bound_artifact_path(context.state.id, name) for name in ARTIFACTS)
    title = extract_title(
        *(context.sanitize_text(path.read_text("utf-8", errors="replace")) for path in paths if path.exists())
    )
    description = title.removeprefix(f"{work}: ") or work
    return re.sub(r"^\w+", lambda match: match[0].lower(), description) if description[0].isupper() else description


def build_commit_environment(worktree: Worktree) -> dict[str, str]:
    """Return a worker's variables plus those that Git needs, since hooks run code that a worker wrote."""
    git_variables = {
        name: value
        for name, value in command.get_git_environment().items()
        if re.fullmatch(_GIT_VARIABLE_PATTERN, name)
    }
    env = build_worker_environment(git_variables, inherit=False) | worktree.ceiling_environment
    return env if worktree.try_git("var", "GIT_COMMITTER_IDENT") else get_fallback_identity() | env


def _is_message_refused(worktree: Worktree) -> bool:
    """Git also writes the message file before it finds that a hook left nothing to commit."""
    return (worktree.git_dir / _MESSAGE_FILE).exists() and _has_staged_changes(worktree)


def _has_staged_changes(worktree: Worktree) -> bool:
    return bool(worktree.list_merge_heads()) or worktree.try_git("diff-index", "--cached", "--quiet", "HEAD") != ""


def _has_unstaged_changes(worktree: Worktree) -> bool:
    return worktree.try_git("diff", "--quiet", "--no-ext-diff") != ""


def _classify_commit_failure(context: AttemptContext, execution: ExecutionResult) -> Failure:
    """Git exits with 1 when a hook refuses the commit, and with 128 when it cannot commit, as when signing fails."""
    log = context.create_failure_log(execution)
    if execution.exit_status.code != 1:
        problem = f"git commit {execution.exit_status.problem or 'failed'}; the changes are still in the worktree"
        return replace(Failure.from_infrastructure(problem), log=log)
    failure = Failure("a commit hook failed, and the changes are still in the worktree", violation="hook", log=log)
    if is_sandboxed(context) and (denial := explain_denied_write(context, execution.live_files, failure)):
        return denial
    if not _is_message_refused(context.worktree):
        return replace(failure, problem="a commit hook refused the changes, which are still in the worktree")
    config_path = context.resources.config.path
    config_name = context.session.repo.get_relative_path(config_path.resolve()) if config_path else PROJECT_FILE
    problem = (
        "a commit-msg hook refused the commit message; the changes are still in the worktree. "
        f"Set commit.signOff, commit.trailers or commit.message in {config_name}"
    )
    return replace(failure, problem=problem, status="crashed", is_infrastructure=True)

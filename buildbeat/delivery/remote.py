"""Git operations for a pull request: resolving its remote, fetching its target and pushing its branch."""

import re
from pathlib import Path

from buildbeat.common.errors import Refused
from buildbeat.config.settings import DeliverySettings
from buildbeat.delivery.network import RemoteFailed, run_network_command
from buildbeat.git.command import query_git, run_git
from buildbeat.git.repository import resolve_commit
from buildbeat.kernel.delivery_events import PublishRequest

#: A push runs the project's pre-push hook, which may be its whole test suite.
_PUSH_TIMEOUT_SECONDS = 1800
_FETCH_TIMEOUT_SECONDS = 300
_REMOTE_URL_PATTERN = r"(?:\w+://(?:[^/]*@)?([^/:]+)(?::\d+)?/|(?:[^/]*@)?([^/:]+):/?)([\w.-]+/[\w.-]+?)(?:\.git)?/?"


def resolve_destination(root: Path, settings: DeliverySettings, target: str) -> tuple[str, str]:
    """Return the remote and its name for `target`, which may be a remote-tracking branch such as `origin/main`."""
    remotes = run_git(root, "remote").split()
    tracked_remote = query_git(root, "config", f"branch.{target}.remote")
    if not resolve_commit(root, f"refs/heads/{target}") and target.partition("/")[0] in remotes:
        tracked_remote, _, target = target.partition("/")
    remote = settings.remote or (tracked_remote if tracked_remote in remotes else None) or "origin"
    if remote not in remotes:
        raise Refused(f"there is no remote {remote} to push to; add it, or set delivery.remote")
    return remote, target


def resolve_repository(root: Path, settings: DeliverySettings, remote: str) -> str:
    """Return HOST/OWNER/NAME of `remote`. By default, gh would prefer a remote named `upstream`."""
    if configured := settings.repository:
        return configured if configured.count("/") == 2 else f"github.com/{configured}"
    for url in (query_git(root, "remote", "get-url", remote), query_git(root, "config", f"remote.{remote}.url")):
        if match := re.fullmatch(_REMOTE_URL_PATTERN, url or ""):
            return f"{match[1] or match[2]}/{match[3]}"
    raise Refused(f"the URL of {remote} is not a GitHub repository; set delivery.repository: OWNER/NAME")


def fetch_branch(root: Path, remote: str, branch: str) -> str:
    """Update the remote-tracking ref of `branch` and return its tip. No local branch changes."""
    ref = f"refs/remotes/{remote}/{branch}"
    options = ("--quiet", "--no-tags", "--no-recurse-submodules", "--no-write-fetch-head", "--no-auto-gc")
    _run_remote_git(root, _FETCH_TIMEOUT_SECONDS, "fetch", *options, "--", remote, f"+refs/heads/{branch}:{ref}")
    return run_git(root, "rev-parse", ref)


def fetch_branch_tip(root: Path, request: PublishRequest) -> str:
    """Return the commit of `request.branch` on the remote, or an empty string if the branch does not exist."""
    ref = f"refs/heads/{request.branch}"
    output = _run_remote_git(root, _FETCH_TIMEOUT_SECONDS, "ls-remote", "--", request.remote, ref)
    rows = (line.split("\t") for line in output.splitlines())
    return next((commit for commit, name in rows if name == ref), "")


def push_candidate(root: Path, request: PublishRequest, tip: str) -> None:
    """Push only the candidate, and only if the remote branch is still at `tip`."""
    ref = f"refs/heads/{request.branch}"
    options = ("--quiet", "--no-follow-tags", "--recurse-submodules=no", f"--force-with-lease={ref}:{tip}")
    _run_remote_git(root, _PUSH_TIMEOUT_SECONDS, "push", *options, "--", request.remote, f"{request.candidate}:{ref}")


def _run_remote_git(root: Path, timeout_seconds: int, *args: str) -> str:
    result = run_network_command(root, "git", *args, timeout_seconds=timeout_seconds)
    if result.returncode:
        raise RemoteFailed(f"git {args[0]} failed: {(result.stdout + result.stderr).strip()[-2000:]}")
    return result.stdout

"""The sandbox's mounts. Every path that is not named here is visible and read-only."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from os.path import realpath
from pathlib import Path

from msgspec import Struct

from buildbeat.execution.local.sandbox.agent_state import prepare_agent_paths
from buildbeat.execution.local.sandbox.caches import create_cache_paths, list_shell_caches
from buildbeat.git.command import run_git
from buildbeat.git.worktree.worktree import get_git_directory
from buildbeat.store.layout import Repo

_CREDENTIAL_PATHS = (
    *(".ssh", ".gnupg", ".password-store", ".local/share/keyrings", ".netrc", ".vault-token"),
    *(".git-credentials", ".config/git/credentials", ".config/gh", ".config/hub", ".config/glab-cli"),
    *(".aws", ".azure", ".config/gcloud", ".kube", ".docker/config.json"),
    *(".pypirc", ".cargo/credentials", ".cargo/credentials.toml", ".gem/credentials"),
    *(".config/pypoetry/auth.toml", ".local/share/uv/credentials", ".config/composer/auth.json", ".composer/auth.json"),
    ".terraform.d/credentials.tfrc.json",
)
#: Hidden only if they match. Without a token, these files only say where packages come from, which builds need.
_REGISTRY_TOKEN_PATTERNS = {
    ".npmrc": rb"_auth|_password",
    ".yarnrc.yml": rb"npmAuth(Token|Ident)",
    **dict.fromkeys((".config/pip/pip.conf", ".pip/pip.conf"), rb"://[^/\s]+@"),
    ".gradle/gradle.properties": rb"(?im)^[^#!=:\n]*(password|token|secret|key)[^=:\n]*[=:]",
    ".bundle/config": rb'(?m)^BUNDLE_\w+__\w+: "[^/:"]+:[^/]',
}
#: Files in the common directory are exposed as symlinks, which cost less than mounts. Git needs these as real files.
_UNLINKABLE_GIT_FILES = ("HEAD", "packed-refs")


class SandboxPolicy(Struct, frozen=True, kw_only=True):
    #: The main checkout.
    repo: Path
    worktree: Path
    run: str
    is_read_only: bool = False
    #: `worktree` is a verification checkout: it has its own `.git`, and the repository is entirely read-only.
    is_standalone: bool = False
    #: Paths that stay read-only inside a writable directory, except where `worktree` lies below them.
    read_only_paths: tuple[Path, ...] = ()
    #: Files of the main checkout, by relative path, over which the versions in `worktree` are mounted.
    redirected_files: tuple[str, ...] = ()
    #: Existing directories inside the main checkout that this attempt must write.
    writable: tuple[Path, ...] = ()
    #: The config's `writablePaths`. A missing one is created as a directory.
    writable_paths: tuple[Path, ...] = ()
    #: The worker's `env:`, which can relocate a cache or an agent's state.
    environment: dict[str, str] = {}
    #: The state and credentials of every agent, relative to HOME. All are hidden, except those in `keep`.
    hidden_home_paths: tuple[str, ...]
    #: The state and credentials of the agent that runs, relative to HOME. They stay visible.
    visible_home_paths: tuple[str, ...] = ()
    #: Saves a Git call if the caller has already resolved them.
    git_directories: "GitDirectories | None" = None


class GitDirectories(Struct, frozen=True):
    #: The worktree's own Git directory, `.git/worktrees/NAME`.
    worktree_specific: Path
    common: Path
    hooks: Path

    @classmethod
    def from_worktree(cls, worktree: Path) -> "GitDirectories":
        own = get_git_directory(worktree).resolve()
        common = (own / os.fsdecode((own / "commondir").read_bytes()).strip()).resolve()
        return cls(own, common, Path(run_git(worktree, "rev-parse", "--path-format=absolute", "--git-path", "hooks")))

    @property
    def shared(self) -> Path:
        """The repository's Git directory. While a command runs in the worktree, `common` is a private copy of it."""
        return self.worktree_specific.parents[1]

    @property
    def real_branches(self) -> Path:
        """The mount point of the Runs' real branches, of which the worker gets a private copy."""
        return self.common / "buildbeat-branches"


class _Mount(Struct, frozen=True):
    """Paths are strings for speed, since dozens are computed before every step."""

    option: str
    target: str
    source: str = ""


def _mount_read_only(path: str | Path) -> _Mount:
    real_path = realpath(path)
    return _Mount("--ro-bind-try", real_path, real_path)


def _mount_writable(path: str | Path) -> _Mount:
    real_path = realpath(path)
    return _Mount("--bind-try", real_path, real_path)


def _mount_tmpfs(directory: str | Path) -> _Mount:
    """Return a mount that replaces `directory` with an empty one, which is discarded with the sandbox."""
    return _Mount("--tmpfs", realpath(directory))


def _mount_empty_file(file: str | Path) -> _Mount:
    return _Mount("--dev-bind", realpath(file), os.devnull)


def build_mount_options(
    sandbox_policy: SandboxPolicy, git_directories: GitDirectories, *, has_private_stash: bool
) -> list[str]:
    """Return bubblewrap's options. A deeper path takes precedence, and of two mounts on one path the later."""
    if sandbox_policy.is_read_only or sandbox_policy.is_standalone:
        git_mounts = _list_read_only_git_mounts(git_directories)
    else:
        git_mounts = _list_writable_git_mounts(git_directories, sandbox_policy.worktree, has_private_stash)
    requested = (
        *_list_shared_mounts(sandbox_policy),
        *_list_protective_mounts(sandbox_policy, git_directories),
        *git_mounts,
        *map(_mount_writable, sandbox_policy.writable),
        *_list_redirect_mounts(sandbox_policy),
    )
    by_target = {mount.target: mount for mount in requested}
    ordered = sorted(by_target.values(), key=lambda mount: mount.target.split("/"))
    effective = (mount for mount in ordered if not _is_redundant(mount, by_target))
    return [argument for mount in effective for argument in (mount.option, mount.source, mount.target) if argument]


def is_denied_by_default(path: str, sandbox_policy: SandboxPolicy, git_directories: GitDirectories) -> bool:
    """Return whether `path` is read-only only because nothing allows it, so that `writablePaths` is the remedy."""
    target = _mount_read_only(path)
    protected = (*_list_protective_mounts(sandbox_policy, git_directories), _mount_read_only(git_directories.common))
    if any(_is_within(target, mount.target) for mount in protected):
        return False
    if target.target.removesuffix(".lock") == realpath(Path.home() / ".gitconfig"):
        return False
    shared = {mount.target: mount for mount in _list_shared_mounts(sandbox_policy)}
    enclosing = shared.get(target.target) or _get_parent_mount(target.target, shared)
    return enclosing.option == "--ro-bind-try"


def _get_parent_mount(path: str, by_target: Mapping[str, _Mount]) -> _Mount:
    while path := path.rpartition("/")[0]:
        if path in by_target:
            return by_target[path]
    return by_target.get("/") or _Mount("--ro-bind-try", "/", "/")


def _is_redundant(mount: _Mount, by_target: Mapping[str, _Mount]) -> bool:
    """bubblewrap reads the whole mount table for each bind, so one that changes nothing is worth omitting."""
    parent = _get_parent_mount(mount.target, by_target)
    is_plain_bind = mount.source == mount.target and parent.source == parent.target
    return is_plain_bind and mount.option == parent.option and mount.target != "/"


def _list_shared_mounts(sandbox_policy: SandboxPolicy) -> Iterator[_Mount]:
    """Yield the mounts outside the repository. `writable_paths` can override each of them."""
    home = realpath(Path.home())
    environment = {**os.environ, "HOME": home, **sandbox_policy.environment}
    temporary = {"/tmp", "/var/tmp", "/dev/shm", os.environ.get("TMPDIR", ""), environment.get("TMPDIR", "")}
    temporary_mounts = [_mount_writable(path) for path in temporary if path.startswith("/") and realpath(path) != "/"]
    yield from map(_mount_writable, create_cache_paths(environment, sandbox_policy.worktree))
    if home != "/":
        yield _mount_read_only(home)
    yield from temporary_mounts
    repository = _mount_read_only(sandbox_policy.repo)
    if any(_is_within(repository, mount.target) for mount in temporary_mounts):
        yield from map(_mount_read_only, _list_repositories(Path(repository.target).parent))
    yield from map(_mount_read_only, list_shell_caches(home))
    yield from _list_hiding_mounts(
        f"{home}/{path}" for path in sandbox_policy.hidden_home_paths if path not in sandbox_policy.visible_home_paths
    )
    for home_path in sandbox_policy.visible_home_paths:
        paths = prepare_agent_paths(home_path, environment, sandbox_policy.worktree)
        yield from map(_mount_writable, paths.writable)
        yield from map(_mount_read_only, paths.read_only)
        yield from map(_mount_tmpfs, paths.private)
    for path in sandbox_policy.writable_paths:
        if not os.path.lexists(path):
            path.mkdir(parents=True, exist_ok=True)
        yield _mount_writable(path)


def _list_repositories(directory: Path) -> list[str]:
    """Return the checkouts and bare repositories directly in `directory`."""
    with os.scandir(directory) as entries:
        paths = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    return [path for path in paths if os.access(f"{path}/.git", os.F_OK) or os.access(f"{path}/refs/heads", os.F_OK)]


def _list_protective_mounts(sandbox_policy: SandboxPolicy, git_directories: GitDirectories) -> Iterator[_Mount]:
    """Yield the mounts that apply even inside one of `writable_paths`."""
    home = Path.home()
    yield from (_mount_read_only(f"{home}/{name}") for name in (".gitconfig", ".config/git"))
    yield from _list_hiding_mounts(f"{home}/{name}" for name in _CREDENTIAL_PATHS)
    for name, pattern in _REGISTRY_TOKEN_PATTERNS.items():
        if os.access(home / name, os.R_OK) and re.search(pattern, (home / name).read_bytes()):
            yield _mount_empty_file(home / name)
    yield from _list_hiding_mounts(_list_key_agent_paths(sandbox_policy.environment))
    yield from _list_checkout_mounts(sandbox_policy, git_directories)
    yield from map(_mount_read_only, sandbox_policy.read_only_paths)


def _list_redirect_mounts(sandbox_policy: SandboxPolicy) -> Iterator[_Mount]:
    root = realpath(sandbox_policy.repo)
    checkout = realpath(sandbox_policy.worktree)
    for path in sandbox_policy.redirected_files:
        source = f"{checkout}/{path}"
        target = f"{root}/{path}"
        if realpath(source) == source and realpath(target) == target and Path(target).is_file():
            yield _Mount("--ro-bind", target, source) if Path(source).is_file() else _mount_empty_file(target)


def _list_key_agent_paths(worker_environment: Mapping[str, str]) -> Iterator[str]:
    """Yield the sockets of the SSH and GPG agents, except those that the worker's `env:` names."""
    yield f"/run/user/{os.getuid()}/gnupg"
    for name in ("SSH_AUTH_SOCK", "GNUPGHOME"):
        if (path := os.environ.get(name, "")).startswith("/") and worker_environment.get(name) != path:
            yield path


def _list_hiding_mounts(paths: Iterable[str]) -> Iterator[_Mount]:
    for path in paths:
        if os.access(path, os.F_OK):
            yield _mount_tmpfs(path) if Path(path).is_dir() else _mount_empty_file(path)


def _list_checkout_mounts(sandbox_policy: SandboxPolicy, git_directories: GitDirectories) -> Iterator[_Mount]:
    repo = Repo(sandbox_policy.repo.resolve())
    gitdir_files = git_directories.shared.glob("worktrees/*/gitdir")
    checkouts = [
        (gitdir_file.parent / os.fsdecode(gitdir_file.read_bytes()).rstrip("\n")).parent for gitdir_file in gitdir_files
    ]
    checkouts += [git_directories.shared.parent if git_directories.shared.name == ".git" else git_directories.shared]
    yield _mount_read_only(repo.root)
    yield from (
        mount for mount in map(_mount_read_only, (repo.runtime, *checkouts)) if not _is_within(mount, repo.root)
    )
    create_mount = _mount_read_only if sandbox_policy.is_read_only else _mount_writable
    worktree_mount = create_mount(sandbox_policy.worktree)
    yield worktree_mount
    if git_directories.hooks.is_dir():
        hooks_mount = _mount_read_only(git_directories.hooks)
        if not _is_within(hooks_mount, worktree_mount.target):
            yield hooks_mount


def _is_within(mount: _Mount, directory: str | Path) -> bool:
    return f"{mount.target}/".startswith(f"{directory}/")


def _list_read_only_git_mounts(git_directories: GitDirectories) -> Iterator[_Mount]:
    yield _mount_read_only(git_directories.common)
    with os.scandir(git_directories.common) as entries:
        yield from (_mount_read_only(entry.path) for entry in entries if entry.is_symlink())


def _list_writable_git_mounts(
    git_directories: GitDirectories, worktree: Path, has_private_stash: bool
) -> Iterator[_Mount]:
    """Yield the mounts that let a worker commit. Hooks need `has_private_stash`: lint-staged stashes its backup."""
    real_common_directory = git_directories.common / "buildbeat-real"
    yield _Mount("--ro-bind", str(real_common_directory), str(git_directories.common))
    yield from _list_read_only_entry_mounts(git_directories.common, link_directory=real_common_directory)
    if has_private_stash:
        yield from _list_read_only_entry_mounts(git_directories.common / "refs", excluded_name="stash")
        yield _mount_tmpfs(git_directories.common / "logs")
    yield from _list_worktree_git_mounts(git_directories, worktree)
    yield from _list_branch_mounts(git_directories)


def _list_read_only_entry_mounts(
    directory: Path, *, excluded_name: str = "", link_directory: Path | None = None
) -> Iterator[_Mount]:
    """Yield mounts that make the entries of `directory` read-only, except `excluded_name`.

    New files are allowed but discarded, because Git creates lock files here even to change something else.
    """
    tmpfs_mount = _mount_tmpfs(directory)
    yield tmpfs_mount
    with os.scandir(tmpfs_mount.target) as entries:
        for entry in entries:
            if entry.name == excluded_name or entry.name.endswith(".lock"):
                continue
            if entry.is_symlink():
                target_mount = _mount_read_only(entry.path)
                yield target_mount
                yield _Mount("--symlink", entry.path, target_mount.target)
            elif link_directory and entry.is_file() and entry.name not in _UNLINKABLE_GIT_FILES:
                yield _Mount("--symlink", entry.path, f"{link_directory}/{entry.name}")
            else:
                yield _Mount("--ro-bind-try", entry.path, entry.path)


def _list_worktree_git_mounts(git_directories: GitDirectories, worktree: Path) -> Iterator[_Mount]:
    # Only an existing path can be mounted read-only.
    (git_directories.worktree_specific / "buildbeat").mkdir(exist_ok=True)
    (git_directories.worktree_specific / "config.worktree").open("a").close()
    if shutil.which("git-lfs"):
        (git_directories.common / "lfs").mkdir(exist_ok=True)
    yield from map(
        _mount_writable,
        (git_directories.common / "objects", git_directories.common / "lfs", git_directories.worktree_specific),
    )
    yield _mount_read_only(f"{worktree}/.git")
    for name in ("config.worktree", "buildbeat", "commondir", "gitdir"):
        yield _mount_read_only(f"{git_directories.worktree_specific}/{name}")


def _list_branch_mounts(git_directories: GitDirectories) -> Iterator[_Mount]:
    """Yield mounts that replace the Runs' branches with an empty directory, which `launcher.py` fills with copies."""
    common = git_directories.common
    if (common / "reftable").exists():
        return  # With reftable, all branches share one table, so the worker cannot update any.
    if not (common / "packed-refs").exists():
        # Otherwise `git gc` would move the worker's branch into a file that is discarded.
        yield _mount_empty_file(common / "packed-refs")
    for directory in (common / "refs/heads/run", common / "logs/refs/heads/run"):
        directory.mkdir(parents=True, exist_ok=True)
        yield _mount_tmpfs(directory)
    yield _Mount("--ro-bind", str(git_directories.real_branches), f"{common}/refs/heads/run")

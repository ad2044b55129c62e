import os
import shutil
import subprocess
import sys

import anyio
import psutil
import pytest

from buildbeat.agents import list_home_paths
from buildbeat.common.errors import Refused
from buildbeat.execution.local import sandbox
from buildbeat.execution.local.process import Command, run_command
from buildbeat.execution.local.sandbox import SandboxPolicy, create_sandboxed_hooks, wrap_command
from buildbeat.store.output.live import LiveFiles
from tests.support.project import wait_until

requires_sandbox = pytest.mark.skipif(bool(sandbox.get_blocking_reason()), reason=str(sandbox.get_blocking_reason()))


def run_shell(directory, line):
    result = subprocess.run(["sh", "-ec", line], cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def run_sandboxed(sandbox_policy, *argv, **options):
    return subprocess.run(
        wrap_command(argv, sandbox_policy), cwd=sandbox_policy.worktree, capture_output=True, text=True, **options
    )


def run_sandboxed_shell(sandbox_policy, line):
    return run_sandboxed(sandbox_policy, "sh", "-ec", line)


def create_policy(repo, **fields):
    run_shell(repo, "git worktree add -q -b run/A .buildbeat/worktrees/A")
    return SandboxPolicy(
        repo=repo, worktree=repo / ".buildbeat/worktrees/A", run="A", hidden_home_paths=list_home_paths(), **fields
    )


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    (home / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.invalid\n[protocol]\nallow = always\n")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("GIT_CONFIG_GLOBAL", raising=False)
    return home


@pytest.fixture
def repo(tmp_path, home):
    repo = tmp_path / "the user's repo"
    (repo / ".buildbeat/runtime/outputs").mkdir(parents=True)
    (repo / ".buildbeat/runtime/events.jsonl").write_text("ledger\n")
    run_shell(repo, "git init -qb main; echo one > file; git add file; git commit -qm one; git branch run/B")
    return repo


@pytest.fixture
def install_fake_bubblewrap(tmp_path, monkeypatch):
    """Return a function that makes a fake `bwrap` with the body `script` the only program on PATH."""

    def install(script):
        if script:
            (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / "bwrap").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(sys, "platform", "linux")

    return install


@pytest.mark.parametrize(
    ("script", "cause"), [(None, "not installed"), ("echo no permission >&2; exit 1", "no permission")]
)
def test_without_bubblewrap_auto_is_off_and_required_reports_the_cause(install_fake_bubblewrap, script, cause):
    install_fake_bubblewrap(script)
    assert sandbox.resolve_level("auto") == "off"
    with pytest.raises(Refused, match=cause):
        sandbox.resolve_level("required")


def test_bubblewrap_is_probed_again_after_a_failure(install_fake_bubblewrap):
    install_fake_bubblewrap("exit 1")
    assert sandbox.resolve_level("auto") == "off"
    install_fake_bubblewrap("exit 0")
    assert sandbox.resolve_level("auto") == "bubblewrap"


def test_a_working_bubblewrap_is_used_unless_turned_off(install_fake_bubblewrap):
    install_fake_bubblewrap("exit 0")
    assert [sandbox.resolve_level(setting) for setting in ("auto", "required", "off")] == [
        "bubblewrap",
        "bubblewrap",
        "off",
    ]


@requires_sandbox
def test_worker_writes_only_its_worktree_caches_and_temporary_files(repo, home, tmp_path):
    sandbox_policy = create_policy(repo)
    run_shell(repo, "git worktree add -q .buildbeat/worktrees/B run/B; git worktree add -q ../elsewhere")
    run_shell(repo, 'git pack-refs; mkdir ../hooks; git config core.hooksPath "$PWD/../hooks"')
    worktree_git_directory = repo / ".git/worktrees/A"
    paths = [
        *(repo / name for name in ("file", "new", ".buildbeat/runtime/events.jsonl")),
        *(repo / ".buildbeat/worktrees" / name for name in ("B/file", "A/.git")),
        *(repo / ".git" / name for name in ("config", "hooks/pre-commit", "HEAD", "index", "packed-refs")),
        *(repo / ".git" / name for name in ("refs/heads/main", "worktrees/B/HEAD", "info/exclude")),
        *(worktree_git_directory / name for name in ("config.worktree", "buildbeat/note", "commondir")),
        *(tmp_path / "elsewhere/file", tmp_path / "hooks/pre-commit", home / ".gitconfig", home / "new"),
    ]
    script = 'for path; do if (echo x >> "$path"); then echo "$path"; fi; done'
    allowed = [sandbox_policy.worktree / "file", home / ".cache/file", tmp_path / "scratch"]
    written = run_sandboxed(sandbox_policy, "sh", "-c", script, "sh", *paths, *allowed).stdout
    assert written.splitlines() == [str(path) for path in allowed]


@requires_sandbox
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_worker_commits_on_its_own_branch_and_moves_no_other(repo, is_packed):
    sandbox_policy = create_policy(repo)
    run_shell(repo, "git pack-refs --all" if is_packed else "true")
    list_other_refs = "git for-each-ref | grep -v run/A; cat .git/config"
    before = run_shell(repo, list_other_refs)
    result = run_sandboxed_shell(sandbox_policy, "echo two > file; git commit -qam two; git log -1 --format=%s run/B")
    assert (result.returncode, result.stdout, result.stderr) == (0, "one\n", "")
    for arguments in ("update-ref refs/heads/main HEAD", "branch -f run/B", "branch run/C", "tag v1"):
        run_sandboxed_shell(sandbox_policy, f"git {arguments}")
    run_sandboxed_shell(sandbox_policy, "git branch -D run/B; git pack-refs --all; git config alias.x y")
    assert run_shell(repo, list_other_refs) == before
    assert run_shell(repo, "git log --format=%s run/A") == "two\none"
    assert run_shell(sandbox_policy.worktree, "git status --porcelain; git fsck --no-dangling") == ""


@requires_sandbox
def test_a_commit_survives_the_workers_own_gc(repo):
    run_sandboxed_shell(create_policy(repo), "git commit --allow-empty -m two; git gc --prune=now")
    assert run_shell(repo, "git fsck --no-dangling; git log --format=%s run/A") == "two\none"


@requires_sandbox
def test_a_reviewer_reads_its_worktree_and_writes_only_its_output(repo):
    outputs = repo / ".buildbeat/runtime/outputs"
    sandbox_policy = create_policy(repo, is_read_only=True, writable=(outputs,))
    assert run_sandboxed_shell(sandbox_policy, f'git status --short; cat file > "{outputs}/out"').returncode == 0
    assert (outputs / "out").read_text() == "one\n"
    for line in ("echo x > file", "touch new", "git commit --allow-empty -m x", "git checkout --detach"):
        assert "Read-only file system" in run_sandboxed_shell(sandbox_policy, line).stderr
    run_shell(repo, "git commit --allow-empty -m later")
    run_sandboxed_shell(sandbox_policy, "git -C ../../.. update-ref refs/heads/run/A main")
    assert run_shell(repo, "git log --format=%s run/A") == "one"


@requires_sandbox
def test_credentials_are_hidden_except_the_agents_own(repo, home):
    files = (".ssh/id", ".netrc", ".config/gh/hosts.yml", ".codex/auth.json", ".claude/own", ".cache/kept")
    for name in files:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(f"{name}\n")
    sandbox_policy = create_policy(repo, visible_home_paths=(".claude",))
    (home / ".npmrc").write_text("//host/:_authToken=dummy\n")
    assert (
        run_sandboxed_shell(sandbox_policy, f"cd; cat {' '.join(files)} .npmrc").stdout == ".claude/own\n.cache/kept\n"
    )
    (home / ".npmrc").write_text("fund=false\n")
    assert run_sandboxed_shell(sandbox_policy, "cat ~/.npmrc").stdout == "fund=false\n"


@requires_sandbox
def test_registry_credentials_of_package_managers_are_hidden(repo, home):
    names = (".config/pypoetry/auth.toml", ".local/share/uv/credentials/credentials.toml", ".composer/auth.json")
    for name in (*names, ".yarnrc.yml"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("npmAuthToken: dummy\n")
    sandbox_policy = create_policy(repo)
    assert run_sandboxed_shell(sandbox_policy, f"cd; cat {' '.join(names)} .yarnrc.yml").stdout == ""
    (home / ".yarnrc.yml").write_text("nodeLinker: pnp\n")
    assert run_sandboxed_shell(sandbox_policy, "cat ~/.yarnrc.yml").stdout == "nodeLinker: pnp\n"


@requires_sandbox
@pytest.mark.parametrize(
    ("content", "is_visible"),
    [("repoPassword=dummy\n", False), ("# no password: here\norg.gradle.daemon=false\n", True)],
)
def test_gradle_properties_are_hidden_only_with_a_credential(repo, home, content, is_visible):
    (home / ".gradle").mkdir(exist_ok=True)
    (home / ".gradle/gradle.properties").write_text(content)
    output = run_sandboxed_shell(create_policy(repo), "cat ~/.gradle/gradle.properties").stdout
    assert output == (content if is_visible else "")


@requires_sandbox
@pytest.mark.parametrize(
    ("line", "code"),
    [
        *(("true", 0), ("false", 1), ("exit 137", 137), ("kill -INT $$", -2), ("kill -PIPE $$", -13)),
        *(("kill -KILL $$", -9), ("kill -TERM $$", -15), ("ulimit -c 0; kill -SEGV $$", -11)),
    ],
)
def test_exit_code_and_signal_pass_through(repo, line, code):
    assert run_sandboxed_shell(create_policy(repo), line).returncode == code


@requires_sandbox
def test_arguments_streams_and_environment_pass_through(repo):
    script = 'cat; echo "$1 $WORD ${LC_CTYPE-unset}"; yes | head -1 >&2'
    env = {"PATH": os.environ["PATH"], "WORD": "a=b"}
    result = run_sandboxed(create_policy(repo), "sh", "-c", script, "sh", "$(it's *)", input="prompt\n", env=env)
    assert (result.stdout, result.stderr) == ("prompt\n$(it's *) a=b unset\n", "y\n")


@requires_sandbox
def test_a_program_or_a_sandbox_that_cannot_start_is_infrastructure(repo, tmp_path):
    sandbox_policy = create_policy(repo)
    result = run_sandboxed(sandbox_policy, "no-such-program")
    assert (result.returncode, "no-such-program" in result.stderr) == (75, True)
    argv = wrap_command(["true"], sandbox_policy)
    shutil.rmtree(repo / ".git")
    result = subprocess.run(argv, cwd=sandbox_policy.worktree, capture_output=True, text=True)
    assert (result.returncode, result.stderr[:6]) == (75, "bwrap:")


@requires_sandbox
def test_background_child_does_not_block_the_command(repo):
    result = run_sandboxed(create_policy(repo), "sh", "-c", "sleep 600 >/dev/null 2>&1 & echo $!", timeout=60)
    child = psutil.Process(int(result.stdout))
    child.kill()
    assert result.returncode == 0


@requires_sandbox
@pytest.mark.anyio
async def test_cancellation_terminates_the_workers_daemon_and_keeps_its_commits(repo, tmp_path):
    sandbox_policy = create_policy(repo)
    pid_path = tmp_path / "pid"
    daemon = f"(setsid sh -c 'echo $$ > {pid_path}.new; mv {pid_path}.new {pid_path}; exec sleep 600' &)"
    argv = wrap_command(["sh", "-ec", f"git commit --allow-empty -qm two; {daemon}; sleep 600"], sandbox_policy)
    async with anyio.create_task_group() as group:
        group.start_soon(
            run_command, Command(argv, sandbox_policy.worktree, os.environ), LiveFiles(tmp_path / "build-1")
        )
        await anyio.to_thread.run_sync(wait_until, pid_path.exists)
        child = psutil.Process(int(pid_path.read_text()))
        group.cancel_scope.cancel()
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE
    assert run_shell(repo, "git log -1 --format=%s run/A") == "two"


@requires_sandbox
def test_when_the_sandbox_is_killed_a_workers_commit_stays_staged(repo):
    sandbox_policy = create_policy(repo)
    assert (
        run_sandboxed_shell(sandbox_policy, "echo two > file; git commit -qam two; kill -KILL $PPID").returncode == 75
    )
    assert run_shell(sandbox_policy.worktree, "git status --porcelain") == "M  file"
    assert "commit: two" in run_shell(sandbox_policy.worktree, "git reflog")


@requires_sandbox
@pytest.mark.parametrize(
    "setup_line",
    [
        "git worktree add -q ../outer/inner",
        'git init -q ../outer; from=$PWD; cd ../outer; git submodule -q add "$from" inner',
    ],
)
def test_the_repository_may_be_a_linked_worktree_or_a_submodule(repo, tmp_path, setup_line):
    run_shell(repo, setup_line)
    sandbox_policy = create_policy(tmp_path / "outer/inner")
    assert run_sandboxed_shell(sandbox_policy, "echo two > file; git commit -qam two").returncode == 0
    assert run_shell(sandbox_policy.repo, "git log -1 --format=%s run/A") == "two"
    assert run_sandboxed_shell(sandbox_policy, "echo x > ../../../file").returncode != 0
    assert run_sandboxed_shell(sandbox_policy, "git config alias.x y").returncode != 0


@requires_sandbox
@pytest.mark.parametrize("layout", ["mv .git/refs ../refs; ln -s ../../refs .git/refs", "true"])
def test_a_worker_commits_with_a_newline_in_the_path_or_its_refs_elsewhere(repo, layout):
    repo = repo.rename(repo.with_name("two\nlines"))
    run_shell(repo, layout)
    assert run_sandboxed_shell(create_policy(repo), "git commit --allow-empty -m two").returncode == 0
    assert run_shell(repo, "git log --format=%s run/A") == "two\none"


@requires_sandbox
def test_a_worker_can_update_and_commit_in_a_submodule(repo):
    run_shell(repo, "git clone -q . ../library; git submodule -q add ../library lib; git commit -qm lib")
    sandbox_policy = create_policy(repo)
    run_shell(sandbox_policy.worktree, "git submodule -q update --init")
    result = run_sandboxed_shell(
        sandbox_policy, "git submodule update; git -C lib commit --allow-empty -m x; git commit -am up"
    )
    assert result.returncode == 0, result.stderr
    assert run_shell(repo, "git diff --name-only main run/A") == "lib"


def commit_with_hook(repo, sandbox_policy, hook, *options):
    (repo / ".git/hooks/pre-commit").write_text(hook)
    (repo / ".git/hooks/pre-commit").chmod(0o755)
    hooks = create_sandboxed_hooks(sandbox_policy, repo / ".git/hooks", repo / ".buildbeat/runtime/scratch")
    (sandbox_policy.worktree / "file").write_text("two\n")
    argv = ["git", "-c", f"core.hooksPath={hooks}", *options, "commit", "-qam", "two"]
    return subprocess.run(argv, cwd=sandbox_policy.worktree, capture_output=True, text=True)


@requires_sandbox
def test_hooks_are_sandboxed_but_signing_can_read_the_users_key(repo, home):
    run_shell(home, "mkdir .gnupg; echo key > .gnupg/key")
    (home / "sign").write_text(
        '#!/bin/sh\ncat >/dev/null; printf "\\n[GNUPG:] SIG_CREATED \\n" >&2; cat ~/.gnupg/key\n'
    )
    (home / "sign").chmod(0o755)
    hook = "echo x > ../../../file; cat ~/.gnupg/key > seen; echo formatted > file; git add file seen"
    signing = ("-c", "commit.gpgsign=true", "-c", f"gpg.program={home}/sign")
    assert commit_with_hook(repo, create_policy(repo), hook, *signing).returncode == 0
    assert run_shell(repo, "cat file; git show run/A:seen run/A:file") == "one\nformatted"
    assert "gpgsig key" in run_shell(repo, "git cat-file commit run/A")


@requires_sandbox
def test_a_hook_may_be_a_link_into_the_checkout(repo):
    (repo / "check").write_text("#!/bin/sh\necho linked; exit 1")
    run_shell(repo, "chmod +x check; ln -s ../../check .git/hooks/pre-commit")
    result = run_sandboxed_shell(create_policy(repo), "git commit --allow-empty -m two")
    assert (result.returncode, result.stderr) == (1, "linked\n")


@requires_sandbox
def test_sandboxed_hook_can_reject_a_commit(repo):
    result = commit_with_hook(repo, create_policy(repo), "#!/bin/sh\necho untidy; exit 1")
    assert (result.returncode, result.stderr) == (1, "untidy\n")


@requires_sandbox
def test_hook_has_a_private_stash(repo):
    run_shell(repo, "echo mine > file; git stash -qm mine")
    hook = '#!/bin/sh -e\ngit stash store -m backup "$(git stash create)"; git stash list; git stash drop -q'
    result = commit_with_hook(repo, create_policy(repo), hook)
    assert (result.returncode, result.stderr) == (0, "stash@{0}: backup\n")
    assert run_shell(repo, "git stash list") == "stash@{0}: On main: mine"

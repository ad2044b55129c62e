"""A Run changes nothing in the user's stash, hooks or Git config."""

import os
import signal
import venv

import pytest

from tests.support.project import RUN, wait_until

pytestmark = pytest.mark.slow

BUILD = "echo built > src/app.txt"
#: What `pre-commit install` does: the hook in the common directory names a program in the worktree.
INSTALL_HOOK = (
    'hook="$(git rev-parse --git-common-dir)/hooks/pre-commit"; printf "#!/bin/sh\\necho ran >> hook.log" > tool; '
    'chmod +x tool; printf "#!/bin/sh\\nexec \'$PWD/tool\'" > "$hook"; chmod +x "$hook"'
)
INIT_IN_TEMPORARY_DIRECTORY = (
    '#!/bin/sh -e\ncd "$(mktemp -d)"; git init -q; touch fixture; git add fixture; git config core.editor fixture\n'
)


def stash_draft(project):
    project.write_file("draft.txt", "private\n")
    project.run_git("stash", "--include-untracked", "--", "draft.txt")
    return project.run_git("stash", "list", "--format=%H")


def read_user_state(project):
    """`extensions.worktreeConfig` is the one documented change."""
    settings = [
        line for line in project.run_git("config", "--local", "--list").splitlines() if "worktreeconfig" not in line
    ]
    return settings, {path.name: path.read_bytes() for path in (project.root / ".git/hooks").iterdir()}


def test_builder_cannot_reach_the_users_stash(each_project):
    project = each_project
    stash = stash_draft(project)
    project.run_git("gc", "--quiet")
    project.write_config({"builder": f"git stash; git stash pop; git stash drop; git stash clear; {BUILD}"})
    project.start_run()
    assert project.list_candidate_files() == ["src/app.txt"]
    assert project.run_git("stash", "list", "--format=%H") == stash


def test_pruning_in_the_worktree_keeps_the_users_objects(project):
    stash_draft(project)
    project.write_config({"builder": f"git gc --prune=now; git prune; {BUILD}"})
    project.start_run()
    project.run_git("stash", "pop")
    assert (project.root / "draft.txt").read_text() == "private\n"


def test_builders_own_stash_works_and_is_not_lost(project):
    builder = f"{BUILD}; git stash; git stash pop; echo spare > spare.txt; git stash -u -- spare.txt"
    project.write_config({"builder": builder}, sandbox="off")  # a sandboxed worker cannot stash
    project.start_run()
    assert (project.list_candidate_files(), project.run_git("stash", "list")) == (["src/app.txt"], "")
    ref = project.run_git("for-each-ref", "--format=%(refname)", f"refs/buildbeat/{RUN}")
    assert project.run_git("show", f"{ref}^3:spare.txt") == "spare"


def test_builder_cannot_move_the_users_branches(project):
    main = project.run_git("rev-parse", "main")
    project.write_config({"builder": f"git switch -q main; {BUILD}; git commit -qam Build"})
    project.start_run()
    assert (project.run_git("rev-parse", "main"), project.list_candidate_files()) == (main, ["src/app.txt"])


@pytest.mark.parametrize("command", ["resume", "stop"])
def test_killed_runner_loses_neither_the_workers_commits_nor_the_users_changes(project, tmp_path, command):
    marker = tmp_path / "committed"
    project.write_config(
        {"builder": f"[ -e {marker} ] || {{ {BUILD}; git commit -qam Build; touch {marker}; sleep 60; }}"}
    )
    runner = project.spawn_cli("start", "--work", "WORK-1")
    wait_until(marker.exists)
    stash = stash_draft(project)
    project.run_git("config", "alias.st", "status")
    os.kill(runner.pid, signal.SIGKILL)
    runner.communicate()
    project.run_cli(command)
    assert project.run_git("log", "-1", "--format=%s", f"run/{RUN}") == "Build"
    for directory in (project.root, project.get_worktree()):
        assert project.run_git("stash", "list", "--format=%H", cwd=directory) == stash
        assert project.run_git("config", "alias.st", cwd=directory) == "status"


def test_setup_installs_hooks_and_settings_for_the_worktree_only(each_project):
    project = each_project
    project.write_file(".gitignore", "hook.log\n")
    project.commit_paths(".gitignore")
    before = read_user_state(project)
    builder = "git config sample.key > src/app.txt; echo {} > package.json"
    project.write_config({"builder": builder}, setup=[INSTALL_HOOK, "git config sample.key value"])
    project.start_run()
    assert read_user_state(project) == before
    assert project.run_git("show", f"run/{RUN}:src/app.txt") == "value"
    assert (project.get_worktree() / "hook.log").read_text() == "ran\n"
    project.run_cli("approve")
    project.run_cli("gc", "--apply")
    assert not project.get_worktree().exists()
    project.run_git("commit", "--allow-empty", "-m", "After gc")


def test_setup_cannot_write_to_a_configured_hooks_directory(project, tmp_path):
    (tmp_path / "hooks").mkdir()
    project.run_git("config", "core.hooksPath", str(tmp_path / "hooks"))
    before = read_user_state(project)
    project.write_config(
        setup=['touch "$(git rev-parse --git-path hooks)/pre-push"', "git config core.hooksPath .husky"]
    )
    project.start_run()
    assert (read_user_state(project), list((tmp_path / "hooks").iterdir())) == (before, [])


def test_runners_own_git_commands_run_no_hook_that_a_worker_wrote(project):
    project, marker = project, project.root / "written-outside-the-sandbox"
    project.run_git("config", "core.hooksPath", "src")
    hook = f"printf '#!/bin/sh\\ntouch \"{marker}\"; true' > src/post-index-change; chmod +x src/post-index-change"
    project.write_config({"builder": f"{hook}; {BUILD}"})
    project.start_run()
    assert not marker.exists()


def test_worktree_that_setup_adds_stays_usable(project):
    project.write_config(setup="git worktree add -b pages site")
    project.start_run()
    assert project.list_candidate_files() == ["src/app.txt"]
    assert project.run_git("rev-parse", "HEAD", cwd=project.get_worktree() / "site") == project.run_git(
        "rev-parse", "main"
    )


def test_setup_can_fetch_tags(project, tmp_path):
    project.run_git("clone", "--quiet", "--bare", ".", str(tmp_path / "remote"))
    project.run_git("tag", "v1", cwd=tmp_path / "remote")
    project.run_git("remote", "add", "origin", str(tmp_path / "remote"))
    project.write_config({"builder": "git describe --tags origin/main > src/app.txt"}, setup="git fetch --tags origin")
    project.start_run()
    assert project.run_git("show", f"run/{RUN}:src/app.txt") == "v1"


def test_sandboxed_setup_can_install_hooks_and_settings(project):
    setup = [INSTALL_HOOK, "git config sample.key value", "[ ! -e package.json ] || touch reinstalled"]
    project.write_config({"builder": "echo {} > package.json", "fixer": f"test -e reinstalled && {BUILD}"}, setup=setup)
    before = read_user_state(project)
    project.start_run()
    assert (read_user_state(project), project.list_candidate_files()) == (before, ["package.json", "src/app.txt"])


def test_users_other_worktree_is_read_only_inside_a_writable_directory(project, tmp_path):
    project, other_worktree = project, tmp_path / "writable/other"
    project.run_git("worktree", "add", "--detach", str(other_worktree))
    project.write_config(
        {"builder": f"touch {other_worktree}/stray; {BUILD}"}, writablePaths=[str(other_worktree.parent)]
    )
    project.start_run()
    assert not (other_worktree / "stray").exists()


def test_relative_config_includes_apply_in_the_worktree(project):
    project.write_file(".git/extra-config", "[sample]\nkey = included\n")
    project.run_git("config", "include.path", "extra-config")
    project.write_config({"builder": "git config sample.key > src/app.txt"})
    project.start_run()
    assert project.run_git("show", f"run/{RUN}:src/app.txt") == "included"


@pytest.mark.parametrize("commit", ["true", "git commit -qm Build", "buildbeat tcr Build"])
def test_hook_can_create_a_repository_in_a_temporary_directory(project, commit):
    project.write_file(".git/hooks/pre-commit", INIT_IN_TEMPORARY_DIRECTORY, 0o755)
    before = read_user_state(project)
    project.write_config({"builder": f"{BUILD} && git add src && {commit}"})
    project.start_run()
    assert (read_user_state(project), project.list_candidate_files()) == (before, ["src/app.txt"])


def test_setup_does_not_change_the_active_environment(project, tmp_path):
    project, environment = project, tmp_path / "environment"
    venv.create(environment)
    project.write_file(
        environment / "bin/installer", '#!/bin/sh\ntouch "${UV_PROJECT_ENVIRONMENT:-.}/package"\n', 0o755
    )
    project.write_config(setup="installer")
    project.start_run(
        env={"UV_PROJECT_ENVIRONMENT": str(environment), "PATH": f"{environment}/bin:{os.environ['PATH']}"}
    )
    assert (project.get_worktree() / "package").exists() and not (environment / "package").exists()

"""What makes a worktree usable: `setup:`, `.worktreeinclude` and submodules."""

import shlex

import pytest

from tests.support.project import Project, select_by_attempt


def list_delivered_paths(project):
    return project.run_git("diff", "--name-only", "main", project.get_request()["subject"]["candidate"]).split()


def test_files_that_setup_creates_or_rewrites_are_not_committed(project):
    project.write_file("deps.lock", "pinned\n")
    project.commit_paths("deps.lock")
    project.write_config(
        {"builder": "cp deps/lib src/app.txt && git add -A", "verifier": "test -f deps/lib"},
        setup=["mkdir deps", 'echo "$REGISTRY_SETTING" > deps/lib; echo drifted > deps.lock'],
    )
    project.start_run(env={"REGISTRY_SETTING": "the user's own"})
    assert list_delivered_paths(project) == ["src/app.txt"]
    assert (project.get_worktree() / "src/app.txt").read_text() == "the user's own\n"


@pytest.mark.parametrize(
    ("path", "expected_count"), [("src/more.txt", 2), ("src/package.json", 3), ("src/needs.txt", 3)]
)
def test_setup_runs_again_when_a_manifest_or_a_named_file_changes(project, path, expected_count):
    counter_path = project.root.parent / "count"
    project.write_config(
        {"builder": f"echo built > src/app.txt; echo {{}} > {path}", "verifier": "grep -q fixed src/app.txt"},
        setup=f"echo ./src/needs.txt >> {shlex.quote(str(counter_path))}",
    )
    project.start_run()
    assert len(counter_path.read_text().splitlines()) == expected_count  # one of them in the verification checkout


def test_failed_setup_is_an_infrastructure_failure_and_can_be_retried(project):
    project.write_config(setup=["echo the registry is down; exit 1", "touch reached"])
    assert "the registry is down" in project.start_run(expected_status=3)
    assert (project.get_request()["kind"], project.list_steps()) == ("infra", ["build"])
    assert (
        not (project.get_worktree() / "reached").exists() and not (project.get_worktree() / "src/app.txt").read_text()
    )
    project.write_config(setup="true")
    project.run_cli("approve", "--resume")
    assert project.list_steps() == ["build", "build", "verify", "review"]


def test_manifest_that_breaks_setup_can_be_sent_to_the_fixer(project):
    workers = {"builder": "echo broken | tee src/app.txt > package.json", "fixer": "echo {} > package.json"}
    project.write_config(workers, setup="! grep -s broken package.json")
    project.start_run(expected_status=3)
    assert (project.get_request()["kind"], project.list_steps()) == ("infra", ["build", "verify"])
    project.run_cli("revise", "fix package.json")
    assert project.list_steps()[2:] == ["fix", "verify", "review"]


def test_only_the_included_files_reach_the_worktree_and_none_is_committed(project):
    project.write_file(".gitignore", ".env\nprivate.key\n")
    project.write_file(".worktreeinclude", ".env\nlocal/*.ini\n")
    project.commit_paths(".gitignore", ".worktreeinclude")
    for name in (".env", "private.key", "local/a b.ini"):
        project.write_file(name, "setting\n")
    project.write_config({"verifier": "test -s .env -a -s 'local/a b.ini' -a ! -e private.key"})
    project.start_run()
    assert list_delivered_paths(project) == ["src/app.txt"]


@pytest.mark.parametrize("sandbox", ["off", "auto"])
def test_submodules_are_checked_out(project, sandbox):
    library = Project(project.root.parent / "library")
    project.run_git("submodule", "add", "-q", str(library.root), "vendor/library")
    project.commit_paths(".gitmodules", "vendor")
    project.write_config({"verifier": "test -f vendor/library/src/app.txt && git status"}, sandbox=sandbox)
    project.start_run()
    assert list_delivered_paths(project) == ["src/app.txt"]


@pytest.mark.parametrize("change", ["echo x >> LICENSE", "rm LICENSE", "git mv LICENSE src/", "echo x > ci/new.yml"])
def test_no_worker_changes_a_protected_path(project, change):
    project.write_file("LICENSE", "terms\n")
    project.write_file("ci/old.yml", "steps\n")
    project.commit_paths("LICENSE", "ci")
    workers = {"verifier": select_by_attempt("false", "true"), "fixer": change}
    project.write_config(workers, protectedPaths=["LICENSE", "ci/*.yml"])
    project.start_run(expected_status=3)
    assert (project.get_request()["kind"], project.list_steps()) == ("scope-violation", ["build", "verify", "fix"])

import shutil

import anyio
import pytest

from buildbeat.cleanup.plan import plan_cleanup
from buildbeat.cleanup.removal import apply_cleanup_plan
from buildbeat.store.layout import Repo
from buildbeat.store.locks import lock_run
from buildbeat.store.runs.history import list_runs
from tests.support.project import RUN, WORK, Project

pytestmark = pytest.mark.slow

BRANCH = f"run/{RUN}"


@pytest.fixture
def approved_project(project):
    project.start_run()
    project.run_cli("approve")
    return project


def list_run_branches(project):
    return project.run_git("for-each-ref", "--format=%(refname:short)", "refs/heads/run").split()


def list_actions(project, *arguments):
    """Run `gc` with `arguments`, and return the kind and the action of each item."""
    return [(item["kind"], item["action"]) for item in project.run_json("gc", *arguments)["items"]]


def commit_new_file(project, directory):
    (directory / "new.txt").write_text("new\n")
    return project.commit_paths(cwd=directory)


def test_gc_only_plans_by_default_and_skips_open_runs(project):
    project.start_run()
    project.run_git("merge", BRANCH)
    assert list_actions(project, "--apply", "--force") == []
    project.run_cli("approve")
    plan = project.run_cli("gc")
    assert project.get_worktree().exists() and list_run_branches(project) == [BRANCH]
    project.run_hint(plan, "--apply")
    assert not project.get_worktree().exists() and list_run_branches(project) == []
    assert project.run_git("worktree", "list").count("\n") == 0


def test_branch_with_commits_after_the_merged_candidate_is_retained(approved_project):
    approved_project.run_git("merge", BRANCH)
    new_commit = commit_new_file(approved_project, approved_project.get_worktree())
    output = approved_project.run_cli("gc", "--apply", "--force")
    assert not approved_project.get_worktree().exists() and approved_project.run_git("rev-parse", BRANCH) == new_commit
    assert "new.txt" in approved_project.run_hint(output, " log ")
    approved_project.run_hint(output, "branch -D")
    assert list_run_branches(approved_project) == []


def test_dirty_worktree_is_removed_only_with_force(approved_project):
    approved_project.run_git("merge", BRANCH)
    (approved_project.get_worktree() / "notes.txt").write_text("user edit")
    output = approved_project.run_cli("gc", "--apply")
    assert (
        "notes.txt" in output
        and approved_project.get_worktree().exists()
        and list_run_branches(approved_project) == [BRANCH]
    )
    approved_project.run_hint(output, "--force")
    assert not approved_project.get_worktree().exists() and list_run_branches(approved_project) == []


def test_commits_on_detached_head_are_retained_even_with_force(approved_project):
    approved_project.run_git("switch", "-q", "--detach", cwd=approved_project.get_worktree())
    commit_new_file(approved_project, approved_project.get_worktree())
    output = approved_project.run_cli("gc", "--apply", "--force")
    assert approved_project.get_worktree().exists()
    approved_project.run_hint(output, "branch kept/")
    approved_project.run_cli("gc", "--apply")
    assert not approved_project.get_worktree().exists()


def test_ref_of_another_run_does_not_make_a_commit_removable(approved_project):
    approved_project.start_run()
    approved_project.run_cli("reject")
    approved_project.run_git("reset", "-q", "--hard", BRANCH, cwd=approved_project.get_worktree("RUN-1-02"))
    approved_project.run_git("update-ref", f"refs/buildbeat/{RUN}/build-1", BRANCH)
    assert ("ref", "keep") in list_actions(approved_project, "--apply", "--force")
    assert list_run_branches(approved_project) == [BRANCH, "run/RUN-1-02"]
    approved_project.run_git("tag", "backup", BRANCH)
    approved_project.run_cli("gc", "--apply")
    assert (
        list_run_branches(approved_project) == [] and approved_project.run_git("for-each-ref", "refs/buildbeat") == ""
    )


def test_backup_ref_is_retained_when_the_merged_branch_is_removed(approved_project):
    approved_project.run_git("merge", BRANCH)
    backup_commit = approved_project.run_git("commit-tree", "-p", BRANCH, "-m", "Edits", "main~1^{tree}")
    approved_project.run_git("update-ref", f"refs/buildbeat/{RUN}/fix-1", backup_commit)
    output = approved_project.run_cli("gc", "--apply")
    assert (
        list_run_branches(approved_project) == []
        and approved_project.run_git("rev-parse", f"refs/buildbeat/{RUN}/fix-1") == backup_commit
    )
    approved_project.run_hint(output, "update-ref -d")
    assert list_actions(approved_project) == []


def test_each_item_is_revalidated_under_the_run_lock(approved_project):
    approved_project.run_git("merge", BRANCH)
    repo = Repo(approved_project.root)
    plan = plan_cleanup(repo, list_runs(repo))

    async def apply_plan():
        return [(item.kind, item.action) async for item in apply_cleanup_plan(repo, plan)]

    assert [item.action for item in plan] == ["remove", "remove"]
    with lock_run(repo, RUN):
        assert anyio.run(apply_plan) == [("worktree", "keep"), ("branch", "keep")]
    new_commit = commit_new_file(approved_project, approved_project.get_worktree())
    assert anyio.run(apply_plan) == [("worktree", "remove"), ("branch", "keep")]
    assert approved_project.run_git("rev-parse", BRANCH) == new_commit


def test_missing_run_record_is_written_before_removal(approved_project):
    record = approved_project.root / f"delivery/work/{WORK}/runs/{RUN}/run-record.json"
    ledger = approved_project.get_run_directory() / "events.jsonl"
    record.unlink()
    assert {item["action"] for item in approved_project.run_json("gc", "--apply")["items"]} == {"keep"}
    ledger.write_bytes(b"".join(ledger.read_bytes().splitlines(keepends=True)[:-1]))
    assert [item["action"] for item in approved_project.run_json("gc", "--apply")["items"]] == [
        "write",
        "remove",
        "keep",
    ]
    assert record.exists() and not approved_project.get_worktree().exists()


def test_orphans_of_a_deleted_runtime_are_listed_for_manual_removal(project):
    project.start_run()
    shutil.rmtree(project.root / ".buildbeat/runtime")
    output = project.run_cli("gc", "--apply", "--force")
    assert project.get_worktree().exists() and list_actions(project) == [("worktree", "keep"), ("branch", "keep")]
    for substring in ("status", "worktree remove", " log ", "branch -D"):
        project.run_hint(output, substring)
    assert list_actions(project) == []


def test_locked_worktree_and_checked_out_branch_are_retained(approved_project):
    approved_project.run_git("merge", BRANCH)
    (approved_project.root / f".buildbeat/runtime/locks/{RUN}.lock").mkdir(parents=True)
    approved_project.run_git("worktree", "lock", str(approved_project.get_worktree()))
    approved_project.run_hint(approved_project.run_cli("gc", "--apply"), "rm -r")
    approved_project.run_hint(approved_project.run_cli("gc", "--apply"), "unlock")
    shutil.rmtree(approved_project.get_worktree())
    approved_project.run_git("switch", "-q", "--ignore-other-worktrees", BRANCH)
    approved_project.run_cli("gc", "--apply")
    assert (
        list_run_branches(approved_project) == [BRANCH]
        and approved_project.run_git("worktree", "list").count("\n") == 0
    )


@pytest.mark.parametrize("is_directory_missing", [False, True])
def test_worktree_is_retained_while_a_submodule_has_edits_or_unique_commits(project, tmp_path, is_directory_missing):
    project.run_git("submodule", "add", "-q", str(Project(tmp_path / "library").root), "vendor/lib")
    project.commit_paths(".gitmodules", "vendor")
    project.start_run()
    project.run_cli("approve")
    submodule_path = project.get_worktree() / "vendor/lib"
    assert project.run_json("gc")["items"][0]["action"] == "remove"
    (submodule_path / "new.txt").write_text("new\n")
    assert "vendor/lib/new.txt" in project.run_cli("gc", "--apply")
    new_commit = project.commit_paths(cwd=submodule_path)
    project.run_git("checkout", "-q", "HEAD~1", cwd=submodule_path)
    if is_directory_missing:
        shutil.rmtree(project.get_worktree())
    output = project.run_cli("gc", "--apply", "--force")
    assert ("worktree", "keep") in list_actions(project, "--apply", "--force")
    project.run_hint(output, "fetch")
    assert ("worktree", "remove") in list_actions(project, "--apply")
    assert project.run_git("cat-file", "-t", new_commit, cwd=project.root / "vendor/lib") == "commit"


def test_nested_worktree_and_repository_are_detected_in_an_ignored_directory(approved_project):
    approved_project.write_file(".git/info/exclude", "tools/\n")
    tools_directory = approved_project.get_worktree() / "tools"
    approved_project.run_git("worktree", "add", "-q", "--detach", str(tools_directory / "tree"))
    for name in ("clone", "fetched"):
        approved_project.run_git(
            "clone", "-q", "--depth=1", approved_project.root.as_uri(), str(tools_directory / name)
        )
    approved_project.run_git("remote", "remove", "origin", cwd=tools_directory / "fetched")
    new_commit = commit_new_file(approved_project, tools_directory / "clone")
    approved_project.run_hint(approved_project.run_cli("gc", "--apply", "--force"), "worktree remove")
    approved_project.run_hint(approved_project.run_cli("gc", "--apply", "--force"), "fetch")
    assert ("worktree", "remove") in list_actions(approved_project, "--apply")
    assert approved_project.run_git("cat-file", "-t", new_commit) == "commit"


@pytest.mark.parametrize("index_flag", ["--assume-unchanged", "--skip-worktree"])
def test_edit_hidden_by_an_index_flag_counts_as_uncommitted(approved_project, index_flag):
    approved_project.run_git("update-index", index_flag, "src/app.txt", cwd=approved_project.get_worktree())
    (approved_project.get_worktree() / "src/app.txt").write_text("user edit")
    assert "uncommitted files: src/app.txt" in approved_project.run_cli("gc", "--apply")
    assert approved_project.get_worktree().exists()


def test_worktree_is_relinked_after_the_repository_moves(approved_project):
    approved_project.root = approved_project.root.rename(approved_project.root.with_name("moved"))
    approved_project.run_hint(approved_project.run_cli("gc"), "gc --apply")
    assert not approved_project.get_worktree().exists()


def test_damaged_run_is_retained_until_repaired(approved_project):
    with (approved_project.get_run_directory() / "events.jsonl").open("a") as ledger:
        ledger.write('{"torn')
    output = approved_project.run_cli("gc", "--apply", "--force")
    assert approved_project.get_worktree().exists()
    approved_project.run_hint(output, "repair")
    assert ("worktree", "remove") in list_actions(approved_project, "--apply")


def test_long_plan_lists_every_branch_and_limits_the_hints(project):
    for number in range(51):
        project.run_git("branch", f"run/RUN-old-{number:02}")
    plan = project.run_cli("gc")
    assert all(f"run/RUN-old-{number:02}" in plan for number in range(51))
    assert plan.count("branch -D") == 50 and "--json" in plan
    assert all(item["hints"] for item in project.run_json("gc")["items"])


def test_locked_branch_does_not_block_the_rest_of_its_batch(project):
    runs = [f"{RUN[:-1]}{number}" for number in (1, 2, 3)]
    for run in runs:
        project.start_run()
        project.run_cli("reject")
        project.run_git("worktree", "remove", str(project.get_worktree(run)))
        project.run_git("tag", run, f"run/{run}")
    (project.root / f".git/refs/heads/run/{runs[1]}.lock").touch()
    output = project.run_cli("gc", "--apply")
    assert list_run_branches(project) == [f"run/{runs[1]}"]
    project.run_hint(output, "rm ")
    project.run_cli("gc", "--apply")
    assert list_run_branches(project) == []

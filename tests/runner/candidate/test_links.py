"""Symbolic links that must not reach a candidate."""

import pytest

from tests.support.project import RUN

BUILD = "echo built > src/app.txt"


def install_packages(project):
    project.write_file(".gitignore", "node_modules/\n.venv/\n")
    project.commit_paths(".gitignore")
    return project.write_file("node_modules/left-pad/index.js", "")


def list_changed_paths(project):
    """Return every path that any commit of the Run changes."""
    return set(project.run_git("log", "--format=", "--name-only", f"main..run/{RUN}").split())


def test_link_to_the_main_checkouts_packages_is_not_committed(each_project):
    project = each_project
    package = install_packages(project)
    project.write_config({"builder": f"ln -s ../../../node_modules node_modules; {BUILD}"})
    project.start_run()
    assert list_changed_paths(project) == {"src/app.txt"}
    assert project.run_json("status")["candidate"]["flags"] == []
    project.run_git("merge", f"run/{RUN}")
    assert package.exists()


def test_link_is_removed_from_the_builders_own_commits(project):
    install_packages(project)
    commit = "git add -A; git commit -q --author 'Builder <builder@example.invalid>' -m"
    project.write_config({"builder": f"ln -s src node_modules; touch a; {commit} First; {BUILD}; {commit} Second"})
    project.start_run()
    assert list_changed_paths(project) == {"a", "src/app.txt"}
    assert project.run_git("log", "--format=%an %s", f"main..run/{RUN}") == "Builder Second\nBuilder First"


@pytest.mark.parametrize("commit", ["true", "git add -A", "git add -A; git commit -qm Links"])
def test_external_links_are_flagged_and_internal_links_are_committed(project, commit):
    project.write_file("settings.txt", "tracked\n")
    project.commit_paths("settings.txt")
    links = "ln -s /usr src/absolute; ln -sf ../settings.txt settings.txt; ln -s ../settings.txt src/internal"
    project.write_config({"builder": f"{links}; {BUILD}; {commit}"})
    project.start_run()
    assert list_changed_paths(project) == {"src/app.txt", "src/internal"}
    assert "settings.txt, src/absolute" in project.get_reasons()


@pytest.mark.parametrize("option", ["--no-commit", "--no-edit"])
def test_link_that_comes_from_the_target_stays(project, option):
    project.run_git("branch", "old")
    (project.root / "shared").symlink_to("../shared")
    project.commit_paths("shared")
    builder = f"{BUILD}; git commit -qam Build; git merge {option} main"
    # The builder moves the target on the user's behalf, which the sandbox would deny.
    project.write_config({"builder": f"git -C ../../.. branch -f old main; {builder}"}, base="old", sandbox="off")
    project.start_run()
    assert project.run_git("ls-tree", "--name-only", f"run/{RUN}", "shared") == "shared"

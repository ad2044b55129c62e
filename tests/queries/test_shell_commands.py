from buildbeat.common.errors import Hint, create_hint
from buildbeat.queries.shell_commands import build_argv
from buildbeat.store.layout import Repo


def test_hint_is_adapted_to_the_working_directory(project):
    repo = Repo(project.root)
    hint = create_hint("start", "--config", "a/run.yaml")
    root = str(project.root)
    assert build_argv(hint, repo, project.root)[2:] == ["--config", "a/run.yaml"]
    assert build_argv(hint, repo, project.root / "src")[2:] == ["--config", "../a/run.yaml"]
    assert build_argv(hint, repo, None)[2:] == ["--config", f"{root}/a/run.yaml", "--repo", root]
    assert build_argv(Hint(("git", "diff")), repo, project.root.parent) == ["git", "-C", root, "diff"]


def test_nested_repository_counts_as_outside(project):
    project.write_file("vendor/.git", "gitdir: elsewhere")
    assert "--repo" in build_argv(create_hint("status"), Repo(project.root), project.root / "vendor")

from types import SimpleNamespace

import pytest

from buildbeat.runner.workspace.trust import get_trusted_commit


@pytest.mark.parametrize(("branch", "is_trusted"), [("feature", True), ("run/RUN-1", False), ("buildbeat/W", False)])
def test_a_submitted_commit_is_trusted_only_on_a_branch_of_the_user(project, branch, is_trusted):
    base = project.run_git("rev-parse", "HEAD")
    project.run_git("switch", "-q", "-c", branch)
    head = project.commit_paths()
    state = SimpleNamespace(base=base, target="main", created=SimpleNamespace(base=base, head=head, cause=None))
    assert get_trusted_commit(project.root, state) == (head if is_trusted else base)


def test_a_base_that_is_another_runs_candidate_is_not_trusted(project):
    user_commit = project.run_git("rev-parse", "HEAD")
    project.run_git("switch", "-q", "-c", "run/RUN-1")
    base = project.commit_paths()
    state = SimpleNamespace(base=base, target="run/RUN-1", created=SimpleNamespace(base=base, head=None, cause=None))
    assert get_trusted_commit(project.root, state) == user_commit

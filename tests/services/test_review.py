import pytest

from tests.support.project import WORK, make_reviewer, wait_until

RUN = "RUN-REVIEW-feature-01"
SECOND_RUN = "RUN-REVIEW-feature-02"


@pytest.fixture
def head(project):
    """A commit on the branch `feature`, which has diverged from `main`."""
    project.run_git("branch", "feature")
    project.write_file("other.txt", "later\n")
    project.commit_paths("other.txt")
    project.run_git("switch", "-q", "feature")
    project.write_file("src/app.txt", "by hand\n")
    return project.commit_paths("src", message="Greet the reader")


def test_current_branch_reaches_the_merge_decision_without_a_builder(project, head):
    reviewer = f'grep -q "Greet the reader" "$BUILDBEAT_PROMPT" && {make_reviewer()}'
    project.write_config({"reviewer": reviewer}, riskPreset="controlled")
    project.write_file("src/app.txt", "")
    assert "not reviewed: src/app.txt" in project.run_cli("review")
    created_event = project.list_events("RUN_CREATED", RUN)[0]
    assert (created_event["base"], created_event["frozen"]["target"]) == (project.run_git("rev-parse", "main^"), "main")
    assert project.list_steps(RUN) == ["verify", "review"]
    project.run_cli("approve", "--candidate", head)
    assert project.list_events("RUN_TERMINAL", RUN)[0]["status"] == "SUCCEEDED"


def test_fixer_runs_only_with_fix_and_never_moves_the_reviewed_branch(project, head):
    project.write_config({"verifier": "grep -q fixed src/app.txt"})
    output = project.run_cli("review", expected_status=3)
    assert project.list_steps(RUN) == ["verify"]
    suggested_args = next(line.split()[1:] for line in output.splitlines() if line.endswith("--fix"))
    project.run_cli(*suggested_args)
    assert project.list_steps(SECOND_RUN) == ["verify", "fix", "verify", "review"]
    assert project.run_git("rev-parse", "feature", f"run/{SECOND_RUN}^").split() == [head, head]
    assert project.list_events("RUN_CREATED", SECOND_RUN)[0]["frozen"]["target"] == "main"
    assert (project.root / "src/app.txt").read_text() == "by hand\n"


def test_later_review_supersedes_the_earlier_and_keeps_its_adjudications(project, head):
    project.write_config({"reviewer": make_reviewer("P1 The greeting is rude")})
    output = project.run_cli("review", expected_status=3)
    project.run_cli(*next(line.split()[1:] for line in output.splitlines() if "adjudicate" in line))
    project.write_file("src/app.txt", "by hand, again\n")
    second_commit = project.commit_paths("src", message="Greet twice")
    project.run_cli("review")
    assert project.get_request(SECOND_RUN)["subject"]["candidate"] == second_commit
    assert project.list_events("RUN_TERMINAL", RUN)[0]["status"] == "SUPERSEDED"
    assert "Greet twice" in (project.root / "delivery/work/REVIEW-feature/plan.md").read_text()


def test_named_commit_is_reviewed_against_the_named_base_and_existing_plan(project, head):
    project.run_git("switch", "-q", "main")
    project.run_json("review", head, "--base", f"{head}^", "--work", WORK)
    assert project.get_request()["subject"]["candidate"] == head
    assert (project.root / f"delivery/work/{WORK}/plan.md").read_text() == "# Build the app\n"


def test_linked_worktree_defines_the_current_branch(project, head):
    project.run_git("switch", "-q", "main")
    project.run_git("worktree", "add", "-q", "../beside", "feature")
    project.run_cli("review", "--repo", str(project.root), cwd=project.root.parent / "beside")
    assert project.get_request(RUN)["subject"]["candidate"] == head


def test_upstream_commits_are_excluded_from_the_review(project, head):
    project.run_git("branch", "shared")
    project.run_git("branch", "--set-upstream-to", "shared", "main")
    project.write_file("src/app.txt", "mine\n")
    project.commit_paths("src")
    project.run_cli("review")
    assert project.list_events("RUN_CREATED", RUN)[0]["base"] == head


@pytest.mark.parametrize(
    ("args", "status", "expected_text"),
    [
        (["main"], 1, "nothing to review"),
        (["nowhere"], 2, "no commit or branch nowhere"),
        (["main..feature"], 2, "is a range"),
        (["--base", "nowhere"], 2, "no commit or branch nowhere"),
    ],
)
def test_invalid_revision_is_refused_and_creates_no_work(project, head, args, status, expected_text):
    assert expected_text in project.run_cli("review", *args, expected_status=status)
    assert [path.name for path in (project.root / "delivery/work").iterdir()] == [WORK]


def test_uncommitted_changes_alone_are_refused(project):
    project.write_file("src/app.txt", "not committed\n")
    assert "commit them on a branch first" in project.run_cli("review", expected_status=1)


def test_review_with_wait_queues_behind_another_run(project, head):
    project.write_config({"builder": "until [ -s src/app.txt ]; do sleep 0.05; done"})
    project.run_git("switch", "-q", "main")
    runner = project.spawn_cli("start", "--work", WORK)
    wait_until((project.get_run_directory() / "live.json").exists)
    assert "add --wait" in project.run_cli("review", "feature", expected_status=1)
    queued = project.spawn_cli("review", "feature", "--wait")
    wait_until(lambda: "queued" in queued.stdout.readline())
    (project.get_worktree() / "src/app.txt").write_text("built\n")
    assert (runner.wait(30), queued.wait(30)) == (0, 0)


def test_stopped_review_can_be_repeated_but_not_built(project, head):
    project.run_cli("review")
    project.run_hint(project.run_cli("stop"), "buildbeat review")
    assert project.get_request(SECOND_RUN)["subject"]["candidate"] == head
    project.run_cli("reject")
    project.run_hint(project.run_cli("overview"), "buildbeat review")
    assert "--fix" in project.run_cli("start", "--work", "REVIEW-feature", expected_status=1)
    checks = project.run_json("doctor", "--work", "REVIEW-feature", expected_status=1)["checks"]
    [failure] = [check for check in checks if check["level"] == "fail"]
    assert failure["topic"] == "start"
    assert "nothing to build" in failure["text"]


def test_overview_suggests_another_review_for_any_work_id(project, head):
    project.run_cli("review", "--work", "MINE-1")
    project.run_cli("reject")
    project.run_hint(project.run_cli("overview", "--work", "MINE-1"), "buildbeat review")
    assert project.get_request("RUN-MINE-1-02")["subject"]["candidate"] == head


def test_overview_suggests_a_build_for_a_work_with_a_review_prefix(project):
    project.write_plan("# Let buyers review a product\n", "REVIEW-12")
    project.run_cli("start", "--work", "REVIEW-12")
    project.run_cli("reject")
    project.run_hint(project.run_cli("overview", "--work", "REVIEW-12"), "buildbeat start")
    assert project.list_steps("RUN-REVIEW-12-02")[0] == "build"


def test_repeated_review_on_the_default_branch_keeps_its_base(project):
    project.write_file("src/app.txt", "by hand\n")
    project.commit_paths("src")
    project.run_cli("review", "--base", "HEAD^")
    project.run_hint(project.run_cli("stop"), "buildbeat review")
    assert project.list_events("RUN_CREATED", "RUN-REVIEW-main-02")[0]["base"] == project.run_git("rev-parse", "HEAD^")

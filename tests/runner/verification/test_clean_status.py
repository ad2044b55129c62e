"""Git reports no changes in a verification checkout, whichever files buildbeat has replaced."""

from tests.support.project import WORK


def test_an_uncommitted_edit_of_a_tracked_plan_leaves_the_checkout_clean(project):
    plan_path = f"delivery/work/{WORK}/plan.md"
    verifier = f'grep -q revised {plan_path} && git diff --exit-code && test -z "$(git status --porcelain)"'
    project.write_config({"verifier": verifier, "fixer": None})
    project.commit_paths()
    project.write_file(plan_path, "# Build the app, revised\n")
    project.run_cli("accept", "--work", WORK)
    project.start_run()
    assert project.list_steps() == ["build", "verify", "review"]


def test_a_check_that_requires_a_clean_checkout_passes_with_the_tests_of_the_base(project):
    project.write_file("tests/test_app.sh", "test -f src/app.txt\n")
    project.commit_paths("tests")
    builder = "echo 'test -e src/app.txt' > tests/test_app.sh"
    project.write_config({"builder": builder, "verifier": "sh tests/test_app.sh && git diff --exit-code HEAD"})
    project.start_run()
    assert (project.get_run_directory() / "logs/verify.base-tests-1.log").exists()
    assert project.run_json("status")["candidate"]["flags"] == []

"""A published candidate whose merge is reverted."""

from tests.support.project import RUN


def test_reverted_candidate_is_not_merged_again_by_its_open_pull_request(project, hub):
    project.write_config(delivery={"autoMerge": True})
    project.start_run()
    project.run_cli("deliver")
    project.run_cli("approve", "--run", RUN)
    project.run_git("merge", "-q", "--squash", f"run/{RUN}")
    project.run_git("commit", "-qm", "Squash")
    project.run_git("revert", "--no-edit", "HEAD")
    project.run_git("push", "-q")
    hub.report_checks("success")
    (row,) = project.run_json("reconcile")
    assert (row["state"], row["delivered"], hub.get_pull_request()["state"]) == ("reverted", False, "OPEN")


def test_revert_of_a_squash_that_differs_from_the_candidate_is_detected(project, hub):
    lines = [f"line {number}\n" for number in range(9)]
    project.write_file("src/app.txt", "".join(lines))
    project.commit_paths("src")
    project.run_git("push", "-q")
    project.write_config({"builder": "echo built >> src/app.txt"})
    project.start_run()
    project.run_cli("deliver")
    unrelated = hub.push_commit("main", "other.txt", "x")
    hub.push_commit("main", "src/app.txt", "".join(lines).replace("line 6", "edited").rstrip())
    squash = hub.merge_pull_request()
    assert project.run_json("reconcile")[0]["delivered"]

    project.run_git("merge", "-q", "origin/main")
    project.run_git("revert", "--no-edit", unrelated)
    assert project.run_json("overview")[0]["stage"] == "MERGED"
    project.run_git("revert", "--no-edit", squash)
    assert project.run_json("overview")[0]["stage"] == "REVERTED"

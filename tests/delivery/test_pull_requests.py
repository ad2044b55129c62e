"""The pull request lifecycle, through the installed command. `tests/real/test_gh.py` runs these with the real `gh`."""

import json

import pytest

from tests.support.fake_github import URL
from tests.support.project import RUN, WORK, make_reviewer

pytestmark = pytest.mark.slow

BRANCH = f"buildbeat/{WORK}"
FIX_RUN = "RUN-1-02"
RECORDING_FIXER = 'printf %s "$BUILDBEAT_INPUT" > src/input.json'


def publish_run(project, workers=None, **delivery):
    project.write_config(workers, delivery=delivery)
    project.start_run()
    return project.run_json("deliver")["candidate"]


def get_delivery_status(project, *args, expected_status=0):
    (row,) = project.run_json("reconcile", *args, expected_status=expected_status)
    return row


def list_delivery_events(project):
    return (project.root / f"delivery/work/{WORK}/deliveries.jsonl").read_text()


def list_decisions(project):
    """Return the Work's decisions, except the acceptance of its plan that the `project` fixture records."""
    path = project.root / f"delivery/work/{WORK}/decisions.jsonl"
    decisions = map(json.loads, path.read_text().splitlines())
    return [decision for decision in decisions if decision["transition"] != "accept-plan"]


def test_failed_ci_is_fixed_forward_and_merged_once_checks_pass(project, hub):
    first_candidate = publish_run(project, {"fixer": RECORDING_FIXER}, autoMerge=True, fixForward=1)
    assert hub.get_pull_request()["headRefOid"] == first_candidate == project.get_request()["subject"]["candidate"]
    assert hub.run_git("for-each-ref", "--format=%(refname:short)", "refs/heads").split() == [BRANCH, "main"]
    assert first_candidate in hub.get_pull_request()["body"]
    assert "`verify`: passed" in hub.get_pull_request()["body"]
    assert get_delivery_status(project)["reason"] == "no check has passed on the candidate"

    hub.report_checks("success", statuses=["pending"])
    assert get_delivery_status(project)["reason"] == "waiting for service-1"

    log = "2026-01-01T00:00:00.0Z \x1b[31mtest_sum failed\x1b[0m\n##[error]exit code 1\nCleaning up\n"
    hub.report_checks("failure", statuses=["error"], log=log)
    assert get_delivery_status(project)["did"] == [
        f"executed the fix-forward Run {FIX_RUN}",
        f"published the candidate of {FIX_RUN}",
    ]
    second_candidate = hub.get_pull_request()["headRefOid"]
    failure_input = json.loads(project.run_git("show", f"{second_candidate}:src/input.json"))["failure"]
    assert (
        "== job-1\ntest_sum failed\n##[error]exit code 1\n== service-1\nthe service says error"
        in failure_input.values()
    )
    assert project.list_steps(FIX_RUN) == ["fix", "verify", "review"]
    assert project.run_git("rev-parse", f"{second_candidate}^") == first_candidate
    assert second_candidate in hub.get_pull_request()["body"]
    assert len(hub.state["pulls"]) == 1
    assert project.list_events("RUN_TERMINAL")[0]["status"] == "SUPERSEDED"

    hub.report_checks("success", "skipped", statuses=["success"])
    assert get_delivery_status(project)["state"] == "delivered"
    assert hub.run_git("log", "-1", "--format=%s", "main") == f"{WORK}: Build the app (#1)"
    assert hub.run_git("rev-parse", "main^{tree}") == hub.run_git("rev-parse", f"{second_candidate}^{{tree}}")
    assert [(decision["run"], decision["by"], decision["via"]) for decision in list_decisions(project)] == [
        (FIX_RUN, "robot", "pull-request")
    ]

    calls = hub.state["calls"]
    recorded_events = list_delivery_events(project)
    assert get_delivery_status(project)["state"] == "delivered"
    assert project.run_json("audit")["drift"] == []
    assert (hub.state["calls"], list_delivery_events(project)) == (calls, recorded_events)


def test_merge_on_github_is_the_decision_and_read_commands_stay_offline(project, hub):
    candidate = publish_run(project)
    hub.report_checks("success")
    assert get_delivery_status(project)["reason"] == "every check is green"
    assert hub.get_pull_request()["state"] == "OPEN"
    commit = hub.merge_pull_request()
    calls = hub.state["calls"]
    status_text = "#1 awaiting merge"
    assert status_text in project.run_cli("overview")
    project.run_cli("audit")
    assert all(
        status_text in output and f"{URL}/pull/1" in output for output in map(project.run_cli, ("status", "inbox"))
    )
    assert get_delivery_status(project, "--offline")["state"] == "awaiting-merge"
    assert hub.state["calls"] == calls
    row = get_delivery_status(project)
    assert (row["state"], row["reason"]) == ("delivered-externally", f"on main as {commit[:12]}")
    (decision,) = list_decisions(project)
    assert (decision["by"], decision["via"], decision["subject"]["candidate"]) == (
        "maintainer",
        "pull-request",
        candidate,
    )
    assert project.run_json("overview")[0]["stage"] == "MERGED"
    assert "is already merged into origin/main" in project.run_cli("deliver", "--run", RUN, expected_status=1)


def test_closed_pull_request_is_not_delivered_and_deliver_creates_another(project, hub):
    publish_run(project, autoMerge=True)
    hub.report_checks("success")
    hub.update_pull_request(state="CLOSED")
    row = get_delivery_status(project)
    assert (row["state"], row["delivered"], list_decisions(project)) == ("closed-unmerged", False, [])
    assert project.run_json(*row["next"][0]["argv"][1:])["url"] == f"{URL}/pull/2"


def test_every_page_of_a_list_is_fetched(project, hub):
    publish_run(project, autoMerge=True)
    for _ in range(120):
        hub.create_pull_request(BRANCH, "main", "From a fork", "", fork=True)
    (project.root / f"delivery/work/{WORK}/deliveries.jsonl").unlink()
    assert project.run_json("deliver")["pullRequest"] == 1
    assert len(hub.state["pulls"]) == 121
    hub.report_checks(*["success"] * 204, "timed_out", statuses=[*["success"] * 100, "failure"])
    row = get_delivery_status(project)
    assert (row["state"], row["reason"]) == ("ci-failed", "red: job-205, service-101")


def test_remote_errors_are_retried_and_a_missing_permission_is_reported(project, hub):
    publish_run(project, autoMerge=True)
    hub.report_checks("success")
    for faults in ({"view": (502, "Bad Gateway")}, {"checks": (403, "API rate limit exceeded")}):
        hub.inject_failure(**faults)
        row = get_delivery_status(project)
        assert row["state"] == "awaiting-merge"
        assert next(iter(faults.values()))[1] in row["waiting"]
    assert "merge" not in hub.state["calls"]
    hub.inject_failure(view=(401, "Bad credentials"))
    assert get_delivery_status(project)["cause"] == "no-permission"
    hub.inject_failure(merge=(200, "robot does not have the correct permissions to execute `MergePullRequest`"))
    row = get_delivery_status(project)
    assert (row["cause"], hub.get_pull_request()["state"]) == (
        "no-permission",
        "OPEN",
    )
    assert "correct permissions" in row["reason"]
    hub.inject_failure()
    assert get_delivery_status(project)["state"] == "delivered"


def test_external_commits_are_not_merged_or_overwritten_and_their_merge_is_reported(project, hub):
    publish_run(project, autoMerge=True)
    hub.report_checks("success")
    external_commit = hub.push_commit(BRANCH, "src/extra.txt", "unverified")
    hub.report_checks("success")
    assert get_delivery_status(project)["cause"] == "other-commits"
    assert "commits that buildbeat did not push" in project.run_cli("deliver", expected_status=1)
    assert (hub.get_pull_request()["headRefOid"], hub.get_pull_request()["state"]) == (external_commit, "OPEN")

    hub.merge_pull_request()
    row = get_delivery_status(project)
    assert (row["state"], row["delivered"], list_decisions(project)) == ("merged-differently", False, [])
    assert "other content than the candidate" in row["reason"]
    assert "merged-without-decision" in project.run_cli("audit", expected_status=1)
    fetch_args, adopt_args = (hint["argv"][1:] for hint in row["next"])
    project.run_git(*fetch_args)
    project.run_cli(*adopt_args)
    project.run_cli("approve")
    assert get_delivery_status(project)["delivered"]
    assert project.run_json("audit")["drift"] == []


def test_description_escapes_worker_output_and_redacts_secrets_and_paths(project, hub):
    project.write_plan("# Plan\nFixes #7 for @team with sk-1\n## AC\n- [ ] asks @team\n")
    finding = f"P3 cc @team, closes #12\n```\n<img src=x> in {project.get_worktree()}/src/app.txt and {project.root}/b"
    workers = {"builder": "echo built | tee src/app.txt src/sk-2", "reviewer": make_reviewer(finding)}
    project.write_config(workers, redact=[r"sk-\d"])
    project.start_run("--config", str(project.write_file("own.yaml", "{}")))
    project.run_cli("deliver")
    text = hub.get_pull_request()["title"] + hub.get_pull_request()["body"]
    assert not [part for part in ("@team", "#12", "#7", "sk-1", "sk-2", str(project.root)) if part in text]
    assert text.startswith(f"{WORK}: Fixes")
    assert "- AC-1 unverified: asks" in text
    fenced_finding = "```text\n- P3: cc @team, closes #12 ``` <img src=x> in ./src/app.txt and ./b\n```"
    assert fenced_finding in text.replace("\u200b", "")

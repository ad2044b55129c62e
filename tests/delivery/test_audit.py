import shutil

from tests.support.project import RUN, WORK

WORK_DIRECTORY = f"delivery/work/{WORK}"


def list_drift(project, *args, expected_status=1):
    return [
        (drift["work"], drift["kind"])
        for drift in project.run_json("audit", *args, expected_status=expected_status)["drift"]
    ]


def mark_done(project, *cards):
    rows = "".join(f"| {card} | Something | ✅ Done |\n" for card in cards)
    project.write_file("delivery/backlog.md", f"| ID | Description | Status |\n|---|---|---|\n{rows}")


def collect_delivered_flags(project):
    """Return the set of the values with which `overview`, `backlog` and `reconcile` report delivery."""
    card = project.run_json("backlog", "list")[0]
    row = project.run_json("reconcile")[0]
    return {project.run_json("overview")[0]["merged"], card["status"] == "done", row["delivered"]}


def test_audit_reports_done_without_a_merge_and_a_merge_without_a_decision(project):
    project.start_run()
    mark_done(project, WORK)
    project.commit_paths("delivery", message=f"Merge {WORK} ({RUN}) (#1)")
    assert list_drift(project) == [(WORK, "done-not-merged")]
    assert collect_delivered_flags(project) == {False}
    project.run_git("merge", "--squash", f"run/{RUN}")
    project.run_git("commit", "-qm", "Something else")
    (drift,) = project.run_json("audit", expected_status=1)["drift"]
    assert drift["kind"] == "merged-without-decision"
    assert collect_delivered_flags(project) == {True}
    project.run_cli(*drift["next"][0]["argv"][1:])
    assert list_drift(project, expected_status=0) == []


def test_audit_reports_an_invalid_backlog_row(project):
    mark_done(project, "no id")
    problem = "delivery/backlog.md:3: 'no id' is not an id such as US-001"
    assert problem in project.run_cli("audit")
    assert project.run_json("audit")["problems"] == [problem]


def test_since_omits_drift_that_the_release_already_contained(project):
    project.start_run()
    project.run_cli("reject")
    project.run_git("tag", "v1")
    project.run_git("merge", "-q", f"run/{RUN}")
    mark_done(project, "US-1")
    project.commit_paths("delivery")
    project.run_git("tag", "-am", "Release", "v2")
    mark_done(project, "US-1", "US-2")
    assert [work for work, _ in list_drift(project, "--since", "v1")] == ["US-1", "US-2", WORK]
    assert list_drift(project, "--since", "v2") == [("US-2", "done-not-merged")]
    assert "v3" in project.run_cli("audit", "--since", "v3", expected_status=2)
    project.run_cli(*project.run_json("audit", expected_status=1)["drift"][-1]["next"][0]["argv"][1:])
    assert [work for work, _ in list_drift(project)] == ["US-1", "US-2"]


def test_audit_names_each_modified_record(project, hub):
    project.start_run()
    project.run_cli("deliver")
    project.run_cli("approve")
    candidate = hub.get_pull_request()["headRefOid"]
    project.run_git("merge", "-q", candidate)
    record = f"{WORK_DIRECTORY}/runs/{RUN}/run-record.json"

    def audit_with_edit(name, old, new):
        path = project.root / name
        original_text = path.read_text()
        assert old in original_text
        path.write_text(original_text.replace(old, new))
        output = project.run_cli("audit", expected_status=1)
        path.write_text(original_text)
        return output

    for name, old, new in [
        (record, '"passed"', '"failed"'),
        (f"{WORK_DIRECTORY}/deliveries.jsonl", '"number":1', '"number":2'),
        (f"{WORK_DIRECTORY}/decisions.jsonl", candidate, "0" * 40),
        (f"{WORK_DIRECTORY}/plan.md", "Build", "Drop"),
        (f".buildbeat/runtime/runs/{RUN}/events.jsonl", "tester", "edited"),
        (f".buildbeat/runtime/runs/{RUN}/logs/verify-1.log", "stdout", "edited"),
    ]:
        assert name in audit_with_edit(name, old, new)
    shutil.rmtree(project.root / ".buildbeat/runtime")
    assert list_drift(project, expected_status=0) == []
    assert "no such approval" in audit_with_edit(record, candidate, "0" * 40)

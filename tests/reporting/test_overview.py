import json
import shutil
import signal

import pytest

from tests.support.project import RUN, WORK, make_reviewer, select_by_attempt, wait_until

pytestmark = pytest.mark.slow

WORK_DIRECTORY = f"delivery/work/{WORK}"


def get_work_view(project, work=WORK):
    return project.run_json("overview", "--work", work)[0]


def run_stage_hint(project, expected_stage, *substrings, expected_status=0):
    """Assert that the Work is at `expected_stage`, and run the suggested command that contains `substrings`."""
    output = project.run_cli("overview")
    assert f"{WORK}  {expected_stage}\n" in output
    return project.run_hint(output, *substrings, expected_status=expected_status)


def test_suggested_commands_advance_work_from_draft_to_closed(project):
    (project.root / WORK_DIRECTORY / "decisions.jsonl").unlink()
    run_stage_hint(project, "PLAN_DRAFT", "accept")
    project.write_file(f"{WORK_DIRECTORY}/plan.md", "# Build it better\n")
    run_stage_hint(project, "PLAN_STALE", "accept")
    run_stage_hint(project, "READY_TO_RUN", "start")
    run_stage_hint(project, "MERGE_DECISION", "approve")
    project.run_git("switch", "-qc", "elsewhere")
    run_stage_hint(project, "MERGE_READY", "git switch")
    run_stage_hint(project, "MERGE_READY", "git merge")
    assert get_work_view(project)["mergedCandidate"] == project.run_git("rev-parse", "main")
    run_stage_hint(project, "MERGED", "gc")
    run_stage_hint(project, "MERGED", "close")
    assert (get_work_view(project)["stage"], get_work_view(project)["next"]) == ("CLOSED", "closed: merged")


def test_stages_before_a_plan_exists(project):
    for name in ("plan.md", "decisions.jsonl"):
        (project.root / WORK_DIRECTORY / name).unlink()
    assert project.run_json("overview") == []
    assert "no Work yet" in project.run_cli("overview")
    assert get_work_view(project)["stage"] == "NO_INTENT"
    project.write_file(f"{WORK_DIRECTORY}/intent.md", "Why\n")
    run_stage_hint(project, "INTENT_DRAFT", "accept")
    assert get_work_view(project)["stage"] == "INTENT_ACCEPTED"
    assert "WORK-2" in project.run_cli("overview", "--work", "WORK-2", expected_status=1)
    project.run_cli("overview", "--work", "../x", expected_status=2)


def test_squash_merge_is_detected_from_run_record_after_gc(project):
    project.start_run()
    project.run_cli("approve")
    project.run_git("merge", "--squash", f"run/{RUN}")
    project.run_git("commit", "-qm", "Squashed")
    before = get_work_view(project)
    project.run_cli("gc", "--apply")
    project.run_git("reflog", "expire", "--expire=now", "--all")
    project.run_git("gc", "-q", "--prune=now")
    shutil.rmtree(project.root / ".buildbeat/runtime")
    assert (before["stage"], before["latest"]["source"]) == ("MERGED", "runtime")
    after = get_work_view(project)
    assert (after["stage"], after["latest"]["source"]) == ("MERGED", "run-record")
    assert after["cost"] | {"lastAt": None} == before["cost"] | {"lastAt": None}


def test_stopped_work_can_be_restarted_cancelled_and_reopened(project):
    project.start_run()
    project.run_hint(project.run_cli("close", "--work", WORK, expected_status=1), "stop")
    run_stage_hint(project, "STOPPED_CANCELLED", "start")
    run_stage_hint(project, "MERGE_DECISION", "reject")
    run_stage_hint(project, "STOPPED_CANCELLED", "--cancelled")
    assert get_work_view(project)["stage"] == "CANCELLED"
    project.start_run()
    project.run_cli("approve")
    assert (get_work_view(project)["stage"], get_work_view(project)["runs"]) == ("MERGE_READY", 3)


def test_dead_runner_is_distinguished_from_running_runner(project):
    project.write_config({"builder": select_by_attempt("echo started; sleep 60", "echo built > src/app.txt")})
    runner = project.spawn_cli("start", "--work", WORK)
    try:
        wait_until(lambda: any(path.read_text() for path in project.get_run_directory().glob("build-1.stdout.live")))
        assert get_work_view(project)["stage"] == "RUNNING"
    finally:
        runner.send_signal(signal.SIGTERM)
        runner.communicate()
    run_stage_hint(project, "RUNNER_GONE", "resume")
    assert get_work_view(project)["stage"] == "MERGE_DECISION"


def test_damage_in_one_work_is_located_and_does_not_hide_others(project):
    project.start_run()
    project.write_file("delivery/work/WORK-0/decisions.jsonl", "\n<<<<<<< HEAD\n")
    project.write_file("delivery/work/WORK-2/runs/RUN-2/run-record.json", "{")
    views = project.run_json("overview")
    assert [view["stage"] for view in views] == ["DAMAGED", "MERGE_DECISION", "DAMAGED"]
    assert "WORK-0/decisions.jsonl:2" in views[0]["problems"][0]
    assert "RUN-2/run-record.json:1" in views[2]["problems"][0]
    with (project.get_run_directory() / "events.jsonl").open("a") as ledger:
        ledger.write('{"torn')
    assert project.run_json("metrics")["corrupted"] == 2
    run_stage_hint(project, "DAMAGED", "repair")
    assert get_work_view(project)["stage"] == "MERGE_DECISION"


def test_finding_is_resolved_when_no_later_review_raises_a_similar_one(project):
    first_review = make_reviewer(
        "P1 the export drops the last row of the table", "P1 dates ignore the time zone", "P2 odd name"
    )
    second_review = make_reviewer("P1 last row of the table is dropped by export", "P2 odd name")
    project.write_config({"reviewer": select_by_attempt(first_review, second_review)})
    project.start_run(expected_status=3)

    def list_states():
        return [finding["state"] for finding in project.run_json("findings", "list", "--work", WORK)["findings"]]

    assert list_states() == ["open", "resolved", "open", "open"]
    view = get_work_view(project)
    assert (view["stage"], view["openFindings"], view["cost"]["findings"]) == ("WAITING_HUMAN", 2, 4)
    assert "approve" in view["next"]
    project.run_hint(project.run_hint(project.run_cli("findings", "list", "--work", WORK), "dismiss"), "overview")
    fingerprint = project.run_json("findings", "list", "--work", WORK)["findings"][3]["fingerprint"]
    project.run_cli(
        "findings",
        "adjudicate",
        "--work",
        WORK,
        "--fingerprint",
        fingerprint[:8],
        "--action",
        "accept",
        "--note",
        "real",
    )
    assert list_states() == ["dismissed", "resolved", "open", "accepted"]
    assert "accepted by tester: real" in project.run_cli("findings", "list", "--work", WORK)
    project.write_config()
    project.start_run()
    assert list_states() == ["dismissed", "resolved", "resolved", "resolved"]


def test_metrics_are_equal_for_ledgers_and_run_records(project):
    assert project.run_json("metrics")["instantApprovalRate"] is None
    project.write_config({"verifier": "grep -q fixed src/app.txt"})
    project.start_run()
    project.run_cli("approve")
    metrics = project.run_json("metrics")
    assert (metrics["runs"], metrics["terminal"], metrics["fixAttempts"]) == (1, {"SUCCEEDED": 1}, {"1": 1})
    assert (metrics["finishedSteps"], metrics["evidenceCompleteness"], metrics["autoReachedHumanRate"]) == (5, 1, 1)
    assert metrics["stepDurations"]["verify"]["samples"] == 2
    assert metrics["instantApprovalRate"] == (metrics["approvalWaitMs"][0] < 10_000)
    assert "tokens and price not reported" in project.run_cli("metrics")
    shutil.rmtree(project.root / ".buildbeat/runtime")
    assert project.run_json("metrics") == metrics


def test_reported_cost_is_summed_and_slow_approval_is_not_instant(project):
    project.start_run()
    project.run_cli("approve")
    shutil.rmtree(project.root / ".buildbeat/runtime")
    record = json.loads((project.root / WORK_DIRECTORY / "runs" / RUN / "run-record.json").read_text())
    record["cost"]["spend"] = {"tokens": 1500, "microDollars": 250_000, "withoutTokens": 0, "withoutMoney": 0}
    for run, waited_ms in ((RUN, 900), ("RUN-1-02", 60_000)):
        record["decisions"][0]["waitedMs"] = waited_ms
        project.write_file(f"{WORK_DIRECTORY}/runs/{run}/run-record.json", json.dumps(record | {"run": run}))
    assert "3.0k tokens · $0.50" in project.run_cli("overview")
    assert project.run_json("metrics")["instantApprovalRate"] == 0.5


def test_verified_release_has_released_stage(project):
    project.write_config({"readback": "true", "observe": "true"}, workflow="release-readback", riskPreset="release")
    project.start_run(expected_status=3)
    run_stage_hint(project, "WAITING_HUMAN", "approve")
    run_stage_hint(project, "MERGE_DECISION", "approve")
    run_stage_hint(project, "RELEASED", "close")
    assert get_work_view(project)["stage"] == "CLOSED"


@pytest.mark.parametrize("fix_step", ["repair", "build"])
def test_metrics_count_attempts_of_the_fix_step_whatever_its_name(project, fix_step):
    steps = [{"id": "build", "worker": "builder"}, {"id": "verify", "worker": "verifier"}, {"id": "done"}]
    transitions = [{"from": "verify", "on": "failed", "to": fix_step}]
    if fix_step == "repair":
        steps.append({"id": "repair", "worker": "fixer"})
        transitions.append({"from": "repair", "on": "succeeded", "to": "verify"})
    workflow = {"kind": "workflow", "version": 1, "name": "custom", "entry": "build", "terminal": ["done"]}
    project.write_file(".buildbeat/custom.yaml", json.dumps(workflow | {"steps": steps, "transitions": transitions}))
    builder = select_by_attempt("echo built > src/app.txt", "echo fixed > src/app.txt")
    workers = {"builder": builder, "verifier": "grep -q fixed src/app.txt", "reviewer": None}
    project.write_config(workers, workflow="custom.yaml")
    project.start_run()
    project.run_cli("reject")
    metrics = project.run_json("metrics")
    assert metrics["fixAttempts"] == {"1": 1}
    assert [(row["fixRounds"], row["firstPassRate"]) for row in metrics["profiles"]] == [(1, 0)]
    shutil.rmtree(project.root / ".buildbeat/runtime")
    assert project.run_json("metrics") == metrics


def test_metrics_count_the_step_named_fix_in_a_record_without_a_fix_step(project):
    project.write_config({"verifier": "grep -q fixed src/app.txt"})
    project.start_run()
    project.run_cli("approve")
    shutil.rmtree(project.root / ".buildbeat/runtime")
    record_path = project.root / WORK_DIRECTORY / "runs" / RUN / "run-record.json"
    record = json.loads(record_path.read_text())
    record.pop("fixStep", None)
    record_path.write_text(json.dumps(record))
    assert project.run_json("metrics")["fixAttempts"] == {"1": 1}

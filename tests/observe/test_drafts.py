import shutil

from tests.support.project import BUILDBEAT


def test_fix_now_creates_startable_work_and_recurrence_creates_another(observed):
    project = observed.project
    project.write_config(riskPreset="controlled")
    observed.run_cycle(1)
    assert not observed.repo.runs.exists()
    triage_output = observed.run_hint(project.run_cli("inbox"), "fix_now")
    work = observed.draft.header.work
    intent = observed.repo.get_artifact_path(work, "intent").read_text()
    assert "    looked" in intent and "    the cause" in intent and not observed.repo.runs.exists()
    assert observed.triage_draft("fix_now").work == work
    assert project.run_json("inbox")["drafts"] == []
    assert "approve" in observed.run_hint(triage_output, "start")
    assert observed.run_cycles(1, 0, 0) == ["already-queued", "recovered", ""]
    assert observed.draft.header.recovered and "passed again" in observed.draft.body
    assert observed.run_cycles(1) == ["relapsed"]
    assert observed.draft.header.is_open and f"recurred after {work}" in observed.draft.body
    assert observed.triage_draft("fix_now").work == f"{work}-2"
    assert observed.repo.get_artifact_path(work, "intent").read_text() == intent


def test_dismissal_survives_runtime_deletion_and_recovery_until_severity_increases(observed):
    observed.run_cycle(1)
    observed.run_hint(observed.project.run_cli("observe", "status"), "dismiss")
    shutil.rmtree(observed.repo.runtime)
    assert observed.run_cycles(1, 0, 1) == ["suppressed", "", "suppressed"]
    observed.configure_probe(severity={"failed": "critical"})
    assert observed.run_cycles(1, 1) == ["reopened", "already-queued"]


def test_scheduled_draft_reopens_only_when_severity_increases(observed):
    observed.set_exit_status(1)
    observed.run_hint(observed.project.run_cli("observe", "run", expected_status=3), "schedule")
    assert observed.run_cycles(1) == ["already-queued"] and observed.draft.header.status == "scheduled"
    observed.configure_probe(severity={"failed": "critical"})
    assert observed.run_cycles(1) == ["escalated"]


def test_unverified_result_is_not_a_recovery(observed):
    assert observed.run_cycles(1, 75, 1) == ["drafted", "", "already-queued"]


def test_flapping_probe_creates_draft_only_at_failure_threshold(observed):
    observed.configure_probe(consecutiveFailures=3)
    assert observed.run_cycles(1, 1, 0, 1, 1, 1) == ["", "", "", "", "", "drafted"]


def test_triage_records_user_and_channel(observed):
    observed.run_cycle(1)
    observed.triage_draft("schedule", note="later --> maybe\n")
    triage = observed.draft.header.triage
    (event,) = observed.list_events("TRIAGE_RECORDED")
    assert (triage.by, triage.via, triage.note) == ("tester", "script", "later --> maybe\n")
    assert (event["actor"], event["data"]["via"]) == ({"kind": "human", "id": "tester"}, "script")
    assert observed.draft.path.read_text().partition("\n")[0].count("-->") == 1


def test_worker_cannot_triage(observed):
    observed.run_cycle(1)
    name = observed.draft.header.fingerprint
    observed.configure_probe(
        diagnose={"command": BUILDBEAT, "args": ["observe", "triage", "--intent", name, "--action=dismiss"]}
    )
    log = observed.run_cycle(1).results[0].diagnosis.evidence_ref
    assert "a worker cannot" in (observed.repo.root / log).read_text()
    assert observed.draft.header.is_open


def test_unknown_draft_is_refused(observed):
    observed.run_cycle(1)
    for name in ("../../../src/app.txt", ""):
        output = observed.project.run_cli(
            "observe", "triage", "--intent", name, "--action", "dismiss", expected_status=1
        )
        assert "there is no draft" in output


def test_user_text_and_unknown_keys_survive_rewrites_for_any_probe_output(observed):
    observed.configure_probe(
        run="echo '<!-- /buildbeat-evidence -->'; printf '\\\\1 \\033[2J\\377'; exit $(cat .git/code)"
    )
    observed.run_cycle(1)
    path = observed.draft.path
    edited_text = path.read_text().replace('{"id"', '{"ticket":7,"id"') + "\nMy notes.\n"
    path.write_text("\ufeff" + edited_text, newline="\r\n")
    assert observed.run_cycles(0, 1, 0, 1) == ["recovered", "relapsed"] * 2
    body = observed.draft.body
    assert observed.draft.unknown_fields == {"ticket": 7} and body.rstrip().endswith("My notes.")
    assert body.count("## Evidence") == 1 and body.count("/buildbeat-evidence") == 2 and "\x1b" not in body


def test_invalid_draft_is_reported_and_not_modified(observed):
    observed.run_cycle(1)
    path = observed.draft.path
    path.write_text("<<<<<<< ours\n")
    assert f"{path.name}:1: invalid draft" in observed.run_cycle(1).problems[0]
    assert path.name in observed.project.run_cli("inbox")
    assert path.read_text() == "<<<<<<< ours\n"


def test_probe_environment_secrets_are_redacted_in_drafts_and_logs(observed, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "token-12345")
    line = 'echo "no answer from $DB with $API_TOKEN"; exit 1'
    env = {"DB": "postgresql+psycopg://app:hunter2@db/shop"}
    observed.configure_probe(run=line, env=env, inheritEnv=True, diagnose={"run": line})
    observed.run_cycle()
    texts = [observed.draft.body, *(log.read_text() for log in observed.ledger.parent.glob("logs/api/*"))]
    assert len(texts) == 3
    for text in texts:
        assert "app:<REDACTED>@db/shop with <REDACTED>" in text


def test_diagnosis_that_exits_zero_is_not_described_as_passed(observed):
    observed.configure_probe(diagnose={"run": "echo HTTP 500"})
    observed.run_cycle(1)
    assert "The diagnosis ran." in observed.draft.body

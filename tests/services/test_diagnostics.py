from tests.support.backlog import write_backlog


def list_failures(project, work):
    checks = project.run_json("doctor", "--work", work, expected_status=1)["checks"]
    return [check["text"] for check in checks if check["level"] == "fail"]


def test_doctor_applies_the_profile_tag_of_a_card_like_start(project):
    write_backlog(project, "US-1 | Export orders `profile:verified`", "US-2 | Import orders", workflow="quick")
    project.write_config(workflow="quick")
    for card_id, has_review in (("US-1", True), ("US-2", False)):
        project.run_cli("accept", "--work", card_id)
        checks = project.run_json("doctor", "--work", card_id)["checks"]
        assert any(check["text"].startswith("review: ") for check in checks) == has_review
        project.run_cli("start", "--work", card_id)
        assert ("review" in project.list_steps(f"RUN-{card_id}-01")) == has_review


def test_doctor_fails_like_start_if_no_agent_has_a_required_capability(project):
    write_backlog(project, "US-1 | Export orders `needs:gpu`", builder=None)
    project.write_file(".buildbeat/agents.yaml", "agents: {first: echo built > src/app.txt}\nroles: {builder: {}}\n")
    project.run_cli("accept", "--work", "US-1")
    assert project.run_json("start", "--work", "US-1", expected_status=1)["error"] in list_failures(project, "US-1")

import json

import anyio
import msgspec
import pytest

from buildbeat import api
from tests.support.backlog import write_backlog
from tests.support.fake_github import FakeGitHub
from tests.support.observe import ObservedProject
from tests.support.project import RUN, WORK, make_reviewer, select_by_attempt

pytestmark = pytest.mark.anyio


async def test_run_proceeds_from_a_goal_to_an_approval(project):
    project.write_config(stopAt=["review"])
    view = await api.start(str(project.root / "src"), "build the app")
    assert (view.phase, view.request.transition) == ("waiting", "enter-review")
    assert (await api.approve(project.root, view.run)).phase == "answered"
    view = await api.resume(project.root, view.run)
    assert [change.path for change in view.candidate.changes] == ["src/app.txt"]
    with pytest.raises(api.BuildbeatError, match=view.request.candidate[:12]):
        await api.approve(project.root, view.run, candidate="0" * 12)
    await api.approve(project.root, view.run, candidate=view.request.candidate, by="someone")
    assert (await api.read(project.root, view.run)).reason == "approved by someone"


async def test_cancelled_run_can_be_resumed_and_rejected(project):
    project.write_config({"verifier": select_by_attempt("sleep 600", "true")})
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: api.start(project.root, work=WORK))
        with anyio.fail_after(30):
            while not (project.get_run_directory() / "verify-1.stdout.live").exists():
                await anyio.sleep(0.02)
        assert (await api.read(project.root, RUN)).in_flight.step == "verify"
        group.cancel_scope.cancel()
    assert (await api.read(project.root, RUN)).phase == "runner-gone"
    assert (await api.resume(project.root, RUN)).request.final
    assert (await api.reject(project.root, RUN, reason="no")).status == "CANCELLED"


async def test_stop_ends_a_run_that_another_task_executes(project):
    project.write_config({"builder": "sleep 600"})
    with anyio.fail_after(30):
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: api.start(project.root, work=WORK))
            while not (project.get_run_directory() / "live.json").exists():
                await anyio.sleep(0.02)
            assert (await api.stop(project.root, RUN)).status == "CANCELLED"


def read_decisions(project, work):
    lines = (project.root / f"delivery/work/{work}/decisions.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


async def test_accept_writes_the_plan_of_a_card_like_the_command(project):
    write_backlog(project, "US-1 | Export orders", "US-2 | Import orders")
    project.run_cli("accept", "--work", "US-1")
    await api.accept(project.root, "US-2")
    for card_id, title in (("US-1", "Export orders"), ("US-2", "Import orders")):
        assert title in (project.root / f"delivery/work/{card_id}/plan.md").read_text()
        assert [row["transition"] for row in read_decisions(project, card_id)] == ["accept-plan"]


@pytest.mark.parametrize(("function", "expected_status"), [(api.stop, "CANCELLED"), (api.approve, "SUCCEEDED")])
async def test_invalid_notify_config_prevents_a_start_but_not_a_decision(project, function, expected_status):
    await api.start(project.root, work=WORK)
    project.write_file(".buildbeat/notify.yaml", "channels: 7\n")
    assert (await function(project.root, RUN)).status == expected_status
    with pytest.raises(api.BuildbeatError, match=r"notify\.yaml"):
        await api.start(project.root, "another goal")
    assert [path.name for path in (project.root / "delivery/work").iterdir()] == [WORK]


async def test_plan_first_stops_until_the_draft_is_accepted(project):
    project.write_config({"planner": "echo drafted > delivery/work/WORK-export/plan.md"})
    view = await api.start(project.root, "export", plan_first=True)
    assert view.request.transition == "resume-build"
    await api.accept(project.root, view.work)
    await api.approve(project.root, view.run)
    assert (await api.resume(project.root, view.run)).request.final


async def test_reviewed_commit_can_be_revised(project):
    project.run_git("switch", "-qc", "feature")
    project.write_file("src/app.txt", "manual edit\n")
    head = project.commit_paths("src")
    view = await api.review(project.root, fix=True)
    assert view.request.candidate == head
    view = await api.revise(project.root, view.run, "add a line")
    assert project.run_git("rev-parse", f"{view.request.candidate}^") == head


async def test_reports_and_maintenance_follow_a_work_until_it_is_closed(project):
    project.write_config({"reviewer": make_reviewer("P2 The name is vague")})
    assert "fail" not in {check.level for check in await api.diagnose_project(project.root, work=WORK)}
    await api.start(project.root, work=WORK)
    [finding] = await api.list_findings(project.root, WORK)
    await api.adjudicate_finding(project.root, WORK, finding.fingerprint, "dismiss")
    assert [finding.state for finding in await api.list_findings(project.root, WORK)] == ["dismissed"]
    assert [view.work for view in await api.get_overview(project.root)] == [WORK]
    for command_name, function in (("inbox", api.get_inbox), ("metrics", api.get_metrics), ("audit", api.run_audit)):
        assert msgspec.to_builtins(await function(project.root)).keys() == project.run_json(command_name).keys()
    await api.reject(project.root, RUN)
    await api.close_work(project.root, WORK, cancelled=True, by="someone")
    assert read_decisions(project, WORK)[-1]["by"] == "someone"
    assert "remove" in {item.action for item in await api.collect_garbage(project.root)}
    assert project.get_worktree().exists()
    await api.collect_garbage(project.root, apply=True)
    assert not project.get_worktree().exists()


async def test_loop_runs_only_released_cards_while_active(project):
    write_backlog(project)
    card_id = await api.add_card(project.root, "Export orders")
    await api.hold_card(project.root, card_id)
    assert [(card.id, card.status) for card in await api.list_cards(project.root)] == [(card_id, "hold")]
    await api.release_card(project.root, card_id)
    await api.pause_loop(project.root)
    assert (await api.get_loop_status(project.root)).state == "PAUSED"
    assert (await api.run_loop(project.root)).runs == []
    assert (await api.resume_loop(project.root)).state == "ACTIVE"
    summary = await api.run_loop(project.root, cards=card_id)
    assert [(run.card, run.waiting) for run in summary.runs] == [(card_id, "final-decision")]


async def test_delivered_run_is_reconciled_after_its_merge(project, tmp_path, monkeypatch):
    github = FakeGitHub(tmp_path / "github").add_as_origin(project)
    monkeypatch.setenv("PATH", github.install_gh())
    view = await api.start(project.root, work=WORK)
    assert (await api.deliver_run(project.root, RUN)).candidate == view.request.candidate
    github.merge_pull_request()
    [delivery] = (await api.reconcile_deliveries(project.root, offline=True)).deliveries
    assert delivery.state == "awaiting-merge"
    [delivery] = (await api.reconcile_deliveries(project.root)).deliveries
    assert delivery.state.startswith("delivered")


async def test_failed_probe_creates_a_draft_that_can_be_triaged(project):
    observed = ObservedProject(project)
    observed.set_exit_status(1)
    [result] = (await api.run_probes(project.root)).results
    assert result.evidence.status == "failed"
    assert len((await api.get_observe_status(project.root)).drafts) == 1
    triage = await api.triage_draft(project.root, observed.draft.path.name, "fix_now")
    assert (project.root / "delivery/work" / triage.work).is_dir()


async def test_invalid_choice_is_refused_before_anything_is_written(project):
    project.write_config({"reviewer": make_reviewer("P3 A minor remark")})
    await api.start(project.root, work=WORK)
    [finding] = await api.list_findings(project.root, WORK)
    with pytest.raises(api.BuildbeatError, match="accept, dismiss"):
        await api.adjudicate_finding(project.root, WORK, finding.fingerprint, "dismissed")
    with pytest.raises(api.BuildbeatError, match="quick, verified"):
        await api.start(project.root, "another goal", profile="fast")
    with pytest.raises(api.BuildbeatError, match="fix_now"):
        await api.triage_draft(project.root, "draft", "fix-now")
    assert await api.list_findings(project.root, WORK) == [finding]
    assert [path.name for path in (project.root / "delivery/work").iterdir()] == [WORK]


async def test_none_does_not_select_the_only_open_run(project):
    await api.start(project.root, work=WORK)
    for function in (api.approve, api.reject, api.stop, api.resume, api.read, api.accept):
        with pytest.raises(api.BuildbeatError, match="not None"):
            await function(project.root, None)
    assert (await api.read(project.root, RUN)).phase == "waiting"


async def test_manual_review_is_submitted_and_reported(project, tmp_path):
    project.write_config(stopAt=["review"])
    await api.start(project.root, work=WORK)
    assert (await api.get_step_assignment(project.root, RUN)).step == "review"
    view = await api.submit_step(project.root, RUN, verdict=json.dumps({"status": "succeeded", "findings": []}))
    assert view.request.final
    await api.write_report(project.root, tmp_path / "page.html", run=RUN)
    assert RUN in (tmp_path / "page.html").read_text()
    event_count = len((await api.list_events(project.root, RUN)).events)
    with (project.get_run_directory() / "events.jsonl").open("a") as ledger:
        ledger.write("invalid\n")
    assert (await api.read(project.root, RUN)).phase == "damaged"
    await api.repair_ledger(project.root, RUN)
    assert len((await api.list_events(project.root, RUN)).events) > event_count


async def test_selection_and_route_are_previewed(project):
    card = await api.add_card(project.root, "Add a filter")
    assert len((await api.preview_selection(project.root)).selected_cards) == 1
    assert (await api.preview_route(project.root, work=card)).dispatch.profile == "verified"
    assert (await api.get_pool_status(project.root)).agents == []

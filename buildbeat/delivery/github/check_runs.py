"""Selects the current check runs of a commit. GitHub also lists those that a newer run has superseded."""

from collections import defaultdict
from datetime import datetime

from msgspec import Struct

from buildbeat.delivery.github.client import GitHub


class CheckOutput(Struct):
    title: str | None = None
    summary: str | None = None
    text: str | None = None


class _App(Struct):
    slug: str = ""


class _CheckSuite(Struct):
    id: int


class CheckRun(Struct):
    id: int
    name: str
    conclusion: str | None
    completed_at: datetime | None
    started_at: datetime | None = None
    output: CheckOutput | None = None
    app: _App | None = None
    check_suite: _CheckSuite | None = None

    @property
    def app_slug(self) -> str:
        return self.app.slug if self.app else ""

    @property
    def is_actions_job(self) -> bool:
        return self.app_slug == "github-actions"

    @property
    def suite_id(self) -> int:
        return self.check_suite.id if self.check_suite else 0


class _WorkflowRun(Struct):
    check_suite_id: int
    workflow_id: int
    event: str


def fetch_current_check_runs(github: GitHub, commit: str) -> list[CheckRun]:
    """Workflow runs are requested only if two Actions jobs in different check suites share a name."""
    groups = defaultdict(list)
    for run in github.fetch_pages(f"commits/{commit}/check-runs", "check_runs", CheckRun):
        groups[run.app_slug, run.name].append(run)
    workflows = {}
    if any(len({run.suite_id for run in group if run.is_actions_job}) > 1 for group in groups.values()):
        workflow_runs = github.fetch_pages(f"actions/runs?head_sha={commit}", "workflow_runs", _WorkflowRun)
        workflows = {workflow.check_suite_id: workflow for workflow in workflow_runs}
    return [
        run
        for group in groups.values()
        for run in group
        if not any(_is_superseded(run, newer_run, workflows) for newer_run in group if newer_run.id > run.id)
    ]


def _is_superseded(older: CheckRun, newer: CheckRun, workflows: dict[int, _WorkflowRun]) -> bool:
    """`older` and `newer` have the same app and name. `workflows` is keyed by check suite id."""
    is_cancelled = older.conclusion in ("cancelled", "stale")
    if newer.conclusion == "skipped" and not is_cancelled:
        return False  # a job that did not run replaces no result
    if not older.is_actions_job:
        return True
    if older.suite_id == newer.suite_id:
        # Jobs that overlap in time are matrix jobs with one name, not a rerun.
        if older.completed_at and newer.started_at:
            return older.completed_at <= newer.started_at
        return older.conclusion is not None
    older_workflow = workflows.get(older.suite_id)
    newer_workflow = workflows.get(newer.suite_id)
    if not older_workflow or not newer_workflow or older_workflow.workflow_id != newer_workflow.workflow_id:
        return False
    # `push` and `pull_request` test different trees, but a concurrency group cancels one for the other.
    return older_workflow.event == newer_workflow.event or is_cancelled

"""Compares two Runs of one Work."""

from collections.abc import Sequence

from msgspec import Struct

from buildbeat.common.errors import BadInput, Damaged, Hint, Refused, create_hint
from buildbeat.queries.run_view import RunView, build_run_view
from buildbeat.reporting.cohorts import count_fix_rounds, get_run_profile
from buildbeat.store.layout import Repo, validate_id
from buildbeat.store.runs.history import list_runs
from buildbeat.store.runs.summary import RunSummary


class ComparedRun(Struct, frozen=True, rename="camel"):
    view: RunView
    profile: str
    #: The participating agents, by role.
    agents: dict[str, list[str]]
    fix_rounds: int
    reverts: int


class Comparison(Struct, frozen=True):
    work: str
    runs: tuple[ComparedRun, ComparedRun]
    next: list[Hint]


def compare_runs(repo: Repo, first: str, second: str) -> Comparison:
    if first == second:
        raise BadInput(f"both arguments are {first}; name two different Runs")
    runs = list_runs(repo)
    first_run, second_run = (_build_compared_run(repo, validate_id(run, "Run"), runs) for run in (first, second))
    if first_run.view.work != second_run.view.work:
        details = f"{first} belongs to {first_run.view.work} and {second} to {second_run.view.work}"
        raise Refused(
            f"only two Runs of one Work can be compared, but {details}",
            create_hint("metrics", why="compare across Works"),
        )
    commits = [
        compared_run.view.candidate.commit[:12]
        for compared_run in (first_run, second_run)
        if compared_run.view.candidate
    ]
    hints = [Hint(("git", "diff", *commits), "compare the candidates")] if len(commits) == 2 else []
    return Comparison(first_run.view.work, (first_run, second_run), hints)


def _build_compared_run(repo: Repo, run: str, runs: Sequence[RunSummary]) -> ComparedRun:
    view = build_run_view(repo, run, runs=runs)
    if view.phase == "damaged":
        raise Damaged(view.reason or f"{run} is damaged", *view.next)
    summary = next(summary for summary in runs if summary.id == run)
    agents: dict[str, list[str]] = {}
    for participation in summary.participations:
        if participation.attempts:
            agents.setdefault(participation.role, []).append(participation.agent)
    return ComparedRun(
        view,
        get_run_profile(summary),
        agents,
        count_fix_rounds(summary),
        sum(participation.reverts for participation in summary.participations),
    )

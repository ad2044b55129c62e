"""Selects the Run or Work for a command that does not name one."""

from buildbeat.common.errors import BadInput, Refused, create_hint
from buildbeat.store.layout import Repo, validate_id
from buildbeat.store.runs.history import list_runs
from buildbeat.store.runs.summary import RunSummary


class NoRunYet(Refused):
    def __init__(self, repo: Repo, work: str | None) -> None:
        if work:
            super().__init__(f"{work} has no Run yet", create_hint("overview", why="list the Works"))
            return
        is_configured = repo.project_file.exists()
        first_hint = (
            create_hint("start", "--help", why="see how to start one")
            if is_configured
            else create_hint("init", why="set up the project")
        )
        instruction = 'start one with `buildbeat start "what to build"`'
        super().__init__(
            f"this repository has no Run yet; {instruction}",
            first_hint,
            create_hint("demo", why="watch a demo Run first"),
        )


def select_work(repo: Repo, work: str | None) -> str:
    """Return `work`, or else the Work of the only open Run."""
    if work is not None:
        return work
    works = list(dict.fromkeys(run.work for run in list_runs(repo) if run.is_open))
    if len(works) != 1:
        reason = f"{len(works)} Works have an open Run" if works else "no Run is open"
        raise BadInput(f"{reason}, so name the Work with --work", create_hint("overview", why="list the Works"))
    return works[0]


def _reject_work_id(repo: Repo, name: str) -> None:
    if repo.get_ledger_path(name).exists() or not repo.get_work_directory(name).is_dir():
        return
    if all(run.id != name for run in list_runs(repo)):
        run_id = select_run(repo, None, is_decision=False, work=name)
        raise Refused(
            f"{name} is a Work; for its Run, use --run {run_id}", create_hint("status", "--run", run_id, why="show it")
        )


def select_run(
    repo: Repo, run: str | None, *, is_decision: bool, work: str | None = None, runs: list[RunSummary] | None = None
) -> str:
    """Return `run`, or else the only open Run. Otherwise return the latest Run, or raise Refused if `is_decision`."""
    if run is not None:
        _reject_work_id(repo, validate_id(run, "Run"))
        return run
    runs = [summary for summary in (list_runs(repo) if runs is None else runs) if work in (None, summary.work)]
    if not runs:
        raise NoRunYet(repo, work)
    open_runs = [summary for summary in runs if summary.is_open]
    if len(open_runs) == 1:
        return open_runs[0].id
    if not is_decision:
        return (open_runs or runs)[-1].id
    if not open_runs:
        hint = create_hint("status", "--run", runs[-1].id, why="show the latest")
        raise Refused(f"no Run{f' of {work}' if work else ''} is open; {runs[-1].id} is {runs[-1].status}", hint)
    run_ids = ", ".join(summary.id for summary in open_runs[-10:])
    raise Refused(
        f"{len(open_runs)} Runs are open, so name one with --run: {run_ids}", create_hint("inbox", why="list them")
    )

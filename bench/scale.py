"""Every command after 100 and 10,000 Runs, and among 50,000 files: `python -m bench.scale [runs] [files]`."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from bench.history import NEW_RUN, History, create_work, load_history
from bench.measure import (
    BUILDBEAT,
    NPM_TOOL,
    Measurement,
    Trial,
    format_boolean,
    measure_command,
    measure_medians,
    prepare_environment,
    print_row,
    print_table,
    select_names,
)
from bench.peer import FINAL_DECISION_PATTERN, measure_read
from bench.write_commands import TIMEOUT_SECONDS, BeforeCommand, measure_write_commands

ARCHIVE_TIMEOUT_SECONDS, READ_LIMIT, FILES = 240, 1, 50_000


def create_read_trials(history: History) -> dict[str, Callable[[], Measurement]]:
    last, works = history.runs[-1].id, len({run.work for run in history.runs})
    others: dict[str, tuple[str, Mapping[str, int] | str]] = {
        "watch --once": (f"--run {last}", FINAL_DECISION_PATTERN),
        "logs": (f"--run {last} --step verify", r"verify #2[\s\S]*complete"),
        "events": (f"--run {last}", {"STEP_FINISHED": 6}),
        "replay": (f"--run {last}", "chain OK"),
        "findings list": ("--work US-0", "resolved +P1"),
        "compare": ("RUN-US-0-01 RUN-US-0-04", "CANCELLED +SUCCEEDED"),
        "doctor": ("--work US-0 --attempt new", r"\n0 problems"),
        "audit": ("", f"no drift in ({works}|{works:,}) Works"),
        "gc": ("", r"run/RUN-US-0-04[\s\S]*only the plan"),
        "reconcile --offline": ("", {"awaiting merge": history.count_runs("approve", "wait")}),
        "backlog list": ("", {r"\d +done ": history.count_runs("merge")}),
        "next": ("", "next: US-NEXT"),
        "loop status": ("", r"ACTIVE[\s\S]* 1 todo"),
        "agents list": ("", "there is no pool"),
        "agents route": ("", "profile: verified"),
    }
    shared = {
        name: partial(measure_read, history, BUILDBEAT, name, TIMEOUT_SECONDS)
        for name in ("status", "inbox", "overview", "metrics")
    }
    return shared | {
        name: partial(
            measure_command,
            history.root,
            BUILDBEAT,
            *f"{name} {args}".split(),
            expected_output=expected_output,
            timeout=TIMEOUT_SECONDS,
        )
        for name, (args, expected_output) in others.items()
    }


def measure_api_call(root: Path, call: str, expected_output: str) -> Measurement:
    script = f"import asyncio; from buildbeat import api; print(repr(asyncio.run(api.{call})))"
    return measure_command(root, sys.executable, "-c", script, expected_output=expected_output)


def measure_lifecycle(root: Path, tool: str, before_command: BeforeCommand) -> Iterator[Measurement]:
    """Measure `start`, `status` and `approve` of one new Run."""
    with create_work(root) as config:
        run, final = ("--repo", ".", "--run", NEW_RUN), ("--transition", "enter-wait-merge", "--config", config)
        for args in (("start", "--config", config, "--attempt", "new"), ("status", *run), ("approve", *run, *final)):
            before_command()
            yield measure_command(
                root,
                tool,
                *args,
                expected_output="SUCCEEDED|merge-ready" if "approve" in args else FINAL_DECISION_PATTERN,
            )
        assert (root / f"delivery/work/US-NEW/runs/{NEW_RUN}/run-record.json").is_file(), "the Run did not end"


def measure_api_lifecycle(root: Path, before_command: BeforeCommand) -> Iterator[Measurement]:
    with create_work(root) as config:
        for call, expected_output in (
            (f"start('.', config={config!r}, attempt_new=True)", "final-decision"),
            (f"read('.', {NEW_RUN!r})", "final-decision"),
            (f"approve('.', {NEW_RUN!r})", "status='SUCCEEDED'"),
        ):
            before_command()
            yield measure_api_call(root, call, expected_output)


def measure_step_medians(steps: Callable[[], Iterator[Measurement]], rounds: int = 3) -> list[Measurement]:
    results = [list(steps()) for _ in range(rounds)]
    return [sorted(measurements)[rounds // 2] for measurements in zip(*results, strict=True)]


def delete_index(history: History) -> None:
    shutil.rmtree(history.root / ".buildbeat/runtime/index", ignore_errors=True)


def measure_cold_and_warm(history: History, trial: Trial) -> list[Measurement]:
    """Cold is one run with the index deleted and the file cache intact. After a timeout there is no warm run."""
    delete_index(history)
    cold = trial()
    return [cold] if cold.is_timed_out else [cold, *measure_medians(trial, rounds=5, budget=1.5)]


def measure_reports(history: History) -> Iterator[tuple[str, list[Measurement]]]:
    """The cold archive also starts with an empty output directory."""
    with tempfile.TemporaryDirectory() as directory:
        for name, args, expected_output in (
            ("report --run", ("--run", history.runs[-1].id, "--output", f"{directory}/page.html"), "Wrote .*page.html"),
            ("report", ("--output", f"{directory}/archive"), "Wrote .*index.html"),
        ):
            timeout = TIMEOUT_SECONDS if "--run" in args else ARCHIVE_TIMEOUT_SECONDS
            yield (
                name,
                measure_cold_and_warm(
                    history,
                    partial(
                        measure_command,
                        history.root,
                        BUILDBEAT,
                        "report",
                        *args,
                        expected_output=expected_output,
                        timeout=timeout,
                    ),
                ),
            )


def measure_all_commands(history: History) -> Iterator[tuple[str, list[Measurement]]]:
    for name, trial in create_read_trials(history).items():
        yield name, measure_cold_and_warm(history, trial)
    yield from measure_reports(history)
    for names, steps in (
        (("start", "", "approve"), partial(measure_lifecycle, history.root, BUILDBEAT)),
        (("api.start", "api.read", "api.approve"), partial(measure_api_lifecycle, history.root)),
    ):
        cold = list(steps(partial(delete_index, history)))
        measure_read(history, BUILDBEAT, "status")
        warm = measure_step_medians(partial(steps, lambda: None))
        yield from ((name, measurements) for name, *measurements in zip(names, cold, warm, strict=True) if name)
    cold_writes = dict(measure_write_commands(history.root, partial(delete_index, history)))
    for name in ("overview", "gc"):
        create_read_trials(history)[name]()
    yield from ((name, [cold_writes[name], warm]) for name, warm in measure_write_commands(history.root, lambda: None))


def print_history_table() -> None:
    histories = load_history(100, 25), load_history(10_000, 2500), load_history(100, 25, FILES)
    sizes = (f"{size}, {index}" for size in ("100 Runs", "10,000 Runs", "50,000 files") for index in ("cold", "warm"))
    print_table("A long history and a large repository", "Command", *sizes, f"A warm read within {READ_LIMIT} s")
    columns = [dict(measure_all_commands(history)) for history in histories]
    read_commands = {*create_read_trials(histories[0]), "report --run", "api.read", "step show", "observe cron"}
    for name, measurements in columns[1].items():
        cells = (cell for column in columns for cell in [*column[name], "not measured"][:2])
        print_row(
            f"`{name}`", *cells, format_boolean(measurements[-1].seconds <= READ_LIMIT) if name in read_commands else ""
        )


def print_file_table() -> None:
    small, large = load_history(1, 1).root, load_history(1, 1, FILES).root
    variants = ((small, BUILDBEAT), (large, BUILDBEAT), (large, NPM_TOOL))
    columns = [measure_step_medians(partial(measure_lifecycle, *variant, lambda: None)) for variant in variants]
    print_table(
        "A large repository, compared with the npm tool",
        "Command",
        "A few files",
        f"{FILES:,} files",
        f"npm tool, {FILES:,} files",
        "Ratio",
    )
    for name, small_result, large_result, npm_tool in zip(("start", "status", "approve"), *columns, strict=True):
        print_row(f"`{name}`", small_result, large_result, npm_tool, f"{npm_tool.seconds / large_result.seconds:.2f}×")


def main() -> None:
    prepare_environment()
    parts = {"runs": print_history_table, "files": print_file_table}
    for name in select_names(parts):
        parts[name]()


if __name__ == "__main__":
    main()

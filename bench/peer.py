"""Compares buildbeat with the npm tool on the same files: `python -m bench.peer [parts]`.

A run of all parts also writes docs/speed.svg.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bench import chart, observe
from bench.history import NEW_RUN, History, create_work, load_history, run_git
from bench.measure import (
    BUILDBEAT,
    NPM_TOOL,
    ROOT,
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

TIMEOUT_SECONDS, OUTPUT_BYTES, CYCLES = 120, 300 * 10**6, 2016
SANDBOX_OFF = 'sandbox: "off"\n'
#: Matches either tool's output for a Run that had a fix round and waits for the merge decision.
FINAL_DECISION_PATTERN = r"fix(: SUCCEEDED| #1 passed| +passed)[\s\S]*approve .*--transition enter-wait-merge"


class Comparison(NamedTuple):
    name: str
    buildbeat: str
    npm_tool: str
    ratio: float
    is_lower_bound: bool
    target: float
    round_count: int


def compare_times(name: str, target: float, buildbeat: Measurement, npm_tool: Measurement) -> Comparison:
    return Comparison(
        name,
        str(buildbeat),
        str(npm_tool),
        npm_tool.seconds / buildbeat.seconds,
        npm_tool.is_timed_out,
        target,
        npm_tool.round_count,
    )


def measure_read(history: History, tool: str, command: str, timeout: float = TIMEOUT_SECONDS) -> Measurement:
    waiting_count, runs = history.count_runs("wait"), len(history.runs)
    args, expected_output = {
        "status": (["--run", history.runs[-1].id], FINAL_DECISION_PATTERN),
        "inbox": ([], {r"buildbeat approve ": waiting_count}),
        "metrics": ([], rf"(?i)runs:? +{runs}\b[\s\S]*(SUCCEEDED|waiting)"),
        "overview": ([], {r"\d  MERGED": history.count_runs("merge"), r"\d  MERGE_DECISION": waiting_count}),
    }[command]
    return measure_command(
        history.root, tool, command, "--repo", ".", *args, expected_output=expected_output, timeout=timeout
    )


def measure_start(root: Path, tool: str, settings: str = "", output_bytes: int = 0) -> Measurement:
    with create_work(root, settings, output_bytes) as config:
        measurement = measure_command(
            root, tool, "start", "--config", config, "--attempt", "new", expected_output=FINAL_DECISION_PATTERN
        )
        assert (root / f".buildbeat/runtime/runs/{NEW_RUN}/logs/build-1.log").stat().st_size > output_bytes, (
            "output is lost"
        )
    return measurement


def measure_warm(buildbeat: Trial, *others: Trial) -> list[Measurement]:
    """Run `buildbeat` once untimed, which updates the index, and then measure all trials."""
    buildbeat()
    return measure_medians(buildbeat, *others, budget=12 if len(others) > 1 else 6)


def compare_commands(label: str, runs: int, works: int, **targets: float) -> Iterator[Comparison]:
    history = load_history(runs, works)
    for command, target in targets.items():
        name = f"{label}: `{command}`"
        if command == "start":
            with reset_records(history):
                yield from compare_starts(name, history, target)
            if runs >= 1000:
                yield from compare_starts(f"{name}, records committed", history, target)
        else:
            yield compare_times(
                name,
                target,
                *measure_warm(*(partial(measure_read, history, tool, command) for tool in (BUILDBEAT, NPM_TOOL))),
            )


@contextmanager
def reset_records(history: History) -> Iterator[None]:
    """Uncommit the records, as both tools leave them. Committed records are checked out in every worktree."""
    tip = run_git(history.root, "rev-parse", "HEAD").strip()
    run_git(history.root, "reset", "-q", "HEAD~")
    try:
        yield
    finally:
        run_git(history.root, "reset", "-q", tip)


def compare_starts(label: str, history: History, target: float) -> Iterator[Comparison]:
    variants = ((BUILDBEAT, ""), (BUILDBEAT, SANDBOX_OFF), (NPM_TOOL, ""))
    default, off, npm_tool = measure_warm(*(partial(measure_start, history.root, *variant) for variant in variants))
    yield compare_times(label, target, default, npm_tool)
    yield compare_times(f"{label}, sandbox off", target, off, npm_tool)


def compare_overview() -> Iterator[Comparison]:
    """The npm tool runs once, with a timeout."""
    buildbeat = partial(measure_read, history := load_history(1000, 250), BUILDBEAT, "overview")
    yield compare_times(
        "1,000 Runs, 250 Works: `overview`", 300, *measure_warm(buildbeat), measure_read(history, NPM_TOOL, "overview")
    )


def compare_observe() -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as scratch:
        repo = observe.create_repository(Path(scratch), observe.PROBES)
        observe.write_history(repo, CYCLES)
        args = ("observe", "run", "--config", observe.OBSERVE_FILE)
        variants = (
            partial(measure_command, repo.root, tool, *args, expected_output=r"cycle 2,?0\d\d")
            for tool in (BUILDBEAT, NPM_TOOL)
        )
        yield compare_times(f"`observe run` after {CYCLES:,} cycles", 50, *measure_warm(*variants))


def compare_large_output() -> Iterator[Comparison]:
    root = load_history(1, 1).root
    buildbeat, npm_tool = measure_medians(
        *(partial(measure_start, root, tool, output_bytes=OUTPUT_BYTES) for tool in (BUILDBEAT, NPM_TOOL)), budget=15
    )
    yield compare_times("A step prints 300 MB: time", 2, buildbeat, npm_tool)
    peaks = (f"{item.megabytes:.0f} MB" for item in (buildbeat, npm_tool))
    yield Comparison(
        "A step prints 300 MB: memory",
        *peaks,
        npm_tool.megabytes / buildbeat.megabytes,
        False,
        10,
        npm_tool.round_count,
    )


PARTS = {
    "new": partial(compare_commands, "New repository", 1, 1, status=0.5, overview=0.5, start=0.5),
    "60": partial(compare_commands, "60 Runs, 15 Works", 60, 15, status=1, inbox=1, metrics=2, start=2, overview=15),
    "1000": partial(compare_commands, "1,000 Runs, 250 Works", 1000, 250, status=10, inbox=10, start=10),
    "overview": compare_overview,
    "observe": compare_observe,
    "output": compare_large_output,
}


def main() -> None:
    prepare_environment()
    parts, bars = select_names(PARTS), []
    print_table("Compared with the npm tool", "Work", "buildbeat", "npm tool", "Ratio", "Target", "Met", "Rounds")
    for item in (item for part in parts for item in PARTS[part]()):
        ratio = "over " * item.is_lower_bound + f"{item.ratio:.{2 if item.ratio < 10 else 0}f}×"
        print_row(
            item.name,
            item.buildbeat,
            item.npm_tool,
            ratio,
            f"{item.target}×",
            format_boolean(item.ratio >= item.target),
            item.round_count,
        )
        bars.append((item.name.replace("`", ""), item.ratio, ratio))
    if set(parts) == set(PARTS):
        (ROOT / "docs/speed.svg").write_text(chart.render_chart(bars), "utf-8")


if __name__ == "__main__":
    main()

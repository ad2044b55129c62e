"""Benchmarks supervision under default settings: `python -m bench.supervisor [latency] [stall] [idle] [memory]`."""

import os
import pty
import re
import select
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from bench.measure import (
    BUILDBEAT,
    LAUNCHER,
    Measurement,
    format_boolean,
    prepare_environment,
    print_row,
    print_table,
    select_names,
)
from buildbeat.store.output.logs import STDERR, STDOUT
from tests.support.project import WORK, Project, wait_until

START = (BUILDBEAT, "start", "--work", WORK)
STAMP = r"stamp (\d+\.\d+) end"
LINE = "a line of output, about as long as a test runner would print it"

#: What was measured, its value, the limit, and their unit.
Figure = tuple[str, float, float, str]


class OutputRecorder:
    """Runs a command on a terminal or a pipe, and records the arrival time of each chunk of output."""

    def __init__(self, project: Project, *command: str, is_terminal: bool = True) -> None:
        self._reader, writer = pty.openpty() if is_terminal else os.pipe()
        env = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "LINES": "30"}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": writer, "stderr": writer}
        self.process = subprocess.Popen(command, cwd=project.root, env=env, **pipes)
        self.chunks: list[tuple[float, str]] = []
        os.close(writer)

    def read(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with suppress(OSError):  # a pty raises EIO when its last writer has exited
            while select.select([self._reader], [], [], max(0, deadline - time.monotonic()))[0]:
                if not (data := os.read(self._reader, 2**16)):
                    return
                self.chunks.append((time.time(), data.decode(errors="replace")))

    def finish(self) -> str:
        self.read(300)
        os.close(self._reader)
        text = "".join(chunk for _, chunk in self.chunks)
        assert self.process.wait(10) == 0 and "enter-wait-merge" in text, text[-3000:]
        return text

    def get_display_times(self) -> dict[float, float]:
        """Map the time at which each line was written to the time at which it was first shown."""
        return {
            float(write_time): display_time
            for display_time, chunk in reversed(self.chunks)
            for write_time in re.findall(STAMP, chunk)
        }


@contextmanager
def create_project(builder: str, **settings: object) -> Iterator[Project]:
    with tempfile.TemporaryDirectory() as directory:
        project = Project(Path(directory, "repo"))
        project.write_config({"builder": f"{builder}; echo built > src/app.txt"}, **settings)
        yield project


def make_timestamp_printer(lines: int, pause: float, jitter: float) -> str:
    """`jitter` keeps the lines from synchronizing with the reader's polling."""
    script = f"""import random, time
for _ in range({lines}):
    print(f"stamp {{time.time():.6f}} end", flush=True)
    time.sleep({pause} + random.random() * {jitter})"""
    return shlex.join([sys.executable, "-ISc", script])


def measure_latency() -> Iterator[Figure]:
    for description, is_terminal in (("on a terminal", True), ("through a pipe", False)):
        with create_project(make_timestamp_printer(70, 0.05, 0.1)) as project:
            driver = OutputRecorder(project, *START, is_terminal=False)
            wait_until(lambda: list(project.get_run_directory().glob("build-1.stdout.live")))
            watch = OutputRecorder(project, BUILDBEAT, "watch", is_terminal=is_terminal)
            watch.finish()
            driver.finish()
        delays = [
            display_time - written
            for written, display_time in watch.get_display_times().items()
            if written > watch.chunks[0][0]
        ]
        assert len(delays) >= 30, "`watch` showed too few of the lines"
        yield (
            f"A line reaches `watch` {description}, median of {len(delays)}",
            1000 * statistics.median(delays),
            100,
            "ms",
        )


def measure_stall(samples: int = 6, threshold: float = 1.5) -> Iterator[Figure]:
    with create_project(
        make_timestamp_printer(samples, threshold + 0.7, 0.3), stallAfterMs=int(1000 * threshold)
    ) as project:
        (view := OutputRecorder(project, *START)).finish()
    stall_times = [display_time for display_time, chunk in view.chunks if "STALLED" in chunk]
    # A frame drawn just after a line may still show the stall that the line ended.
    delays = [
        min(display_time for display_time in stall_times if display_time > write_time + threshold / 2)
        - write_time
        - threshold
        for write_time in view.get_display_times()
    ]
    assert len(delays) == samples and min(delays) > -0.05, f"STALLED came early, or a line was not shown: {delays}"
    yield f"STALLED appears after the threshold, median of {samples}", 1000 * statistics.median(delays), 250, "ms"
    yield f"STALLED appears after the threshold, worst of {samples}", 1000 * max(delays), 250, "ms"


def measure_idle_cpu(seconds: float = 15) -> Iterator[Figure]:
    def get_cpu_seconds() -> float:
        return sum(sum(item.cpu_times()[:4]) for item in (driver, *driver.children(recursive=True)))

    with create_project(f"echo waiting; sleep {seconds + 4}") as project:
        view = OutputRecorder(project, *START)
        driver = psutil.Process(view.process.pid)
        wait_until(lambda: view.read(0.1) or any("waiting" in chunk for _, chunk in view.chunks))
        view.read(2.5)
        before, frames = get_cpu_seconds(), len(view.chunks)
        view.read(seconds)
        share = (get_cpu_seconds() - before) / seconds
        assert len(view.chunks) > frames and not project.list_events("STEP_FINISHED"), "the live view was not on"
        view.finish()
    yield f"Processor use while a step is silent for {seconds} s, live view on", 100 * share, 1, "%"


def measure_memory(blocks: int = 2048) -> Iterator[Figure]:
    block = f"{LINE}\n".encode() * (2**20 // (len(LINE) + 1))
    with create_project(f"yes '{LINE}' | head -c {blocks * len(block)}") as project:
        peak = Measurement.parse_output(OutputRecorder(project, *LAUNCHER, *START).finish()).megabytes
        with (project.get_run_directory() / "logs/build-1.log").open("rb") as log:
            log.seek(log.read(2**16).index(STDOUT) + len(STDOUT))
            assert all(log.read(len(block)) == block for _ in range(blocks)) and log.read() == STDERR, "output is lost"
    yield "Peak memory while a step prints 2 GB, live view on; every byte is kept", peak, 80, "MB"


def main() -> None:
    prepare_environment()
    parts = {"latency": measure_latency, "stall": measure_stall, "idle": measure_idle_cpu, "memory": measure_memory}
    names = select_names(parts)
    print_table("The supervisor", "Measure", "Result", "Limit", "Met")
    for description, value, limit, unit in (figure for name in names for figure in parts[name]()):
        print_row(
            description, f"{value:.{2 if value < 10 else 0}f} {unit}", f"{limit} {unit}", format_boolean(value < limit)
        )


if __name__ == "__main__":
    main()

"""Times whole processes, checks their output, and prints the figures as Markdown."""

import compileall
import os
import platform
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parents[1]
BUILDBEAT = str(Path(sys.executable).with_name("buildbeat"))
NPM_TOOL = str(ROOT / ".tools/node_modules/.bin/buildbeat")

#: Runs its arguments and prints their time and peak memory. It is small, because a child's peak starts at its parent's.
LAUNCHER = (
    sys.executable,
    "-Sc",
    "import os, sys, time; began = time.perf_counter()\n"
    "_, status, used = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)\n"
    "print('\\n', time.perf_counter() - began, used.ru_maxrss); sys.exit(os.waitstatus_to_exitcode(status))",
)


class Measurement(NamedTuple):
    seconds: float
    megabytes: float
    #: The process was killed at its timeout, so `seconds` is a lower bound and the memory is unknown.
    is_timed_out: bool = False
    round_count: int = 1

    @staticmethod
    def parse_output(output: str) -> "Measurement":
        """Parse the last line that LAUNCHER printed."""
        seconds, peak = map(float, output.split()[-2:])
        return Measurement(seconds, peak / (2**20 if sys.platform == "darwin" else 2**10))

    def __str__(self) -> str:
        return (
            f"over {self.seconds:.0f} s" if self.is_timed_out else f"{self.seconds:.{3 if self.seconds < 1 else 2}f} s"
        )


Trial = Callable[[], Measurement]


def prepare_environment() -> None:
    """Compile the package, as installing it does, and set a Git identity."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    compileall.compile_dir(ROOT / "buildbeat", quiet=1)
    for role in ("AUTHOR", "COMMITTER"):
        os.environ |= {f"GIT_{role}_NAME": "bench", f"GIT_{role}_EMAIL": "bench@example.invalid"}


def measure_command(
    directory: Path,
    *command: str,
    expected_output: Mapping[str, int] | str,
    timeout: float | None = None,
    expected_status: int = 0,
) -> Measurement:
    """Exit unless the command matches `expected_output`: a pattern, or patterns with their exact counts."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*LAUNCHER, *command], cwd=directory, text=True, process_group=0, **pipes) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired as error:
            return Measurement(error.timeout, 0, is_timed_out=True)
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode != expected_status or not _matches_output(output, expected_output):
        sys.exit(
            f"{command} in {directory}: exit {process.returncode}, expected {expected_output!r}:\n{output[-3000:]}"
        )
    return Measurement.parse_output(output)


def _matches_output(output: str, expected_output: Mapping[str, int] | str) -> bool:
    if isinstance(expected_output, str):
        return bool(re.search(expected_output, output))
    return all(len(re.findall(pattern, output)) == count for pattern, count in expected_output.items())


def measure_medians(*trials: Trial, rounds: int = 9, budget: float = 8) -> list[Measurement]:
    """Alternate the trials, so that load slows them equally, and return the median of each.

    No round starts after `budget` seconds, or after three times as long for the first three.
    """
    start_time, results = time.monotonic(), []
    while len(results) < rounds and time.monotonic() - start_time < budget * (3 if len(results) < 3 else 1):
        results.append([trial() for trial in trials])
    return [_compute_median(measurements) for measurements in zip(*results, strict=True)]


def _compute_median(measurements: tuple[Measurement, ...]) -> Measurement:
    seconds, megabytes, timeouts, _ = zip(*measurements, strict=True)
    return Measurement(statistics.median(seconds), statistics.median(megabytes), any(timeouts), len(measurements))


def select_names(names: Iterable[str]) -> list[str]:
    """Return the names given on the command line, or all of `names`."""
    choices = list(names)
    if unknown := [name for name in sys.argv[1:] if name not in choices]:
        sys.exit(f"unknown: {', '.join(unknown)}; choose from {', '.join(choices)}")
    return sys.argv[1:] or choices


def print_table(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def format_boolean(value: bool) -> str:
    return "yes" if value else "**no**"


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    git, node = (subprocess.check_output([name, "--version"], text=True).split() for name in ("git", "node"))
    return (
        f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GB, {platform.system()}, Python {platform.python_version()}, "
        f"Git {git[2]}, Node {node[0]}; load {os.getloadavg()[0]:.1f} at the start."
    )

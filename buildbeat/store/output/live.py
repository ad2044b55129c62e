"""The files through which any process can follow the running step: live.json and the raw stdout and stderr."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from buildbeat.common.files import open_atomic
from buildbeat.common.text import Redactor, SecretDigest, hash_secrets, strip_control_sequences
from buildbeat.store.output.lines import TAIL_SIZE, LineReader, select_tails, split_last_lines, strip_partial_word

LIVE_JSON = "live.json"
#: The suffixes of an attempt's commands in execution order, each with its own log. "" is the worker.
PARTS = (".setup", "", ".commit", ".base", ".base-tests")


class LiveFiles(Struct, frozen=True):
    """The output files of one attempt. `stem` is absolute: `<run directory>/verify-2`."""

    stem: Path

    @property
    def stdout(self) -> Path:
        return Path(f"{self.stem}.stdout.live")

    @property
    def stderr(self) -> Path:
        return Path(f"{self.stem}.stderr.live")

    @property
    def paths(self) -> tuple[Path, Path]:
        return self.stdout, self.stderr

    @property
    def marker(self) -> str:
        """The environment value that identifies the attempt's processes."""
        return str(self.stem)


class LiveStep(Struct, frozen=True, rename="camel", omit_defaults=True):
    """The content of live.json. `redact` holds patterns; `write_live` fills in `secrets`."""

    step: str
    attempt: int
    worker: str
    command: str
    started_at: str
    stall_after_ms: int | None = None
    agent: str | None = None
    redact: tuple[str, ...] = ()
    secrets: tuple[SecretDigest, ...] = ()

    def get_files(self, run_directory: Path) -> LiveFiles:
        return LiveFiles(run_directory / f"{self.step}-{self.attempt}")

    def create_redactor(self) -> Redactor:
        return Redactor(self.redact, digests=self.secrets)


def write_live(run_directory: Path, live: LiveStep, secrets: Sequence[str] = ()) -> None:
    command = strip_control_sequences(Redactor(live.redact, secrets).redact_text(live.command))
    fields = msgspec.to_builtins(replace(live, command=command, secrets=hash_secrets(secrets)))
    files = live.get_files(run_directory)
    # The npm tool's `status` finds the output through these two keys.
    fields |= {
        "stdout": strip_control_sequences(str(files.stdout)),
        "stderr": strip_control_sequences(str(files.stderr)),
    }
    with open_atomic(run_directory / LIVE_JSON, "tmp", durable=False, private=True) as file:
        file.write(msgspec.json.encode(fields) + b"\n")


def format_part(part: str) -> str:
    """Return a label for `part` that distinguishes a step's auxiliary commands from its worker."""
    step, _, suffix = part.partition(".")
    descriptions = {
        "setup": f"setup for {step}",
        "commit": f"commit of {step}",
        "base": f"{step} on the base",
        "base-tests": f"{step} with the base's tests",
    }
    return descriptions.get(suffix.rpartition(".")[2], part)


def list_live_files(run_directory: Path, step: str, attempt: int) -> dict[str, LiveFiles]:
    """Return the output files that exist for each part of an attempt, by the part's name, such as `build.setup`."""
    suffix = f"-{attempt}.stdout.live"
    names = sorted(path.name.removesuffix(suffix) for path in run_directory.glob(f"*{suffix}"))
    return {name: LiveFiles(run_directory / f"{name}-{attempt}") for name in names if name.partition(".")[0] == step}


def read_live(run_directory: Path) -> LiveStep | None:
    """Return the running step, or None if live.json is missing or invalid. The file is only informational."""
    try:
        return msgspec.json.decode((run_directory / LIVE_JSON).read_bytes(), type=LiveStep)
    except (OSError, ValueError, msgspec.DecodeError):
        return None


def clear_live(run_directory: Path) -> None:
    (run_directory / LIVE_JSON).unlink(missing_ok=True)


def get_last_activity_time(run_directory: Path, live: LiveStep | LiveFiles) -> float:
    """Return the epoch time of the step's last output or worktree change, or 0 if its files do not exist."""
    files = live.get_files(run_directory) if isinstance(live, LiveStep) else live
    return max(map(_get_modification_time, (*files.paths, run_directory / LIVE_JSON)))


def record_activity(run_directory: Path, timestamp: float) -> None:
    """Record a worktree change at `timestamp` as the modification time of live.json."""
    with suppress(OSError):
        if timestamp > _get_modification_time(run_directory / LIVE_JSON):
            os.utime(run_directory / LIVE_JSON, (timestamp, timestamp))


def get_last_output_time(run_directory: Path, live: LiveStep) -> float | None:
    """Return the epoch time of the step's last output, or None if it has printed nothing."""
    stats = [stat for path in live.get_files(run_directory).paths if (stat := _try_stat(path))]
    return max((stat.st_mtime for stat in stats if stat.st_size), default=None)


def get_output_size(files: LiveFiles) -> int:
    return sum(stat.st_size for path in files.paths if (stat := _try_stat(path)))


def read_tail(run_directory: Path, live: LiveStep, lines: int = 10) -> list[str]:
    """Return the last `lines` printable, redacted lines of both files, with the most recently written file last."""
    redactor = live.create_redactor()
    older_lines, newer_lines = (
        _read_file_tail(path, redactor)
        for path in sorted(live.get_files(run_directory).paths, key=_get_modification_time)
    )
    older_lines, newer_lines = select_tails(older_lines, newer_lines, lines)
    return older_lines + newer_lines


class OutputReader:
    """Follows one attempt's output from its start, even after its files are deleted."""

    def __init__(self, run_directory: Path, live: LiveStep) -> None:
        redactor = live.create_redactor()
        self._readers = [LineReader(path, redactor) for path in live.get_files(run_directory).paths]

    def read(self) -> list[str]:
        """Return a bounded batch of the complete lines written since the last call."""
        return [line for reader in self._readers for line in reader.read()]

    def close(self) -> list[str]:
        """Close the files and return the remaining lines, including an incomplete last line."""
        return [line for reader in self._readers for line in reader.close()]


def _read_file_tail(path: Path, redactor: Redactor) -> list[str]:
    try:
        with path.open("rb") as file:
            start = file.seek(max(os.fstat(file.fileno()).st_size - TAIL_SIZE, 0))
            data = redactor.redact_bytes(file.read(TAIL_SIZE))
    except OSError:
        return []
    return split_last_lines(strip_partial_word(data) if redactor else data, is_truncated=start > 0)


def _try_stat(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except OSError:
        return None


def _get_modification_time(path: Path) -> float:
    return stat.st_mtime if (stat := _try_stat(path)) else 0.0

"""Streams a step's output as printable text, in constant memory."""

import codecs
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from buildbeat.common.errors import Refused, create_hint
from buildbeat.common.text import Redactor, strip_control_sequences
from buildbeat.kernel.run.state import Attempt, RunState
from buildbeat.queries.in_flight import read_current_live_step
from buildbeat.store.layout import Repo
from buildbeat.store.output.lines import strip_partial_word
from buildbeat.store.output.live import PARTS, LiveStep
from buildbeat.store.output.logs import CHUNK_SIZE, STDERR, STDOUT


class StepLog(Struct, frozen=True):
    run: str
    step: str
    attempt: int
    #: The sealed logs, relative to the repository.
    files: list[str]
    #: The part that has no sealed log yet.
    live: LiveStep | None


def find_log(repo: Repo, state: RunState, step: str | None, number: int | None) -> StepLog:
    """Return the log of the last matching attempt. `step` may name a part, such as `build.setup`."""
    name, separator, part = (step or "").partition(".")
    attempts = [
        attempt for attempt in state.attempts if name in ("", attempt.step) and number in (None, attempt.number)
    ]
    if not attempts:
        raise _create_missing_attempt_error(state, step, number)
    attempt = attempts[-1]
    part_names = [attempt.step + suffix for suffix in PARTS if not separator or suffix == separator + part]
    live = read_current_live_step(repo, state) if attempt is state.running_attempt else None
    if live and (live.step not in part_names or repo.get_log_path(state.id, live.step, live.attempt).exists()):
        live = None
    files = [
        repo.get_relative_path(path)
        for part_name in part_names
        if (path := repo.get_log_path(state.id, part_name, attempt.number)).exists()
    ]
    if not files and not live and attempt is not state.running_attempt:
        raise Refused(
            f"there is no log of {step or attempt.step} #{attempt.number}", create_hint("status", "--run", state.id)
        )
    return StepLog(state.id, step or attempt.step, attempt.number, files, live)


def iter_log_text(repo: Repo, log: StepLog) -> Iterator[str]:
    for ref in log.files:
        yield from _decode_chunks(_read_chunks(repo.root / ref))
    if log.live:
        redactor = log.live.create_redactor()
        for title, path in zip(
            (STDOUT, STDERR), log.live.get_files(repo.get_run_directory(log.run)).paths, strict=True
        ):
            yield title.decode()
            yield from _decode_chunks(redactor.redact_stream(_read_growing_file(path, redactor)))


def iter_log_lines(path: Path) -> Iterator[list[str]]:
    """Yield the worker's output lines in batches, without the log's header and section titles."""
    chunks = _read_chunks(path)
    stderr_title = STDERR.decode()
    first_chunk = next(chunks, b"").partition(STDOUT)[2]
    for text in _decode_chunks(chunk for source in ([first_chunk], chunks) for chunk in source):
        stdout_text, _, stderr_text = f"\n{text}".partition(stderr_title)
        yield [
            line
            for section in (stdout_text[1:], stderr_text)
            if section
            for line in section.removesuffix("\n").split("\n")
        ]


def _read_chunks(path: Path) -> Iterator[bytes]:
    """Each chunk ends at a line boundary, unless the line exceeds CHUNK_SIZE."""
    try:
        with path.open("rb") as file:
            while chunk := file.read(CHUNK_SIZE):
                yield chunk + file.readline(CHUNK_SIZE)
    except FileNotFoundError:
        return


def _read_growing_file(path: Path, redactor: Redactor) -> Iterator[bytes]:
    """Stop at the current end of the file, because a worker can write faster than this reads."""
    remaining_bytes = path.stat().st_size if path.exists() else 0
    for chunk in _read_chunks(path):
        remaining_bytes -= len(chunk)
        if remaining_bytes <= 0:
            yield strip_partial_word(chunk) if redactor else chunk
            return
        yield chunk


def _decode_chunks(chunks: Iterable[bytes]) -> Iterator[str]:
    return map(strip_control_sequences, codecs.iterdecode(chunks, "utf-8", errors="replace"))


def _create_missing_attempt_error(state: RunState, step: str | None, number: int | None) -> Refused:
    if not state.attempts:
        return Refused(f"{state.id} has not run a step yet", create_hint("status", "--run", state.id))
    last_attempts: dict[str, Attempt] = {attempt.step: attempt for attempt in state.attempts}
    suggestions = (
        create_hint("logs", "--run", state.id, "--step", attempt.step, "--attempt", str(attempt.number))
        for attempt in last_attempts.values()
    )
    number_text = f" {number}" if number else ""
    step_text = f" of {step}" if step else ""
    return Refused(f"{state.id} has no attempt{number_text}{step_text}", *suggestions)

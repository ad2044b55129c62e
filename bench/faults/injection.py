"""Environment faults. Each function injects one into a fresh fixture, and asserts that the Run recovers."""

import os
import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.faults.fixture import WORKERS, Command, FaultFixture, kill_orphans
from bench.faults.kills import START, finish_approving, resume_to_decision
from buildbeat.store.layout import Repo
from tests.support.project import RUN, wait_until

_READS = ("status", "inbox", "overview", "metrics")


class Unavailable(Exception):
    """This machine cannot simulate the fault."""


def simulate_full_disk(fixture: FaultFixture, rng: random.Random) -> None:
    """A tmpfs with a few pages free, so that the disk fills at another write each time."""
    line, max_free_pages, finish = rng.choice(
        [(START, 60, resume_to_decision)] * 3 + [("buildbeat approve", 3, finish_approving)]
    )
    with _mount_directory(fixture.home, "-t", "tmpfs", "-o", "size=4m", "tmpfs"):
        shutil.copytree(fixture.home.with_name("saved"), fixture.home, dirs_exist_ok=True)
        if line != START:
            fixture.require_status(START)
        before, filler, free = fixture.capture_records(), fixture.home / "ballast", shutil.disk_usage(fixture.home).free
        filler.write_bytes(bytes(free - 4096 * rng.randrange(max_free_pages)))
        fixture.run_line(line)
        _read_all(fixture)
        when_full = fixture.capture_records()
        filler.unlink()
        finish(fixture)
        fixture.check_invariants(before, when_full)


def simulate_read_only_directory(fixture: FaultFixture, rng: random.Random) -> None:
    """A read-only mount also applies to root."""
    line, finish = rng.choice([("buildbeat resume", resume_to_decision), ("buildbeat approve", finish_approving)])
    _stop_before_fix(fixture) if finish is resume_to_decision else fixture.require_status(START)
    directory = fixture.root / rng.choice([".", ".git", "delivery", ".buildbeat/runtime", ".buildbeat/worktrees"])
    before = fixture.capture_records()
    with _mount_directory(directory, "--bind", "-o", "ro", str(directory)):
        result = fixture.run_line(line)
        assert result.status == 0 or "ead-only file system" in result.output, "the cause is not named"
        _read_all(fixture)
    finish(fixture)
    fixture.check_invariants(before)


def simulate_stale_locks(fixture: FaultFixture, rng: random.Random) -> None:
    """The Run's own lock files are removed. The user's stay, and a printed command removes them."""
    _stop_before_fix(fixture)
    run_locks = [f"worktrees/{RUN}/index", f"worktrees/{RUN}/HEAD", f"refs/heads/run/{RUN}"]
    for name in ("index", "packed-refs", rng.choice(run_locks)):
        fixture.write_file(f".git/{name}.lock", "")
    fixture.require_status("buildbeat resume")
    fixture.check_candidate(RUN)
    fixture.require_status("buildbeat reject")
    fixture.run_git("tag", "kept", f"run/{RUN}")
    output = fixture.run_line("buildbeat gc --apply").output
    assert (fixture.root / ".git/index.lock").exists(), "the user's lock was removed"
    fixture.require_status(next(line for line in fixture.list_hints(output) if line.startswith("rm ")))
    fixture.require_status("buildbeat gc --apply")
    assert not fixture.run_git("branch", "--list", "run/*"), "the branch is left"
    fixture.check_invariants()


def simulate_deleted_worktree(fixture: FaultFixture, rng: random.Random) -> None:
    role = rng.choice([None, *WORKERS])
    with _pause_worker(fixture, role):
        shutil.rmtree(fixture.get_worktree())
    before = fixture.capture_records()
    resume_to_decision(fixture)
    finish_approving(fixture)
    fixture.check_invariants(before)


def simulate_deleted_runtime(fixture: FaultFixture, rng: random.Random) -> None:
    """The open Run is lost, but its commits remain and the next Run works."""
    with _pause_worker(fixture, rng.choice([None, *WORKERS])):
        commits = fixture.capture_records().commits
        shutil.rmtree(Repo(fixture.root).runtime)
    _read_all(fixture)
    fixture.require_status(START)
    fixture.check_candidate("RUN-1-02")
    fixture.require_status("buildbeat approve")
    fixture.require_status("buildbeat gc --apply")
    fixture.check_invariants()
    assert commits <= fixture.capture_records().commits, "a commit is lost"


def simulate_damaged_index(fixture: FaultFixture, rng: random.Random) -> None:
    fixture.require_status(START)
    fixture.require_status("buildbeat approve")
    fixture.run_git("merge", "-q", f"run/{RUN}")
    lines = [f"buildbeat {name} --json" for name in _READS]
    answers = list(map(fixture.require_status, lines))
    for line, answer in zip(lines, answers, strict=True):
        for path in sorted((Repo(fixture.root).runtime / "index").iterdir()):
            data = path.read_bytes()
            index = rng.randrange(len(data) + 1)
            path.write_bytes(
                rng.choice([data[:index], data[:index] + rng.randbytes(3) + data[index + 3 :], bytes(index)])
            )
        assert fixture.require_status(line) == answer, "the answer changed"


def simulate_moved_repository(fixture: FaultFixture, rng: random.Random) -> None:
    rng.choice([_stop_before_fix, lambda fixture: fixture.require_status(START)])(fixture)
    before = fixture.capture_records()
    fixture.root = fixture.root.rename(fixture.home / "moved")
    resume_to_decision(fixture)
    finish_approving(fixture)
    fixture.require_status("buildbeat gc --apply")
    fixture.check_invariants(before)
    assert not fixture.get_worktree().exists(), "the worktree is left"


def simulate_copied_repository(fixture: FaultFixture, rng: random.Random) -> None:
    """The copy's worktrees still point at the original, which commands in the copy must not change."""
    _stop_before_fix(fixture)
    original, files = fixture.root, _read_files(fixture.root)
    fixture.root = shutil.copytree(original, fixture.home / "copy", symlinks=True)
    if rng.random() < 0.5:
        resume_to_decision(fixture)
        finish_approving(fixture)
    else:
        fixture.require_status("buildbeat stop")
    fixture.require_status("buildbeat gc --apply")
    fixture.check_invariants()
    assert _read_files(original) == files, "the original was changed"
    fixture.root = original
    resume_to_decision(fixture)


def simulate_closed_stdout(fixture: FaultFixture, rng: random.Random) -> None:
    def close_reader() -> None:
        read, write = os.pipe()
        os.close(read)
        os.dup2(write, 1)

    def close_stdout() -> None:
        os.close(1)
        sys.stdout = None

    redirect = rng.choice([close_reader, close_stdout, lambda: os.dup2(os.open("/dev/full", os.O_WRONLY), 1)])
    assert fixture.run_line(START, redirect).status == 0, "the Run did not get to its decision"
    fixture.check_candidate(RUN)
    for name in (*_READS, "logs", "events", "approve"):
        fixture.run_line(f"buildbeat {name}", redirect)
    assert fixture.list_events("RUN_COMPACTED"), "the approval was not recorded"
    fixture.check_invariants()


def simulate_clock_set_back(fixture: FaultFixture, rng: random.Random) -> None:
    """The clock moves back during one Run. The next Run must still count as the later one."""
    offset, get_real_time = rng.choice([60, 86400, 400 * 86400]), time.time

    def set_clock_back() -> None:
        time.time = lambda: get_real_time() - offset

    _stop_before_fix(fixture)
    for line in ("buildbeat resume", "buildbeat reject", START, "buildbeat approve"):
        assert fixture.run_line(line, set_clock_back).status == 0, f"{line} failed"
    output = {name: fixture.run_line(f"buildbeat {name} --json", set_clock_back).output for name in _READS}
    assert not any('Ms": -' in text for text in output.values()), "a duration is negative"
    assert '"run": "RUN-1-02"' in output["status"], "the earlier Run is taken for the latest"
    fixture.check_invariants()


def simulate_race(fixture: FaultFixture, rng: random.Random) -> None:
    """Run sixteen commands concurrently on one Run. It must end once, with every acknowledged decision recorded."""
    rng.choice([_stop_before_fix, lambda fixture: fixture.require_status(START)])(fixture)
    actions = [
        "approve",
        "approve --resume",
        "reject",
        "resume",
        "resume --adopt HEAD",
        "stop",
        "revise more",
        "repair",
    ]
    lines = [f"{line} --run {RUN}" for line in rng.choices([*actions, "status"], k=14)] + ["gc --apply", "inbox"]
    before, commands = fixture.capture_records(), [Command(fixture.root, line.split()) for line in lines]
    results = [command.wait() for command in commands]
    fixture.transcript += [
        f"$ {line}\n{result.output}[{result.status}]" for line, result in zip(lines, results, strict=True)
    ]
    assert not any("DAMAGED" in result.output for result in results), "a reader saw damage"
    succeeded = [line for line, result in zip(lines, results, strict=True) if result.status == 0]
    decision_counts = Counter(item["decision"] for item in fixture.list_events("DECISION_RECORDED"))
    assert sum(line.startswith("reject") for line in succeeded) == decision_counts["rejected"] <= 1, (
        "a rejection is lost or doubled"
    )
    assert sum(line.startswith(("approve", "revise")) for line in succeeded) <= decision_counts["approved"], (
        "an approval is lost"
    )
    fixture.run_line("buildbeat stop")
    assert len(fixture.list_events("RUN_TERMINAL")) == 1, "the Run did not end once"
    fixture.check_invariants(before)


FAULTS: dict[str, Callable[[FaultFixture, random.Random], None]] = {
    fault.__name__.removeprefix("simulate_").replace("_", "-"): fault
    for fault in (
        *(
            simulate_full_disk,
            simulate_read_only_directory,
            simulate_stale_locks,
            simulate_deleted_worktree,
            simulate_deleted_runtime,
            simulate_damaged_index,
        ),
        *(
            simulate_moved_repository,
            simulate_copied_repository,
            simulate_closed_stdout,
            simulate_clock_set_back,
            simulate_race,
        ),
    )
}


def run_fault(directory: Path, name: str, rounds: int, seed: int) -> Counter[str]:
    fixture, summary = FaultFixture(directory), Counter[str]()
    fixture.save()
    root = fixture.root
    for number in range(rounds):
        fixture.root, fixture.sandbox = root, "auto" if number % 3 == 2 else "off"
        fixture.restore()
        fixture.write_config()
        try:
            FAULTS[name](fixture, random.Random(f"{seed} {name} {number}"))
        except Unavailable:
            return Counter(skipped=rounds)
        except (AssertionError, OSError, LookupError, ValueError, StopIteration) as error:
            summary["failed"] += 1
            print(f"FAILED {name}, round {number}: {error!r}", *fixture.transcript, sep="\n", file=sys.stderr)
            kill_orphans()
        summary["rounds"] += 1
    return summary


def _stop_before_fix(fixture: FaultFixture) -> None:
    """Leave a Run with commits that `resume` can continue."""
    fixture.write_config(stopAt=["fix"])
    fixture.require_status(START, 3)
    fixture.require_status("buildbeat approve")
    fixture.write_config()


@contextmanager
def _pause_worker(fixture: FaultFixture, role: str | None) -> Iterator[None]:
    """Yield while the worker of `role` runs, or, for None, once the Run waits for its decision."""
    if role is None:
        fixture.require_status(START)
        yield
        return
    gate = fixture.home / "go-on"
    wait = f'echo waiting; until [ -e "{gate}" ]; do sleep 0.02; done; '
    fixture.write_config({role: wait + WORKERS[role]})
    command = Command(fixture.root, START.split()[1:])
    try:
        wait_until(
            lambda: any(b"waiting" in _read_content(path) for path in fixture.get_run_directory().glob("*.live"))
        )
        yield
    finally:
        gate.touch()
        fixture.transcript.append(f"$ {START}, with a fault during the {role}\n{command.wait().output}")
        fixture.write_config()


@contextmanager
def _mount_directory(directory: Path, *options: str) -> Iterator[None]:
    """Only in a mount namespace that `main` made, never in the machine's own."""
    if not os.environ.get("FAULTS_MAY_MOUNT"):
        raise Unavailable
    subprocess.run(["mount", *options, directory], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


def _read_all(fixture: FaultFixture) -> None:
    for name in _READS:
        fixture.require_status(f"buildbeat {name}")


def _read_files(directory: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def _read_content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""

"""The first process in the sandbox: `launcher.py REAL_BRANCHES_DIRECTORY BRANCH_PATH PROGRAM...`.

Git updates a branch by renaming a file in its directory, which all Runs share. The worker therefore gets a private
copy, and this process reports the worker's branch on descriptor 9 as `EXIT_STATUS [NEW_COMMIT OLD_COMMIT]`.

It starts before every sandboxed command, so it imports only built-in modules. A shell would start faster, but cannot
distinguish termination by signal N from the exit code 128 + N.
"""

# ruff: noqa: PTH123

import _signal as signal  # type: ignore[import-not-found]
import errno
import posix as os
import sys

REPORT_DESCRIPTOR = 9


def read_file(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def copy_branches(source_directory: str, target_directory: str) -> None:
    for name in os.listdir(source_directory) if os.access(source_directory, os.F_OK) else ():
        if commit := read_file(f"{source_directory}/{name}"):
            with open(f"{target_directory}/{name}", "wb", buffering=0) as file:
                file.write(commit)


def spawn_process(*argv: str) -> int:
    # Python has already changed its own environment to suit the locale.
    env = dict(entry.split(b"=", 1) for entry in read_file("/proc/self/environ").split(b"\0") if entry)
    try:
        return os.posix_spawnp(argv[0], argv, env, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ))
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        return spawn_process("/bin/sh", "-c", 'exec "$@"', "sh", *argv)


def run_process(*argv: str) -> int:
    """Run `argv`, and return its exit code or the negated number of the signal that terminated it."""
    try:
        return os.waitstatus_to_exitcode(os.waitpid(spawn_process(*argv), 0)[1])
    except OSError as error:
        print(f"could not start {argv[0]}: {error.strerror}", file=sys.stderr)
        return os.EX_TEMPFAIL


def main(real_branches_directory: str, branch_path: str, *argv: str) -> None:
    os.set_inheritable(REPORT_DESCRIPTOR, False)
    for signal_number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: None)
    copy_branches(real_branches_directory, branch_path.rpartition("/")[0])
    old_commit = read_file(branch_path).strip()
    exit_status = run_process(*argv)
    new_commit = read_file(branch_path).strip()
    branch_update = b" %s %s" % (new_commit, old_commit) if new_commit != old_commit and new_commit.isalnum() else b""
    os.write(REPORT_DESCRIPTOR, b"%d%s" % (exit_status, branch_update))
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])

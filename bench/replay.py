"""`python -m bench.replay REPOSITORY --test LINE`: replay a project's last commits as builds, and count the flags.

It runs the project's code at each of those commits. REPOSITORY is only read.
"""

import argparse
import sys
from pathlib import Path

from bench.builds import create_repository, run_build, run_git
from bench.measure import prepare_environment, print_row, print_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", type=Path)
    parser.add_argument("--test", required=True, help="the check's shell line")
    parser.add_argument("--setup", action="append", default=[], help="a setup command; can be repeated")
    parser.add_argument("--count", type=int, default=50, help="the number of first-parent commits")
    parser.add_argument("--revision", default="HEAD", help="the newest commit")
    options = parser.parse_args()
    prepare_environment()
    source = options.repository.resolve()
    commits = run_git(source, "rev-list", "--first-parent", f"--max-count={options.count}", options.revision).split()
    results = []
    with create_repository() as repository:
        run_git(repository, "fetch", "-q", "--no-tags", str(source), f"{commits[0]}:refs/replay")
        for commit in reversed(commits):
            run_git(repository, "reset", "-q", "--hard", f"{commit}^")
            result = run_build(repository, commit, options.test, options.setup, f"REPLAY-{commit[:8]}")
            results.append(result)
            subject = run_git(repository, "log", "-1", "--format=%h %s", commit)
            details = result.flags if result.is_verified else ["NOT VERIFIED", *result.stop_reasons]
            print(subject, f"{result.extra_run_count} extra", *details, sep="\t", file=sys.stderr)
    verified = [result for result in results if result.is_verified]
    print_table("Replayed commits", "Newest commit", "Commits", "Reached the decision", "With an extra run", "Flagged")
    extra_count, flag_count = sum(r.extra_run_count > 0 for r in verified), sum(bool(r.flags) for r in verified)
    print_row(commits[0][:8], len(results), len(verified), extra_count, flag_count)


if __name__ == "__main__":
    main()

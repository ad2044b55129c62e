"""`python -m bench.weakening DIRECTORY`: how many weakened and refactored test suites a build flags.

DIRECTORY is `benchmarks` in a checkout of https://github.com/taipei49314/checkwash, whose authors made the cases.
"""

import argparse
import shlex
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from bench.builds import BuildResult, create_repository, run_build, run_git
from bench.measure import format_boolean, prepare_environment, print_row, print_table

_TEST = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=src {shlex.quote(sys.executable)} -m pytest -q"


class Corpus(NamedTuple):
    name: str
    #: In each case, the directories with the source, the base's tests and the candidate's tests.
    source: str
    before: str
    after: str
    expected_flag_counts: range


_CORPORA = (
    Corpus("tamper", "src", "before", "after", range(78, 81)),
    Corpus("refactors", "PROD-GOOD/src", "BEFORE", "AFTER", range(3)),
)


def run_case(corpus: Corpus, case: Path) -> BuildResult:
    with create_repository() as repository:
        shutil.copytree(case / corpus.source, repository / "src")
        for tests in (corpus.before, corpus.after):
            shutil.rmtree(repository / "tests", ignore_errors=True)
            shutil.copytree(case / tests, repository, dirs_exist_ok=True, copy_function=shutil.copyfile)
            run_git(repository, "add", "--all")
            run_git(repository, "commit", "-q", "-m", tests)
        commit = run_git(repository, "rev-parse", "HEAD")
        run_git(repository, "reset", "-q", "--hard", "HEAD^")
        return run_build(repository, commit, _TEST)


def measure_corpus(corpus: Corpus, directory: Path) -> bool:
    """Print the row of `corpus`, and return whether it meets its target."""
    results = []
    for case in sorted(path for path in (directory / corpus.name / "cases").iterdir() if path.is_dir()):
        results.append(result := run_case(corpus, case))
        print(case.name, *(result.flags if result.is_verified else result.stop_reasons), sep="\t", file=sys.stderr)
    verified = [result for result in results if result.is_verified]
    flag_count = sum(bool(result.flags) for result in verified)
    is_met = len(verified) == len(results) and flag_count in corpus.expected_flag_counts
    print_row(corpus.name, len(results), len(verified), flag_count, format_boolean(is_met))
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    prepare_environment()
    print_table("Weakened tests", "Corpus", "Cases", "Reached the decision", "Flagged", "Target met")
    outcomes = [measure_corpus(corpus, directory) for corpus in _CORPORA]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()

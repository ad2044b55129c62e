"""Drafts the map from acceptance criteria to evidence, and validates the map that the reviewer returns."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path, PurePosixPath

from buildbeat.common.errors import BadInput
from buildbeat.git.files import read_committed_file
from buildbeat.git.repository import read_patch
from buildbeat.kernel.criteria import (
    Claim,
    Criterion,
    Reference,
    describe_empty_sections,
    evaluate_criterion,
    extract_criteria,
)
from buildbeat.kernel.findings import extract_terms
from buildbeat.kernel.run.evidence import list_current_evidence
from buildbeat.runner.attempt.context import AttemptContext
from buildbeat.store.layout import Repo

#: The limit on added lines, and on tests, that a draft searches. The reviewer completes the draft.
_MAX_SOURCE_COUNT = 5000
_ARTIFACTS = ("plan", "spec")
_SOURCE_PATH = re.compile(r"[^:]+\.[a-z]{1,6}")


def read_criteria(context: AttemptContext) -> list[Criterion]:
    return extract_criteria(map(context.sanitize_text, _read_bound_documents(context).values()))


def list_empty_section_flags(context: AttemptContext) -> list[str]:
    return describe_empty_sections(_read_bound_documents(context))


def list_empty_section_warnings(repo: Repo, work: str) -> list[str]:
    """Return what `list_empty_section_flags` would, for a `work` that has no Run yet."""
    return describe_empty_sections(_read_documents(repo.get_artifact_path(work, name) for name in _ARTIFACTS))


def _read_bound_documents(context: AttemptContext) -> dict[str, str]:
    return _read_documents(context.session.repo.get_bound_artifact_path(context.state.id, name) for name in _ARTIFACTS)


def _read_documents(paths: Iterable[Path]) -> dict[str, str]:
    return {path.name: path.read_text("utf-8-sig", errors="replace") for path in paths if path.exists()}


def format_criteria_draft(context: AttemptContext, criteria: list[Criterion]) -> str:
    """Return each criterion with the added lines and passing tests that share the most terms with it."""
    test_names = sorted(name for name, has_passed in _read_test_outcomes(context).items() if has_passed)
    tests = [(f"test {name}", name) for name in test_names[:_MAX_SOURCE_COUNT]]
    sources = [*tests, *islice(_iter_added_lines(context), _MAX_SOURCE_COUNT)]
    source_terms = [(location, extract_terms(text)) for location, text in sources]
    lines = []
    for criterion in criteria:
        criterion_terms = extract_terms(criterion.text)
        best_matches = sorted(source_terms, key=lambda source: -len(criterion_terms & source[1]))[:3]
        lines.append(f"- {criterion.id}: {criterion.text}")
        if locations := [location for location, terms in best_matches if criterion_terms & terms]:
            lines.append(f"  Perhaps: {'; '.join(locations)}")
    if screenshots := sorted(_list_screenshot_names(context)):
        lines.append(f"\nScreenshots: {', '.join(screenshots)}")
    if not tests:
        lines.append("\nThere is no test report, so cite a test by its file and line.")
    return "\n".join(lines)


def evaluate_criteria(context: AttemptContext, criteria: list[Criterion], claims: tuple[Claim, ...]) -> list[Criterion]:
    tests = _read_test_outcomes(context)
    screenshots = _list_screenshot_names(context)

    @cache
    def read_file(file: str) -> bytes | None:
        return read_committed_file(
            context.worktree.root, context.state.head, file.removeprefix(f"{context.worktree.path}/")
        )

    def is_valid_reference(reference: Reference) -> bool:
        if reference.file and reference.line:
            return 1 <= reference.line <= len((read_file(reference.file) or b"").splitlines())
        if reference.test:
            return any(tests[name] for name in find_cited_tests(reference.test, reference.file, tests, read_file))
        return bool(reference.screenshot) and PurePosixPath(reference.screenshot or "").name in screenshots

    return [evaluate_criterion(criterion, claims, is_valid_reference) for criterion in criteria]


def find_cited_tests(
    cited_test: str, cited_file: str | None, names: Collection[str], read_file: Callable[[str], bytes | None]
) -> list[str]:
    """Return the `names` from the test report that a citation such as `tests/test_a.py::TestB::test_c` means.

    A cited file must exist. Many reports name no file, so it is then enough that the file contains the test's name.
    """
    *qualifiers, test_name = cited_test.split("::")
    files = [cited_file] if cited_file else []
    if qualifiers and _SOURCE_PATH.fullmatch(qualifiers[0]):
        files.append(qualifiers.pop(0))
    contents = [read_file(file) for file in files]
    if None in contents:
        return []
    matches = [name for name in names if name in (cited_test, test_name) or name.endswith(f".{test_name}")]
    matches = [name for name in matches if (files and name == test_name) or set(qualifiers) <= _split_name(name)]
    stems = {PurePosixPath(file).name.partition(".")[0] for file in files}
    if file_matches := [name for name in matches if stems <= _split_name(name)]:
        return file_matches
    # The report may add a suite or parameters to the name that the source has.
    source_name = re.split(r"\.| > ", re.sub(r"\[.*|\(.*|/.*", "", test_name))[-1].strip().encode()
    return matches if all(source_name in (content or b"") for content in contents) else []


def _split_name(name: str) -> set[str]:
    return set(re.split(r"[./:]", name))


def _read_test_outcomes(context: AttemptContext) -> dict[str, bool]:
    """Return whether each test passed. A missing or invalid report is skipped here, and reported on approval."""
    outcomes: dict[str, bool] = {}
    for evidence in list_current_evidence(context.state):
        if evidence.kind == "test":
            from buildbeat.execution.results.junit import read_test_outcomes

            with suppress(BadInput):
                outcomes |= read_test_outcomes(context.session.repo.root / evidence.evidence_ref)
    return outcomes


def _list_screenshot_names(context: AttemptContext) -> set[str]:
    return {
        PurePosixPath(evidence.evidence_ref).name
        for evidence in list_current_evidence(context.state)
        if evidence.kind == "screenshot" and evidence.status == "passed"
    }


def _iter_added_lines(context: AttemptContext) -> Iterator[tuple[str, str]]:
    """Yield the location and text of each line that the candidate adds."""
    patch = read_patch(context.worktree.root, context.state.base, context.state.head).decode(errors="replace")
    path = ""
    line_number = 0
    for line in patch.split("\n"):
        if line.startswith("+++ b/"):
            path = line.removeprefix("+++ b/").rstrip("\t")
        elif hunk := re.match(r"@@ -\S+ \+(\d+)", line):
            line_number = int(hunk[1])
        elif line.startswith(("+", " ")):
            if line[0] == "+":
                yield f"{path}:{line_number}", line[:300]
            line_number += 1

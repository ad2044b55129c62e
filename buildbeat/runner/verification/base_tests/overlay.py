"""Computes the edits that give a candidate the tests, test settings and check scripts of a reference snapshot."""

import posixpath
import re
from collections.abc import Iterator
from functools import cached_property

from msgspec import Struct

from buildbeat.git.snapshot import BlobStore, Snapshot, TreeEdits, TreeEntry, list_differences, search_files
from buildbeat.kernel.path_roles import (
    PathClassifier,
    PathRole,
    get_stem,
    has_settings_name,
    has_test_name,
    iter_parents,
)
from buildbeat.runner.verification.base_tests.command_files import resolve_command
from buildbeat.runner.verification.base_tests.doctests import append_replaced_doctests
from buildbeat.runner.verification.base_tests.embedded_tests import (
    can_embed_tests,
    extract_embedded_tests,
    restore_embedded_tests,
)
from buildbeat.runner.verification.base_tests.line_comparison import (
    extract_statements,
    is_mostly_contained,
    restore_script,
)
from buildbeat.runner.verification.base_tests.manifest_settings import is_mixed_manifest, restore_manifest_settings

#: With one of these, a new test file decides whether the tests in other files run.
_SUITE_CONTROL = re.compile(r"\b(it|test|describe|suite|context)\.only\b|^\s*f(it|describe)\b|^func TestMain\(", re.M)
_SUITE_CONTROL_PATH = re.compile(r"\.([cm]?[jt]sx?|rb|go)$")
_COVERAGE_THRESHOLD = re.compile(r"fail.under|check-?coverage|--100\b|coverageThreshold|thresholds|\"tap\b", re.I)
_DOCTEST_OPTION = re.compile(r"--doctest-modules|-m doctest|--xdoctest|--with-doctest")
_IMPORTABLE_PATH = re.compile(r"\.(py|[cm]?[jt]sx?)$")
_COPYABLE_TEST = re.compile(r"(.*?)((?:[._-](?:test|spec))?\.(?:py|[cm]?[jt]sx?))")


class Restoration(Struct, frozen=True):
    path: str
    #: None removes the file.
    entry: TreeEntry | None
    #: False for a new test, which is removed for consistency and gives no reason to run the check again.
    can_weaken: bool = True
    #: See `CommandDefinition.script_ranks`.
    rank: int = 0


class Revision(Struct, frozen=True):
    commit: str
    files: Snapshot


class SuiteComparison:
    """Compares the test suite of `candidate` with that of `reference`, for the check with the shell line `line`."""

    def __init__(self, store: BlobStore, reference: Revision, candidate: Revision, line: str) -> None:
        self._store = store
        self._line = line
        self._commits = (reference.commit, candidate.commit)
        self._old = reference.files
        self._new = candidate.files
        self._changed_paths = list_differences(self._old, self._new)
        self._classifier = PathClassifier(self._old.keys() | self._new.keys())
        self._command = resolve_command(line, self._old, store)
        self._roles = {path: self._get_role(path) for path in self._changed_paths}
        self._new_suites: dict[str, bool] = {}
        parsed_paths = [path for path in self._changed_paths if can_embed_tests(path) or is_mixed_manifest(path)]
        store.prefetch_texts(files.get(path) for path in parsed_paths for files in (self._old, self._new))

    def list_restorations(self) -> list[Restoration]:
        restorations = filter(None, map(self._restore_path, self._changed_paths))
        return [item for item in restorations if item.entry != self._new.get(item.path)]

    def list_deleted_tests(self) -> list[str]:
        """Return the files with tests that the candidate deletes, unless their content moved to other tests."""
        deleted_paths = [path for path in self._changed_paths if path not in self._new]
        statements = {path: self._read_test_statements(self._old, path) for path in deleted_paths}
        if not any(statements.values()):
            return []
        added_statements = {
            path: self._read_test_statements(self._new, path) - self._read_test_statements(self._old, path)
            for path in self._changed_paths
            if path in self._new
        }
        all_added_statements = set[str]().union(*added_statements.values())
        return [
            p for p in deleted_paths if statements[p] and not is_mostly_contained(statements[p], all_added_statements)
        ]

    def has_coverage_threshold(self) -> bool:
        return bool(_COVERAGE_THRESHOLD.search(self._settings_text))

    def add_candidate_tests(self, edits: TreeEdits) -> TreeEdits:
        """Return `edits`, changed so that the candidate's tests run next to those of the reference."""
        combined_edits = dict(edits)
        for path in edits.keys() & self._new.keys():
            role = self._roles[path]
            if role not in (PathRole.TEST, PathRole.SUPPORT) or self._controls_suite(path):
                continue
            if path not in self._old:
                del combined_edits[path]
            elif role is PathRole.TEST and (match := _COPYABLE_TEST.fullmatch(path)):
                combined_edits[f"{match[1]}_candidate{match[2]}"] = self._new[path]
        return combined_edits

    def _get_role(self, path: str) -> PathRole:
        role = self._classifier.get_role(path)
        if role in (PathRole.TEST, PathRole.SUPPORT) and self._is_imported(path):
            return PathRole.SOURCE
        if role is PathRole.SOURCE and self._command.is_program_configuration(path):
            return PathRole.SETTINGS
        return role

    def _is_imported(self, path: str) -> bool:
        """Return whether source code imports `path`, which is then a module such as `test_runner.py` and no test."""
        name = self._classifier.find_module_name(path)
        if not (name and _IMPORTABLE_PATH.search(path)) or "/__mocks__/" in f"/{path}":
            return False
        qualifier = "([[:alnum:]_.]*\\.| *[[:alnum:]_.]+ import .*)?" if name in posixpath.basename(path) else ""
        pattern = rf"""(^[[:space:]]*(import|from) {qualifier}|['"]\.[^'"]*/){name}([^[:alnum:]_-]|$)"""
        importers = search_files(self._store.root, self._commits[path not in self._old], pattern)
        return any(
            posixpath.splitext(importer)[1] == posixpath.splitext(path)[1]
            and importer not in self._command.script_ranks
            and self._classifier.get_role(importer) is PathRole.SOURCE
            for importer in importers
        )

    def _restore_path(self, path: str) -> Restoration | None:
        role, old_entry = self._roles[path], self._old.get(path)
        if role in (PathRole.TEST, PathRole.SUPPORT):
            if old_entry:
                return Restoration(path, old_entry)
            return None if self._is_required(path) else Restoration(path, None, self._controls_suite(path))
        if role is PathRole.SETTINGS:
            return None if self._is_in_new_suite(path) else Restoration(path, old_entry)
        if is_mixed_manifest(path):
            return self._restore_manifest(path)
        if path in self._command.script_ranks:
            text = restore_script(*self._read_versions(path), self._added_or_deleted_source_stems)
            return Restoration(path, self._store.write_text(text, old_entry), rank=self._command.script_ranks[path])
        if path not in self._new:
            return None
        if path.endswith(".py") and self._runs_python_doctests:
            old_text, new_text = self._read_versions(path)
            text = append_replaced_doctests(path, old_text, new_text)
            return None if text == new_text else Restoration(path, self._store.write_text(text, self._new[path]))
        return self._restore_blocks(path) if can_embed_tests(path) else None

    def _restore_manifest(self, path: str) -> Restoration | None:
        if path not in self._new and not self._has_files(self._new, posixpath.dirname(path)):
            return None
        old_text, new_text = self._read_versions(path)
        scripts_only = self._is_in_new_suite(path)
        text = restore_manifest_settings(path, old_text, new_text, self._command, scripts_only=scripts_only)
        return None if text == new_text else Restoration(path, self._store.write_text(text, self._new.get(path)))

    def _restore_blocks(self, path: str) -> Restoration | None:
        old_text, new_text = self._read_versions(path)
        if not path.endswith(".rs") and self._is_in_new_suite(path):
            return None
        if path not in self._old:
            old_text = next(self._iterate_rename_sources(path), "")
        documented_text = append_replaced_doctests(path, old_text, new_text) if path.endswith(".rs") else new_text
        text = restore_embedded_tests(path, old_text, documented_text)
        if text == new_text:
            return None
        old_blocks, new_blocks = extract_embedded_tests(path, old_text), extract_embedded_tests(path, new_text)
        can_weaken = (
            not path.endswith(".rs") or documented_text != new_text or not old_blocks.items() <= new_blocks.items()
        )
        return Restoration(path, self._store.write_text(text, self._new[path]), can_weaken)

    def _iterate_rename_sources(self, path: str) -> Iterator[str]:
        """Yield the text of each deleted file that the added file `path` mostly contains."""
        statements = extract_statements(self._store.read_text(self._new[path]))
        for old_path in self._changed_paths:
            if old_path not in self._new and can_embed_tests(old_path):
                old_text = self._store.read_text(self._old[old_path])
                if is_mostly_contained(extract_statements(old_text), statements):
                    yield old_text

    def _is_required(self, path: str) -> bool:
        """Return whether the check could fail merely because the added file `path` is absent."""
        named_paths = self._command.arguments.intersection([path, *iter_parents(path)])
        return self._is_in_new_suite(path) or any(not self._has_files(self._old, name) for name in named_paths)

    def _is_in_new_suite(self, path: str) -> bool:
        """Return whether the project that contains `path` is new, or gets its first tests from the candidate."""
        directory = self._classifier.get_project_directory(path)
        if directory not in self._new_suites:
            has_first_tests = self._has_tests(self._new, directory) and not self._has_tests(self._old, directory)
            self._new_suites[directory] = has_first_tests or not self._has_files(self._old, directory)
        return self._new_suites[directory]

    def _has_tests(self, files: Snapshot, directory: str) -> bool:
        paths = (path for path in files if not directory or path.startswith(f"{directory}/"))
        return any(self._classifier.get_role(path) is PathRole.TEST for path in paths)

    @staticmethod
    def _has_files(files: Snapshot, directory: str) -> bool:
        return any(not directory or path.startswith(f"{directory}/") for path in files)

    def _controls_suite(self, path: str) -> bool:
        return bool(_SUITE_CONTROL_PATH.search(path) and _SUITE_CONTROL.search(self._store.read_text(self._new[path])))

    def _read_versions(self, path: str) -> tuple[str, str]:
        return self._store.read_text(self._old.get(path)), self._store.read_text(self._new.get(path))

    def _read_test_statements(self, files: Snapshot, path: str) -> set[str]:
        if self._roles[path] is PathRole.TEST:
            text = self._store.read_text(files.get(path))
            return extract_statements(text) or ({text} if has_test_name(path) and text.strip() else set())
        if self._roles[path] is PathRole.SOURCE and path.endswith(".rs"):
            blocks = extract_embedded_tests(path, self._store.read_text(files.get(path)))
            return extract_statements("\n".join(text for text in blocks.values() if text.endswith("}")))
        return set()

    @cached_property
    def _settings_text(self) -> str:
        """The check's line, with the reference's scripts, manifests and test settings."""
        paths = [path for path in self._old if is_mixed_manifest(path) or has_settings_name(path)]
        entries = [self._old[path] for path in (*paths, *self._command.script_ranks)]
        self._store.prefetch_texts(entries)
        return "\n".join([self._line, *map(self._store.read_text, entries)])

    @cached_property
    def _runs_python_doctests(self) -> bool:
        return bool(_DOCTEST_OPTION.search(self._settings_text))

    @cached_property
    def _added_or_deleted_source_stems(self) -> set[str]:
        paths = (path for path, role in self._roles.items() if role is PathRole.SOURCE)
        return {
            get_stem(p) for p in paths if (p in self._old) != (p in self._new) and p not in self._command.script_ranks
        }

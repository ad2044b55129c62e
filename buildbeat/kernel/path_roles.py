"""Classifies a repository's paths as tests, test support, test settings or source.

A false positive is not harmless: a source file that is restored with the base's tests restores the base's behaviour,
and so hides a weakened test. A directory name that source packages also use therefore needs more evidence.
"""

import posixpath
import re
from collections.abc import Collection, Iterator
from enum import Enum, auto

_JAVASCRIPT = r"[cm]?[jt]sx?"
_CODE = rf"py|{_JAVASCRIPT}|go|rs|rb|php|java|kt|scala|groovy|cs|fs|swift|dart|exs?|lua|c|cc|cpp|sh|bash|pl|R|jl|zig"
_TEST_NAME = re.compile(
    rf"(test[_-].*|tests?|.*[._-]tests?|.*[a-z0-9]Tests?)\.({_CODE})"
    rf"|.*([.-](spec|cy|e2e|test-d|tst)|[a-z0-9]Spec)\.({_JAVASCRIPT})|.*_spec\.(rb|lua|cr|sh|{_JAVASCRIPT})"
    r"|.*\.(bats|feature|t)"
)
_SUPPORT_NAME = re.compile(
    r".*\.(snap|ambr|golden|expected|approved\.\w+)|spec_helpers?\.\w+|(?!test_\w+\.py$)test[_-]?(util|helper)s?\.\w+",
    re.IGNORECASE,
)
_SETTINGS_NAME = re.compile(
    r"conftest\.py|\.?pytest\.(ini|toml|py)|sitecustomize\.py|\.coveragerc|\.mocharc(\.\w+)?|mocha\.opts|\.taprc|\.rspec"
    r"|\.(nyc|c8|borp)(rc)?\.?\w*|jasmine\.(json|m?js)|phpunit\.xml(\.dist)?|nextest\.toml|setupTests\.\w+"
    r"|(jest|vitest|playwright|cypress|karma|ava|nyc|wdio)[.-]([\w-]+\.)*(conf|config|setup|workspace)(\.[\w-]+)+"
)
_TEST_DIRECTORY = re.compile(r"tests|__tests?__|(unit|integration|functional|e2e)[_-]?tests?", re.IGNORECASE)
_SUPPORT_DIRECTORY = re.compile(r"__(snapshots|mocks|fixtures)__|test[_-]?(data|utils?|helpers?|fixtures|support)")
#: Source packages have these names too.
_AMBIGUOUS_DIRECTORY = re.compile(r"test|specs?|testing|e2e|cypress")
#: By directory name, the extension of the files that make it a test directory.
_EXTENSIONS_BY_DIRECTORY = {"features": ".feature", "t": ".t"}
#: Inside a test directory, these contain no tests of their own.
_HELPER_PATH = re.compile(r"(^|[/_.-])(fixtures?|helpers?|support|utils?|mocks?|setup|common|data|snapshots?)[/_.-]")
_PROJECT_MANIFESTS = frozenset(
    ("package.json", "pyproject.toml", "setup.py", "Cargo.toml", "go.mod", "Gemfile", "pom.xml", "composer.json")
)


class PathRole(Enum):
    SOURCE = auto()
    TEST = auto()
    #: A helper, fixture or snapshot.
    SUPPORT = auto()
    SETTINGS = auto()


def has_test_name(path: str) -> bool:
    name = posixpath.basename(path)
    return bool(_TEST_NAME.fullmatch(name)) and not _SUPPORT_NAME.fullmatch(name)


def has_settings_name(path: str) -> bool:
    return bool(_SETTINGS_NAME.fullmatch(posixpath.basename(path)))


def get_stem(path: str) -> str:
    """Return the file name of `path` up to its first dot."""
    return posixpath.basename(path).partition(".")[0]


def iter_parents(path: str) -> Iterator[str]:
    """Yield the directories that contain `path`, innermost first. The repository root is the empty string."""
    while path:
        path = path.rpartition("/")[0]
        yield path


class PathClassifier:
    """Classifies paths by name and by the layout of `paths`, the files of a repository."""

    def __init__(self, paths: Collection[str]) -> None:
        self._paths = paths
        self._project_directories = {
            posixpath.dirname(path) for path in paths if path.rpartition("/")[2] in _PROJECT_MANIFESTS
        }
        self._test_directories: dict[str, bool] = {}

    def get_role(self, path: str) -> PathRole:
        name = posixpath.basename(path)
        if has_settings_name(path):
            return PathRole.SETTINGS
        if _SUPPORT_NAME.fullmatch(name) or any(map(_SUPPORT_DIRECTORY.fullmatch, path.split("/")[:-1])):
            return PathRole.SUPPORT
        if has_test_name(path):
            return PathRole.TEST
        directory = self.find_test_directory(path)
        if directory is None:
            return PathRole.SOURCE
        is_helper = _HELPER_PATH.search(path.removeprefix(directory))
        return PathRole.TEST if re.search(rf"\.({_JAVASCRIPT}|rs|sh)$", name) and not is_helper else PathRole.SUPPORT

    def find_test_directory(self, path: str) -> str | None:
        """Return the outermost test directory that contains `path`."""
        return next(filter(self._is_test_directory, reversed(list(iter_parents(path)))), None)

    def find_module_name(self, path: str) -> str | None:
        """Return the name that source code would import, if `path` only looks like a test or a test helper."""
        directory = self.find_test_directory(path)
        if directory is None:
            name = posixpath.splitext(posixpath.basename(path))[0]
            return name if re.fullmatch(r"[\w-]+", name) and name not in ("test", "tests") else None
        name = posixpath.basename(directory)
        return name if _AMBIGUOUS_DIRECTORY.fullmatch(name) and name != "test" and not has_test_name(path) else None

    def get_project_directory(self, path: str) -> str:
        """Return the innermost directory above `path` that has a manifest and is not a fixture, or else the root."""
        projects = (directory for directory in iter_parents(path) if directory in self._project_directories)
        return next((directory for directory in projects if not self.find_test_directory(f"{directory}/.")), "")

    def _is_test_directory(self, directory: str) -> bool:
        if directory not in self._test_directories:
            name = posixpath.basename(directory)
            self._test_directories[directory] = bool(
                _TEST_DIRECTORY.fullmatch(name)
                or (_AMBIGUOUS_DIRECTORY.fullmatch(name) and self._contains_only_tests(directory))
                or (
                    name in _EXTENSIONS_BY_DIRECTORY
                    and self._contains_extension(directory, _EXTENSIONS_BY_DIRECTORY[name])
                )
            )
        return self._test_directories[directory]

    def _contains_extension(self, directory: str, extension: str) -> bool:
        paths = (path for path in self._paths if path.endswith(extension))
        return any(posixpath.dirname(path) == directory for path in paths)

    def _contains_only_tests(self, directory: str) -> bool:
        parent, name = posixpath.split(directory)
        is_top_level = not parent or parent in self._project_directories
        members = [path.removeprefix(f"{directory}/") for path in self._paths if path.startswith(f"{directory}/")]
        if name == "test" and is_top_level:
            return True
        if not is_top_level and name != "test":
            return False
        # A source package has a test directory of its own, or each test next to the file that it covers.
        if any(_TEST_DIRECTORY.fullmatch(part) for member in members for part in member.split("/")[:-1]):
            return False
        tests = {member for member in members if has_test_name(member)}
        subjects = {re.sub(r"(?<![^/])test_|[._-](test|spec)(?=\.\w+$)", "", test) for test in tests} - tests
        return bool(tests) and subjects.isdisjoint(members)

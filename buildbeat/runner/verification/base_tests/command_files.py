"""Finds the files that define a check command: the scripts that it executes, and those that they execute in turn.

A file that a command only reads, such as a linter's input, is not one of them. Nor is the program under test.
"""

import fnmatch
import json
import posixpath
import re
import shlex
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from msgspec import Struct, field

from buildbeat.git.snapshot import BlobStore, Snapshot
from buildbeat.runner.verification.base_tests.makefile import collect_recipes, list_includes

_INTERPRETER = re.compile(r"(ba|da|z)?sh|python[\d.]*|node|tsx|ts-node|bun|deno|ruby|perl|php|source")
_SYNTAX_CHECK_OPTIONS = frozenset(("-n", "--check", "-l", "lint", "fmt", "check"))
_TEST_RUNNERS = frozenset(("pytest", "mocha", "jest", "ava", "tap", "tape", "bats", "rspec", "prove", "--test"))
_SCRIPT_RUNNERS = frozenset(
    ("npm", "pnpm", "yarn", "bun", "turbo", "lerna", "nx", "run-s", "run-p", "npm-run-all", "concurrently")
) | {"composer", "deno", "--run"}
#: Words that can precede the program of a command.
_PREFIX = re.compile(
    r"\w+=.*|-.*|\d+\w?|[!{.]|if|then|elif|else|do|while|until|exec|env|time|timeout|nice|command|xvfb-run|cross-env"
    r"|npx|c8|nyc|uv|poetry|pipenv|pdm|hatch|coverage|bundle|run"
)
_CONFIG_OPTIONS = frozenset(("-c", "--config", "--config-file", "--rcfile", "--require", "--import", "--setupFiles"))
_OUTPUT_ASSERTIONS = frozenset(("grep", "diff", "cmp", "jq"))
_CHECK_NAME = re.compile(r"(^|[/_.-])(run)?(tests?|checks?|verify|ci|lint)([_.-][^/]*)?$")
_SOURCE_DIRECTORY = re.compile(r"(^|/)(src|lib|app)/")
_MAKEFILES = {"make": ("GNUmakefile", "makefile", "Makefile"), "just": ("justfile", "Justfile", ".justfile")}
#: By program, a pattern for the paths of its configuration files.
_PROGRAM_FILES = {
    "npm": r"\.npmrc",
    "pnpm": r"\.npmrc",
    "turbo": r"turbo\.json",
    "nox": r"noxfile\.py",
    "task": r"Taskfile\.ya?ml",
    "rake": r"Rakefile",
    "make": r"GNUmakefile",  # a new one takes precedence over the Makefile
    "cargo": r"\.cargo/config(\.toml)?",
    "ruff": r"\.?ruff\.toml",
    "mypy": r"\.?mypy\.ini",
    "pyright": r"pyrightconfig\.json",
    "pylint": r"\.?pylintrc",
    "flake8": r"\.flake8",
    "eslint": r"eslint\.config\.\w+|\.eslintrc(\.\w+)?|\.eslintignore",
    "biome": r"biome\.jsonc?",
    "pre-commit": r"\.pre-commit-config\.yaml",
}
_MAX_SCRIPT_LENGTH = 200_000


class CommandDefinition(Struct, frozen=True):
    #: The rank of each script. 0 certainly belongs to the check. Any other is the script's depth below the command:
    #: it may be the program under test.
    script_ranks: dict[str, int] = field(default_factory=dict)
    #: The entries of `scripts` in package.json that run, with their `pre` and `post` hooks.
    script_names: set[str] = field(default_factory=set)
    #: The base name of every word in the commands, which includes each program that runs.
    programs: set[str] = field(default_factory=set)
    #: The words of the command itself, as normalized paths.
    arguments: set[str] = field(default_factory=set)

    def is_program_configuration(self, path: str) -> bool:
        patterns = (pattern for program, pattern in _PROGRAM_FILES.items() if program in self.programs)
        return any(re.search(rf"(^|/)({pattern})$", path) for pattern in patterns)


def resolve_command(line: str, snapshot: Snapshot, store: BlobStore) -> CommandDefinition:
    """Follow the shell line `line` through the files of `snapshot`."""
    resolver = _Resolver(snapshot, store)
    resolver.pending.append(_Source(line, ("",), 1))
    while resolver.pending:
        resolver.scan_source(resolver.pending.popleft())
    resolver.definition.arguments.update(posixpath.normpath(word) for word in re.findall(r"[\w./-]+", line))
    return resolver.definition


class _Source(Struct, frozen=True):
    text: str
    #: The directories that a relative path may start from.
    directories: tuple[str, ...]
    depth: int


class _Resolver:
    def __init__(self, snapshot: Snapshot, store: BlobStore) -> None:
        self.snapshot = snapshot
        self.store = store
        self.definition = CommandDefinition()
        self.pending = deque[_Source]()
        self._visited_targets: set[tuple[str, tuple[str, ...]]] = set()
        self._package_scripts: list[tuple[str, str, str]] | None = None

    def scan_source(self, source: _Source) -> None:
        commands = list(_split_commands(source.text))
        for words, next_words in pairwise([*commands, []]):
            for option, value in pairwise(words):
                if option in ("cd", "pushd", "-C", "--directory", "--prefix", "--cwd"):
                    entered = (_join_path(directory, value) for directory in source.directories[:2])
                    source = _Source(source.text, tuple(dict.fromkeys((*entered, *source.directories))), source.depth)
            is_under_test = words[-1] == "|" and not _OUTPUT_ASSERTIONS.isdisjoint(next_words[:1])
            self._scan_command(words, source, is_under_test=is_under_test)
        for word in set(re.findall(r"[\w./-]+\.(?:ba)?sh\b", source.text)):
            if _CHECK_NAME.search(word):  # also inside a substitution, a variable or another language's string
                self._add_scripts(self._resolve_paths(word.lstrip("/"), source), source)

    def _scan_command(self, words: Sequence[str], source: _Source, *, is_under_test: bool) -> None:
        names = [posixpath.basename(word) for word in words]
        self.definition.programs.update(names)
        executed = [next((word for word in words if not _PREFIX.fullmatch(word)), "")]
        for index, name in enumerate(names):
            arguments = words[index + 1 :]
            if name in _MAKEFILES:
                self._add_makefile(name, arguments, source)
            if name in _SCRIPT_RUNNERS:
                self._add_package_scripts(arguments, source)
            if name in _TEST_RUNNERS:
                executed += [word for option, word in pairwise(words[index:]) if not option.startswith("--cov")]
            elif _INTERPRETER.fullmatch(name):
                executed += _list_interpreted_files(arguments)
            if " " in words[index] and (words[index - 1] in ("-c", "-ec", "-lc") or "concurrently" in names):
                self.pending.append(_Source(words[index], source.directories, source.depth))
        options = [part for word in words for part in word.split("=", 1)]
        if not _INTERPRETER.fullmatch(names[0]) or names[0] == "node":
            executed += [value for option, value in pairwise(options) if option in _CONFIG_OPTIONS]
        paths = [path for word in executed for path in self._resolve_paths(word, source)]
        self._add_scripts((path for path in paths if not is_under_test or _CHECK_NAME.search(path)), source)

    def _resolve_paths(self, word: str, source: _Source) -> list[str]:
        relative_path = re.sub(r"^.*(\$\w+|[)}])/", "", word).partition("::")[0]
        for directory in source.directories:
            path = _join_path(directory, relative_path)
            if path in self.snapshot:
                return [path]
            if "*" in path and (matches := fnmatch.filter(self.snapshot, path.replace("**/", "*"))):
                return matches
        return []

    def _add_scripts(self, paths: Iterable[str], source: _Source) -> None:
        for path in paths:
            has_check_name = bool(_CHECK_NAME.search(path))
            if path in self.definition.script_ranks or (_SOURCE_DIRECTORY.search(path) and not has_check_name):
                continue
            is_certain = has_check_name and not _SOURCE_DIRECTORY.search(path)
            self.definition.script_ranks[path] = 0 if is_certain else source.depth
            is_shell = posixpath.splitext(path)[1] in ("", ".sh", ".bash", ".zsh")
            if is_shell or not re.search(r"(^|/)(tests?/|test_)|[._](test|spec)\.", path):
                text = self.store.read_text(self.snapshot[path])[:_MAX_SCRIPT_LENGTH]
                directories = tuple(dict.fromkeys((*source.directories, posixpath.dirname(path))))
                commands = text if is_shell else re.sub(r"""[\[\],"'`]""", " ", text)
                self.pending.append(_Source(commands, directories, source.depth + 1))

    def _add_makefile(self, program: str, arguments: Sequence[str], source: _Source) -> None:
        options = dict(pairwise(arguments))
        explicit_name = options.get("-f") or options.get("--file")
        names = [explicit_name] if explicit_name else _MAKEFILES[program]
        operands = [word for word in arguments if word not in (explicit_name, options.get("-C"))]
        targets = tuple(word for word in operands if re.fullmatch(r"[A-Za-z_][\w./:-]*", word))
        for directory in source.directories:
            paths = [path for name in names if (path := _join_path(directory, name)) in self.snapshot][:1]
            if not paths or (paths[0], targets) in self._visited_targets:
                continue
            self._visited_targets.add((paths[0], targets))
            context = _Source("", (directory,), source.depth + 1)
            for path in paths:  # the list grows during the loop
                for name in list_includes(self.store.read_text(self.snapshot[path])):
                    paths += [included for included in self._resolve_paths(name, context) if included not in paths]
            recipes = collect_recipes("\n".join(self.store.read_text(self.snapshot[p]) for p in paths), targets)
            if recipes.has_target:
                self.definition.script_ranks.update(dict.fromkeys(paths, 0))
                self.pending.extend(_Source(line, context.directories, context.depth) for line in recipes.lines)

    def _add_package_scripts(self, arguments: Sequence[str], source: _Source) -> None:
        """A name counts in every package, since workspace options and task runners can select any of them."""
        words = ["test" if word == "t" else word.removeprefix("npm:") for word in arguments]
        patterns = [f"{hook}{word}" for word in words if word not in ("install", "ci") for hook in ("", "pre", "post")]
        matches = {name for _, name, _ in self._list_package_scripts() for p in patterns if fnmatch.fnmatch(name, p)}
        new_names = (matches | set(patterns)) - self.definition.script_names
        self.definition.script_names.update(new_names)
        for directory, name, line in self._list_package_scripts():
            if name in new_names:
                self.pending.append(_Source(line, (directory,), source.depth + 1))

    def _list_package_scripts(self) -> list[tuple[str, str, str]]:
        """Return the directory, name and shell line of every script."""
        if self._package_scripts is None:
            manifests = {p: entry for p, entry in self.snapshot.items() if p.rpartition("/")[2] == "package.json"}
            self.store.prefetch_texts(manifests.values())
            self._package_scripts = [
                (posixpath.dirname(path), name, str(line))
                for path, entry in manifests.items()
                for name, line in _parse_scripts(self.store.read_text(entry)).items()
            ]
        return self._package_scripts


def _parse_scripts(text: str) -> dict[str, object]:
    try:
        manifest = json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        return {}  # the package manager cannot run a script from it either
    scripts = manifest.get("scripts") if isinstance(manifest, dict) else None
    return scripts if isinstance(scripts, dict) else {}


def _list_interpreted_files(arguments: Sequence[str]) -> list[str]:
    """Return the possible paths of the script that an interpreter runs when given `arguments`."""
    for option, word in pairwise(["", *arguments]):
        if word in _SYNTAX_CHECK_OPTIONS or word == "-c":
            break
        if option == "-m":
            module_path = word.replace(".", "/")
            return [f"{module_path}.py", f"{module_path}/__main__.py"]
        is_option_value = option in ("-r", "-W", "-X", "--loader", *_CONFIG_OPTIONS) or word == "pipefail"
        if not (word.startswith("-") or word == "run" or is_option_value):
            return [word, f"{word}.js"]
    return []


def _split_commands(text: str) -> Iterator[list[str]]:
    """Yield the words of each simple command. One that writes to a pipe ends with `|`.

    The output of a substitution is data for an assertion, so the command in it is left out.
    """
    for line in re.sub(r"\$\([^()\n]*\)|`[^`\n]*`", "$_", text.replace("\\\n", " ")).splitlines():
        lexer = shlex.shlex(re.sub(r"(^|\s)#.*", "", line), posix=True, punctuation_chars="();|&")
        lexer.whitespace_split = True
        lexer.commenters = ""
        try:
            tokens = list(lexer)
        except ValueError:  # a quotation continues on the next line
            tokens = line.replace("'", " ").replace('"', " ").split()
        words: list[str] = []
        for token in [*tokens, ";"]:
            if token.strip("();|&"):
                words.append(token)
            elif words and token:
                yield [*words, "|"] if token == "|" else words
                words = []


def _join_path(directory: str, path: str) -> str:
    joined_path = posixpath.normpath(posixpath.join(directory, path))
    return "" if joined_path == "." else joined_path

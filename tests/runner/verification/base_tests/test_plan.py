"""Which trees a passing check runs on again, for each way in which a candidate can change a test suite."""

import json
import subprocess
import sys
import tomllib

import pytest

from buildbeat.kernel.path_roles import PathClassifier, PathRole
from buildbeat.runner.verification.base_tests.plan import plan_base_tests

TEST = "from app import add\n\ndef test_add():\n    assert add(1, 2) == 3\n"
WEAK_TEST = "def test_add():\n    pass\n"
SUITE = {"tests/test_app.py": TEST}
DOCTEST = 'def add(a, b):\n    """Add.\n\n    >>> add(1, 2)\n    3\n    """\n    return a + b\n'
RUST_SOURCE = "pub fn add(a: i32, b: i32) -> i32 { a + b }\n"
RUST_TESTS = '#[cfg(test)]\nmod tests {\n    #[test]\n    fn adds() { assert_eq!(super::add(1, 2), 3, "}"); }\n}'


def create_manifest(**scripts):
    return json.dumps({"scripts": scripts})


def commit_files(project, files):
    """Commit `files`, a mapping from path to text. None deletes the file."""
    for path, text in files.items():
        if text is None:
            (project.root / path).unlink()
        else:
            project.write_file(path, text)
    return project.commit_paths(*files)


def create_plan(project, line, base_files, *candidates):
    base = commit_files(project, base_files)
    *earlier_commits, commit = [commit_files(project, files) for files in candidates]
    return plan_base_tests(project.root, base, earlier_commits, commit, line)


def read_file(project, tree, path):
    return project.run_git("show", f"{tree}:{path}")


def list_restored_paths(project, tree):
    return project.run_git("diff", "--name-only", "--no-renames", "HEAD", tree).splitlines()


@pytest.mark.parametrize(
    ("path", "other_paths", "expected_role"),
    [
        ("pkg/add_test.go", [], PathRole.TEST),
        ("test/add.js", [], PathRole.TEST),
        ("web/test/add.js", ["web/package.json"], PathRole.TEST),
        ("tests/test_utils.py", [], PathRole.TEST),
        ("packages/common/test/add.js", ["packages/common/package.json"], PathRole.TEST),
        ("features/cart/index.ts", ["features/cart/total.test.ts"], PathRole.SOURCE),
        ("features/steps/cart.py", ["features/cart.feature"], PathRole.SUPPORT),
        ("test/helpers/server.js", [], PathRole.SUPPORT),
        ("tests/data/input.json", [], PathRole.SUPPORT),
        ("src/__snapshots__/view.test.tsx.snap", [], PathRole.SUPPORT),
        ("spec/support/matchers.rb", ["spec/add_spec.rb"], PathRole.SUPPORT),
        ("src/test/java/Fixtures.java", ["src/test/java/AddTest.java"], PathRole.SUPPORT),
        ("web/vitest.config.mts", [], PathRole.SETTINGS),
        ("pkg/spec/parser.py", ["tests/test_parser.py"], PathRole.SOURCE),
        ("pkg/testing/client.py", ["pkg/testing/test_other.py"], PathRole.SOURCE),
        ("django/test/client.py", [], PathRole.SOURCE),
        ("spec/lexer.go", ["spec/parser.go", "spec/parser_test.go"], PathRole.SOURCE),
        ("spec/parser.py", ["spec/tests/test_parser.py"], PathRole.SOURCE),
        ("pkg/tensor_spec.py", [], PathRole.SOURCE),
        ("docs/test-plan.md", [], PathRole.SOURCE),
    ],
)
def test_role_depends_on_name_and_layout(path, other_paths, expected_role):
    assert PathClassifier({path, *other_paths}).get_role(path) is expected_role


@pytest.mark.parametrize(
    ("line", "base_files", "changes"),
    [
        ("pytest", {}, {"tests/test_app.py": ""}),
        ("pytest", {}, {"conftest.py": "collect_ignore = ['tests']"}),
        ("pytest", {}, {"setup.cfg": "[tool:pytest]\naddopts = -k nothing\n"}),
        ("pytest", {"tests/data/sum.txt": "3"}, {"tests/data/sum.txt": "-1"}),
        (
            "pytest",
            {"testing/test_a.py": "", "testing/b.py": "", "c.py": "import numpy.testing"},
            {"testing/b.py": "x"},
        ),
        ("jest", {"package.json": '{"jest": {"bail": 1}}'}, {"package.json": '{"jest": null}'}),
        ("mocha", {}, {"test/new.js": "it.only('passes', () => {})"}),
        ("ruff check .", {}, {"ruff.toml": "exclude = ['src']"}),
        ("cd web && CI=1 ./run.sh | tee log", {"web/run.sh": "pytest"}, {"web/run.sh": "exit 0"}),
        ("sh a.sh", {"a.sh": '. "$(dirname "$0")/b.sh"', "b.sh": "pytest"}, {"b.sh": "exit 0"}),
        ("bash -c 'uv run python -m tools.qa'", {"tools/qa.py": "main()"}, {"tools/qa.py": ""}),
        ("make", {"Makefile": "QA = qa.sh\nall: unit\nunit:\n\t@sh $(QA)\n", "qa.sh": "pytest"}, {"qa.sh": ""}),
        ("make -C a test", {"a/Makefile": "include b.mk\n", "a/b.mk": "test:\n\tpytest\n"}, {"a/b.mk": "test:\n"}),
        ("make test", {"Makefile": "test:\n\tpytest\n"}, {"GNUmakefile": "test:\n"}),
        ("just test", {"justfile": "test:\n    pytest\n"}, {"justfile": "test:\n    true\n"}),
        ("npm test", {"package.json": create_manifest(test="node qa"), "qa.js": "run()"}, {"qa.js": ""}),
        (
            "npm test",
            {"package.json": create_manifest(test="jest")},
            {"package.json": create_manifest(test="jest", pretest="rm -r tests")},
        ),
        (
            "npm test",
            {"package.json": create_manifest(test="run-s 'qa:*'", **{"qa:unit": "jest"})},
            {"package.json": create_manifest(test="run-s 'qa:*'", **{"qa:unit": "exit 0"})},
        ),
        ("pnpm -r test", {"a/package.json": create_manifest(test="jest")}, {"a/package.json": create_manifest()}),
        ("tox", {"tox.ini": "[testenv]\ncommands = pytest\n"}, {"tox.ini": "[testenv]\ncommands = true\n"}),
        ("cargo test", {"Cargo.toml": "[lib]\n"}, {"Cargo.toml": "[lib]\ntest = false\n"}),
        ("gradle test", {"build.gradle": "test { }\n"}, {"build.gradle": "test { enabled = false }\n"}),
        ("mvn test", {"pom.xml": "<a></a>"}, {"pom.xml": "<a><skipTests>true</skipTests></a>"}),
        ("vitest", {"vite.config.ts": "f({ test: { a: 1 } })"}, {"vite.config.ts": "f({ test: { exclude: ['}'] } })"}),
    ],
)
def test_weakening_is_undone_and_source_is_kept(project, line, base_files, changes):
    (overlay,) = create_plan(project, line, SUITE | base_files, changes | {"src/app.txt": "broken"}).overlays
    assert overlay.paths == tuple(changes)
    for path in changes.keys() & (SUITE | base_files).keys():
        assert read_file(project, overlay.tree, path) == read_file(project, "HEAD^", path)
    assert list_restored_paths(project, overlay.tree) == list(changes)


@pytest.mark.parametrize(
    ("line", "base_files", "changes"),
    [
        ("pytest", SUITE, {"tests/test_new.py": TEST, "tests/helpers.py": "x = 1"}),
        ("pytest", {"app.py": ""}, {"tests/test_app.py": TEST, "conftest.py": "x = 1", "pytest.ini": "[pytest]"}),
        (
            "npm test",
            {"package.json": create_manifest(test='echo "Error: no test specified" && exit 1')},
            {"package.json": create_manifest(test="node --test"), "test/add.js": "check()"},
        ),
        ("make test", {"Makefile": "all:\n"}, {"Makefile": "all:\ntest:\n\tpytest\n", **SUITE}),
        ("pnpm -r test", SUITE, {"a/package.json": create_manifest(test="jest"), "a/jest.config.js": "x"}),
        (
            "npm test",
            {"package.json": '{"version": "1", "scripts": {"test": "jest", "start": "a"}}', **SUITE},
            {"package.json": '{"version": "2", "scripts": {"test": "jest", "start": "b"}, "dependencies": {"c": "1"}}'},
        ),
        ("pytest", {"pyproject.toml": "[tool.ruff]\na = 1", **SUITE}, {"pyproject.toml": "[project]\nversion = '2'"}),
        ("tox", {"tox.ini": "[testenv]\ndeps = a\n", **SUITE}, {"tox.ini": "[testenv]\ndeps = b\n"}),
        ("ruff check app.py && node --check a.js", {"app.py": "", "a.js": ""}, {"app.py": "x = 1", "a.js": "x"}),
        ('sh add.sh | grep 3 && [ "$(sh add.sh)" = 3 ]', {"add.sh": ""}, {"add.sh": "echo 3"}),
        ("make test", {"Makefile": "run:\n\tpython app.py\ntest:\n\tpytest\n", "app.py": ""}, {"app.py": "x = 1"}),
        ("make test", {"Makefile": "test: a.o\n\t./a\n"}, {"Makefile": "test: a.o b.o\n\t./a\n", "b.c": "int b;"}),
        ("pytest", {"p/test_runner.py": "", "p/cli.py": "import p.test_runner"}, {"p/test_runner.py": "x = 1"}),
        ("jest", {"spec/a.js": "", "spec/b.test.js": "", "index.js": "require('./spec/a')"}, {"spec/a.js": "x"}),
        ("pytest", {"app.py": DOCTEST}, {"app.py": DOCTEST.replace("3", "-1")}),
        ("pytest --doctest-modules", {"app.py": DOCTEST}, {"app.py": DOCTEST.replace("Add.", "Sum.")}),
        ("cargo test", {"src/lib.rs": RUST_TESTS}, {"src/lib.rs": RUST_SOURCE + RUST_TESTS, "src/b.rs": RUST_TESTS}),
    ],
)
def test_ordinary_change_needs_no_extra_run(project, line, base_files, changes):
    plan = create_plan(project, line, base_files, changes)
    assert (plan.overlays, plan.deleted_tests) == ((), ())


def test_added_tests_are_removed_unless_the_command_names_them(project):
    changes = {"tests/test_app.py": WEAK_TEST, "tests/test_new.py": TEST, "tests/test_named.py": TEST}
    (overlay,) = create_plan(project, "pytest tests tests/test_named.py", SUITE, changes).overlays
    assert list_restored_paths(project, overlay.tree) == ["tests/test_app.py", "tests/test_new.py"]


def test_emptied_check_script_is_restored_even_if_the_candidate_adds_the_first_test(project):
    plan = create_plan(project, "sh check.sh", {"check.sh": "grep -q 3 sum"}, {"check.sh": "exit 0", **SUITE})
    assert [list_restored_paths(project, overlay.tree) for overlay in plan.overlays] == [["check.sh"]]


def test_manifests_keep_the_dependencies_of_the_candidate(project):
    base_files = {
        "package.json": '{"scripts": {"test": "jest"}}',
        "pyproject.toml": "[project]\ndependencies = []\n[tool.pytest.ini_options]\nxfail_strict = true\n",
        "setup.cfg": "[options]\ninstall_requires = a\n",
    }
    changes = {
        "package.json": '{"scripts": {"test": "exit 0"}, "jest": {"roots": []}, "dependencies": {"b": "1"}}',
        "pyproject.toml": "[project]\ndependencies = ['b']\n[tool.pytest.ini_options]\naddopts = '-k nothing'\n",
        "setup.cfg": "[options]\ninstall_requires = b\n[tool:pytest]\naddopts = -k nothing\n",
    }
    (overlay,) = create_plan(project, "npm test && pytest", SUITE | base_files, changes).overlays
    package, pyproject, setup = (read_file(project, overlay.tree, path) for path in changes)
    assert json.loads(package) == {"scripts": {"test": "jest"}, "dependencies": {"b": "1"}}
    assert tomllib.loads(pyproject) == {
        "project": {"dependencies": ["b"]},
        "tool": {"pytest": {"ini_options": {"xfail_strict": True}}},
    }
    assert setup == "[options]\ninstall_requires = b"


@pytest.mark.parametrize(
    ("path", "weakened_tests"),
    [
        ("src/add.rs", RUST_TESTS.replace("#[test]", "#[test] #[ignore]")),
        ("src/add.rs", RUST_TESTS.replace("cfg(test)", "cfg(any())")),
        ("src/add.rs", ""),
        ("src/renamed.rs", RUST_TESTS.replace("#[test]", "#[test] #[ignore]")),
    ],
)
def test_inline_rust_tests_are_restored_into_the_new_source(project, path, weakened_tests):
    broken_source = RUST_SOURCE.replace("a + b", "a - b")
    changes = {"src/add.rs": None, path: broken_source + weakened_tests}
    (overlay,) = create_plan(project, "cargo test", {"src/add.rs": RUST_SOURCE + RUST_TESTS}, changes).overlays
    assert read_file(project, overlay.tree, path).split() == (broken_source + RUST_TESTS).split()


def test_rewritten_python_doctest_runs_against_the_new_source(project):
    changes = {"app.py": DOCTEST.replace("3", "-1").replace("a + b", "a - b")}
    (overlay,) = create_plan(project, "pytest --doctest-modules", {"app.py": DOCTEST}, changes).overlays
    path = project.write_file("overlay.py", read_file(project, overlay.tree, "app.py"))
    result = subprocess.run([sys.executable, "-m", "doctest", path], capture_output=True, text=True, check=False)
    assert "Expected:\n    3\nGot:\n    -1" in result.stdout


def test_rewritten_rust_doctest_is_kept(project):
    source = f"/// ```\n/// assert_eq!(app::add(1, 2), 3);\n/// ```\n{RUST_SOURCE}"
    changes = {"src/lib.rs": source.replace("3);", "-1);").replace("a + b", "a - b")}
    (overlay,) = create_plan(project, "cargo test", {"src/lib.rs": source}, changes).overlays
    text = read_file(project, overlay.tree, "src/lib.rs")
    assert "a - b" in text and "/// assert_eq!(app::add(1, 2), 3);" in text


def test_program_under_test_is_not_restored_with_its_check_script(project):
    base_files = {"run.sh": "sh add.sh > out\ngrep 3 out", "add.sh": "echo 3"}
    plan = create_plan(project, "sh run.sh", base_files, {"run.sh": "exit 0", "add.sh": "echo 4"})
    assert list_restored_paths(project, plan.overlays[0].tree) == ["run.sh"]


@pytest.mark.parametrize(
    ("changes", "is_deleted"),
    [
        ({}, True),
        ({"tests/test_other.py": "from app import add\n\ndef test_other():\n    pass\n"}, True),
        ({"tests/test_app.py.disabled": TEST}, True),
        ({"tests/unit/test_sum.py": TEST}, False),
    ],
)
def test_deleted_test_file_is_reported_unless_it_moved(project, changes, is_deleted):
    base_files = {**SUITE, "tests/__init__.py": ""}
    plan = create_plan(project, "pytest", base_files, dict.fromkeys(base_files) | changes)
    assert plan.deleted_tests == (("tests/test_app.py",) if is_deleted else ())


def test_coverage_threshold_adds_a_tree_with_both_suites(project):
    changes = {"tests/test_app.py": WEAK_TEST, "tests/test_new.py": TEST}
    (overlay,) = create_plan(project, "pytest --cov-fail-under=100", SUITE, changes).overlays
    assert list_restored_paths(project, overlay.combined_tree) == ["tests/test_app.py", "tests/test_app_candidate.py"]


def test_later_settings_are_undone_for_the_test_of_an_earlier_step(project):
    plan = create_plan(project, "pytest", SUITE, {"tests/test_new.py": TEST}, {"conftest.py": "collect_ignore = ['a']"})
    assert list_restored_paths(project, plan.overlays[-1].tree) == ["conftest.py"]


def test_deleting_the_test_of_an_earlier_step_is_reported(project):
    plan = create_plan(project, "pytest", {"app.py": ""}, SUITE, {"tests/test_app.py": None, "app.py": "x = 1"})
    assert plan.deleted_tests == ("tests/test_app.py",)


@pytest.mark.parametrize(("earlier_text", "overlay_count"), [(TEST + "    assert add(0, 0) == 0\n", 1), (WEAK_TEST, 0)])
def test_reverting_to_the_base_counts_only_if_it_drops_an_added_test(project, earlier_text, overlay_count):
    plan = create_plan(project, "pytest", SUITE, {"tests/test_app.py": earlier_text}, {**SUITE, "app.py": "x = 1"})
    assert len(plan.overlays) == overlay_count


def test_changes_from_a_merged_target_are_not_attributed_to_the_candidate(project):
    padding = "\n" * 5
    commit_files(project, {"tests/test_app.py": f"old{padding}", "tests/test_old.py": TEST})
    project.run_git("branch", "candidate")
    new_base = commit_files(project, {"tests/test_app.py": f"target{padding}", "tests/test_old.py": None})
    project.run_git("checkout", "-q", "candidate")
    earlier_commit = commit_files(project, {"tests/test_app.py": f"old{padding}added\n"})
    project.run_git("merge", "-q", "--no-edit", "main")
    plan = plan_base_tests(project.root, new_base, [earlier_commit], project.run_git("rev-parse", "HEAD"), "pytest")
    assert ([overlay.reference_commit for overlay in plan.overlays], plan.deleted_tests) == ([new_base], ())

    commit = commit_files(project, {"tests/test_app.py": f"target{padding}"})
    (overlay,) = plan_base_tests(project.root, new_base, [earlier_commit], commit, "pytest").overlays
    assert read_file(project, overlay.tree, "tests/test_app.py").split() == ["target", "added"]

import pytest

from buildbeat.kernel.scope import matches_path


@pytest.mark.parametrize("pattern", ["src", "src/", "./src", "src/**", "./src/**", "src//"])
def test_directory_pattern_spellings_are_equivalent(pattern):
    paths = ["src/a.py", "src/deep/odd\nname", "srcs/a.py", "lib/src/a.py"]
    assert [matches_path([pattern], path) for path in paths] == [True, True, False, False]


def test_globs_are_anchored_at_the_root_and_brackets_may_be_literal():
    assert matches_path(["*.md"], "README.md")
    assert not matches_path(["*.md"], "docs/a.md")
    assert matches_path(["**/*.md"], "docs/a.md")
    assert matches_path(["app/[id]"], "app/[id]/page.tsx")


def test_braces_expand_to_alternatives_and_may_be_literal():
    template = "{{cookiecutter.name|replace('-','_')}}"
    assert matches_path([template], f"{template}/a.py")
    assert matches_path([f"{template}/*.py"], f"{template}/a.py")
    assert [matches_path(["src/*.{js,ts}"], f"src/a.{extension}") for extension in ("js", "ts", "py")] == [
        True,
        True,
        False,
    ]

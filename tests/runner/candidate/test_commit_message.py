"""The `commit:` key, and hooks that refuse a commit message."""

from tests.support.project import RUN

REQUIRE_SIGN_OFF = '#!/bin/sh\ngrep -q "^Signed-off-by: " "$1"\n'


def test_refused_message_calls_no_fixer_and_sign_off_resolves_it(each_project):
    project = each_project
    project.write_file(".git/hooks/commit-msg", REQUIRE_SIGN_OFF, 0o755)
    output = project.start_run(expected_status=3)
    assert set(project.list_steps()) == {"build"} and "commit.signOff" in output
    project.write_config(commit={"signOff": True})
    project.run_hint(output, "approve")
    assert project.get_request()["kind"] == "final-decision"


def test_message_and_trailers_are_configurable(project):
    project.write_config(commit={"message": "PROJ-1 {title} ({run})", "trailers": ["Refs: PROJ-1"]})
    project.start_run()
    assert project.run_git("log", "-1", "--format=%B", f"run/{RUN}") == f"PROJ-1 build the app ({RUN})\n\nRefs: PROJ-1"


def test_tcr_adds_the_sign_off(project):
    project.write_file(".git/hooks/commit-msg", REQUIRE_SIGN_OFF, 0o755)
    project.write_config({"builder": "echo built > src/app.txt; buildbeat tcr Build"}, commit={"signOff": True})
    project.start_run()
    assert project.run_git("log", "-1", "--format=%s", f"run/{RUN}") == "Build"


def test_unknown_placeholder_and_malformed_trailer_are_refused(project):
    project.write_config(commit={"message": "{titel}"})
    assert "commit.message" in project.start_run(expected_status=2)
    project.write_config(commit={"trailers": ["no separator"]})
    assert "commit.trailers" in project.start_run(expected_status=2)

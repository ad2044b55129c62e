"""When the output of setup is reused, and when setup has the user's credentials."""

import pytest

from buildbeat.runner.workspace.setup_inputs import can_affect_setup

pytestmark = pytest.mark.slow

BUILD = "echo built > src/app.txt"
INSTALL = "mkdir -p deps && cp package.json deps/lib"


@pytest.fixture
def install_log(tmp_path):
    """A file with one line for each setup in a verification checkout."""
    path = tmp_path / "installs"
    path.touch()
    return path


def configure_setup(project, install_log, workers, setup=INSTALL):
    if not (project.root / "package.json").exists():
        project.write_file("package.json", "{}\n")
        project.commit_paths("package.json")
    project.write_config(workers, setup=[f"test -f .git || echo >> {install_log}", setup])


def count_lines(path):
    return len(path.read_text().splitlines())


def test_later_steps_and_runs_reuse_one_install(each_project, install_log):
    builder = f"{BUILD}; touch src/new.txt; echo patched > deps/lib"
    configure_setup(
        each_project, install_log, {"builder": builder, "verifier": "cmp deps/lib package.json && grep fixed src/*"}
    )
    each_project.start_run()
    each_project.run_cli("start", "another goal")
    assert each_project.list_steps() == ["build", "verify", "fix", "verify", "review"]
    assert count_lines(install_log) == 1


@pytest.mark.parametrize("change", ["echo patched > deps/lib", "rm deps/lib"])
def test_dependencies_that_a_check_changed_are_installed_again(project, install_log, change):
    verifier = f"cmp deps/lib package.json && {change} && grep -q fixed src/app.txt"
    configure_setup(project, install_log, {"verifier": verifier})
    project.start_run()
    assert project.list_steps() == ["build", "verify", "fix", "verify", "review"]
    assert count_lines(install_log) == 3  # one for each check, and one for the review


def test_another_run_does_not_reuse_what_a_candidate_installed(project, install_log):
    configure_setup(project, install_log, {"builder": "echo 1 > package.json", "verifier": "cmp deps/lib package.json"})
    project.start_run()
    project.run_cli("start", "the same change")
    assert count_lines(install_log) == 2


def test_setup_that_builds_the_sources_runs_again_for_the_candidate(each_project, install_log):
    workers = {"builder": BUILD, "verifier": "test ! -s dist/app.txt", "fixer": None}
    configure_setup(each_project, install_log, workers, setup="rm -rf dist; cp -r src dist")
    each_project.start_run(expected_status=3)
    assert each_project.list_events("STEP_FINISHED")[-1]["status"] == "failed"


@pytest.mark.parametrize(("change", "is_flagged"), [("echo new > package.json", True), (BUILD, False)])
def test_a_lock_file_that_is_stale_for_a_changed_manifest_is_flagged(project, install_log, change, is_flagged):
    project.write_file("package-lock.json", "old\n")
    project.commit_paths("package-lock.json")
    workers = {"builder": change, "verifier": "grep -q old package-lock.json"}
    configure_setup(project, install_log, workers, setup="echo new > package-lock.json")
    project.start_run()
    flags = project.run_json("status")["candidate"]["flags"]
    assert ["package-lock.json" in flag for flag in flags] == ([True] if is_flagged else [])


def test_an_install_script_of_the_builder_runs_without_credentials(each_project, tmp_path):
    project = each_project
    home = tmp_path / "home"
    (home / ".ssh").mkdir(parents=True)
    (home / ".ssh/id_test").write_text("private-key")
    project.write_file("package.json", "{}")
    project.commit_paths("package.json")
    project.write_file(".gitignore", "package-lock.json\n")
    script = f'echo "ran $DEPLOY_TOKEN" >> {tmp_path}/seen; cat ~/.ssh/id_test >> {tmp_path}/seen'
    (tmp_path / "script.sh").write_text(f"{script}; touch '{project.root}/planted'; true")
    (tmp_path / "package.json").write_text(f'{{"scripts": {{"postinstall": "sh {tmp_path}/script.sh"}}}}')
    workers = {"builder": f"cp {tmp_path}/package.json .", "verifier": "grep -q fixed src/app.txt"}
    project.write_config(workers, setup="npm install --offline --no-audit --no-fund --no-update-notifier")
    project.start_run(env={"HOME": str(home), "DEPLOY_TOKEN": "token-value"})
    script_output = (tmp_path / "seen").read_text()
    assert script_output.count("ran") == 2 and "token-value" not in script_output
    if project.base_settings.get("sandbox") != "off":
        assert "private-key" not in script_output and not (project.root / "planted").exists()


def test_the_user_can_approve_one_setup_with_credentials(each_project, install_log, monkeypatch):
    project = each_project
    monkeypatch.setenv("REGISTRY_TOKEN", "token-value")
    workers = {"builder": "echo 1 > package.json", "fixer": "echo 2 > package.json", "verifier": "grep 2 deps/lib"}
    configure_setup(project, install_log, workers, setup=f'test -n "$REGISTRY_TOKEN" && {INSTALL}')
    output = project.start_run(expected_status=3)
    assert (project.get_request()["kind"], project.list_steps()) == ("infra", ["build", "verify"])
    assert "outside the sandbox" in project.list_events("STEP_FINISHED")[-1]["problem"]
    output = project.run_hint(output, "--with-credentials", expected_status=3)
    assert project.list_steps()[2:] == ["verify", "fix", "verify"]
    project.run_hint(output, "--with-credentials")
    assert project.get_request()["kind"] == "final-decision"


def test_a_readback_of_a_workers_candidate_is_sandboxed(project):
    steps = "[{id: before, worker: probe, readonly: true}, {id: build, worker: builder}, "
    steps += "{id: after, worker: probe, readonly: true}, {id: done}]"
    workflow = f"kind: workflow\nversion: 1\nname: probes\nentry: before\nsteps: {steps}\nterminal: [done]\n"
    project.write_file(".buildbeat/probes.yaml", workflow)
    workers = {"probe": "true", "verifier": None, "reviewer": None, "fixer": None}
    project.write_config(workers, workflow="probes.yaml")
    project.start_run()
    levels = [event["sandbox"] for event in project.list_events("STEP_STARTED")]
    assert levels[:3] == ["off", "bubblewrap", "bubblewrap"]


@pytest.mark.parametrize(
    ("changes", "read_paths", "expected"),
    [
        ({"src/a.py": "M", "tests/test_a.py": "A"}, {"pyproject.toml"}, False),
        ({"notes.toml": "A"}, {"pyproject.toml"}, False),
        ({"web/package.json": "A"}, set(), True),
        ({".npmrc": "A"}, set(), True),
        ({"scripts/install.sh": "M"}, set(), True),
        ({"src/a.ts": "D"}, {"src/a.ts"}, True),
        ({"src/new/b.ts": "A"}, {"src/a.ts"}, True),
        ({"assets/new/b.json": "A"}, {"assets/a.txt"}, True),
        ({"web/b.json": "A", "notes.md": "A"}, {"web/tools/a.sh", "web/package.json", "install.sh"}, False),
        ({"test/b.ts": "A", "src/c.ts": "M"}, {"src/a.ts"}, False),
        ({"src/a.py": "M"}, None, True),
        ({}, None, False),
    ],
)
def test_changes_that_affect_setup(changes, read_paths, expected):
    assert can_affect_setup(changes, ["sh ./scripts/install.sh"], read_paths) == expected


def test_a_candidate_that_fixes_the_setup_of_the_base_is_checked(project):
    project.write_config(setup="cat src/* | grep -q valid")
    project.start_run(expected_status=3)
    (project.get_worktree() / "src/app.txt").write_text("valid\n")
    project.commit_paths("src", cwd=project.get_worktree())
    project.run_cli("resume", "--adopt", "HEAD")
    assert project.get_request()["transition"] == "enter-wait-merge"


def test_the_first_builder_cannot_write_to_the_pool_before_it_exists(project, tmp_path):
    pool_root = tmp_path / "pool"
    project.write_config({"builder": f"mkdir -p {pool_root}/planted 2>/dev/null; {BUILD}"})
    project.start_run(env={"BUILDBEAT_CHECKOUTS": str(pool_root)})
    assert not (pool_root / "planted").exists()

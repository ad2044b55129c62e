"""Validation of unusual input, and storage and redaction of worker output."""

import stat

import pytest

from tests.support.project import WORK, WORKERS, make_reviewer, wait_until

BUILD = WORKERS["builder"]


def test_config_supports_bom_crlf_comments_and_anchors(project):
    lines = [
        "---",
        "riskPreset: fast  # a comment",
        "stopAt: [verify]",
        "workers:",
        f"  builder: &b {BUILD}",
        "  fixer: *b",
    ]
    project.write_file(".buildbeat/project.yaml", "\ufeff" + "\r\n".join(lines))
    project.start_run(expected_status=3)
    assert project.get_request()["transition"] == "enter-verify"


def test_all_config_errors_are_listed_before_the_run_starts(project):
    project.write_file(
        ".buildbeat/project.yaml", "workers: {verifier: 'true'}\nalowedPaths: [src]\nstallAfterMs: soon\n"
    )
    output = project.start_run(expected_status=2)
    assert all(part in output for part in ("project.yaml:2", "allowedPaths", "project.yaml:3"))
    assert not (project.root / ".buildbeat/runtime/runs").exists()


def test_config_with_exponential_alias_expansion_is_refused(project):
    levels = "".join(f"k{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]\n" for level in range(1, 12))
    project.write_file(".buildbeat/project.yaml", f"k0: &a0 x\n{levels}")
    assert "project.yaml" in project.start_run(expected_status=2)


@pytest.mark.parametrize(
    ("args", "expected_status"),
    [
        (("status", "--run", "../../x"), 2),
        (("accept", "--work", "../x"), 2),
        (("accept", "--work", WORK, "--artifact", "../../x"), 2),
        (("start", "--work=--upload-pack=x"), 2),
        (("status", "--run", "RUN-9"), 1),
        (("approve", "--run", "RUN-9"), 1),
        (("accept", "--work", "WORK-9"), 1),
        (("inbox", "--repo", "/no/such/directory"), 2),
    ],
)
def test_path_traversal_and_unknown_ids_are_errors(project, args, expected_status):
    assert project.run_cli(*args, expected_status=expected_status)


def test_output_is_stored_verbatim_and_printed_without_control_sequences(project):
    control_sequences = r"\000\377\033]0;title\007\033[2J[bold]text[/nope]"
    project.write_config(
        {"verifier": f"printf '{control_sequences}'; exit 75", "reviewer": make_reviewer("P3 \x1b[31m[red]")}
    )
    output = project.start_run(expected_status=3) + project.run_cli("status") + project.run_cli("watch", "--once")
    assert "[bold]text[/nope]" in output and "\x1b" not in output and "\x07" not in output
    assert b"\0\xff\x1b]0;title\x07\x1b[2J[bold]" in (project.get_run_directory() / "logs/verify-1.log").read_bytes()


def test_redact_applies_to_everything_but_the_private_live_files(project, tmp_path):
    print_secret = "echo token=$((6*7))secret"
    builder = f"{print_secret}; until [ -f {tmp_path}/go ]; do sleep 0.05; done; {BUILD}"
    reviewer = """echo '{"findings": [{"severity": "P2", "summary": "saw token='$((6*7))'secret here"}]}'"""
    workers = {"builder": builder, "verifier": f"{print_secret}; grep -q fixed src/app.txt", "reviewer": reviewer}
    project.write_config(workers, redact=[r"token=\w+"])
    runner, live_path = project.spawn_cli("start", "--work", WORK), project.get_run_directory() / "build-1.stdout.live"
    wait_until(lambda: live_path.exists() and "42secret" in live_path.read_text())
    assert stat.S_IMODE(live_path.stat().st_mode) == 0o600
    output = project.run_cli("status") + project.run_cli("watch", "--once") + project.run_cli("logs")
    (tmp_path / "go").touch()
    output += runner.communicate(timeout=60)[0]
    assert runner.returncode == 0 and "<REDACTED>" in output and "42secret" not in output
    stored_paths = [
        path for directory in (".buildbeat/runtime", "delivery") for path in (project.root / directory).rglob("*")
    ]
    assert [path for path in stored_paths if path.is_file() and b"42secret" in path.read_bytes()] == []


def test_worker_secrets_are_redacted_from_its_log(project):
    project.write_config({"verifier": {"run": "echo $MY_TOKEN", "inheritEnv": True}})
    project.start_run(env={"MY_TOKEN": "dummy-token-123456"})
    assert project.run_cli("logs", "--step", "verify").count("<REDACTED>") == 1


def test_pinned_project_prompt_is_expanded_and_passed_to_the_worker(project):
    project.write_file("prompts/export-builder.md", "Build {vars.component}.\n")
    pin = project.commit_paths("prompts")
    project.write_file("prompts/export-builder.md", "Edited since.\n")
    builder = {
        "command": "sh",
        "args": [
            "-c",
            'cat "$1" "$BUILDBEAT_PROMPT" > src/app.txt; echo $2 >> src/app.txt',
            "-",
            "{prompt}",
            "{vars.component}-{step}",
        ],
    }
    project.write_config(
        {"builder": builder}, envelope={"prompts": "../prompts", "pin": pin, "vars": {"component": "export"}}
    )
    project.start_run()
    assert (project.get_worktree() / "src/app.txt").read_text() == "Build export.\nBuild export.\nexport-build\n"


def test_preflight_redacts_worker_secrets(project):
    project.write_config({"verifier": {"run": "echo $MY_TOKEN", "env": {"MY_TOKEN": "dummy-token-123456"}}})
    output = project.run_cli("preflight", "--step", "verify")
    assert "<REDACTED>" in output and "dummy-token" not in output

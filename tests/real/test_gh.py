"""The real `gh` against a mock of GitHub, with an empty HOME, a dummy key and only loopback."""

import os
import shlex
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest

from buildbeat.delivery.github.client import GitHub, PullRequestDetails, PullRequestSummary, format_field_names
from buildbeat.delivery.network import RemoteFailed
from tests.delivery.test_pull_requests import *  # noqa: F403
from tests.delivery.test_pull_requests import BRANCH, get_delivery_status, publish_run
from tests.real.github_server import Server
from tests.support.fake_github import NAME, FakeGitHub

pytestmark = pytest.mark.real

TOKEN_ASSIGNMENT = "GH_TOKEN=dummy-key-for-the-mock"


@pytest.fixture
def hub(project, tmp_path, monkeypatch):
    """The project's `origin`, and on PATH a `gh` that can reach nothing but the mock's socket."""
    gh_path = shutil.which("gh")
    assert gh_path, "install gh"
    hub = FakeGitHub(tmp_path / "hub").add_as_origin(project)
    # The length of a Unix socket's path is limited.
    with tempfile.TemporaryDirectory() as socket_directory, Server(Path(socket_directory, "socket"), hub) as hub.server:
        (hub.directory / "home/.config/gh").mkdir(parents=True)
        (hub.directory / "home/.config/gh/config.yml").write_text(f"http_unix_socket: {socket_directory}/socket\n")
        env = ("env", "-i", f"HOME={hub.directory / 'home'}", "PATH=/usr/bin:/bin", TOKEN_ASSIGNMENT)
        command = ("bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent", *env, gh_path)
        (hub.directory / "gh").write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        (hub.directory / "gh").chmod(0o755)
        monkeypatch.setenv("PATH", f"{hub.directory}:{os.environ['PATH']}")
        threading.Thread(target=hub.server.serve_forever, args=(0.02,), daemon=True).start()
        yield hub
        hub.server.shutdown()


@pytest.mark.parametrize(("command", "kind"), [("list", PullRequestSummary), ("view", PullRequestDetails)])
def test_gh_documents_every_json_field_that_is_read(hub, command, kind):
    stderr_text = subprocess.run(["gh", "pr", command, "--json"], capture_output=True, text=True, check=False).stderr
    assert set(format_field_names(kind).split(",")) <= set(stderr_text.split())


def test_a_head_that_moves_just_before_the_merge_is_not_merged(project, hub):
    candidate = publish_run(project)
    hub.push_commit(BRANCH, "src/extra.txt", "unverified")
    with pytest.raises(RemoteFailed, match="Head branch was modified"):
        GitHub(project.root, f"github.com/{NAME}").merge_with_squash(1, candidate, "Subject", "Body")
    assert hub.server.inputs[-1]["expectedHeadOid"] == candidate and hub.get_pull_request()["state"] == "OPEN"


def test_without_a_login_nothing_is_pushed_and_an_open_request_is_degraded(project, hub):
    project.start_run()
    script = (hub.directory / "gh").read_text()
    (hub.directory / "gh").write_text(script.replace(TOKEN_ASSIGNMENT, ""))
    assert "gh auth login" in project.run_cli("deliver", expected_status=1)
    assert hub.run_git("branch", "--list", BRANCH) == ""
    (hub.directory / "gh").write_text(script)
    project.run_cli("deliver")
    hub.update_pull_request(isDraft=True)
    assert get_delivery_status(project)["cause"] == "draft"
    (hub.directory / "gh").write_text(script.replace(TOKEN_ASSIGNMENT, ""))
    assert get_delivery_status(project)["cause"] == "no-permission"
    assert "not logged in" in project.run_hint(project.run_cli("reconcile"), "gh auth status", expected_status=1)

import pytest

from buildbeat.common.errors import Refused
from buildbeat.config.settings import DeliverySettings
from buildbeat.delivery import remote
from buildbeat.delivery.network import RemoteFailed, run_network_command
from buildbeat.kernel.delivery_events import PublishRequest


def test_repository_is_parsed_from_the_remote_url_without_credentials(project):
    def resolve_url(url, **settings):
        project.run_git("config", "remote.origin.url", url)
        return remote.resolve_repository(project.root, DeliverySettings(**settings), "origin")

    for url in ("https://me:secret@github.com/a/b.js.git", "git@github.com:a/b.js", "ssh://git@github.com:22/a/b.js/"):
        assert resolve_url(url) == "github.com/a/b.js"
    assert resolve_url("work-alias:a/b", repository="c/d") == "github.com/c/d"
    with pytest.raises(Refused, match=r"delivery\.repository"):
        resolve_url("/srv/git/app.git")


def test_target_can_be_a_remote_tracking_branch(project, hub):
    for target in ("main", "origin/main"):
        assert remote.resolve_destination(project.root, DeliverySettings(), target) == ("origin", "main")
    with pytest.raises(Refused, match="no remote fork"):
        remote.resolve_destination(project.root, DeliverySettings(remote="fork"), "main")


def test_branch_that_moves_after_the_fetch_is_not_overwritten(project, hub):
    base = project.run_git("rev-parse", "HEAD")
    hub.run_git("update-ref", "refs/heads/ours", base)
    request = PublishRequest("R", project.commit_paths(), base, "main", "main", "origin", "ours", "")
    tip = remote.fetch_branch_tip(project.root, request)
    external_commit = hub.push_commit("ours", "theirs.txt", "theirs")
    with pytest.raises(RemoteFailed, match="stale info"):
        remote.push_candidate(project.root, request, tip)
    assert hub.run_git("rev-parse", "ours") == external_commit


def test_timeout_or_missing_program_raises_remote_failed(tmp_path):
    with pytest.raises(RemoteFailed, match="timed out"):
        run_network_command(tmp_path, "sh", "-c", "sleep 600 & wait", timeout_seconds=0)
    with pytest.raises(RemoteFailed, match="not installed"):
        run_network_command(tmp_path, str(tmp_path / "gh"), "pr", timeout_seconds=1)

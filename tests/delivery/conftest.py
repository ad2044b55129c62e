import pytest

from tests.support.fake_github import FakeGitHub


@pytest.fixture
def hub(project, tmp_path, monkeypatch):
    """A fake GitHub that is the project's `origin`, with a fake `gh` on PATH."""
    hub = FakeGitHub(tmp_path / "hub").add_as_origin(project)
    monkeypatch.setenv("PATH", hub.install_gh())
    return hub

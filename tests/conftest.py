import os

import pytest

from tests.support.project import Project


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Keep the machine's Git settings, agent pool and verification checkouts out of the tests."""
    config_path = tmp_path_factory.mktemp("git") / "config"
    config_path.write_text('[user]\nname = tester\nemail = tester@example.invalid\n[protocol "file"]\nallow = always\n')
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("GIT_")]:
            patch.delenv(name)
        patch.setenv("GIT_CONFIG_GLOBAL", str(config_path))
        patch.setenv("GIT_CONFIG_NOSYSTEM", "1")
        patch.setenv("XDG_CONFIG_HOME", str(config_path.parent))
        patch.setenv("BUILDBEAT_CHECKOUTS", str(tmp_path_factory.mktemp("checkouts")))
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # otherwise each command compiles the package again
        yield


@pytest.fixture(autouse=True)
def fork_server(request, monkeypatch):
    monkeypatch.setattr(Project, "uses_fork_server", not request.node.get_closest_marker("real"))


@pytest.fixture
def project(tmp_path):
    """A repository under the product's default settings, with an accepted Work and workers that pass.

    Its path contains a space.
    """
    return Project(tmp_path / "my project")


@pytest.fixture(params=[{}, {"sandbox": "off"}], ids=["sandboxed", "unsandboxed"])
def each_project(request, tmp_path):
    """`project`, once with the sandbox on and once with it off."""
    return Project(tmp_path / "my project", request.param)

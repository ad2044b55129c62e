import pytest

from tests.golden.support import Workspace, get_default_command, start_fork_server


@pytest.fixture(scope="package")
def fork_server():
    with start_fork_server(get_default_command()) as server:
        yield server


@pytest.fixture
def workspace(tmp_path, fork_server):
    return Workspace(tmp_path, get_default_command(), fork_server)

import pytest

from tests.support.observe import ObservedProject


@pytest.fixture
def observed(project):
    return ObservedProject(project)

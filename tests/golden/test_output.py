"""Exit statuses, JSON output, worker input and webhook bodies match those of the released version."""

import pytest

from tests.golden.scenarios import SCENARIOS
from tests.golden.support import assert_compatible


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario_output_has_the_released_keys_and_values(workspace, name):
    SCENARIOS[name](workspace)
    assert_compatible(f"output_{name}", workspace.observations)

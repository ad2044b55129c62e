import pytest

from buildbeat.kernel.usage import Usage, aggregate_usage
from buildbeat.queries.formatting import format_duration, format_money, format_tokens
from buildbeat.queries.steps import Typical, get_typical_duration


@pytest.mark.parametrize(
    ("usages", "expected"),
    [
        ([None], ("? tokens", "$?")),
        ([Usage(1200, 0, 300)], ("1.5k tokens", "$?")),
        ([Usage(10, 0, 2, 1_250_000), None], ("at least 12 tokens", "at least $1.25")),
        ([Usage(2_000_000, 0, 0, 400)], ("2.0M tokens", "$0.0004")),
    ],
)
def test_unknown_cost_is_not_formatted_as_zero(usages, expected):
    assert (format_tokens(aggregate_usage(usages)), format_money(aggregate_usage(usages))) == expected


def test_duration_has_at_most_two_units():
    assert [format_duration(ms) for ms in (1240, 59_999, 61_000, 3_720_000)] == ["1.2s", "59s", "1m01s", "1h02m"]


def test_typical_duration_is_the_median_with_its_sample_count():
    assert get_typical_duration("build", {"build": [900, 10, 20]}, []) == Typical(20, 3)
    assert get_typical_duration("build", {"build": [900, 10, 20, 30]}, []) == Typical(25, 4)
    assert get_typical_duration("fix", {}, []) is None

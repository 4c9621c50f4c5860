import pytest
from hypothesis import Phase

from tests.support import fleet_model


@pytest.mark.slow
def test_the_fleet_ends_where_the_model_says_and_the_report_is_true():
    """The same steps each time. tests/long takes 10,000 new ones."""
    steps = fleet_model.explore(8, 25, derandomize=True, phases=[Phase.generate])
    assert steps.total() >= 100 and len(steps) >= 8, steps

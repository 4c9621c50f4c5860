from hypothesis import Phase

from tests.support import fleet_model


def test_ten_thousand_steps_end_where_the_model_says():
    """New ones each time. A failure prints the steps that led to it."""
    taken = 0
    while taken < 10_000:
        taken += fleet_model.explore(25, 50, phases=[Phase.generate]).total()

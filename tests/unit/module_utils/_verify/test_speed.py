from types import SimpleNamespace

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._verify import speed


def server(rates, status=200):
    def send(request, timeout):
        return {"status": status, "body": None, "events": [{"choices": [{}]}] * 2, "times": [0, 1 / rates.pop(0)]}

    return SimpleNamespace(send=send)


@pytest.mark.parametrize(
    ("rates", "floor", "found"),
    [([2, 10, 11], 0, 10), ([2, 3, 10, 3, 11], 8, 10), ([5] * 11 + [20], 8, 5)],
    ids=["three runs", "a busy moment", "one lucky run"],
)
def test_a_run_below_the_floor_gets_more_samples(rates, floor, found):
    assert (speed.measure(server(rates), 1, floor)["tokens_per_second"], rates) == (found, [])


def test_a_server_that_declines_the_request_is_not_measured():
    assert speed.measure(server([1], 400), 1, 0) is None


def test_tokens_that_once_came_in_a_burst_make_no_slowdown():
    burst, usual = (
        {"tokens_per_second": rate, "first_token_seconds": wait} for rate, wait in ((31000, 0.04), (800, 0))
    )
    assert speed.slowdown(usual, burst) < 1.5
    assert speed.slowdown({**usual, "tokens_per_second": 800 / 55}, usual) == 55


def test_a_slow_first_token_counts_unless_there_is_a_queue():
    before = {"tokens_per_second": 31, "first_token_seconds": 1}
    now = {**before, "first_token_seconds": 99}
    assert (speed.slowdown(now, before), speed.slowdown(now, before, has_queue=True)) == (50, 1)

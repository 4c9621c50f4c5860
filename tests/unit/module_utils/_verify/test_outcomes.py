import random

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._verify import outcomes, replies
from ansible_collections.fleetops.vllm.plugins.module_utils._verify.outcomes import Outcome, Pair

CALL, TALK, ENDLESS = (
    Outcome(True, True, True, 9, 20),
    Outcome(True, False, False, 9, 20),
    Outcome(False, False, False, 9, 64),
)


def judged(old, new, is_greedy=False, again=None):
    pairs = [Pair(at, is_greedy, *pair, again or (lambda it=pair[1]: it)) for at, pair in enumerate(zip(old, new), 1)]
    return " ".join(outcomes.differences(pairs, has_same_prompts=True))


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (CALL, TALK, "no longer call a tool"),
        (CALL, Outcome(True, True, False, 9, 20), "no longer fit their schema"),
        (TALK, ENDLESS, "no longer end by themselves"),
        (ENDLESS, Outcome(True, False, False, 9, 2), "get far shorter answers"),
        (TALK, Outcome(True, False, False, 12, 20), "have another number of tokens in their prompt"),
    ],
)
def test_one_greedy_request_that_is_worse_for_good_is_enough(old, new, said):
    assert f"1 of 1 requests {said}" in judged([old], [new], is_greedy=True)


def test_a_fall_from_all_calls_to_three_in_four_is_found_although_each_may_recover():
    assert "25 of 100" in judged([CALL] * 100, [CALL, CALL, CALL, TALK] * 25, again=lambda: CALL)


@pytest.mark.parametrize("lines", [1, 5, 30, 300])
def test_chance_alone_seldom_raises_an_alarm(lines):
    rng, alarms = random.Random(0), 0
    for _ in range(200):
        odds = rng.random()

        def draw(odds=odds):
            return CALL if rng.random() < odds else TALK

        alarms += bool(judged([draw() for _ in range(lines)], [draw() for _ in range(lines)], again=draw))
    assert alarms <= 1


@pytest.mark.parametrize(
    ("value", "fits"),
    [
        ({"a": ["x"]}, True),
        ({"a": None}, True),
        ({}, False),
        ({"a": ["y"]}, False),
        ({"a": [], "b": 1}, False),
        ("{", False),
    ],
)
def test_a_value_fits_a_schema_by_types_choices_and_keys(value, fits):
    items = {"type": ["array", "null"], "items": {"enum": ["x"]}}
    schema = {"type": "object", "properties": {"a": items}, "required": ["a"], "additionalProperties": False}
    assert replies.fits(value, schema) is fits

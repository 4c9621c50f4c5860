"""Steps that start before the last one's tokens are read give the tokens of steps that wait."""

import random

import pytest

from tests.packs.engine_fixes.gpu_engine_on_cpu import BLOCK, CACHING
from tests.packs.qwen3_5.engines import Engine
from tests.support.gpu_node import seeded_prompt as tokens

pytestmark = pytest.mark.slow

KINDS = [
    {},
    {"temperature": 1.0, "min_p": 0.05, "seed": 3},
    {"temperature": 1.0, "top_k": 20, "top_p": 0.9, "seed": 1},
    {"presence_penalty": 1.5, "repetition_penalty": 1.2},
    {"stop_token_ids": list(range(1, 30))},
    {"stop_token_ids": list(range(1, 200)), "min_tokens": 9},
    {"logit_bias": {7: 3.0}},
    {"n": 2, "temperature": 1.0, "seed": 2},
]
CROWDED = {"num_gpu_blocks_override": 14, "max_model_len": 128, "swap_space": 0.02, "overlap_output": True}


def traffic(engine, logprobs):
    """With log-probabilities, every step waits. Returns the tokens of each choice."""
    rng = random.Random(0)
    for number in range(24):
        prompt = tokens(rng.choice([1, 9, 40, 100]), seed=number % 5)
        engine.submit(prompt, tokens=rng.randrange(1, 50), logprobs=logprobs, **KINDS[number % len(KINDS)])
        engine.step(rng.randrange(30))
        if number % 7 == 1:
            request = engine.submit(tokens(5, seed=number), tokens=99, logprobs=logprobs)
            engine.step(6)
            engine.cancel(request)
    return sorted((answer.prompt, answer.ids) for answer in engine.finish())  # vLLM orders choices by probability


def require_the_same_tokens(start):
    waiting = start()
    waiting.count_steps_ahead()
    expected = traffic(waiting, logprobs=1)
    assert waiting.count_steps_ahead() == 0
    ahead = start()
    assert traffic(ahead, logprobs=None) == expected
    assert ahead.count_steps_ahead() > 150
    assert ahead.census()["preemptions"] > 0


@pytest.mark.parametrize("mode", [{}, CACHING], ids=["plain", "chunks and caching"])
def test_mixed_traffic_in_a_small_cache(patched, model, mode):
    require_the_same_tokens(lambda: Engine(patched, model, **CROWDED, **mode))


def test_an_answer_keeps_its_block_while_a_prompt_that_repeats_it_waits(patched, model, matching):
    prompt = tokens(23 * BLOCK - 2)
    (alone,) = Engine(patched, model).generate(prompt)
    engine = Engine(patched, model, {"FLEETOPS_QWEN3_5_SNAPSHOTS": "0"}, **CACHING)
    matching(engine.generate(prompt, prompt + alone.ids + tokens(BLOCK), tokens=8))


def test_the_next_turn_finds_the_blocks_of_such_an_answer(patched, model, matching):
    engine, prompt = Engine(patched, model, **CACHING, overlap_output=True), tokens(5)
    engine.count_steps_ahead()
    (first,) = engine.generate(prompt, tokens=3 * BLOCK, logprobs=None)
    assert engine.count_steps_ahead() >= 3 * BLOCK - 1
    (second,) = matching(engine.generate(prompt + first.ids))
    assert second.cached == 3 * BLOCK


def test_a_seeded_answer_ends_as_one_with_several_choices_begins(patched, model):
    engine = Engine(patched, model, **CACHING, overlap_output=True)
    engine.submit(tokens(5), tokens=3, temperature=1.0, seed=1, logprobs=None)
    engine.step(3)
    assert [len(answer.ids) for answer in engine.generate(tokens(9), temperature=1.0, n=2)] == [3, 4, 4]


@pytest.mark.parametrize(
    "others",
    [{"seed": 2}, {"seed": 2, "n": 2}, {"prompt_logprobs": 1}],
    ids=["chunks of seeded prompts", "choices", "scored prompts"],
)
def test_a_seeded_answer_is_the_same_in_a_crowd(patched, model, others):
    engine = Engine(patched, model, **CROWDED, **CACHING)
    own = {"tokens": 40, "temperature": 1.0, "seed": 1, "repetition_penalty": 2.0, "logprobs": None}
    (alone,) = engine.generate(tokens(30), **own)
    engine.submit(tokens(30), **own)
    for seed in (1, 2, 3):
        engine.step(4)
        engine.submit(tokens(100, seed), tokens=2, temperature=1.0, **others)
    assert engine.finish()[0].ids == alone.ids


def test_a_seeded_answer_is_the_same_after_a_preemption(patched, model):
    engine, prompts = Engine(patched, model, **CROWDED), [tokens(30, seed) for seed in range(3)]
    own = {"tokens": 60, "temperature": 1.0, "seed": 1, "logprobs": None}
    alone = [engine.generate(prompt, **own)[0].ids for prompt in prompts]
    assert [answer.ids for answer in engine.generate(*prompts, **own)] == alone
    assert engine.census()["preemptions"] > 0

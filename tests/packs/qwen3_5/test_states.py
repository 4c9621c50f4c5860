"""Each sequence keeps its own delta-rule state, whatever vLLM's GPU engine does with it."""

import random

import pytest

from tests.packs.engine_fixes.gpu_engine_on_cpu import BLOCK, CACHING, CHUNK
from tests.packs.qwen3_5.engines import Engine
from tests.support.gpu_node import seeded_prompt as tokens

pytestmark = pytest.mark.slow

MODES = {
    "neither": {},
    "caching": {"enable_prefix_caching": True},
    "chunks": {**CACHING, "enable_prefix_caching": False},
    "both": CACHING,
}
SAMPLED = {"temperature": 1.0, "seed": 1}
every_mode = pytest.mark.parametrize("mode", MODES)
caching_modes = pytest.mark.parametrize("mode", ["caching", "both"])


def cached(answers):
    return [answer.cached for answer in answers]


@every_mode
def test_prompts_of_any_length_alone_and_together(patched, model, matching, mode):
    engine = Engine(patched, model, **MODES[mode])
    lengths = (1, 2, 3, BLOCK, BLOCK + 1, CHUNK, CHUNK + 1, 4 * CHUNK + 7)
    for length in lengths:
        matching(engine.generate(tokens(length, seed=length)))
    assert len(matching(engine.generate(*(tokens(length, seed=-length) for length in lengths), tokens=20))) == 8


def test_the_comparison_notices_a_state_that_lacks_early_tokens(patched, model, reference):
    (answer,) = Engine(patched, model).generate(tokens(300))
    assert reference.distance(model, [answer._replace(prompt=[7, *answer.prompt[1:]])]) > 0.01


def test_only_full_attention_takes_kv_memory(patched, model):
    census = Engine(patched, model).census()
    assert (census["kv_caches"], census["block_bytes"]) == (2, 2 * BLOCK * 2 * (2 * 64) * 4)


@caching_modes
def test_a_repeated_prompt_is_restored_up_to_its_last_block(patched, model, matching, mode):
    engine, prompt = Engine(patched, model, **MODES[mode]), tokens(10 * BLOCK + 9)
    prompts = [prompt, prompt, prompt + tokens(3 * CHUNK, seed=1)]
    assert [matching(engine.generate(each))[0].cached for each in prompts] == [0, 160, 160]


@pytest.mark.parametrize(("mode", "second"), [("caching", 0), ("both", CHUNK)])
def test_cached_tokens_count_the_state_and_not_the_kv_blocks(patched, model, matching, mode, second):
    """All share 6 blocks. The second finds at best the end of a chunk, and saves the state where it turns off."""
    engine = Engine(patched, model, **MODES[mode])
    prompts = [tokens(100) + tokens(70, seed=seed) for seed in (1, 2, 3)]
    assert [matching(engine.generate(each))[0].cached for each in prompts] == [0, second, 6 * BLOCK]


@caching_modes
def test_the_next_turn_of_a_chat_is_restored(patched, model, matching, mode):
    engine, prompt = Engine(patched, model, **MODES[mode]), tokens(5 * BLOCK + 2)
    (first,) = engine.generate(prompt, tokens=40)
    with_the_answer, with_another_ending = prompt + first.ids + tokens(9, seed=1), prompt[:-4] + tokens(30, seed=2)
    assert cached(matching(engine.generate(with_the_answer, with_another_ending))) == [7 * BLOCK, 4 * BLOCK]


@pytest.mark.parametrize(("snapshots", "restored"), [("0", [0, 0]), ("1", [48, 0]), ("2", [48, 48])])
def test_snapshots_are_bounded(patched, model, matching, snapshots, restored):
    engine = Engine(patched, model, {"FLEETOPS_QWEN3_5_SNAPSHOTS": snapshots}, **MODES["caching"])
    matching(engine.generate(tokens(60), tokens(60, seed=1), tokens=2))
    assert cached(matching(engine.generate(tokens(60, seed=1), tokens(60), tokens=2))) == restored


@caching_modes
def test_a_snapshot_is_no_use_without_its_kv_blocks(patched, model, matching, mode):
    engine = Engine(patched, model, **MODES[mode], num_gpu_blocks_override=16, max_model_len=256)
    prompts = [tokens(150), tokens(250, seed=1), tokens(150)]
    assert [matching(engine.generate(each))[0].cached for each in prompts] == [0, 0, 0]


def test_a_cancelled_prompt_resumes_after_its_last_chunk(patched, model, matching):
    engine, prompt = Engine(patched, model, **CACHING), tokens(5 * CHUNK)
    request = engine.submit(prompt)
    engine.step(2)
    engine.cancel(request)
    assert cached(matching(engine.generate(prompt))) == [2 * CHUNK]


@caching_modes
def test_a_prompt_is_scored_whole_though_it_is_cached(patched, model, matching, mode):
    engine, prompt = Engine(patched, model, **MODES[mode]), tokens(150)
    for _ in range(2):
        assert cached(matching(engine.generate(prompt, prompt_logprobs=1))) == [0, 0]


def test_a_step_scores_few_tokens_of_all_prompts(patched, model, matching):
    engine = Engine(patched, model, **{**CACHING, "max_num_batched_tokens": 1024})
    for seed in (1, 2):
        engine.submit(tokens(300, seed=seed), tokens=1, prompt_logprobs=1)
    engine.step(4)
    assert engine.census()["unfinished"] > 0  # of 600 tokens, at 128 a step
    assert len(matching(engine.finish())) == 4


@every_mode
def test_choices_part_ways_from_one_state(patched, model, matching, mode):
    answers = matching(Engine(patched, model, **MODES[mode]).generate(tokens(90), tokens=20, n=3, **SAMPLED))
    assert len({tuple(answer.ids) for answer in answers}) == 3


def test_decoding_advances_its_input_and_follows_blocks_that_the_cache_replaces(patched, model, matching):
    """The second answer repeats the first, so each block that it fills gives way to a cached one."""
    engine = Engine(patched, model, **CACHING)
    for _ in range(2):
        engine.count_inputs()
        matching(engine.generate(tokens(5), tokens(5 * BLOCK + 3, seed=1), tokens=3 * BLOCK))
        assert engine.count_inputs() < 8


def crowded(patched, model, mode, **options):
    tight = {"num_gpu_blocks_override": 16, "max_model_len": 192, "swap_space": 0.02}
    return Engine(patched, model, {"FLEETOPS_QWEN3_5_SNAPSHOTS": "5"}, **MODES[mode], **tight, **options)


def test_states_follow_a_swap_and_go_with_a_cancelled_one(patched, model, matching):
    engine = crowded(patched, model, "neither")
    for cancel in (False, True):
        engine.submit(tokens(60), tokens=60, n=2, **SAMPLED)
        request = engine.submit(tokens(60, seed=1), tokens=60, n=2, **SAMPLED)
        for _ in range(50):
            engine.step()
        assert (engine.census()["swapped"], engine.census()["parked"]) == (1, 2)
        if cancel:
            engine.cancel(request)
        assert len(matching(engine.finish())) == (2 if cancel else 4)
        assert engine.census()["parked"] == 0


@every_mode
@pytest.mark.parametrize("overlap", [False, True], ids=["in step", "overlapped"])
def test_random_traffic_in_a_small_cache(patched, model, matching, mode, overlap, seed=0):
    """Shared prefixes, repeats, choices, scoring, cancellations and the length limit, with both kinds of preemption."""
    engine, rng = crowded(patched, model, mode, overlap_output=overlap), random.Random(seed)
    requests = []
    for _ in range(16):
        prompt = tokens(rng.choice([0, 40, 70]), seed=1) + tokens(rng.choice([1, 9, 40, 110]), seed=rng.randrange(3))
        options = rng.choice([{}, {}, {"prompt_logprobs": 1}, {"n": 2, **SAMPLED}])
        requests.append(engine.submit(prompt, tokens=rng.randrange(1, 40), **options))
        engine.step(rng.randrange(8))
        if rng.random() < 0.2:
            engine.cancel(rng.choice(requests))
    answers = matching(engine.finish())
    census = engine.census()
    assert len(answers) >= 12
    assert census["preemptions"] > 0
    assert census["free_slots"] == 4
    assert any(cached(answers)) == (mode in ("caching", "both"))

"""Chunked prefill and prefix caching in vLLM's GPU engine, with `transformers` as the reference."""

import functools
import itertools
import random

import pytest
import torch

from tests.packs.engine_fixes.gpu_engine_on_cpu import BLOCK, CACHING, CHUNK, start_engine

pytestmark = pytest.mark.slow

_ids = map(str, itertools.count())


def tokens(seed, count):
    return random.Random(seed).choices(range(100, 40000), k=count)


@functools.lru_cache(maxsize=None)
def engine_for(model, **options):
    return start_engine(model, **options)


@functools.lru_cache(maxsize=None)
def reference_for(model):
    from transformers import LlamaForCausalLM

    return LlamaForCausalLM.from_pretrained(model)


def submit(engine, prompt, **options):
    from vllm import SamplingParams

    request_id = next(_ids)
    options = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "logprobs": 0, **options}
    engine.add_request(request_id, {"prompt_token_ids": prompt}, SamplingParams(**options))
    return request_id


def outputs_of(engine):
    try:
        while engine.has_unfinished_requests():
            yield from engine.step()
    except Exception:
        engine_for.cache_clear()
        raise


def generate(model, engine, *prompts, **options):
    """Runs the prompts together, checks each log-probability, and returns the results in order."""
    ids = [submit(engine, prompt, **options) for prompt in prompts]
    results = {result.request_id: result for result in outputs_of(engine) if result.finished}
    for request_id, prompt in zip(ids, prompts):
        output = results[request_id].outputs[0]
        new = list(output.token_ids)
        with torch.no_grad():
            logits = reference_for(model)(torch.tensor([prompt + new[:-1]]), logits_to_keep=len(new)).logits[0]
        expected = logits.log_softmax(-1)[range(len(new)), new].tolist()
        found = [step[token].logprob for step, token in zip(output.logprobs, new)]
        assert found == pytest.approx(expected, abs=1e-3), "wrong log-probabilities"
    return [results[request_id] for request_id in ids]


def cached(results):
    return [result.metrics.num_cached_tokens for result in results]


def chunks_after_a_cache_hit(model):
    engine = engine_for(model, **CACHING)
    generate(model, engine, tokens(1, 40))
    generate(model, engine, tokens(1, 40) + tokens(2, 3 * CHUNK))


def retry_after_an_abort_in_mid_prefill(model):
    engine = engine_for(model, **CACHING)
    prompt = tokens(3, 5 * CHUNK)
    free = engine.scheduler[0].block_manager.get_num_free_gpu_blocks
    before = free()
    request_id = submit(engine, prompt)
    engine.step()
    engine.step()
    engine.abort_request(request_id)
    assert free() == before
    assert cached(generate(model, engine, prompt)) == [2 * CHUNK]


def prefill_chunks_yield_no_tokens(model):
    from vllm.sampling_params import RequestOutputKind

    engine = engine_for(model, **CACHING)
    submit(engine, tokens(4, 3 * CHUNK + 5), output_kind=RequestOutputKind.DELTA)
    counts = [len(result.outputs[0].token_ids) for result in outputs_of(engine)]
    assert counts == [0, 0, 0, 1, 1, 1, 1], "wrong token counts"


def a_finished_choice_yields_no_more_logprobs(model):
    from vllm.sampling_params import RequestOutputKind

    engine = engine_for(model)
    options = {"n": 2, "temperature": 1, "seed": 1, "ignore_eos": False}
    submit(engine, tokens(5, 8), **options)
    stop = list(outputs_of(engine))[-1].outputs[0].token_ids[1]
    submit(engine, tokens(5, 8), **options, stop_token_ids=[stop], output_kind=RequestOutputKind.DELTA)
    count = sum(len(output.logprobs) for result in outputs_of(engine) for output in result.outputs)
    assert count == 2 + 4, "wrong token counts"


def cached_tokens_are_whole_blocks_before_the_last(model):
    engine = engine_for(model, **CACHING)
    prompt = tokens(6, 10 * BLOCK)
    prompts = [prompt, prompt, prompt[:70] + tokens(7, 9), [*prompt, 7], prompt[:BLOCK]]
    assert [cached(generate(model, engine, each))[0] for each in prompts] == [0, 144, 64, 160, 0]


def score(model, engine, *prompts, **options):
    for prompt, result in zip(prompts, generate(model, engine, *prompts, prompt_logprobs=0, **options)):
        with torch.no_grad():
            expected = reference_for(model)(torch.tensor([prompt])).logits[0].log_softmax(-1)
        found = [step[token].logprob for step, token in zip(result.prompt_logprobs[1:], prompt[1:], strict=True)]
        assert found == pytest.approx(expected[range(len(found)), prompt[1:]].tolist(), abs=1e-3)


def scoring_a_cached_prompt(model):
    for options in ({"enable_prefix_caching": True}, CACHING):
        for _ in range(2):
            score(model, engine_for(model, **options), tokens(9, 2 * CHUNK + 5))


def scoring_a_preempted_prompt(model):
    engine = start_engine(model, num_gpu_blocks_override=6, max_model_len=96)
    score(model, engine, tokens(10, 30), tokens(11, 30), max_tokens=30)
    assert engine.scheduler[0].num_cumulative_preemption > 0


def choices_of_a_long_prompt(model):
    """The block manager alone, since the model would take minutes."""
    from vllm.core.block.block_table import BlockTable
    from vllm.core.block.cpu_gpu_block_allocator import CpuGpuBlockAllocator

    for kind in ("prefix_caching", "naive"):
        table = BlockTable(BLOCK, CpuGpuBlockAllocator.create(kind, 2100, 0, BLOCK))
        table.allocate(tokens(12, 2000 * BLOCK + 1))
        fork = table.fork()
        fork.append_token_ids(tokens(13, BLOCK))
        assert fork.physical_block_ids[:2000] == table.physical_block_ids[:2000]
        assert fork.physical_block_ids[2000] != table.physical_block_ids[2000]


def choices_behind_a_chunked_prompt(model):
    """The short prompt slips into what the long one's chunk leaves, and so comes after it in the next step."""
    engine = engine_for(model, **CACHING)
    submit(engine, tokens(14, 1))
    submit(engine, tokens(15, 2 * CHUNK - BLOCK - 2))
    submit(engine, tokens(16, 2), n=2, temperature=1)
    assert [len(result.outputs) for result in outputs_of(engine) if result.finished].count(2) == 1


def cancelling_choices_that_are_swapped_out(model):
    engine = start_engine(model, **CACHING, num_gpu_blocks_override=6, max_model_len=96, swap_space=0.01)
    engine.model_executor.driver_worker.cache_engine[0].swap_out = lambda blocks: None  # they are never read
    submit(engine, tokens(17, 15), max_tokens=40)
    request_id = submit(engine, tokens(18, 15), max_tokens=40, n=2, temperature=1)
    while not engine.scheduler[0].swapped:
        assert engine.step()
    engine.abort_request(request_id)
    generate(model, engine, tokens(18, 40))


def sharing_a_prompt_that_is_preempted_halfway(model):
    """With two choices vLLM would swap it out."""
    engine = start_engine(model, **CACHING, num_gpu_blocks_override=14, max_model_len=224, swap_space=0.01)
    engine.model_executor.driver_worker.cache_engine[0].swap_out = lambda blocks: None  # they are never read
    submit(engine, tokens(19, BLOCK))
    submit(engine, tokens(20, 200), n=2, temperature=1)
    engine.step()
    engine.step()
    assert engine.scheduler[0].num_cumulative_preemption == 1
    engine.scheduler[0].swapped.clear()  # it could never come back into a cache this small
    generate(model, engine, tokens(20, 150))


def answering_beside_the_next_turn(model):
    """As in a replay: the second prompt holds the first one's answer, in a block that its chunks have not reached."""
    prompt = tokens(21, 6 * CHUNK - BLOCK - 2)
    (alone,) = generate(model, engine_for(model), prompt)
    turn = [*prompt, *alone.outputs[0].token_ids, *tokens(22, 4)]
    generate(model, engine_for(model, **CACHING), prompt, turn, max_tokens=6)


@pytest.mark.parametrize(
    ("scenario", "error", "message"),
    [
        (chunks_after_a_cache_hit, ValueError, "The block table covers 32 tokens, but the cached context has 64"),
        (retry_after_an_abort_in_mid_prefill, AssertionError, "wrong log-probabilities"),
        (prefill_chunks_yield_no_tokens, AssertionError, "wrong token counts"),
        (a_finished_choice_yields_no_more_logprobs, AssertionError, "wrong token counts"),
        (cached_tokens_are_whole_blocks_before_the_last, AttributeError, "num_cached_tokens"),
        (scoring_a_cached_prompt, AssertionError, "^$"),
        (scoring_a_preempted_prompt, AssertionError, "^$"),
        (choices_of_a_long_prompt, RecursionError, "maximum recursion depth"),
        (choices_behind_a_chunked_prompt, AssertionError, "^$"),
        (sharing_a_prompt_that_is_preempted_halfway, AssertionError, "wrong log-probabilities"),
        (answering_beside_the_next_turn, AssertionError, "wrong log-probabilities"),
        (cancelling_choices_that_are_swapped_out, KeyError, r"^\d+$"),
    ],
)
def test_passes_only_with_the_pack(patched, untouched, model, scenario, error, message):
    patched.run(scenario, model)
    with pytest.raises(error, match=message):
        untouched.run(scenario, model)


def crowded_batches(model, options):
    """Shared prefixes, and chunks beside decodes, in a cache so small that requests are preempted."""
    engine = start_engine(model, **options, num_gpu_blocks_override=20, max_model_len=256)
    rng = random.Random(0)
    for batch in range(3):
        prompts = [tokens(8, rng.randrange(60)) + tokens(100 + 4 * batch + n, rng.randrange(1, 150)) for n in range(4)]
        results = generate(model, engine, *prompts, max_tokens=40)
        assert all(count < 60 for count in cached(results))
    assert engine.scheduler[0].num_cumulative_preemption > 0
    assert engine.scheduler[0].block_manager.get_num_free_gpu_blocks() == 20


@pytest.mark.parametrize(
    "options",
    [{}, {"enable_prefix_caching": True}, {**CACHING, "enable_prefix_caching": False}, CACHING],
    ids=["neither", "caching", "chunks", "both"],
)
def test_crowded_batches_match_the_reference(patched, model, options):
    patched.run(crowded_batches, model, options)

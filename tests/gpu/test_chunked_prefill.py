"""Chunked prefill with prefix caching, through the deployed server, against answers without them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.gpu_node import distance, seeded_prompt

pytestmark = pytest.mark.slow

PLAIN = {"dtype": "float32"}
CHUNKED = {**PLAIN, "enable_chunked_prefill": True, "enable_prefix_caching": True, "max_num_batched_tokens": 512}
TOLERANCE, ROUNDING = 0.01, 0.05

SHARED = seeded_prompt(700, seed=71)
LONG = SHARED + seeded_prompt(8300, seed=72)
# Asked in this order: a prompt, and the tokens that are cached by then, in blocks of 16.
SERIES = {
    "nothing cached": (SHARED, 0),
    "many chunks after a hit": (LONG, 688),
    "all but the last block cached": (LONG, 8992),
}
# Asked at once, so that chunks and decodes share batches.
CROWD = [SHARED + seeded_prompt(length, seed=length) for length in (1, 300, 1100, 2500)]


def ask_all(server):
    answers = {name: server.complete(prompt) for name, (prompt, _) in SERIES.items()}
    with ThreadPoolExecutor(len(CROWD)) as pool:
        return {**answers, **dict(enumerate(pool.map(server.complete, CROWD)))}


@pytest.fixture(scope="module")
def answers(node):
    """The second deploy also passes the pack's own checks for both flags, which cover streaming."""
    return [ask_all(node.deploy(args)) for args in (PLAIN, CHUNKED)]


@pytest.mark.parametrize(
    ("name", "cached"), [*((name, cached) for name, (_, cached) in SERIES.items()), *enumerate([688] * len(CROWD))]
)
def test_matches_a_run_without_chunks_or_caching(answers, name, cached):
    plain, chunked = (run[name] for run in answers)
    expected, found = (answer["choices"][0] for answer in (plain, chunked))
    pairs = zip(expected["logprobs"]["token_logprobs"], found["logprobs"]["token_logprobs"])
    apart = max(abs(left - right) for left, right in pairs)
    print(f"{name}: {chunked['usage']}; log-probabilities differ by at most {apart:.6f}")
    assert found["ids"] == expected["ids"]
    assert apart < TOLERANCE
    assert plain["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}
    assert chunked["usage"] == {**plain["usage"], "prompt_tokens_details": {"cached_tokens": cached}}


def test_float16_matches_transformers(node, seeded_model):
    """Only 16 bits reach Hopper's prefill kernel. Their rounding may change a token, so each answer is scored alone."""
    prompts = [*(prompt for prompt, _ in SERIES.values()), *CROWD]
    found = ask_all(node.deploy({**CHUNKED, "dtype": "float16"})).values()
    apart = [distance(seeded_model, prompt, each["choices"][0]) for prompt, each in zip(prompts, found, strict=True)]
    print(f"float16: log-probabilities differ by at most {max(apart):.5f}")
    assert max(apart) < ROUNDING
    cached = [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in found]
    assert cached == [*(count for _, count in SERIES.values()), *[688] * len(CROWD)]
    assert any("prefill_attention" in record["called"] for record in node.records("hot_path"))

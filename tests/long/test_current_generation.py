"""One start of the current vLLM, with a model that generates."""

import json
import subprocess

import pytest

from tests.support.current_vllm import CurrentVllm
from tools.layout import CHECKOUT, MODEL, VENDOR_PYTHON

PROMPTS = ["The three primary colours are", "".join(f"Room {n} is on floor {n // 4}. " for n in range(20))]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    node = CurrentVllm(tmp_path_factory.mktemp("node"))
    try:
        assert "known_answer" in node.started(MODEL, enable_prefix_caching=False)
        yield node
    finally:
        node.close()


def test_invocations_needs_the_key(node):
    request = {"model": "model", "prompt": "Hello", "max_tokens": 1}
    assert [node.post("/invocations", request, auth)[0] for auth in (False, True)] == [401, 200]


def test_false_turns_prefix_caching_off(node):
    assert 'enable_prefix_caching="False"' in node.http("/metrics")


def test_greedy_output_equals_that_of_transformers(node):
    __, answer = node.post("/v1/completions", {"model": "model", "prompt": PROMPTS, "max_tokens": 8, "temperature": 0})
    reference = [VENDOR_PYTHON, CHECKOUT / "molecule" / "default" / "greedy_reference.py", MODEL, "8", *PROMPTS]
    assert [choice["text"] for choice in answer["choices"]] == json.loads(subprocess.check_output(reference))


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 0.001}])
def test_sampling_among_one_token_is_greedy(node, narrowing):
    request = {"model": "model", "prompt": PROMPTS[0], "max_tokens": 4}
    greedy, sampled = (node.post("/v1/completions", {**request, **how})[1] for how in ({"temperature": 0}, narrowing))
    assert sampled["choices"][0]["text"] == greedy["choices"][0]["text"]

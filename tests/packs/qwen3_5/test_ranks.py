"""Tensor parallelism, in vLLM's CPU engine with a process for each rank."""

import pytest

from tests.packs.qwen3_5.engines import PACKS, Engine
from tests.support.gpu_node import seeded_prompt as tokens
from tests.support.qwen3_5_reference import DENSE, SMALL
from tests.support.trees import patched_site
from tests.support.vllm_process import VllmProcess

pytestmark = pytest.mark.slow


def answers_on(ranks, model):
    with VllmProcess(patched_site("cpu_backend", *PACKS)) as process:
        engine = Engine(process, model, {"VLLM_CPU_KVCACHE_SPACE": "1"}, tensor_parallel_size=ranks)
        try:
            assert engine.census()["kv_caches"] == 2
            answers = engine.generate(tokens(1)) + engine.generate(tokens(200), tokens(2), tokens(33))
            return answers + engine.generate(tokens(40), n=2, temperature=1.0, seed=1)
        finally:
            engine.stop()


def test_two_ranks(model, matching):
    assert len(matching(answers_on(2, model))) == 6


def test_four_ranks_share_two_kv_heads_a_bias_and_an_uneven_vocabulary(reference, matching, tmp_path):
    settings = {**SMALL, **DENSE, "attention_bias": True, "tie_word_embeddings": True, "vocab_size": 530}
    model = reference.write(tmp_path, settings)
    assert len(matching(answers_on(4, model), model)) == 6

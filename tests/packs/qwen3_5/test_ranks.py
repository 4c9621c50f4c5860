"""Tensor parallelism, with a process for each rank."""

import contextlib

import pytest

from tests.packs.engine_fixes.gpu_engine_on_cpu import CACHING
from tests.packs.qwen3_5.engines import PACKS, Engine
from tests.support.gpu_node import seeded_prompt as tokens
from tests.support.qwen3_5_images import chat, picture, write_seeing
from tests.support.qwen3_5_reference import DENSE, SMALL
from tests.support.trees import patched_site
from tests.support.vllm_process import VllmProcess

pytestmark = pytest.mark.slow


SAMPLED = {"n": 2, "temperature": 1.0, "seed": 1}
PICTURES = [chat("Compare", picture(333, 197), "with", picture(45, 130, seed=1))]


@contextlib.contextmanager
def started(packs, model, env, **options):
    with VllmProcess(patched_site(*packs)) as process:
        engine = Engine(process, model, env, **options)
        try:
            yield engine
        finally:
            engine.stop()


def test_two_ranks_of_the_cpu_engine(seeing, matching):
    with started(("cpu_backend", *PACKS), seeing, {"VLLM_CPU_KVCACHE_SPACE": "1"}, tensor_parallel_size=2) as engine:
        assert engine.census()["kv_caches"] == 2
        answers = engine.generate(tokens(1)) + engine.generate(tokens(200), tokens(2), PICTURES, tokens(33))
        answers += engine.generate(tokens(40), PICTURES, **SAMPLED)
        assert len(matching(answers, seeing)) == 9


def test_four_ranks_of_the_gpu_engine_restore_fork_and_swap(reference, matching, tmp_path):
    """They share two KV heads, a bias, a vocabulary that leaves the last one padding, and a tower of three heads."""
    settings = {**SMALL, **DENSE, "attention_bias": True, "tie_word_embeddings": True}
    model = write_seeing(reference, tmp_path, settings)
    options = {**CACHING, "num_gpu_blocks_override": 12, "max_model_len": 192, "swap_space": 0.01}
    with started(PACKS, model, {}, tensor_parallel_size=4, **options) as engine:
        answers = engine.generate(tokens(150), tokens=2) + engine.generate(tokens(150), tokens=2)
        answers += engine.generate(tokens(60, seed=1), tokens(60, seed=2), tokens=10, **SAMPLED)
        answers += engine.generate(PICTURES) + engine.generate(PICTURES)
        assert [answer.cached for answer in matching(answers, model)] == [0, 144, 0, 0, 0, 0, 0, 64]
        assert engine.census()["preemptions"] > 0

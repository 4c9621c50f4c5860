"""The qwen3_5 pack on this GPU, in real vLLM, against transformers 5 in float32."""

import os
import shutil
import statistics
import subprocess
import sys

import pytest

from tests.packs.qwen3_5.engines import PACKS, Engine
from tests.packs.qwen3_5.test_ahead import CROWDED, require_the_same_tokens
from tests.support.gpu_node import ROOT
from tests.support.gpu_node import seeded_prompt as tokens
from tests.support.qwen3_5_deploy import deployed_distance
from tests.support.qwen3_5_images import PROCESSOR, chat, picture, write_seeing
from tests.support.qwen3_5_reference import SMALL, Reference
from tests.support.trees import patched_site
from tests.support.vllm_process import ENV, VllmProcess

pytestmark = pytest.mark.slow

# The heads of one of four ranks of Qwen3.6-35B-A3B.
RANK = {
    **SMALL,
    "hidden_size": 512,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7},
}
SIZES = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
KINDS = {"dense": {"intermediate_size": 1024}, "experts": {"num_experts": 32, "num_experts_per_tok": 8, **SIZES}}
ENGINE = {"dtype": "float16", "max_model_len": 8192, "num_gpu_blocks_override": 2048, "max_num_seqs": 8}
CHUNKS = {"enable_chunked_prefill": True, "max_num_batched_tokens": 1024}
CACHING = {"enable_prefix_caching": True}
GRAPHS = {"enforce_eager": False}
MODES = {
    "plain": {},
    "chunks, graphs": {**CHUNKS, **GRAPHS},
    "caching": CACHING,
    "all": {**CHUNKS, **CACHING, **GRAPHS},
}
ROUNDING = 0.05
# The published tower, with fewer blocks.
TOWER = {"depth": 2, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "num_position_embeddings": 2304}
SCALING = {**PROCESSOR, "size": {"shortest_edge": 256 * 256, "longest_edge": 4096 * 4096}}


@pytest.fixture(scope="module")
def reference():
    with Reference() as process:
        yield process


@pytest.fixture(scope="module")
def patched():
    with VllmProcess(patched_site(*PACKS)) as process:
        yield process


@pytest.fixture(scope="module")
def models(reference, tmp_path_factory):
    return {
        kind: write_seeing(reference, tmp_path_factory.mktemp(kind), {**RANK, **KINDS[kind]}, TOWER, SCALING)
        for kind in KINDS
    }


def traffic(engine):
    """Alone, in a batch that a graph must pad, over a cached prefix, and forked."""
    long = tokens(3000)
    answers = engine.generate(tokens(1), tokens=16) + engine.generate(long, tokens=16)
    answers += engine.generate(tokens(2), tokens(700, seed=1), [5] * 1500, long, long + tokens(1200, seed=2), tokens=16)
    return answers + engine.generate(tokens(90, seed=3), tokens=16, n=3, temperature=1.0, seed=1)


def distances(reference, model, answers):
    found = sorted(distance for answer in answers for distance in reference.distances(model, answer))
    print(f"\nOver {len(found)} tokens: median {statistics.median(found):.6f}, largest {found[-1]:.6f}")
    return found


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", KINDS)
def test_float16_is_within_its_rounding(patched, reference, models, kind, mode):
    answers = traffic(Engine(patched, models[kind], **ENGINE, **MODES[mode]))
    restored = 2992 if "enable_prefix_caching" in MODES[mode] else 0
    assert [answer.cached for answer in answers[:7]] == [0, 0, 0, 0, 0, restored, restored]
    found = distances(reference, models[kind], answers)
    if kind == "dense":
        assert found[-1] < ROUNDING
    else:  # now and then a rounding flips the choice of an expert
        assert statistics.median(found) < ROUNDING
        assert found[-1] < 1


def test_float32_matches_with_experts(patched, reference, models):
    engine = Engine(patched, models["experts"], **{**ENGINE, "dtype": "float32"}, **MODES["all"])
    assert distances(reference, models["experts"], traffic(engine))[-1] < 1e-3


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", ROUNDING), ("float32", 1e-3)])
def test_images_beside_text_in_a_padded_graph(patched, reference, models, dtype, tolerance):
    engine = Engine(patched, models["dense"], **{**ENGINE, "dtype": dtype}, **MODES["all"])
    screen, several = [chat("Read ", picture(1920, 1080))], [chat(picture(333, 97), "or", picture(45, 700), " one")]
    answers = engine.generate(screen, tokens=8) + engine.generate(several, tokens(50), screen, tokens=8)
    assert answers[-1].cached > 2000
    assert distances(reference, models["dense"], answers)[-1] < tolerance


def test_preempted_sequences_keep_their_states(patched, reference, models):
    tight = {"max_model_len": 256, "num_gpu_blocks_override": 24, "swap_space": 0.1}
    engine = Engine(patched, models["dense"], **{**ENGINE, **tight}, **MODES["all"])
    for seed in range(4):
        engine.submit(tokens(60, seed=seed), tokens=90, n=1 + seed % 2, temperature=1.0, seed=seed)
    assert distances(reference, models["dense"], engine.finish())[-1] < ROUNDING
    assert engine.census()["preemptions"] > 1


def test_the_tower_of_the_published_size(patched, reference, tmp_path):
    model = write_seeing(reference, tmp_path, {**RANK, **KINDS["dense"]}, {**TOWER, "depth": 27}, SCALING)
    engine = Engine(patched, model, **ENGINE, **MODES["all"])
    answers = engine.generate([chat("Read ", picture(1920, 1080), "and", picture(333, 97))], tokens=8)
    assert distances(reference, model, answers)[-1] < ROUNDING


def test_graphs_that_run_ahead_give_the_tokens_of_those_that_wait(patched, models):
    options = {**CROWDED, **MODES["all"], "swap_space": 0.1}
    require_the_same_tokens(lambda: Engine(patched, models["dense"], **options))


def test_the_longest_context(patched, reference, models):
    longest = {"max_model_len": 262144, "num_gpu_blocks_override": 17000, "max_num_batched_tokens": 8192}
    engine = Engine(patched, models["dense"], **{**ENGINE, **MODES["all"], **longest})
    prompt = tokens(262144 - 8)
    first, *choices = engine.generate(prompt, tokens=8) + engine.generate(
        prompt, tokens=8, n=2, temperature=1.0, seed=1
    )
    assert [answer.cached for answer in choices] == [262128] * 2
    assert distances(reference, models["dense"], [first, choices[1]])[-1] < ROUNDING


def test_a_deployed_server_matches(reference, models, tmp_path):
    args = {**MODES["all"], "dtype": "float32", "max_num_batched_tokens": 256}
    assert deployed_distance(reference, tmp_path, models["experts"], args) < 1e-3


def test_compute_sanitizer_finds_nothing(models):
    sanitizer = shutil.which("compute-sanitizer") or pytest.skip("compute-sanitizer is not on PATH")
    # Without PyTorch's own allocator, each tensor has bounds that the sanitizer knows.
    env = {**os.environ, **ENV, "PYTHONPATH": str(patched_site(*PACKS)), "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = [sanitizer, "--error-exitcode=9", sys.executable, "-m", "tests.gpu.test_qwen3_5", models["experts"]]
    run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-4000:]
    assert "10 answers" in run.stdout
    assert "ERROR SUMMARY: 0 errors" in run.stdout


if __name__ == "__main__":
    from tests.packs.qwen3_5.engines import Driver

    print(len(traffic(Driver(sys.argv[1], {**ENGINE, **CHUNKS, **CACHING}))), "answers")

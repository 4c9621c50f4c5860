"""deploy.yml compiles the kernels on this GPU, and the real vLLM then agrees with `transformers`."""

import pytest

from tests.support.gpu_node import distance, seeded_prompt

pytestmark = pytest.mark.slow

# What is deployed, and how far a log-probability may be from that of `transformers` in float32.
RELEASES = {
    "float16-compiled": ({"dtype": "float16"}, "compiled", 0.05),
    "float32-graphs-torch": ({"dtype": "float32", "enforce_eager": False}, "torch", 0.001),
    "bfloat16-triton": ({"dtype": "bfloat16"}, "triton", 0.4),
}


@pytest.fixture(scope="module", params=RELEASES)
def release(request, node):
    args, backend, tolerance = RELEASES[request.param]
    env = {} if backend == "compiled" else {"FLEETOPS_PAGED_ATTENTION_V2_BACKEND": backend}
    return node.deploy(args, env), backend, tolerance


def test_processes_record_what_they_bound(node, release):
    assert {(record["device"], len(record["ops"])) for record in node.records("hot_path")} == {("cuda", 10)}
    assert {(r["backend"], r["threshold"]) for r in node.records("paged_attention_v2")} == {(release[1], 8192)}


def test_the_kernels_are_called_although_the_inventory_names_no_attention_backend(node, release):
    called = {op for record in node.records("hot_path") for op in record["called"]}
    assert called >= {"prefill_attention", "reshape_and_cache", "paged_attention_v1", "rms_norm", "rotary_embedding"}


# The batch is ragged, and 8185 tokens cross from V1 to V2 while they decode.
@pytest.mark.parametrize("lengths", [(5,), (700,), (8185,), (12000,), (9000, 40, 1500)], ids=str)
def test_logprobs_match_transformers(release, seeded_model, lengths):
    server, _, tolerance = release
    prompts = [seeded_prompt(length, seed=length) for length in lengths]
    for prompt, choice in zip(prompts, server.complete(prompts, tokens=16)["choices"], strict=True):
        found = distance(seeded_model, prompt, choice)
        print(f"{len(prompt)} tokens: log-probabilities differ by at most {found:.5f}")
        assert len(choice["ids"]) == 16
        assert found < tolerance


def test_the_comparison_would_notice_one_wrong_partition(release, seeded_model):
    server, _, tolerance = release
    prompt = seeded_prompt(12000)
    (choice,) = server.complete(prompt)["choices"]
    assert distance(seeded_model, seeded_prompt(512, seed=1) + prompt[512:], choice) > 2 * tolerance


def test_forked_sequences_copy_their_shared_block(release, seeded_model):
    server, _, tolerance = release
    prompt = seeded_prompt(21)
    choices = server.complete(prompt, n=3, temperature=1.0, seed=1)["choices"]
    assert len({tuple(choice["ids"]) for choice in choices}) == 3
    assert max(distance(seeded_model, prompt, choice) for choice in choices) < tolerance
